import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    SHALLOW,
    TINY,
    TWO_LEVELS,
    assert_identical,
    assert_same_weights,
    make_gaussian_model,
    make_normal_array,
    make_random_model,
    make_tiny_config,
    make_uint8_images,
)
from jax.sharding import Mesh

import ddpm_jax as ddpm
from ddpm_jax.runtime import devices
from ddpm_jax.training.optim.loss_scale import LossScale
from ddpm_jax.training.optim.lr_schedules import build_warmup_decay_schedule
from ddpm_jax.training.optim.optimizers import compute_global_norm
from ddpm_jax.training.setup.builders import build_optimizer, build_recipe
from ddpm_jax.training.sharding import infer_state_shardings, jit_train_step
from ddpm_jax.training.step_rng import StepRandomness
from ddpm_jax.training.timestep_sampling import LossHistory

BATCH = ddpm.Batch(make_uint8_images(8, 8, 8, 1), np.arange(8, dtype=np.int32) % 2)
CONFIG = make_tiny_config(loss={"timesteps": "stratified"})


def make_initial_state(config=CONFIG, remat=False):
    unet = dataclasses.replace(TINY, dropout=0.1)
    return ddpm.init_state(config, make_random_model(unet, classes=("a", "b"), remat=remat))


def run_two_steps(config, count, remat=False):
    mesh = Mesh(np.array(jax.devices()[:count]), ("batch",))
    state = make_initial_state(config, remat)
    shardings = infer_state_shardings(state, mesh)
    step, state = (
        jit_train_step(build_recipe(config, state.model), shardings),
        devices.put_on_devices(state, shardings),
    )
    for _ in range(2):
        state, metrics = step(state, jax.random.key(0), BATCH, None)
    return state, metrics


@pytest.fixture(scope="module")
def single_device_result():
    return run_two_steps(CONFIG, 1)


def test_steps_change_weights(single_device_result):
    with pytest.raises(AssertionError):
        assert_same_weights(single_device_result[0].model, make_initial_state().model)


def test_compiled_step_donates_state(key):
    recipe = ddpm.Recipe(optax.sgd(0.1))
    state = recipe.init(make_gaussian_model())
    shardings = infer_state_shardings(state, devices.create_mesh())
    state = devices.put_on_devices(state, shardings)
    jit_train_step(recipe, shardings)(state, key, ddpm.Batch(make_normal_array(8, 2)), None)
    assert state.step.is_deleted()


def assert_same_update(actual, expected):
    assert_same_weights(actual[0], expected[0])
    np.testing.assert_allclose(*map(jax.tree.leaves, (actual[1], expected[1])), rtol=1e-4)


def test_four_devices_match_one_device(single_device_result):
    assert_same_update(run_two_steps(CONFIG, 4), single_device_result)


@pytest.mark.gpu
def test_accumulation_with_remat_matches_full_batch(single_device_result):
    config = make_tiny_config(loss={"timesteps": "stratified"}, train={"accumulate": 2})
    assert_same_update(run_two_steps(config, 2, remat=True), single_device_result)


def test_pmap_matches_one_device(single_device_result, key):
    step = jax.pmap(partial(ddpm.train_step, CONFIG, axis_name="i"), "i", in_axes=(0, None, 0))
    count = min(4, jax.device_count())
    state = jax.tree.map(lambda leaf: np.stack([leaf] * count), make_initial_state())
    batch = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), BATCH)
    for _ in range(2):
        state, metrics = step(state, key, batch)
    assert_same_update(
        jax.tree.map(lambda leaf: np.asarray(leaf)[-1], (state, metrics)), single_device_result
    )


@pytest.mark.gpu
def test_non_finite_gradient_only_increments_counters(key):
    step, state = (
        jax.jit(partial(ddpm.train_step, CONFIG)),
        ddpm.init_state(CONFIG, make_gaussian_model()),
    )
    before, _ = step(state, key, ddpm.Batch(make_normal_array(8, 2)))
    after, metrics = step(before, key, ddpm.Batch(np.full((8, 2), np.nan, np.float32)))
    assert (after.step, metrics.skipped) == (2, 1)
    assert_identical(after._replace(step=0, skipped=0), before._replace(step=0, skipped=0))


@pytest.mark.parametrize("flip", [False, True])
def test_flip_probability_is_one_half(flip, key):
    images = np.tile(np.uint8([0, 255])[None, None, :, None], (400, 1, 1, 1))
    unflipped = ddpm.to_float(images)
    model = ddpm.Model(ddpm.linear_schedule(), 1.0, lambda w, x, t: w * unflipped, (1, 2, 1), "x0")
    config = make_tiny_config(data={"flip": flip}, model={"dropout": 0})
    _, metrics = ddpm.train_step(config, ddpm.init_state(config, model), key, ddpm.Batch(images))
    assert metrics.loss / 4 == pytest.approx(0.5 * flip, abs=0.08)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_programs_lower_to_bfloat16_convolutions_on_accelerators(platform, key):
    model = make_random_model(TWO_LEVELS, (16, 16, 3), dtype="bfloat16")
    config = make_tiny_config(train={"optimizer": "muon"})
    step = jit_train_step(
        build_recipe(config, model),
        infer_state_shardings(ddpm.init_state(config, model), devices.create_mesh()),
    )
    batch = ddpm.Batch(make_uint8_images(8, 16, 16, 3))
    sampler = jax.jit(lambda model, key: ddpm.sample(model, key, 4))
    for traced in (
        step.trace(ddpm.init_state(config, model), key, batch, None),
        sampler.trace(model, key),
    ):
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        convolutions = [line for line in lines if "stablehlo.convolution" in line]
        assert convolutions and all("bf16" in line for line in convolutions)
        assert not any("callback" in line for line in lines)


def test_global_norm_matches_optax():
    shapes = [(), (1,), (5,), (5,), (3, 3, 2, 5), (3, 3, 2, 5), (2, 5)]
    tree = [make_normal_array(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert compute_global_norm(tree) == pytest.approx(optax.tree.norm(tree))


def test_learning_rate_follows_warmup_decay_schedule():
    rates = build_warmup_decay_schedule(1, 10, 110)(jnp.array([0, 9, 60, 110, 5000]))
    np.testing.assert_allclose(rates, [0.1, 1, 0.525, 0.05, 0.05], rtol=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_zero_gradient_without_momentum_only_decays_kernels(optimizer):
    settings = {"optimizer": optimizer, "momentum": 0, "weight_decay": 0.25, "lr": 1}
    update = build_optimizer(make_tiny_config(train=settings).train)
    params = {"hidden": {"kernel": jnp.asarray(make_normal_array(3, 4)), "bias": jnp.ones(4)}}
    grads = {
        "hidden": {"kernel": jnp.asarray(make_normal_array(3, 4, seed=1)), "bias": jnp.zeros(4)}
    }
    _, state = update.update(grads, update.init(params), params)
    change = update.update(jax.tree.map(jnp.zeros_like, params), state, params)[0]["hidden"]
    np.testing.assert_allclose(change["kernel"], -0.25 * params["hidden"]["kernel"], rtol=1e-5)
    np.testing.assert_array_equal(change["bias"], 0)


@pytest.mark.parametrize(("prediction", "fraction"), [("v", 0.8), ("epsilon", 0)])
def test_low_noise_share_applies_only_to_v_prediction(prediction, fraction, key):
    config = ddpm.load_config("fashion_mnist")  # Its low_noise_share is 0.8.
    model = make_gaussian_model(0.0, 0.2, ddpm.cosine_schedule(50), (8,), prediction)
    batch = ddpm.Batch(0.2 * make_normal_array(20_000, 8))
    _, metrics = jax.jit(partial(ddpm.train_step, config))(
        ddpm.init_state(config, model), key, batch
    )

    signal = np.asarray(model.schedule.alpha_bars)
    epsilon_variance = signal * 0.04 / (signal * 0.04 + 1 - signal)  # Var(ε | x_t), at each t.
    target_variance = epsilon_variance / signal if prediction == "v" else epsilon_variance
    expected = (
        fraction * np.average(target_variance, weights=-np.log(1 - signal))
        + (1 - fraction) * target_variance.mean()
    )
    assert metrics.loss == pytest.approx(expected, rel=0.03)


def test_importance_sampling_is_unbiased_with_probabilities_proportional_to_loss():
    losses, u = jnp.array([8.0, 1.0, 1.0, 2.0]), (jnp.arange(12_000) + 0.5) / 12_000
    history = LossHistory.create(4).add_losses(5 * losses**2, jnp.full(4, 5.0))
    np.testing.assert_allclose(history.compute_probabilities(), 0.25)
    history = history.add_losses(5 * losses**2, jnp.full(4, 5.0))
    t, weights = ddpm.Timesteps("importance").sample_timesteps(
        StepRandomness.from_key(jax.random.key(0), len(u), None)._replace(t=u),
        ddpm.cosine_schedule(4),
        history,
    )
    np.testing.assert_allclose(np.bincount(t) / len(t), losses / 12, atol=1e-3)
    assert jnp.mean(weights * losses[t]) == pytest.approx(3, rel=1e-3)


@pytest.mark.parametrize(
    ("prediction", "variance", "loss"),
    [
        ("epsilon", "small", {"objective": "simple"}),
        ("epsilon", "large", {"objective": "bound", "timesteps": "importance"}),
        ("epsilon", "learned", {"objective": "bound"}),
        ("mean", "small", {"objective": "simple"}),
        ("mean", "large", {"objective": "bound"}),
        ("mean", "learned", {"objective": "bound"}),
        ("x0", "small", {"min_snr": 5}),
        ("v", "learned_range", {"objective": "hybrid"}),
    ],
)
def test_objective_recovers_data_mean(prediction, variance, loss, key):
    config = make_tiny_config(diffusion={"variance": variance}, loss=loss, model={"dropout": 0})
    exact = make_gaussian_model(0.0, 0.2, ddpm.cosine_schedule(50), prediction=prediction)

    def apply_network(params, x_t, t):
        output = exact.apply((params, 0.2), x_t, t)
        return jnp.concatenate([output, 0 * output - 2], -1) if "learned" in variance else output

    model = exact.replace(params=jnp.float32(0), apply=apply_network, variance=variance)
    batch = ddpm.Batch(0.3 + 0.2 * make_normal_array(256, 2))
    state, _ = jax.lax.scan(
        lambda state, _: ddpm.train_step(config, state, key, batch),
        ddpm.init_state(config, model),
        length=300,
    )
    assert state.skipped == 0
    assert state.ema == pytest.approx(0.3, abs=0.05)


def test_stratified_t_is_random_permutation_of_strata():
    sample_t = jax.vmap(lambda key: StepRandomness.from_key(key, 16, None).stratify_t(shuffle=True))
    u = np.asarray(sample_t(jax.random.split(jax.random.key(0), 2000)))
    assert np.all(np.sort(np.floor(16 * u)) == np.arange(16))
    np.testing.assert_allclose(u.mean(0), 0.5, atol=0.03)
    assert np.corrcoef(u[:, 0], u[:, 1])[0, 1] == pytest.approx(-1 / 15, abs=0.07)


def test_model_dropout_overrides_config_in_training(key):
    config = make_tiny_config(model={"dropout": 0})
    models = [make_random_model(dataclasses.replace(SHALLOW, dropout=rate)) for rate in (0, 0.5)]
    loss = jax.jit(lambda state: ddpm.train_step(config, state, key, BATCH)[1].loss)
    plain, dropped = (loss(ddpm.init_state(config, model)) for model in models)
    assert abs(plain - dropped) > 1e-3
    np.testing.assert_array_equal(*(model(ddpm.to_float(BATCH.images), 5) for model in models))


@pytest.mark.parametrize(("step", "decay"), [(0, 0.1), (20, 0.7), (10_000, 0.9)])
def test_ema_decay_warms_up_to_configured_value(step, decay, key):
    config = make_tiny_config(train={"ema_decay": 0.9, "lr": 1})
    before = ddpm.init_state(config, make_gaussian_model())._replace(step=jnp.int32(step))
    after, metrics = ddpm.train_step(config, before, key, ddpm.Batch(make_normal_array(8, 2)))
    params_change, ema_change = (
        tree[0] - before.ema[0] for tree in (after.model.params, after.ema)
    )
    assert ema_change / params_change == pytest.approx(1 - decay, rel=1e-3)
    assert abs(params_change) == pytest.approx(float(metrics.lr), rel=1e-3)
    assert metrics.lr == pytest.approx({0: 0.5, 20: 1 - 0.95 * 18 / 998}.get(step, 0.05))


def test_label_dropout_matches_configured_probability(key):
    def apply_network(w, x_t, t, labels):
        return w * (labels == 2)[:, None] + 0 * x_t

    model = ddpm.Model(ddpm.linear_schedule(), 1.0, apply_network, (2,), "x0", classes=("a", "b"))
    config, batch = (
        make_tiny_config(loss={"label_dropout": 0.4}),
        ddpm.Batch(0 * make_normal_array(4000, 2), np.arange(4000) % 2),
    )
    _, metrics = ddpm.train_step(config, ddpm.init_state(config, model), key, batch)
    assert metrics.loss == pytest.approx(0.4, abs=0.025)


@pytest.mark.parametrize(
    ("variance", "objective"), [("learned", "bound"), ("learned_range", "hybrid")]
)
def test_learned_variance_converges_to_reverse_step_variance(variance, objective, key):
    """For data of unit variance, every x_t has unit variance and the reverse variance is β."""
    schedule = ddpm.schedule_from_betas([0.3] * 14)
    exact = make_gaussian_model(0.0, 1.0, schedule, (64,))

    def apply_network(params, x_t, t):
        return jnp.concatenate([exact(x_t, t), params[t][:, None] + 0 * x_t], -1)

    model = exact.replace(params=jnp.zeros(14), apply=apply_network, variance=variance)
    config = make_tiny_config(loss={"objective": objective}, train={"lr": 0.05, "decay_steps": 300})

    def take_step(state, data):
        return ddpm.train_step(config, state, key, ddpm.Batch(data))

    state, _ = jax.lax.scan(
        take_step, ddpm.init_state(config, model), make_normal_array(300, 128, 64)
    )
    x_t, t = make_normal_array(3, 64), np.array([1, 2, 3])
    sigma = ddpm.p_step(state.model, x_t, t, 0 * x_t + 1) - ddpm.p_step(
        state.model, x_t, t, 0 * x_t
    )
    np.testing.assert_allclose(sigma**2, 0.3, rtol=0.04)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_built_in_optimizer_matches_optax(name):
    params = {"hidden": {"kernel": make_normal_array(6, 4), "bias": make_normal_array(4)}}
    kernels = {"hidden": {"kernel": True, "bias": False}}
    reference = {
        "adam": optax.adamw(0.1, 0.8, weight_decay=0.2, mask=kernels),
        "muon": optax.contrib.muon(0.1, beta=0.8, weight_decay=0.2, consistent_rms=0.2),
    }[name]

    def compute_last_update(optimizer):
        state = optimizer.init(params)
        for seed in range(3):
            grads = jax.tree.map(
                lambda w, n=seed: 3**n * make_normal_array(*w.shape, seed=n + 1) / 9, params
            )
            updates, state = optimizer.update(grads, state, params)
        return updates

    chex.assert_trees_all_close(
        compute_last_update(getattr(ddpm, name)(0.1, 0.8, 0.2, grad_clip=1.5)),
        compute_last_update(optax.chain(optax.clip_by_global_norm(1.5), reference)),
        atol=1e-5,
    )


@pytest.mark.gpu
def test_loss_scale_keeps_float16_gradients_in_range(key):
    def compute_small_loss(model, examples):
        return 1e-6 * ddpm.squared_error(model, examples)

    def compute_gradient(dtype, factor=None):
        model = make_random_model(dataclasses.replace(TINY, middle_attention=True), dtype=dtype)
        recipe = dataclasses.replace(
            build_recipe(make_tiny_config(), model), loss=compute_small_loss
        )
        state = recipe.init(model)
        if factor:
            state = state._replace(loss_scale=state.loss_scale._replace(factor=jnp.float32(factor)))

        def run_step(state):  # Omitting the new weights shortens compilation.
            state, metrics = recipe.step(state, key, BATCH)
            return metrics.grad_norm, state.skipped, state.loss_scale

        return jax.device_get(steps.setdefault(dtype, jax.jit(run_step))(state))

    steps = {}
    exact = compute_gradient("float32")[0]
    assert compute_gradient("float16", 2**24)[0] == pytest.approx(exact, rel=0.01)
    assert compute_gradient("float16", 1)[0] != pytest.approx(exact, rel=0.2)
    _, skipped, scale = compute_gradient("float16", 2**60)
    assert skipped == 1 and scale.factor == 2**24


def test_loss_scale_follows_overflow_history():
    finite = jnp.arange(402) != 1
    _, factors = jax.lax.scan(
        lambda s, is_finite: (s.adjust_factor(is_finite), s.adjust_factor(is_finite).factor),
        LossScale.create(),
        finite,
    )
    np.testing.assert_array_equal(
        factors[np.array([0, 1, 200, 201, 401])], [4096, 2048, 2048, 4096, 8192]
    )


def test_stratified_t_is_independent_of_batch_order(key):
    model = make_gaussian_model(classes=("a", "b"))
    recipe = dataclasses.replace(
        build_recipe(CONFIG, model), loss=lambda m, e: e.t * (e.x_0[:, 0] > 0) / 500
    )
    labels = np.arange(2000) // 1000
    _, metrics = recipe.step(
        recipe.init(model), key, ddpm.Batch(np.float32([labels] * 2).T, labels)
    )
    assert metrics.loss == pytest.approx(0.5, abs=0.03)
