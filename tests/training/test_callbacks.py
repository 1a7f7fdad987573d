"""Custom callbacks, and the metrics that a loss or an optimizer adds to the log."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_identical, make_normal_array
from networks import POINTS, make_custom_model, make_muon_config

import ddpm_jax as ddpm
from ddpm_jax.config.loading import override_config
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.callbacks.validation import _convert_scores
from ddpm_jax.training.optim.lr_logging import get_learning_rate

SCHEDULE = optax.linear_schedule(0.08, 0.0, 8)
BATCH = ddpm.Batch(make_normal_array(8, 2))


class Recorder(ddpm.Callback):
    def __init__(self, stop_step=None):
        self.rows, self.models, self.stop_step = [], {}, stop_step

    def on_log(self, step, metrics):
        self.rows.append(dict(metrics))
        metrics.clear()  # Must not affect metrics.jsonl.

    def on_validation(self, step, model):
        self.models[step] = model
        return {"score": jnp.float32(10 * step), "undefined": np.nan}

    def should_stop(self, step):
        return self.rows[-1]["step"] == self.stop_step


def compute_loss_with_metrics(model, examples):
    losses = ddpm.squared_error(model, examples)
    return losses, {"doubled": 2 * losses, "x_0": examples.x_0, "is_valid": examples.t >= 0}


def train_points(workdir, callbacks):
    settings = {"log_every": 2, "validate_every": 3, "steps_per_call": 2, "accumulate": 2}
    settings |= {"checkpoint_every": 0, "milestone_every": 0, "choose_sampler": False}
    config = override_config(make_muon_config(8, **settings), {"data.validation": "none"})
    components = {"optimizer": optax.adam(SCHEDULE), "loss": compute_loss_with_metrics}
    model = make_custom_model("plain")
    return ddpm.train(config, workdir, model=model, data=POINTS, callbacks=callbacks, **components)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recorder, workdir = Recorder(), tmp_path_factory.mktemp("callbacks")
    recorder.final_model = train_points(workdir, [recorder])
    recorder.stored_rows = ddpm.read_metrics(workdir)
    return recorder


def test_on_log_receives_stored_rows(run):
    assert [row["step"] for row in run.rows] == [2, 3, 4, 6, 8]
    assert run.rows == run.stored_rows


def test_on_validation_result_is_logged_without_validation_data(run):
    scores = {row["step"]: (row["score"], row["undefined"]) for row in run.rows if "score" in row}
    assert scores == {3: (30, None), 6: (60, None), 8: (80, None)}
    assert not any("validation_loss" in row for row in run.rows)


def test_on_validation_receives_ema_model(run):
    assert_identical(run.models[8].params, run.final_model.params)


def test_on_validation_model_outlives_later_steps(run):
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(run.models[3].params))


def test_loss_metrics_are_averaged_like_loss(run):
    for row in run.rows:
        assert (row["doubled"], row["is_valid"]) == pytest.approx((2 * row["loss"], 1), rel=1e-4)


def test_optax_schedule_is_logged(run):
    assert [row["lr"] for row in run.rows] == pytest.approx([0.07, 0.06, 0.05, 0.03, 0.01])


def test_stopped_run_resumes_bit_identically(run, tmp_path):
    stopped = train_points(tmp_path, [Recorder(stop_step=4)])
    assert RunDirectory(tmp_path).list_steps() == [4]
    assert_identical(stopped, ddpm.load(tmp_path, like=stopped))
    assert_identical(train_points(tmp_path, []).params, run.final_model.params)


@pytest.mark.parametrize("callbacks", [Recorder(), [Recorder], [print], None])
def test_invalid_callbacks_are_rejected_before_writing(callbacks, tmp_path):
    with pytest.raises(ddpm.UserError, match="`callbacks` must be a list"):
        train_points(tmp_path / "run", callbacks)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "dict of scalars"),
        ({"fid": np.ones(2)}, "'fid' is array"),
        ({"fid": "low"}, "'fid' is 'low'"),
        ({"loss": 1}, "name 'loss'"),
        ({"kid": 1}, "name 'kid'"),
    ],
)
def test_invalid_validation_result_is_rejected(result, message):
    with pytest.raises(ddpm.UserError, match=message):
        _convert_scores(result, "on_validation", used_names=["kid"])


def test_loss_metrics_are_averaged_across_pmap_devices(key):
    recipe = ddpm.Recipe(optax.sgd(0.1), compute_loss_with_metrics)
    state = recipe.init(make_custom_model("plain"))
    step = jax.pmap(lambda x: recipe.step(state, key, ddpm.Batch(x), "i")[1], "i")
    metrics = step(BATCH.images.reshape(min(4, jax.device_count()), -1, 2))
    np.testing.assert_allclose(metrics.extra["x_0"], BATCH.images.mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"mean": 1.0}, r"'mean' has shape \(\)"),
        ({"lr": np.ones(8)}, "name 'lr'"),
        (np.ones(8), "must return `losses` or"),
    ],
)
def test_invalid_loss_metrics_are_rejected(metrics, message, key):
    recipe = ddpm.Recipe(optax.sgd(0.1), lambda *batch: (ddpm.squared_error(*batch), metrics))
    with pytest.raises(ddpm.UserError, match=message):
        jax.eval_shape(recipe.step, recipe.init(make_custom_model("plain")), key, BATCH)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.chain(optax.clip_by_global_norm(1), optax.adamw(SCHEDULE)), 0.07),
        (optax.inject_hyperparams(optax.sgd)(SCHEDULE), 0.07),
        (optax.chain(optax.sgd(SCHEDULE), optax.scale_by_schedule(SCHEDULE)), np.nan),
        (optax.sgd(0.1), np.nan),
    ],
)
def test_learning_rate_is_reported_only_if_unambiguous(optimizer, expected):
    params = jnp.ones(2)
    state = optimizer.init(params)
    for _ in range(2):
        _, state = optimizer.update(params, state, params)
    np.testing.assert_allclose(get_learning_rate(optimizer, state), expected, rtol=1e-6)
