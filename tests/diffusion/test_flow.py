"""Rectified flow (Liu et al. 2023) in its own variables: z = (1 − τ) x₀ + τ ε, τ in [0, 1]."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.training.step_rng import StepRandomness

SCHEDULE = ddpm.cosine_schedule()
SIGMAS = SCHEDULE.timestep_to_sigma(np.arange(SCHEDULE.T))
TAUS = np.float32(SIGMAS / (1 + SIGMAS))
MEAN, STD = 0.3, 0.5


def compute_exact_velocity(z, tau):
    """E[ε − x₀ | z] for Gaussian data."""
    residual = (z - (1 - tau) * MEAN) / ((1 - tau) ** 2 * STD**2 + tau**2)
    return (tau - (1 - tau) * STD**2) * residual - MEAN


def apply_flow_network(params, x_t, t):
    tau = jnp.asarray(TAUS)[t][:, None]
    return compute_exact_velocity(x_t * jnp.hypot(1 - tau, tau), tau)


MODEL = ddpm.Model(SCHEDULE, {}, apply_flow_network, (2,), "flow")


def test_loss_is_squared_error_of_velocity():
    (x_0, noise), t = make_normal_array(2, 4, 2), np.array([0, 300, 700, 999])
    tau = TAUS[t][:, None]
    velocity = compute_exact_velocity((1 - tau) * x_0 + tau * noise, tau)
    examples = ddpm.Examples(x_0, t, noise, ddpm.q_sample(SCHEDULE, x_0, t, noise))
    expected = np.square(velocity - (noise - x_0)).mean(1)
    np.testing.assert_allclose(ddpm.squared_error(MODEL, examples), expected, rtol=1e-4)


def test_ddim_is_euler_method_in_flow_time(key):
    x_T, times = make_normal_array(4, 2), np.array([990, 700, 400, 50])
    taus = [*TAUS[times], 0]
    z = x_T * np.hypot(1 - taus[0], taus[0])
    for tau, next_tau in itertools.pairwise(taus):
        z += (next_tau - tau) * compute_exact_velocity(z, tau)
    actual = ddpm.sample(MODEL, key, x_T=x_T, sampler="ddim", grid=times)
    np.testing.assert_allclose(actual, z, atol=1e-4)


@pytest.mark.parametrize("sampler", ["sde", "unipc"])
def test_flow_model_samples_equal_those_of_v_model(sampler, key):
    expected = ddpm.sample(
        make_gaussian_model(MEAN, STD, SCHEDULE, prediction="v"), key, 8, sampler=sampler
    )
    np.testing.assert_allclose(ddpm.sample(MODEL, key, 8, sampler=sampler), expected, atol=1e-3)


@jax.jit(static_argnums=0)
def draw_timesteps(timesteps):
    rng = StepRandomness.from_key(jax.random.key(0), 20_000, None)
    return timesteps.sample_timesteps(rng, SCHEDULE, None)[0]


def test_logit_normal_timesteps_have_standard_normal_logit():
    logits = scipy.special.logit(TAUS[draw_timesteps(ddpm.Timesteps("logit_normal"))])
    assert scipy.stats.kstest(logits, "norm").statistic < 0.002


def test_timesteps_follow_unnormalized_probabilities():
    weights = np.zeros(SCHEDULE.T)
    weights[[3, 500]] = 1, 3
    values, counts = np.unique_counts(draw_timesteps(ddpm.Timesteps(probabilities=weights)))
    assert values.tolist() == [3, 500]
    np.testing.assert_allclose(counts / counts.sum(), [0.25, 0.75], atol=0.01)


@pytest.mark.parametrize("probabilities", [[1, -1], [0, 0], [1, np.nan], [[1]], [0.5, 0.5]])
def test_invalid_probabilities_are_rejected(probabilities):
    with pytest.raises(ddpm.UserError, match="probabilities"):
        draw_timesteps(ddpm.Timesteps(probabilities=probabilities))
