"""Training with a custom network, data source, optimizer or loss."""

import tomllib
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    ROOT,
    assert_identical,
    assert_same_weights,
    make_normal_array,
    make_tiny_config,
    make_uint8_images,
)
from networks import POINTS, make_custom_model, make_muon_config
from processes import ForkedProcess, find_free_address, wait_for_exit

import ddpm_jax as ddpm
from ddpm_jax.storage.run_directory import RunDirectory

STYLES = ("linen", "nnx", "plain")


def compute_l1_loss(model, examples):
    return abs(model.predict(examples.x_t, examples.t).epsilon - examples.noise).mean(-1)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.one_device
def test_custom_network_end_to_end(style, tmp_path, key):
    model = make_custom_model(style)
    trained = ddpm.train(
        make_muon_config(1000, sample_every=1000, decay_steps=1000),
        tmp_path,
        model=model,
        data=POINTS,
    )
    x = ddpm.sample(ddpm.load(tmp_path, like=model), key, 500)
    np.testing.assert_allclose([x.mean(0), x.std(0)], [POINTS.mean(0), POINTS.std(0)], atol=0.07)
    assert_identical(ddpm.load(tmp_path, like=model), trained)
    assert_identical(model, make_custom_model(style))
    assert (tmp_path / "samples/step_0001000.png").exists()


@pytest.mark.parametrize("style", STYLES)
def test_custom_image_network_resumes_bit_identically(style, tmp_path):
    components = {
        "model": make_custom_model(style, (8, 8, 1)),
        "data": make_uint8_images(20, 8, 8, 1),
        "loss": compute_l1_loss,
    }
    for directory, steps in (("resumed", 2), ("resumed", 5), ("uninterrupted", 5)):
        ddpm.train(make_muon_config(steps), tmp_path / directory, **components)
    assert_identical(
        *(RunDirectory(tmp_path / name).read_checkpoint() for name in ("resumed", "uninterrupted"))
    )


def test_two_hosts_match_one_host(tmp_path):
    command = (ROOT / "tests/networks.py").read_text(), tmp_path, find_free_address()
    for host in [ForkedProcess(*command, process_id) for process_id in "01"]:
        wait_for_exit(host)
    for style in STYLES:
        single_host = ddpm.train(
            make_muon_config(6),
            tmp_path / "one" / style,
            model=make_custom_model(style),
            data=POINTS,
        )
        assert_same_weights(ddpm.load(tmp_path / style, like=single_host), single_host)


NOISY_ADAM = optax.chain(optax.adam(1e-2), optax.add_noise(1e-4, 0.5, key=0))


def train_with_optimizer(workdir, steps, optimizer, **changes):
    components = {"model": make_custom_model("plain"), "data": POINTS, "optimizer": optimizer}
    return ddpm.train(make_muon_config(steps, **changes), workdir, **components)


@pytest.fixture(scope="module")
def optimizer_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("optimizer")
    train_with_optimizer(workdir, 2, NOISY_ADAM)
    return workdir, train_with_optimizer(workdir, 4, NOISY_ADAM)


def test_custom_optimizer_ignores_config_settings(optimizer_run, tmp_path):
    actual = train_with_optimizer(tmp_path, 4, NOISY_ADAM, lr=9.0, grad_clip=1e-9)
    assert_identical(actual, optimizer_run[1])


def test_stored_config_omits_overridden_settings(optimizer_run):
    stored = tomllib.loads((optimizer_run[0] / "config.toml").read_text())
    assert stored["passed"] == ["model", "data", "optimizer"] and "lr" not in stored["train"]
    assert stored["model"] == {"augment": 0, "dtype": "auto"}  # They apply to any network.
    assert "diffusion" not in stored and stored["data"] == {"validation": "auto"}


def test_custom_optimizer_state_is_saved_by_index(optimizer_run):
    assert all(
        name.isdigit() for name in RunDirectory(optimizer_run[0]).read_checkpoint()["optimizer"]
    )


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [(optax.sgd(1e-2, 0.9), r"optimizer .* differ in shape"), (None, "optimizer=")],
)
def test_resume_rejects_different_optimizer(optimizer, message, optimizer_run):
    with pytest.raises(ddpm.UserError, match=message):
        train_with_optimizer(optimizer_run[0], 6, optimizer)


def test_custom_run_requires_matching_components(tmp_path, run_cli_expecting_error):
    model, run = make_custom_model("linen"), tmp_path / "run"
    ddpm.train(make_muon_config(1), run, model=model, data=POINTS)
    assert "like=" in run_cli_expecting_error("sample", run)
    assert "model=" in run_cli_expecting_error(
        "train", "--config", run / "config.toml", "--train.steps", 2
    )
    wider = jax.tree.map(lambda w: np.repeat(w, 2, -1) if w.shape[-1] > 2 else w, model.params)
    wider["params"]["Dense_1"]["kernel"] = np.zeros((64, 2), np.float32)
    for other, message in (
        (model.replace(params=wider), r"params/Dense_0/bias is \(64,\), but stored as \(32,\)"),
        (model.replace(schedule=ddpm.linear_schedule(50)), "other β"),
        (model.replace(prediction="x0"), "prediction is x0"),
    ):
        with pytest.raises(ddpm.UserError, match=message):
            ddpm.load(run, like=other)
        with pytest.raises(ddpm.UserError, match=message):
            ddpm.train(make_muon_config(2), run, model=other, data=POINTS, allow_changes=True)
    with pytest.raises(ddpm.UserError, match=r"dataset\.fingerprint"):
        ddpm.train(make_muon_config(2), run, model=model, data=POINTS + 1e-4)


def test_loss_receives_model_with_bound_conditioning(key):
    def apply_network(w, x_t, t, labels, dropout_keys):
        keep_mask = jax.vmap(partial(jax.random.bernoulli, p=0.25))(dropout_keys)
        return w * jnp.stack([labels == 2, keep_mask], -1) + 0 * x_t

    model = ddpm.Model(ddpm.linear_schedule(), 1.0, apply_network, (2,), classes=("a", "b"))
    batch = ddpm.Batch(make_normal_array(4000, 2), np.arange(4000) % 2)
    for column, probability in ((0, 0.3), (1, 0.25)):
        recipe = ddpm.Recipe(
            optax.sgd(0.1),
            lambda m, e, i=column: m(e.x_t, e.t)[:, i],
            label_dropout=0.3,
            accumulate=2,
        )
        state, metrics = jax.jit(recipe.step)(recipe.init(model), key, batch)
        assert metrics.loss == pytest.approx(probability, abs=0.025)
        assert state.model.params == pytest.approx(1 - 0.1 * metrics.loss)


@pytest.mark.one_device
def test_labels_are_matched_by_class_name(tmp_path, key):
    def apply_network(params, x_t, t, labels):
        return params[labels] + 0 * x_t

    model = ddpm.Model(
        ddpm.cosine_schedule(50),
        jnp.zeros((3, 2)),
        apply_network,
        (2,),
        "x0",
        classes=("up", "down"),
    )
    data = ddpm.load_dataset(np.float32([[1, 2], [-1, -2]]), labels=["up", "down"])
    trained = ddpm.train(
        make_tiny_config(train={"steps": 150, "checkpoint_every": 0, "milestone_every": 0}),
        tmp_path,
        model=model,
        data=data,
        optimizer=optax.adam(0.1),
    )
    x = ddpm.sample(trained, key, 2, labels=["down", "up"])
    np.testing.assert_allclose(x, [[-1, -2], [1, 2]], atol=0.1)


class BatchNormNetwork(nn.Module):
    @nn.compact
    def __call__(self, x_t, t):
        return nn.BatchNorm(use_running_average=False)(x_t)


def make_stateful_models():
    variables = BatchNormNetwork().init(jax.random.key(0), jnp.ones((1, 2)), 0)
    graph, weights, rest = nnx.split(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Param, ...)
    return {
        "batch_stats": (variables, BatchNormNetwork().apply),
        "BatchStat": (nnx.merge(graph, weights, rest), lambda norm, x, t: norm(x)),
        "needs state": (
            variables["params"],
            lambda p, x, t: BatchNormNetwork().apply({"params": p}, x, t),
        ),
        "rest of its batch": (weights, lambda p, x, t: nnx.merge(graph, p, rest, copy=True)(x)),
    }


@pytest.mark.parametrize(
    "message", ["batch_stats", "BatchStat", "needs state", "rest of its batch"]
)
def test_batch_norm_is_rejected(message, tmp_path):
    model = ddpm.Model(ddpm.cosine_schedule(50), *make_stateful_models()[message], (2,))
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.train(make_muon_config(1), tmp_path / "run", model=model, data=POINTS)
    assert not (tmp_path / "run").exists()


def test_scalar_loss_is_rejected(key):
    recipe = ddpm.Recipe(
        optax.sgd(0.1), lambda model, examples: compute_l1_loss(model, examples).mean()
    )
    with pytest.raises(ddpm.UserError, match="a value for each of the 8"):
        recipe.step(recipe.init(make_custom_model("plain")), key, ddpm.Batch(POINTS[:8]))


@pytest.mark.parametrize("create_optimizer", [ddpm.adam, ddpm.muon])
def test_custom_optimizer_overrides_learning_rate(create_optimizer, tmp_path):
    config = make_muon_config(2, log_every=1, choose_sampler=False)
    ddpm.train(
        config,
        tmp_path,
        model=make_custom_model("plain"),
        data=POINTS,
        optimizer=create_optimizer(0.125),
    )
    assert [row["lr"] for row in ddpm.read_metrics(tmp_path)] == [0.125, 0.125]
