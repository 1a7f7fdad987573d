import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from helpers import ROOT, SHALLOW, make_gaussian_model, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.runtime import trace_cache
from ddpm_jax.runtime.programs import jit_program

X = make_normal_array(2, 4)
MODEL = make_random_model(SHALLOW, (4,))


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Enables an empty trace cache. Lists the functions that were traced into it."""
    monkeypatch.setenv("DDPM_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_describe_sources", list)  # Ignores concurrent edits.
    traced, export = [], jax.export.export
    monkeypatch.setattr(jax.export, "export", lambda f: traced.append(f) or export(f))
    with trace_cache.enable_trace_cache():
        yield traced


def call_model(model, x=X, function=ddpm.Model.__call__):
    """Each call has a new `jit`, as a new process would."""
    return jit_program(function, lambda *_: 0)(model, x, 5)


def test_identical_program_is_traced_once(exports):
    other_weights = make_random_model(SHALLOW, (4,), seed=1)
    for model in (MODEL, other_weights):
        np.testing.assert_allclose(call_model(model), model(X, 5), atol=1e-5)
    assert len(exports) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"x": X[:1]},
        {"model": MODEL.replace(schedule=ddpm.cosine_schedule(4))},
        {"model": make_random_model(replace(SHALLOW, cos_first=True), (4,))},
        {"function": partial(ddpm.Model.__call__, labels=None)},
    ],
    ids=["shape", "schedule", "network", "function"],
)
def test_changed_program_is_retraced(changes, exports):
    call_model(MODEL)
    call_model(**{"model": MODEL} | changes)
    assert len(exports) == 2


def test_changed_jax_config_causes_retrace(exports):
    call_model(MODEL)
    with jax.default_matmul_precision("bfloat16"):
        call_model(MODEL)
    assert len(exports) == 2


def test_custom_network_is_not_cached(exports):
    call_model(make_gaussian_model(shape=(4,)))
    call_model(MODEL.replace(apply=lambda params, x, t: x))
    assert exports == []


def test_corrupt_entry_is_replaced(exports, tmp_path):
    expected = call_model(MODEL)
    [entry] = tmp_path.glob("compiled/*.stablehlo")
    entry.write_bytes(entry.read_bytes()[:-9])
    np.testing.assert_array_equal(call_model(MODEL), expected)


def test_cache_is_disabled_for_python_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_describe_sources", list)
    call_model(MODEL)
    assert list(tmp_path.rglob("*.stablehlo")) == []


def test_source_edit_invalidates_cache(tmp_path):
    shutil.copytree(ROOT / "ddpm_jax", tmp_path / "ddpm_jax")
    module = tmp_path / "ddpm_jax/example.py"
    program = """
import pathlib, sys, ddpm_jax
from ddpm_jax import example
from ddpm_jax.runtime import programs, trace_cache

if sys.argv[1:]:  # An edit after the import, which this process does not execute.
    pathlib.Path(example.__file__).write_text(sys.argv[1])
ddpm_jax.start_jax()
with trace_cache.enable_trace_cache():
    print(programs.jit_program(example.multiply, lambda x: x)(1))
"""

    def run_program(*arguments):
        time.sleep(1.1)  # The process's start time has a resolution of one second.
        env = os.environ | {"DDPM_JAX_CACHE": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", program, *arguments]
        return int(subprocess.check_output(command, cwd=tmp_path, env=env))

    module.write_text("def multiply(x): return 2 * x")
    assert run_program() == 2
    assert len(list(tmp_path.glob("cache/compiled/*.stablehlo"))) == 1
    assert run_program("def multiply(x): return 30 * x") == 2
    assert run_program() == 30
