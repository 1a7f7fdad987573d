import os
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    SHALLOW,
    assert_identical,
    make_random_model,
    make_tiny_config,
    make_uint8_images,
    snapshot_files,
    write_config_file,
    write_rows_config_file,
)
from PIL import Image
from processes import ForkedProcess, wait_for_exit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

import ddpm_jax as ddpm
from ddpm_jax.config.loading import override_config
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.callbacks import metric_logging
from ddpm_jax.training.step import StepMetrics


def read_checkpoint(workdir):
    return RunDirectory(workdir).read_checkpoint()


def test_resumed_run_matches_uninterrupted_run(trained, tmp_path):
    ddpm.train(make_tiny_config(train={"steps": 5, "log_every": 5}), tmp_path)
    model = ddpm.train(make_tiny_config(), tmp_path)
    assert_identical(read_checkpoint(tmp_path), read_checkpoint(trained))
    assert_identical(model, ddpm.load(trained))
    assert [row["step"] for row in ddpm.read_metrics(tmp_path)] == [5, 6, 7, 8, 9, 10]


@pytest.mark.one_device
def test_short_run_end_to_end(tmp_path, key):
    images = np.zeros((3, 8, 8), np.uint8)
    images[:, :4] = 255
    np.save(tmp_path / "three.npy", images)
    intervals = {"checkpoint_every": 0, "milestone_every": 0, "log_every": 50, "sample_every": 200}
    config = make_tiny_config(
        "unet", data={"source": str(tmp_path / "three.npy")}, train={"steps": 200, **intervals}
    )
    ddpm.train(config, tmp_path / "run")
    x = ddpm.sample(ddpm.load(tmp_path / "run"), key, 16)
    assert np.mean((x[..., 0] > 0) == (images[0] > 0)) > 0.9

    rows = ddpm.read_metrics(tmp_path / "run")
    assert rows[-1]["loss"] < rows[0]["loss"] / 2 and rows[-1]["images_per_second"] > 0
    assert Image.open(tmp_path / "run/samples/step_0000200.png").size == (462, 462)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    np.testing.assert_allclose(
        [e.value for e in events.Scalars("loss")], [r["loss"] for r in rows], 1e-6
    )
    assert [image.step for image in events.Images("samples")] == [200]


@pytest.mark.parametrize("per_call", [1, 3])
def test_logged_throughput_is_independent_of_window_length(per_call, monkeypatch):
    clock, rows = [0.0], []
    monkeypatch.setattr(metric_logging, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    settings = make_tiny_config(train={"steps": 9, "log_every": 2}).train
    recorder = ddpm.Callback()
    recorder.on_log = lambda step, row: rows.append(row)
    logger = metric_logging.MetricLogger(lambda: settings, [recorder], tqdm(disable=True))
    for first in range(1, 10, per_call):
        clock[0] += 0.5 * per_call
        metrics = jax.block_until_ready(StepMetrics(*jnp.ones((4, per_call)), {}))
        logger.on_steps_end(range(first, first + per_call), metrics)
    logger.flush_metrics()
    assert [row["images_per_second"] for row in rows] == [16] * 5


@pytest.mark.parametrize(
    ("changes", "message", "is_mutable"),
    [
        ({"model": {"widths": [16]}}, "model.widths", False),
        ({"diffusion": {"schedule": "linear"}}, "diffusion.schedule cosine → linear", False),
        ({"seed": 1}, "seed 0 → 1", True),
        ({"train": {"lr": 0.5}}, "train.lr", True),
    ],
)
def test_resume_rejects_changed_settings(changes, message, is_mutable, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    before = snapshot_files(run)
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.train(make_tiny_config(**changes), run, allow_changes=not is_mutable)
    assert snapshot_files(run) == before
    if is_mutable:
        longer = override_config(make_tiny_config(**changes), {"train.steps": 11})
        ddpm.train(longer, run, allow_changes=True)
        assert ddpm.load_config(run / "config.toml") == longer


def test_resume_identifies_data_by_content(tmp_path):
    def train_model(directory):
        data = {"source": str(tmp_path / directory)}
        return ddpm.train(make_tiny_config(data=data, train={"steps": 1}), tmp_path / "run")

    (tmp_path / "a").mkdir()
    Image.fromarray(make_uint8_images(8, 8)).save(tmp_path / "a/1.png")
    first = train_model("a")
    os.rename(tmp_path / "a", tmp_path / "b")
    assert_identical(train_model("b"), first)
    Image.fromarray(make_uint8_images(8, 8)).save(tmp_path / "b/2.png")
    with pytest.raises(ddpm.UserError, match=r"dataset\.images 1 → 2"):
        train_model("b")


def test_overwrite_rejects_non_run_directory(tmp_path):
    (tmp_path / "config.toml").write_text("unrelated = true")
    with pytest.raises(ddpm.UserError, match="not a run"):
        ddpm.train(make_tiny_config(), tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["config.toml"]


def test_divergence_preserves_checkpoints(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(ddpm.UserError, match="diverged"):
        ddpm.train(make_tiny_config(train={"steps": 500, "lr": 1e9}), run, allow_changes=True)
    assert_identical(read_checkpoint(run), read_checkpoint(trained))


def test_fine_tuning_inherits_parent_model(tmp_path):
    parent = make_random_model(
        SHALLOW, schedule=ddpm.linear_schedule(60), prediction="v", variance="large"
    )
    ddpm.save(parent, tmp_path / "parent")
    settings = {"steps": 1, "lr": 1e-6, "init_from": str(tmp_path / "parent")}
    with pytest.raises(ddpm.UserError, match=r"model\.widths cannot be set"):
        ddpm.train(make_tiny_config(model={"widths": [16, 16]}, train=settings), tmp_path / "run")
    config = ddpm.load_config(
        write_config_file(tmp_path, model={"widths": [16, 16]}), train=settings
    )
    child = ddpm.train(config, tmp_path / "run")
    assert (child.schedule, child.prediction, child.variance) == (parent.schedule, "v", "large")
    np.testing.assert_allclose(
        child.params["conv_in"]["kernel"], parent.params["conv_in"]["kernel"], atol=1e-5
    )
    shutil.rmtree(tmp_path / "parent")
    assert_identical(ddpm.train(config, tmp_path / "run"), child)


AUDITED_TRAINING = """
import os, sys, ddpm_jax as ddpm

config, workdir = sys.argv[1:]
appended, renamed_directories = set(), set()

def record_event(event, arguments):
    if event == "open" and str(arguments[0]).startswith(workdir):
        appended.add(bool(arguments[2] & os.O_APPEND))
    elif event == "os.rename" and str(arguments[0]).startswith(workdir):
        renamed_directories.add(os.path.isdir(arguments[0]))

ddpm.start_jax()
sys.addaudithook(record_event)
ddpm.train(ddpm.load_config(config), workdir)
assert appended == renamed_directories == {False}
"""


def test_run_uses_only_object_store_operations(tmp_path):
    """An object store supports neither operation. An audit hook lasts as long as its process."""
    config = write_rows_config_file(tmp_path, train={"steps": 8})
    wait_for_exit(ForkedProcess(AUDITED_TRAINING, config, tmp_path / "run"))
