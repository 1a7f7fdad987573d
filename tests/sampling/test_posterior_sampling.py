"""`steer=` and `inpaint`, against the exact posterior of a correlated Gaussian field."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_gaussian_model
from jax.tree_util import Partial

import ddpm_jax as ddpm
from ddpm_jax.diffusion.guidance import build_denoiser
from ddpm_jax.diffusion.normalization import Normalization

SCHEDULE, SIZE, SAMPLE_COUNT = ddpm.linear_schedule(), 6, 1500
POSITIONS = np.argwhere(np.ones((SIZE, SIZE)))
DISTANCES = np.linalg.norm(POSITIONS[:, None] - POSITIONS, axis=-1)
COVARIANCE = np.exp(-DISTANCES / 4)
BLUR = np.exp(-(DISTANCES**2) / 2) / np.exp(-(DISTANCES**2) / 2).sum(1, keepdims=True)


def predict_field(params, x_t, t):
    variances, basis = params
    alpha_bar = SCHEDULE.at(t, x_t).alpha_bars.reshape(-1, 1)
    gain = alpha_bar**0.5 * variances / (alpha_bar * variances + 1 - alpha_bar)
    return ((x_t.reshape(len(x_t), -1) @ basis * gain) @ basis.T).reshape(x_t.shape)


PARAMS = tuple(map(jnp.float32, np.linalg.eigh(COVARIANCE)))
MODEL = ddpm.Model(SCHEDULE, PARAMS, predict_field, (SIZE, SIZE, 1), "x0", units=Normalization())


def select_points(count):
    """Returns a square operator, so that all operators share one compiled program."""
    return np.diag(np.random.default_rng(count).permutation(SIZE**2) < count).astype(float)


def simulate_measurement(operator, noise):
    random = np.random.default_rng(0)
    x = random.multivariate_normal(np.zeros(SIZE**2), COVARIANCE)
    return operator @ x + noise * random.normal(size=len(operator))


def compute_posterior(operator, y, noise, covariance=COVARIANCE):
    innovation = operator @ covariance @ operator.T + noise**2 * np.eye(len(y))
    gain = covariance @ operator.T @ np.linalg.inv(innovation)
    return gain @ y, np.diag(covariance - gain @ operator @ covariance) ** 0.5


def compute_log_likelihood(operator, y, noise, x_0):
    return -((x_0.reshape(len(x_0), -1) @ operator.T - y) ** 2).sum(1) / (2 * noise**2)


def make_steer(*arguments):
    return Partial(compute_log_likelihood, *map(jnp.float32, arguments))


def assert_matches_moments(x, mean, std):
    assert np.abs((x.mean(0) - mean) / std).max() < 0.1
    np.testing.assert_allclose(x.std(0), std, rtol=0.1)


@pytest.mark.parametrize(
    ("operator", "noise", "sampler"),
    [
        (select_points(8), 0.05, "sde"),
        (select_points(20), 0.3, "sde"),
        (BLUR, 0.02, "sde"),
        (select_points(8), 0.05, "unipc"),
    ],
    ids=["8 points", "20 points", "blur", "unipc"],
)
def test_steer_matches_gaussian_posterior(operator, noise, sampler, key):
    y = simulate_measurement(operator, noise)
    steer = make_steer(operator, y, noise)
    x = ddpm.sample(MODEL, key, SAMPLE_COUNT, steer=steer, sampler=sampler, steps=32)
    assert_matches_moments(x.reshape(len(x), -1), *compute_posterior(operator, y, noise))


@pytest.mark.parametrize("sampler", ["ddim", "heun", "dpm++"])
def test_default_steps_of_deterministic_sampler_match_posterior(sampler, key):
    operator = select_points(8)
    y = simulate_measurement(operator, 0.05)
    # The sample is an affine function of x_T, so a basis gives its exact moments.
    x_T = np.eye(SIZE**2 + 1, SIZE**2, -1, np.float32).reshape(-1, *MODEL.shape)
    x = ddpm.sample(MODEL, key, x_T=x_T, steer=make_steer(operator, y, 0.05), sampler=sampler)
    x, (mean, std) = x.reshape(len(x), -1), compute_posterior(operator, y, 0.05)
    assert np.abs((x[0] - mean) / std).max() < 0.1
    np.testing.assert_allclose(np.linalg.norm(x[1:] - x[0], axis=0), std, rtol=0.06)


def test_steered_prediction_does_not_depend_on_batch(key):
    denoiser = build_denoiser(MODEL, steer=make_steer(BLUR, simulate_measurement(BLUR, 0.1), 0.1))
    x_t = jax.random.normal(key, (2, *MODEL.shape))
    predict = jax.jit(lambda x_t: denoiser(x_t, 300).x0)
    np.testing.assert_array_equal(predict(x_t)[0], predict(x_t.at[1].mul(100))[0])


def test_likelihood_without_curvature_does_not_overshoot():
    denoiser = build_denoiser(make_gaussian_model(), steer=lambda x: -100 * abs(x - 1).sum(1))
    x_0 = jax.jit(lambda x_t: denoiser(x_t, 999).x0)(jnp.zeros((1, 2)))
    np.testing.assert_allclose(x_0, 1, atol=0.3)  # The Newton step would end at 25.


def test_steer_with_wrong_output_shape_is_rejected(key):
    with pytest.raises(ddpm.UserError, match="one log-likelihood per example"):
        ddpm.sample(make_gaussian_model(), key, 3, steps=2, steer=lambda x: x.sum(0))


@pytest.mark.parametrize("noise", [None, 0.3])
def test_inpaint_matches_posterior_of_sparse_observations(noise, key):
    operator = select_points(8)
    y, is_observed = simulate_measurement(operator, noise or 0), operator.any(0)
    x_0 = np.float32(np.where(is_observed, y, np.nan)).reshape(1, *MODEL.shape)
    x = ddpm.inpaint(MODEL, key, x_0.repeat(SAMPLE_COUNT, 0), noise=noise, steps=32)
    mean, std = compute_posterior(operator, y, noise or 1e-3)
    is_random = ~is_observed | bool(noise)
    assert_matches_moments(x.reshape(len(x), -1)[:, is_random], mean[is_random], std[is_random])


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 2, 2, 1)])
def test_inpaint_keeps_known_values_of_any_rank(shape, key):
    mask = np.zeros(shape[:-1] or shape, bool)
    mask[0] = True
    x = np.asarray(
        ddpm.inpaint(
            make_gaussian_model(shape=shape), key, np.full((1, *shape), 9.0), mask, steps=4
        )
    )
    assert (x[0, 1:] == 9).all() and (abs(x[0, 0]) < 3).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to inpaint"),
        ({"mask": True, "noise": -1}, "at least 0"),
        ({"mask": True, "noise": 0.1, "repeats": 2}, "takes no noise"),
    ],
)
def test_inpaint_rejects_invalid_argument(options, message, key):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.inpaint(make_gaussian_model(), key, np.zeros((1, 2), np.float32), **options)
