import json
import shutil

import jax
import numpy as np
import pytest
from helpers import (
    assert_identical,
    make_gaussian_model,
    make_random_model,
    make_tiny_config,
    snapshot_files,
)

import ddpm_jax as ddpm
from ddpm_jax.storage.run_directory import RunDirectory


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def corrupt_checkpoint(checkpoint):
    for file in checkpoint.rglob("d/*"):
        file.write_bytes(bytes(file.stat().st_size))


def test_saved_model_round_trips(tmp_path):
    model = make_random_model(
        schedule=ddpm.cosine_schedule(77), prediction="v", classes=("고양이", 'a"b')
    )
    ddpm.save(model, tmp_path)
    assert jax.tree.structure(ddpm.load(tmp_path)) == jax.tree.structure(model)
    assert_identical(ddpm.load(tmp_path), model)


def test_save_requires_overwrite_to_replace_model(tmp_path):
    ddpm.save(make_random_model(), tmp_path)
    with pytest.raises(ddpm.UserError, match="overwrite"):
        ddpm.save(make_random_model(seed=1), tmp_path)
    assert_identical(ddpm.load(tmp_path), make_random_model())
    ddpm.save(make_random_model(seed=1), tmp_path, overwrite=True)
    assert_identical(ddpm.load(tmp_path), make_random_model(seed=1))


def test_custom_model_round_trips_with_like(tmp_path):
    ddpm.save(make_gaussian_model(0.7), tmp_path / "new")
    assert_identical(
        ddpm.load(tmp_path / "new", like=make_gaussian_model()), make_gaussian_model(0.7)
    )


def test_save_never_replaces_training_run(run):
    with pytest.raises(ddpm.UserError, match="training run"):
        ddpm.save(make_random_model(), run, overwrite=True)


def test_run_retains_three_checkpoints_and_all_milestones(trained):
    assert {path.name for path in (trained / "checkpoints").iterdir()} == {"6", "8", "10"}
    assert ddpm.load(trained, step=2).schedule == ddpm.cosine_schedule(50)


def test_missing_step_error_lists_available_steps(trained):
    with pytest.raises(ddpm.UserError, match=r"Available steps: \[2, 4, 6, 8, 10\]"):
        ddpm.load(trained, step=3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"widths": [16]}, r"conv_in/bias is \(16,\), but stored as \(8,\)"),
        ({"augment": 0.1}, "is not stored"),
    ],
)
def test_mismatched_model_json_is_not_reported_as_corruption(change, cause, run):
    spec = json.loads((run / "model.json").read_text())
    (run / "model.json").write_text(json.dumps(spec | {"unet": spec["unet"] | change}))
    with pytest.raises(ddpm.UserError, match=f"model.json does not fit.*{cause}"):
        ddpm.load(run)


def test_model_without_image_size_round_trips(tmp_path):
    ddpm.save(make_random_model(shape=(None, None, 3)), tmp_path)
    assert ddpm.load(tmp_path).shape == (None, None, 3)
    assert ddpm.load(tmp_path, image_size=16).shape == (16, 16, 3)


def test_corrupt_latest_checkpoint_is_skipped_and_replaced(run, trained, capsys):
    shutil.rmtree(run / "milestones")
    corrupt_checkpoint(run / "checkpoints/10")
    assert_identical(ddpm.load(run), ddpm.load(trained, step=8))
    assert "checkpoints/10" in capsys.readouterr().err
    ddpm.train(make_tiny_config(), run)
    assert_identical(ddpm.load(run), ddpm.load(trained))


def test_run_without_readable_checkpoint_is_not_modified(run):
    corrupt_checkpoint(run / "checkpoints")
    before = snapshot_files(run)
    with pytest.raises(ddpm.UserError, match="Nothing was changed"):
        ddpm.train(make_tiny_config(), run)
    assert snapshot_files(run) == before


def test_uncommitted_checkpoint_is_ignored_and_deleted_by_next_save(run):
    shutil.copytree(run / "checkpoints/10", run / "checkpoints/12")
    (run / "checkpoints/12/commit_success.txt").unlink()
    assert RunDirectory(run).list_steps()[-1] == 10
    RunDirectory(run).save_checkpoint(11, {"ema": {"w": np.ones(1)}})
    assert not (run / "checkpoints/12").exists()


def test_newer_format_version_is_rejected(run):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("format_version = 5", "format_version = 99"))
    with pytest.raises(ddpm.UserError, match="Upgrade"):
        ddpm.load(run)


def test_run_path_with_parent_reference_round_trips(tmp_path, monkeypatch):
    (tmp_path / "deep/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/inner")
    monkeypatch.chdir(tmp_path / "deep")
    model = ddpm.train(make_tiny_config(), "../link/../run")
    assert_identical(ddpm.load("../deep/run"), model)


@pytest.fixture(params=["best", "weaker"])
def pruned_run(request, run):
    """Keeps step 8 in one directory, and no other weights."""
    weights = shutil.move(run / "milestones/8", run.parent / "8")
    for directory in RunDirectory(run).weight_directories:
        shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(weights, run / request.param / "8")
    return run


def test_pruned_run_loads_its_remaining_weights(pruned_run, trained):
    assert_identical(ddpm.load(pruned_run), ddpm.load(trained, step=8))
    assert RunDirectory(pruned_run).list_steps() == [8]


@pytest.mark.parametrize("has_commit_file", [True, False])
def test_training_into_pruned_run_is_rejected(has_commit_file, pruned_run):
    if not has_commit_file:
        next(pruned_run.rglob("commit_success.txt")).unlink()
    before = snapshot_files(pruned_run)
    with pytest.raises(ddpm.UserError, match=r"(?s)weights in \w+/8.*--overwrite"):
        ddpm.train(make_tiny_config(), pruned_run)
    assert snapshot_files(pruned_run) == before


def test_overwrite_retains_pruned_run_until_first_checkpoint(pruned_run, trained):
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", lambda *_: 1 / 0)
        ddpm.train(make_tiny_config(), pruned_run, overwrite=True)
    assert_identical(ddpm.load(pruned_run), ddpm.load(trained, step=8))


def test_run_killed_before_its_first_checkpoint_restarts(trained, tmp_path):
    config = make_tiny_config(train={"checkpoint_every": 0, "milestone_every": 0})
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "save_milestone", lambda *_: 1 / 0)
        ddpm.train(config, tmp_path)
    assert (tmp_path / "weaker/2").exists()
    assert_identical(ddpm.train(config, tmp_path), ddpm.load(trained))
    assert not list(tmp_path.glob(".*"))
