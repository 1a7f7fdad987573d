"""Runs that releases 0.1.0 and 0.2.0 wrote. The expected values are those releases' outputs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, make_normal_array, snapshot_files

import ddpm_jax as ddpm
from ddpm_jax.runtime import atomic_io
from ddpm_jax.storage import checkpoints
from ddpm_jax.storage.run_directory import RunDirectory

pytestmark = pytest.mark.one_device  # As in the processes that wrote the archives


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks four 3-step runs and their data, which they reference by relative paths."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/storage/format_1_runs.zip", tmp_path)
    return json.loads(Path("expected.json").read_text())


def compute_output(model):
    x = np.linspace(-1, 1, 64 * model.shape[-1], dtype=np.float32).reshape(1, *model.shape)
    return np.ravel(model(x, 10, labels=1 if model.classes else None))[:4]


def resume_run(run, steps, **flags):
    return ddpm.train(ddpm.load_config(f"{run}/config.toml", train={"steps": steps}), run, **flags)


def test_first_release_run_loads_and_resumes(tmp_path):
    shutil.unpack_archive(ROOT / "tests/storage/format_1.zip", tmp_path)
    before = snapshot_files(tmp_path)
    for model in (ddpm.load(tmp_path), resume_run(tmp_path, 3)):
        actual = model(make_normal_array(1, 8, 8, 1), 10)[0, 0, :3, 0]
        np.testing.assert_allclose(actual, [0.042728, -0.058838, -0.047590], atol=1e-5)
    assert snapshot_files(tmp_path) == before
    actual = resume_run(tmp_path, 5)(make_normal_array(1, 8, 8, 1), 10)[0, 0, :3, 0]
    np.testing.assert_allclose(actual, [0.117102, -0.145700, -0.101593], atol=1e-4)
    assert ddpm.read_metrics(tmp_path)[-1]["loss"] == pytest.approx(0.738702, rel=1e-4)
    assert RunDirectory(tmp_path).read_format_version() == 5
    assert RunDirectory(tmp_path).list_milestone_steps() == [3, 5]


@pytest.mark.parametrize("name", ["muon", "adam"])
def test_run_resumes_unchanged_from_other_working_directory(name, expected):
    """One run quantized floats and composited them on white. The other has classes 1, 10 and 2."""
    os.chdir("runs")
    np.testing.assert_allclose(compute_output(ddpm.load(name)), expected[name]["output"], atol=1e-5)
    resume_run(name, 4)
    np.testing.assert_allclose(
        compute_output(resume_run(name, 6)), expected[name]["output at step 6"], atol=1e-4
    )
    names = RunDirectory(name).read_checkpoint()["optimizer"]
    assert {key.partition("/")[0] for key in names} == {
        "mean",
        "square",
        "updates",
        "learning_rate",
    }


@pytest.mark.parametrize("last_write", [".writing-3", "config.toml", "model.json", ".writing-6"])
def test_interrupted_migration_is_resumable(last_write, expected, monkeypatch):
    write = atomic_io.write_atomically

    def write_then_interrupt(path, content):
        write(path, content)
        if path.name == last_write:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for module in (atomic_io, checkpoints):
            patch.setattr(module, "write_atomically", write_then_interrupt)
        resume_run("runs/muon", 6)
    np.testing.assert_allclose(
        compute_output(ddpm.load("runs/muon")), expected["muon"]["output"], atol=1e-5
    )
    actual = compute_output(resume_run("runs/muon", 6))
    np.testing.assert_allclose(actual, expected["muon"]["output at step 6"], atol=1e-4)


def test_run_on_misread_field_requires_allow_changes(expected):
    actual = compute_output(ddpm.load("runs/field"))
    np.testing.assert_allclose(actual, expected["field"]["output"], atol=1e-5)
    with pytest.raises(ddpm.UserError, match=r"(?s)now read as: .*by channel.*--allow-changes"):
        resume_run("runs/field", 4)
    assert resume_run("runs/field", 4, allow_changes=True).pixel_range is None
    resume_run("runs/field", 5)


def test_run_that_read_splits_as_one_keeps_its_data(expected):
    actual, run = compute_output(ddpm.load("runs/splits")), RunDirectory("runs/splits")
    np.testing.assert_allclose(actual, expected["splits"]["output"], atol=1e-5)
    fingerprint = run.read_record()["dataset"]["fingerprint"]
    for steps in (4, 5):
        resume_run("runs/splits", steps)
    assert (run.read_record()["dataset"]["fingerprint"], run.list_steps()[-1]) == (fingerprint, 5)
