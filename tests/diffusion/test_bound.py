import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array
from scipy.stats import norm

import ddpm_jax as ddpm
from ddpm_jax.diffusion.forward import Gaussian
from ddpm_jax.diffusion.variational_bound import decoder_log_likelihood

STD = 0.2
DATA = ddpm.to_float(ddpm.to_uint8(STD * make_normal_array(4, 2000)))


@pytest.mark.parametrize("variance", ["small", "large"])
@pytest.mark.optimized
def test_terms_match_closed_forms_on_gaussian_data(variance, key):
    model = make_gaussian_model(0, STD, shape=(2000,), variance=variance)
    beta, a = model.schedule.exact_betas[1:], model.schedule.exact_alpha_bars
    small = beta * (1 - a[:-1]) / (1 - a[1:])
    sigma2 = small if variance == "small" else beta
    x0_error = STD**2 * (1 - a) / (a * STD**2 + 1 - a)
    squared_mean_difference = a[:-1] * (beta / (1 - a[1:])) ** 2 * x0_error[1:]
    terms = (
        (np.log(sigma2 / small) + (small + squared_mean_difference) / sigma2 - 1) / 2 / np.log(2)
    )
    prior = (a[-1] * STD**2 - a[-1] - np.log1p(-a[-1])) / 2 / np.log(2)
    decoder_error = np.sqrt(x0_error[0]) * make_normal_array(100_000)
    mass = np.diff(
        norm.cdf([decoder_error - 1 / 255, decoder_error + 1 / 255], scale=small[0] ** 0.5), axis=0
    )

    bound = ddpm.variational_bound(model, key, DATA)
    np.testing.assert_allclose(bound.terms.mean(0), terms, rtol=0.08, atol=1e-7)
    np.testing.assert_allclose(bound.squared_error.mean(0), x0_error, rtol=0.08)
    assert bound.prior.mean() == pytest.approx(prior, rel=0.1, abs=2e-8)
    assert bound.decoder.mean() == pytest.approx(-np.log2(mass).mean(), rel=0.02)
    np.testing.assert_allclose(bound.total, bound.prior + bound.decoder + bound.terms.sum(1), 1e-5)
    entropy = np.log2(STD * 127.5 * np.sqrt(2 * np.pi * np.e))
    assert entropy < bound.total.mean() < entropy + 1


@pytest.mark.parametrize("schedule", [ddpm.linear_schedule(), ddpm.cosine_schedule()])
@pytest.mark.optimized
def test_sixty_evaluations_approximate_exact_bound(schedule, key):
    model = make_gaussian_model(0, STD, schedule, (2000,), clip=(-1, 1))
    exact, estimate = (ddpm.variational_bound(model, key, DATA, steps) for steps in (None, 60))
    assert estimate.terms.shape == (4, 999)
    assert estimate.total.mean() == pytest.approx(float(exact.total.mean()), abs=0.03)


def test_bound_is_independent_of_batch_offset(key):
    model = make_gaussian_model(0, STD, shape=(2000,))
    full_batch = ddpm.variational_bound(model, key, DATA, 20).total
    second_half = ddpm.variational_bound(model, key, DATA[2:], 20, first=2).total
    np.testing.assert_allclose(second_half, full_batch[2:], rtol=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0, 0.01), (0.99, 0.05), (-3, 0.01), (0.2, 3)])
def test_decoder_probabilities_sum_to_one(mean, std):
    levels = ddpm.to_float(np.arange(256, dtype=np.uint8))
    log_mass = decoder_log_likelihood(levels, Gaussian(np.float32(mean), np.float32(std**2)))
    assert np.isfinite(log_mass).all()
    assert np.exp(log_mass).sum() == pytest.approx(1, abs=1e-3)
