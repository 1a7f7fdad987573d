"""Stochastic and EDM samplers, guidance and inversion, on Gaussian data."""

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import compute_relative_error, make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.sampling.registry import build_step_rule

LINEAR, COSINE = ddpm.linear_schedule(), ddpm.cosine_schedule()


@pytest.mark.parametrize("schedule", [LINEAR, COSINE])
@pytest.mark.parametrize("std", [0.2, 0.5])
def test_sde_preserves_std_better_than_ddpm(schedule, std, key, strict):
    model = make_gaussian_model(0.3, std, schedule, (64,))
    sde, ddpm_ = (ddpm.sample(model, key, 500, sampler=name, steps=25) for name in ("sde", "ddpm"))
    assert abs(sde.std() / std - 1) < 0.05 and abs(sde.mean() - 0.3) < 0.01
    assert ddpm_.std() / std < 0.92


def test_heun_matches_diffusers(key):
    model, x_T = make_gaussian_model(), make_normal_array(4, 2)
    scheduler = diffusers.HeunDiscreteScheduler(1000, 1e-4, 0.02, timestep_spacing="trailing")
    scheduler.set_timesteps(10)
    x = torch.tensor(x_T) * (1 + scheduler.sigmas[0] ** 2) ** 0.5
    for t in scheduler.timesteps:
        epsilon = model(scheduler.scale_model_input(x, t).numpy(), float(t))
        x = scheduler.step(torch.tensor(np.asarray(epsilon)), t, x).prev_sample
    grid = np.unique(scheduler.timesteps.numpy())[::-1]
    assert (
        compute_relative_error(
            ddpm.sample(model, key, x_T=x_T, sampler="heun", grid=grid), x.numpy()
        )
        < 1e-3
    )


@pytest.mark.parametrize("evaluation_count", [1, 2, 3, 24, 35])
def test_heun_steps_equal_network_evaluations(evaluation_count):
    assert (
        len(build_step_rule(make_gaussian_model(), "heun", evaluation_count, churn=5.0).times)
        == evaluation_count
    )


def test_churn_resamples_from_same_distribution(key):
    model, x_T = make_gaussian_model(shape=(64,)), make_normal_array(500, 64)
    x = ddpm.sample(model, key, x_T=x_T, sampler="heun", steps=255, churn=30.0)
    assert abs(x.std() / 0.5 - 1) < 0.02 and abs(np.corrcoef(x.ravel(), x_T.ravel())[0, 1]) < 0.1


def make_autoguided_model():
    """Returns a model of mean 0.3 whose guide parameters have mean 0.1."""
    weaker = GuideParams(make_gaussian_model(0.1).params)
    return make_gaussian_model(0.3).replace(
        weaker=weaker, defaults=SamplerDefaults("unipc", 30, 3.0)
    )


def test_autoguidance_extrapolates_from_guide_params(key):
    model, settings = make_autoguided_model(), {"sampler": "unipc", "steps": 30}
    expected = ddpm.sample(make_gaussian_model(0.1 + 3 * 0.2), key, 8, **settings)
    np.testing.assert_allclose(
        ddpm.sample(model, key, 8, autoguidance=3, **settings), expected, atol=1e-3
    )
    np.testing.assert_allclose(ddpm.sample(model, key, 8), expected, atol=1e-3)
    batches = np.concatenate(list(ddpm.sample_batches(model, key, 8, batch_size=4)))
    np.testing.assert_allclose(batches, expected, atol=1e-3)


def test_explicit_sampler_disables_default_autoguidance(key):
    model = make_autoguided_model()
    unguided = ddpm.sample(make_gaussian_model(0.3), key, 8, sampler="unipc", steps=30)
    np.testing.assert_array_equal(ddpm.sample(model, key, 8, sampler="unipc", steps=30), unguided)


def test_guide_params_are_not_pytree_leaves():
    model = make_autoguided_model()
    assert len(jax.tree.leaves(model)) == len(model.params)


def test_replacing_params_disables_default_autoguidance(key):
    model = make_autoguided_model()
    unguided = ddpm.sample(make_gaussian_model(0.3), key, 8, sampler="unipc", steps=30)
    np.testing.assert_array_equal(ddpm.sample(model.replace(params=model.params), key, 8), unguided)


def test_autoguidance_without_guide_params_raises(key):
    model = make_autoguided_model()
    with pytest.raises(ddpm.UserError, match="guide weights"):
        ddpm.sample(model.replace(params=model.params), key, 8, autoguidance=2)


@pytest.mark.parametrize("noise", [0.5, 0.05])
@pytest.mark.parametrize(
    "sampler", [{"sampler": "unipc", "steps": 40}, {"sampler": "sde", "steps": 100}]
)
def test_steer_samples_posterior_of_linear_measurement(noise, sampler, key):
    a, y, mean, std = np.float32([1, -2]), 1.0, 0.3, 0.5
    gain = std**2 * a / (std**2 * a @ a + noise**2)
    covariance = std**2 * (np.eye(2) - np.outer(gain, a))

    def compute_log_likelihood(x_0):
        return -((x_0 @ a - y) ** 2) / (2 * noise**2)

    x = ddpm.sample(
        make_gaussian_model(mean, std), key, 8000, steer=compute_log_likelihood, **sampler
    )
    np.testing.assert_allclose(x.mean(0), mean + gain * (y - mean * a.sum()), atol=0.02)
    np.testing.assert_allclose(np.cov(x.T), covariance, atol=0.015)
    np.testing.assert_allclose((x @ a).std(), np.sqrt(a @ covariance @ a), rtol=0.1)


def test_linear_log_likelihood_shifts_mean(key):
    x = ddpm.sample(
        make_gaussian_model(), key, 8000, sampler="unipc", steer=lambda x: 2 * jnp.sum(x, 1)
    )
    np.testing.assert_allclose([x.mean(), x.std()], [0.3 + 2 * 0.25, 0.5], atol=0.02)


@pytest.mark.parametrize("schedule", [LINEAR, COSINE])
def test_third_order_inversion_is_more_accurate_than_ddim(schedule, key):
    model, z = make_gaussian_model(schedule=schedule, prediction="v"), make_normal_array(64, 2)
    x_0, errors = 0.3 + 0.5 * z, {}
    for sampler in ("ddim", "unipc"):
        x_T = ddpm.invert(model, x_0, sampler=sampler, steps=20)
        errors[sampler] = compute_relative_error(
            ddpm.sample(model, key, x_T=x_T, sampler=sampler, steps=20), x_0
        )
    assert errors["unipc"] < 0.01 < errors["ddim"]
    assert compute_relative_error(x_T, z) < 0.01


def test_inverting_stochastic_sampler_raises():
    with pytest.raises(ddpm.UserError, match="can be inverted"):
        ddpm.invert(make_gaussian_model(), make_normal_array(1, 2), sampler="sde")


def test_super_resolution_sample_downscales_to_condition(key):
    exact = make_gaussian_model(0.0, 0.1, shape=(16, 16, 3))
    model = exact.replace(
        apply=lambda params, x_t, t, condition: exact.apply(params, x_t, t),
        condition=ConditionSpec((4, 4, 3), is_downscaled=True),
    )
    low_resolution = jax.image.resize(0.4 * make_normal_array(2, 2, 2, 3), (2, 4, 4, 3), "linear")
    x = ddpm.sample(model, key, 2, sampler="sde", condition=low_resolution)
    assert (
        compute_relative_error(jax.image.resize(x, low_resolution.shape, "cubic"), low_resolution)
        < 0.02
    )
