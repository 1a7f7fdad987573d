"""Runs that earlier releases wrote. The expected values are each release's own outputs."""

import json
import shutil

import numpy as np
import pytest
import tomli_w
from helpers import ROOT, make_tiny_config, make_uint8_images, snapshot_files, write_images
from stored_runs import (
    CONDITION_SOURCES,
    FORMAT_4_RUNS,
    STORED_STEPS,
    compute_output,
    draw_samples,
    draw_samples_from_source,
    load_run,
    resume_run,
)

import ddpm_jax as ddpm
from ddpm_jax.storage.run_directory import RunDirectory

pytestmark = pytest.mark.one_device  # As in the process that wrote the archives

# Release 0.3.0 ignored the learning rate of a passed `ddpm.adam`, so its updates are no reference.
REFERENCE_RUNS = [name for name in STORED_STEPS if name != "passed_adam"]
# The checkpoints of all formats have one layout. The later runs have what their format changed.
RESUMED_RUNS = [
    *((2, name) for name in REFERENCE_RUNS if name not in FORMAT_4_RUNS),
    *((3, name) for name in ("pairs", "rows", "passed_adam")),
    *((4, name) for name in ("rows", *FORMAT_4_RUNS)),
]


def parametrize_runs(names, versions=(2, 3, 4)):
    runs = [(v, name) for name in names for v in versions if v == 4 or name not in FORMAT_4_RUNS]
    return pytest.mark.parametrize(("expected", "name"), runs, indirect=["expected"])


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archives")
    for archive in ROOT.glob("tests/storage/format_*_runs.tar.xz"):
        shutil.unpack_archive(archive, directory / archive.name.split("_")[1], filter="data")
    return directory


@pytest.fixture
def expected(request, name, archives, tmp_path, monkeypatch):
    """Copies the run and its inputs into the working directory, and returns its stored outputs."""
    monkeypatch.chdir(tmp_path)
    archive = archives / str(request.param)
    for path in ("data", f"runs/{name}", *["runs/muon"] * (name == "student")):
        shutil.copytree(archive / path, path)
    return json.loads((archive / "expected.json").read_text())[name]


def assert_close(name, actual, expected):
    """The tolerance is relative to the standard deviation, because data units have an offset."""
    tolerance = 1e-2 if name == "counts" else 1e-3  # That run computes in float16.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.nanstd(expected))


@parametrize_runs(STORED_STEPS)
def test_network_output_is_unchanged(name, expected):
    assert_close(name, compute_output(load_run(name)), expected["output"])


@parametrize_runs(REFERENCE_RUNS)
def test_samples_in_data_units_are_unchanged(name, expected):
    assert_close(name, draw_samples(load_run(name)), expected["samples"])


@parametrize_runs(CONDITION_SOURCES)
def test_samples_for_condition_files_are_unchanged(name, expected):
    samples = draw_samples_from_source(name)
    if samples.dtype == np.uint8:
        np.testing.assert_allclose(samples, expected["samples_from_source"], atol=1)
    else:
        assert_close(name, samples, expected["samples_from_source"])


@pytest.mark.parametrize(("expected", "name"), RESUMED_RUNS, indirect=["expected"])
def test_original_command_resumes_with_unchanged_updates(name, expected):
    actual, tolerance = resume_run(name), 1e-2 if name == "counts" else 1e-3
    for key in ("losses", "validation_losses"):
        assert actual[key] == pytest.approx(expected[key], rel=tolerance)
    assert_close(name, actual["resumed_output"], expected["resumed_output"])


@parametrize_runs(["passed_adam"], [2])
def test_run_with_passed_builtin_optimizer_resumes(expected):
    first_loss = resume_run("passed_adam")["losses"][0]
    assert first_loss == pytest.approx(expected["losses"][0], rel=1e-3)


@parametrize_runs(["muon", "pairs", "rows", "counts", *FORMAT_4_RUNS])
def test_stored_config_finds_moved_data_without_changing_run(name, expected):
    before = snapshot_files("runs")
    ddpm.train(ddpm.load_config(f"runs/{name}/config.toml"), f"runs/{name}")
    assert snapshot_files("runs") == before


def test_run_that_read_unrecognised_splits_as_one_keeps_its_data(tmp_path):
    for directory in ("trainA", "testA"):
        write_images(tmp_path / "data" / directory, make_uint8_images(2, 8, 8))
    data, run = {"source": str(tmp_path / "data")}, RunDirectory(tmp_path / "run")
    ddpm.train(make_tiny_config(data=data | {"split": "all"}, train={"steps": 1}), run.path)
    record = run.read_record() | {"format_version": 2}
    record["data"]["split"] = "train"
    del record["dataset"]["spec"]
    run.config.write_text(tomli_w.dumps(record))
    ddpm.train(make_tiny_config(data=data, train={"steps": 2}), run.path)
    assert (run.read_record()["dataset"]["images"], run.list_steps()) == (4, [1, 2])


@parametrize_runs(["muon"], [2])
def test_default_autoguidance_is_loaded(expected):
    model = ddpm.load("runs/muon")
    assert model.defaults.autoguidance == 2 and model.weaker is not None
