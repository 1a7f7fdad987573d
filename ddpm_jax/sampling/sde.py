"""A second-order solver of the reverse SDE: SDE-DPM-Solver++ (Lu et al. 2022).

Its first-order part is the ancestral step, which treats x̂₀ as constant during a step and so omits
the variance of x₀ given x_t when steps are long. This solver extrapolates x̂₀.
"""

from typing import Any

import numpy as np
from jax import Array

from ddpm_jax.diffusion.forward import compute_posterior
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import ClipRange, Prediction
from ddpm_jax.diffusion.rng import sample_normal_per_example
from ddpm_jax.diffusion.schedule import RespacedSchedule
from ddpm_jax.sampling.step_rule import StepRule, static_field


class SDE(StepRule):
    """The solver state is the previous x̂₀."""

    chain: RespacedSchedule
    extrapolation_weights: Any
    """For each step, the multiple of the last change in x̂₀ that is added to x̂₀."""
    clip: ClipRange = static_field()

    def start(self, x_T: Array) -> tuple[Array, Array]:
        return x_T, 0 * x_T

    def step(
        self, i: Array, prediction: Prediction, memory: Array, keys: Array
    ) -> tuple[Array, Array]:
        x0 = prediction.clip_x0(self.clip).x0
        x0_midpoint = x0 + self.extrapolation_weights[i] * (x0 - memory)
        q = compute_posterior(self.chain.at_step(i), x0_midpoint, prediction.x_t)
        return q.mean + q.variance**0.5 * sample_normal_per_example(keys, x0.shape[1:]), x0


def build_sde(model: Model, times: np.ndarray, clip: bool = True) -> SDE:
    """Extrapolates x̂₀ to each step's midpoint in log-SNR, except in the first and last steps."""
    h = -np.diff(np.log(model.schedule.timestep_to_sigma(times)))
    extrapolation_weights = np.zeros(len(times), np.float32)
    extrapolation_weights[1:-1] = h[1:] / (2 * h[:-1])
    return SDE(
        times, model.schedule.respace(times), extrapolation_weights, model.clip if clip else None
    )
