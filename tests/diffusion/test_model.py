import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    SHALLOW,
    make_gaussian_model,
    make_normal_array,
    make_random_model,
    make_uint8_images,
)

import ddpm_jax as ddpm


def make_examples(model, t):
    x_0, noise = make_normal_array(len(t), 2), make_normal_array(len(t), 2, seed=1)
    return ddpm.Examples(
        x_0, np.array(t), noise, ddpm.q_sample(model.schedule, x_0, np.array(t), noise)
    )


@pytest.mark.parametrize("target", ["x0", "v", "mean"])
def test_prediction_types_are_equivalent(target, strict):
    x, t = make_normal_array(3, 2), np.array([5, 200, 500])
    expected, actual = (
        make_gaussian_model(prediction=name).predict(x, t) for name in ("epsilon", target)
    )
    for name in ("x0", "epsilon", "v", "mean"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-3)


def test_score_equals_log_density_gradient():
    model, x = make_gaussian_model(), make_normal_array(4, 2)
    a = model.schedule.exact_alpha_bars[300]
    expected = -(x - 0.3 * a**0.5) / (0.25 * a + 1 - a)
    np.testing.assert_allclose(model.predict(x, 300).score, expected, atol=1e-5)


def test_optimizer_updates_only_params(key):
    initial = model = make_gaussian_model()
    optimizer = optax.adamw(0.05, weight_decay=0.1)
    state = optimizer.init(model)
    for step in range(3):
        grads = jax.grad(ddpm.simple_loss)(
            model, jax.random.fold_in(key, step), make_normal_array(16, 2)
        )
        updates, state = optimizer.update(grads, state, model)
        model = optax.apply_updates(model, updates)
    assert model.params[0] != initial.params[0]
    np.testing.assert_array_equal(model.schedule.alpha_bars, ddpm.linear_schedule().alpha_bars)


def test_new_params_do_not_recompile(key, caplog):
    def call_model(model, key):
        x = make_normal_array(2, 8, 8, 1)
        return model(x, 3), ddpm.simple_loss(model, key, x), ddpm.sample(model, key, 2, steps=2)

    first, second, other_key = (
        make_random_model(SHALLOW),
        make_random_model(SHALLOW, seed=1),
        jax.random.key(1),
    )
    call_model(first, key)
    with jax.log_compiles():
        call_model(second, other_key)
        assert "Compiling" not in caplog.text
        second(make_normal_array(3, 8, 8, 1), 3)
        assert "Compiling" in caplog.text


def test_invalid_arguments_raise():
    model, x = make_gaussian_model(classes=("a", "b")), make_normal_array(1, 2)
    for arguments in (
        (x, 1000),
        (make_uint8_images(1, 2), 0),
        (make_normal_array(1, 3), 0),
        (x, 0, 3),
        (x[0], 0),
    ):
        with pytest.raises(ddpm.UserError):
            model(*arguments)


def test_invalid_traced_arguments_give_nan():
    model, x = make_gaussian_model(classes=("a", "b")), make_normal_array(1, 2)
    assert np.isnan(jax.jit(lambda t: model(x, t))(-1)).all()
    assert np.isnan(jax.jit(lambda label: model(x, 0, label))(3)).all()


def test_simple_loss_of_exact_denoiser_matches_closed_form(key):
    model = make_gaussian_model()
    signal = 0.25 * model.schedule.exact_alpha_bars
    expected = np.mean(signal / (signal + 1 - model.schedule.exact_alpha_bars))
    loss = ddpm.simple_loss(model, key, 0.3 + 0.5 * make_normal_array(100_000, 2))
    assert loss == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("target", ["epsilon", "x0", "v"])
def test_min_snr_caps_x0_error_weight(target, key):
    model, t = make_gaussian_model(prediction=target), np.array([10, 200, 800])
    x0_error = ddpm.squared_error(make_gaussian_model(prediction="x0"), make_examples(model, t))
    weighted = ddpm.squared_error(model, make_examples(model, t), min_snr=5)
    np.testing.assert_allclose(weighted, np.minimum(model.schedule.snr[t], 5) * x0_error, rtol=1e-3)


def test_bound_loss_matches_equation_12(key):
    model, t = make_gaussian_model(), np.array([10, 200, 800])
    beta, alpha_bar = model.schedule.exact_betas, model.schedule.exact_alpha_bars
    variance = beta[t] * (1 - alpha_bar[t - 1]) / (1 - alpha_bar[t])
    weight = beta[t] ** 2 / (2 * variance * (1 - beta[t]) * (1 - alpha_bar[t]))
    simple, bound = (
        loss(model, make_examples(model, t)) for loss in (ddpm.squared_error, ddpm.bound_loss)
    )
    np.testing.assert_allclose(bound, 1000 * weight * simple / np.log(2), rtol=1e-3)


def test_hybrid_loss_bound_term_trains_only_variance(key):
    def apply_network(params, x_t, t):
        return jnp.concatenate([params[0] * x_t, params[1] + 0 * x_t], -1)

    model = ddpm.Model(
        ddpm.linear_schedule(), jnp.array([0.5, 0.2]), apply_network, (2,), variance="learned_range"
    )

    def compute_gradient(loss):
        return jax.grad(lambda m: loss(m, make_examples(m, [1, 20, 800])).sum())(model).params

    hybrid = compute_gradient(ddpm.hybrid_loss)
    assert hybrid[0] == pytest.approx(float(compute_gradient(ddpm.squared_error)[0]), rel=1e-5)
    assert hybrid[1] == pytest.approx(0.001 * float(compute_gradient(ddpm.bound_loss)[1]), rel=1e-4)
