"""Inversion: from data to the initial noise that generates it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.legendre import leggauss

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.errors import require
from ddpm_jax.sampling.ddim import build_inverse_ddim
from ddpm_jax.sampling.loop import Progress, run_reverse_process
from ddpm_jax.sampling.multistep import compute_weighted_sum
from ddpm_jax.sampling.sample import build_sampler
from ddpm_jax.sampling.step_rule import StepRule

ORDER = 3


class InverseMultistep(StepRule):
    """Solves dx/dσ = ε for increasing σ, with x = x_t/√ᾱ_t, by Adams–Bashforth in log σ."""

    sigma: Any
    """σ at each evaluation, followed by the final σ."""
    weights: Any
    """For each evaluation, the weight of each ε, newest first."""

    def start(self, x_0: Array) -> tuple[Array, Any]:
        return x_0 / jnp.hypot(1.0, self.sigma[0]), (x_0, (0 * x_0,) * (ORDER - 1))

    def step(self, i: Array, prediction: Prediction, memory: Any, keys: Array) -> tuple[Array, Any]:
        x, previous_slopes = memory
        slopes = (prediction.epsilon, *previous_slopes)
        x += compute_weighted_sum(self.weights[i], slopes)
        return x / jnp.hypot(1.0, self.sigma[i + 1]), (x, slopes[:-1])


def invert(
    model: Model,
    x_0: Array,
    labels: Any = None,
    condition: Any = None,
    *,
    sampler: str = "ddim",
    progress: Progress | None = None,
    **settings: Any,
) -> Array:
    """Finds the x_T from which `sample`, with the same settings, approximately reproduces `x_0`.

    Args:
        model: The diffusion model.
        x_0: The data on the model's scale, of shape (batch, *model.shape).
        labels: As in `sample`.
        condition: As in `sample`.
        sampler: "ddim", "dpm++" or "unipc". The last two are far more accurate for equal `steps`.
        progress: Called with the number of steps finished since its last call.
        **settings: Other options of `sample`, such as `steps` and `guidance`.

    Returns:
        x_T, of the shape of `x_0`.
    """
    check_data("x_0", x_0, model.shape)
    require(
        sampler in ("ddim", "dpm++", "unipc") and not settings.get("eta"),
        f"Only ddim with eta = 0, dpm++ and unipc can be inverted, got sampler = {sampler!r} "
        f"and eta = {settings.get('eta') or 0}.",
    )
    denoiser, sampling_rule = build_sampler(model, labels, condition, sampler=sampler, **settings)
    if sampler == "ddim":
        inverse_rule: StepRule = build_inverse_ddim(model, sampling_rule.times)
        x_0 = jnp.sqrt(model.schedule.alpha_bars[0]) * x_0
    else:
        inverse_rule = build_inverse_multistep(model, sampling_rule.times)
    unused_keys = jax.random.split(jax.random.key(0), len(x_0))
    return run_reverse_process(denoiser, inverse_rule, unused_keys, x_0, progress=progress)[0]


def build_inverse_multistep(model: Model, times: np.ndarray) -> InverseMultistep:
    """Sampling returns x̂₀ at its last timestep. The first two evaluations invert that step."""
    evaluation_times = np.append(times[-1], times[:0:-1])
    sigma = model.schedule.timestep_to_sigma(np.append(evaluation_times, times[0]))
    weights = np.zeros((len(evaluation_times), ORDER), np.float32)
    for i in range(1, len(evaluation_times)):
        known_sigmas = sigma[i:0:-1][:ORDER]
        weights[i, : len(known_sigmas)] = _compute_quadrature_weights(
            known_sigmas, sigma[i], sigma[i + 1]
        )
    # x = x₀ + σε, first with the first evaluation's ε, then with the second's more accurate one.
    weights[0, 0] = sigma[0]
    weights[1:2, :2] += sigma[0], -sigma[0]
    return InverseMultistep(evaluation_times, np.float32(sigma), weights)


def _compute_quadrature_weights(known_sigmas: np.ndarray, low: float, high: float) -> np.ndarray:
    """Returns the weights of ε at `known_sigmas` in ∫ ε dσ, for ε polynomial in log σ."""
    nodes, node_weights = leggauss(16)
    half_width = np.log(high / low) / 2
    u = half_width * (nodes + 1)
    moments = half_width * (node_weights * low * np.exp(u)) @ np.vander(u, len(known_sigmas))
    return np.linalg.solve(np.vander(np.log(known_sigmas / low)).T, moments)
