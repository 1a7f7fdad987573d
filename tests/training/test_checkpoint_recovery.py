"""A run keeps its weights after any failure."""

import collections
import errno
import os
import shutil

import numpy as np
import pytest
from helpers import assert_identical, make_tiny_config, make_uint8_images, snapshot_files

import ddpm_jax as ddpm
from ddpm_jax.storage import checkpoints, run_replacement
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.callbacks.divergence import LossWindow

NO_PERIODIC_CHECKPOINTS = {"milestone_every": 0, "checkpoint_every": 0}


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_overwrite_rejects_init_from_same_run(run):
    before = snapshot_files(run)
    with pytest.raises(ddpm.UserError, match="would delete"):
        ddpm.train(make_tiny_config(train={"init_from": f"{run}/."}), run, overwrite=True)
    assert snapshot_files(run) == before


def test_overwrite_keeps_old_run_until_first_checkpoint(run):
    (run / "samples").mkdir()
    (run / "samples/step_best.png").write_text("user file")
    before = snapshot_files(run)
    with pytest.raises(ZeroDivisionError):
        ddpm.train(make_tiny_config(), run, loss=lambda model, examples: 1 / 0, overwrite=True)
    assert {
        path: content for path, content in snapshot_files(run).items() if path in before
    } == before

    new = ddpm.train(make_tiny_config(seed=1, train={"steps": 3}), run, overwrite=True)
    assert_identical(ddpm.load(run), new)
    assert RunDirectory(run).list_steps() == [2, 3] and len(ddpm.read_metrics(run)) == 3
    assert (run / "samples/step_best.png").exists() and not list(run.glob(".*"))


def test_crash_during_replacement_leaves_new_run(run, monkeypatch):
    config = make_tiny_config(seed=1, train={"steps": 2})
    expected = ddpm.train(config, run.parent / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_replacement.checkpoints, "copy_checkpoint", lambda *_: 1 / 0)
        ddpm.train(config, run, overwrite=True)
    assert_identical(ddpm.load(run), expected)
    assert_identical(ddpm.train(config, run), expected)
    assert RunDirectory(run).list_steps() == [2]


def test_divergence_in_extension_preserves_finished_weights(tmp_path):
    images = np.repeat(np.uint8([[[0], [255]]]), 4, 1).repeat(8, 2)
    finished = ddpm.train(
        make_tiny_config(train={"steps": 200, **NO_PERIODIC_CHECKPOINTS}), tmp_path, data=images
    )
    assert RunDirectory(tmp_path).list_milestone_steps() == [200]
    divergent_settings = {"steps": 400, "lr": 1.0, "milestone_every": 0, "checkpoint_every": 10}
    with pytest.raises(ddpm.UserError, match="diverged"):
        ddpm.train(
            make_tiny_config(train=divergent_settings), tmp_path, data=images, allow_changes=True
        )
    assert_identical(ddpm.load(tmp_path), finished)


@pytest.mark.parametrize(
    ("initial", "mean", "noise", "loss", "is_spike"),
    [
        (1, 0.1, 0.02, 0.95, True),
        (1, 0.5, 0.02, 0.95, True),
        (1, 0.001, 0.0005, 0.02, False),  # Small relative to the initial loss
        (1, 0.2, 0.3, 0.95, False),  # Batch size 1
        (-1, -5, 0.1, -4.5, False),
    ],
)
def test_loss_spike_threshold_depends_on_window(initial, mean, noise, loss, is_spike):
    losses = LossWindow(initial, collections.deque(mean + noise * (-1.0) ** np.arange(50)))
    assert LossWindow.from_arrays(losses.to_arrays()).is_loss_spike(loss) == is_spike


def test_run_without_commit_files_is_rejected_unmodified(run):
    for file in run.rglob("commit_success.txt"):
        file.unlink()
    before = snapshot_files(run)
    for use in (ddpm.load, lambda run: ddpm.train(make_tiny_config(), run)):
        with pytest.raises(ddpm.UserError, match=r"no commit_success\.txt in checkpoints/6"):
            use(run)
    assert snapshot_files(run) == before


def test_unreadable_first_checkpoint_is_discarded(run, monkeypatch):
    read = checkpoints._read_trees
    monkeypatch.setattr(
        checkpoints,
        "_read_trees",
        lambda path, *arguments: ({}, False) if path.name == "11" else read(path, *arguments),
    )
    with pytest.raises(ddpm.UserError, match="Step 11 could not be saved"):
        ddpm.train(make_tiny_config(train={"steps": 11}), run)
    assert checkpoints.list_checkpoint_steps(RunDirectory(run).checkpoints) == [6, 8, 10]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), ValueError("UNAVAILABLE: 503")])
def test_transient_read_error_does_not_skip_checkpoint(error, run, trained, monkeypatch):
    expected, read, failures = ddpm.load(trained), checkpoints._read_trees, [error]

    def read_with_failures(path, *arguments):
        if failures and path.name == "10":
            raise failures.pop()
        return read(path, *arguments)

    monkeypatch.setattr(checkpoints, "_read_trees", read_with_failures)
    shutil.rmtree(run / "milestones")
    assert_identical(ddpm.load(run), expected)
    assert not failures
    failures += [error] * 100
    with pytest.raises(ddpm.UserError, match="cannot be read just now"):
        ddpm.train(make_tiny_config(train={"steps": 12}), run)


def test_training_continues_after_optional_write_failures(run, capsys):
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").mkdir()
    shutil.rmtree(run / "tensorboard")
    for name in ("samples", "tensorboard"):
        (run / name).write_text("not a directory")
    ddpm.train(make_tiny_config(train={"steps": 14, "sample_every": 2}), run)
    assert RunDirectory(run).list_steps()[-1] == 14
    assert capsys.readouterr().err.count("training continues") == 3


def test_data_error_saves_checkpoint(tmp_path):
    images, reads = make_uint8_images(8, 8, 8, 1), []

    def read_rows(rows):
        reads.append(rows)
        if len(reads) > 6:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return images[rows]

    with pytest.raises(OSError):
        ddpm.train(
            make_tiny_config(train=NO_PERIODIC_CHECKPOINTS),
            tmp_path,
            data=ddpm.Dataset(8, (8, 8, 1), read_rows, "a"),
        )
    assert RunDirectory(tmp_path).list_steps() == [ddpm.read_metrics(tmp_path)[-1]["step"]]
