import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHALLOW, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.inference import solver_cache
from ddpm_jax.sampling.tuned.fit import count_tuning_evaluations
from ddpm_jax.sampling.tuned.regression import fit_step
from ddpm_jax.sampling.tuned.solver import get_band_indices


def make_mixture_model(schedule):
    """Returns the exact denoiser of pixels from an equal mixture of N(±0.5, 0.3²)."""

    def apply_network(params, x_t, t):
        at = schedule.at(t, x_t)
        a, variance = jnp.sqrt(at.alpha_bars), 0.09 * at.alpha_bars + at.one_minus_alpha_bars
        centre = 0.5 * jnp.tanh(0.5 * a * x_t / variance)
        return centre + 0.09 * a * (x_t - a * centre) / variance

    return ddpm.Model(schedule, None, apply_network, (8, 8, 3), "x0")


@pytest.mark.parametrize(
    ("schedule", "steps"), [(ddpm.linear_schedule(), 5), (ddpm.cosine_schedule(), 10)]
)
def test_tuned_solver_halves_error_on_unseen_noise(schedule, steps, key):
    model, x_T, counts = make_mixture_model(schedule), make_normal_array(16, 8, 8, 3), []
    solver = ddpm.tune_solver(model, key, steps, progress=counts.append)
    converged = ddpm.sample(model, key, x_T=x_T, sampler="unipc", steps=300)

    def compute_error(sampler):
        return (ddpm.sample(model, key, x_T=x_T, sampler=sampler, steps=steps) - converged).std()

    assert compute_error(solver) < min(map(compute_error, ["ddim", "dpm++", "unipc"])) / 2
    assert sum(counts) == count_tuning_evaluations(model, steps)


def test_regression_recovers_affine_map():
    terms, offset = (
        [make_normal_array(20, 8, 8, 3, seed=seed) for seed in (1, 2)],
        make_normal_array(8, 8, 3),
    )
    colour = get_band_indices((8, 8, 3)) % 2
    fit = fit_step(terms, 2 * terms[0] + (colour - 3) * terms[1] + offset)
    np.testing.assert_allclose(fit.weights[:, :4], [[2, 2, 2, 2], [-3, -2, -3, -2]], atol=1e-4)
    np.testing.assert_allclose(fit.offset, offset, atol=1e-4)


def test_solver_cache_refits_only_for_new_params_or_steps(monkeypatch):
    fits = []

    def record_fit(model, key, steps, **settings):
        fits.append(steps)
        return ddpm.tune_solver(model, key, steps, images=4)

    monkeypatch.setattr(solver_cache, "tune_solver", record_fit)
    model = make_random_model(SHALLOW, prediction="v")
    first, cached = (
        solver_cache.get_or_tune_solver(model, 2),
        solver_cache.get_or_tune_solver(model, 2),
    )
    np.testing.assert_array_equal(first.weights, cached.weights)
    solver_cache.get_or_tune_solver(model, 1)
    solver_cache.get_or_tune_solver(jax.tree.map(lambda weight: weight * 1.001, model), 2)
    assert fits == [2, 1, 2]
