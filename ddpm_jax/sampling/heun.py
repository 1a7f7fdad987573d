"""Heun's method with churn: Algorithm 2 of EDM (Karras et al. 2022).

In its symbols, the state is x = x_t/√ᾱ_t, the noise level is σ, and the slope dx/dσ is ε.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import ClipRange, Prediction
from ddpm_jax.diffusion.rng import sample_normal_per_example
from ddpm_jax.diffusion.schedule import get_next_timesteps
from ddpm_jax.errors import require
from ddpm_jax.sampling.step_rule import StepRule, static_field

CHURN_SIGMA_RANGE = (0.05, 50)
"""S_tmin and S_tmax, with EDM's values for ImageNet."""


class Heun(StepRule):
    """Each network evaluation either takes an Euler step or corrects the previous one."""

    sigma: Any
    """σ at each evaluation, followed by 0."""
    step_size: Any
    """h = σ_next − σ̂ of the Euler step that each evaluation takes or corrects."""
    is_correction: Any
    churn_std: Any
    """√(σ̂² − σ²), the standard deviation of the noise added after each evaluation."""
    clip: ClipRange = static_field()

    def start(self, x_T: Array) -> tuple[Array, Array]:
        return x_T, 0 * x_T

    def step(
        self, i: Array, prediction: Prediction, memory: Array, keys: Array
    ) -> tuple[Array, Array]:
        x = prediction.x_t * jnp.hypot(1.0, self.sigma[i])
        d = prediction.clip_x0(self.clip).epsilon  # (x − D(x; σ)) / σ
        h, d_previous = self.step_size[i], memory
        # The Euler step from x̂, which gives x′ = x̂ + h d.
        x_euler = x + h * d
        # The second-order correction at x′, which gives x̂ + h (d_previous + d) / 2.
        x_corrected = x + h * ((d - d_previous) / 2)
        x = jnp.where(self.is_correction[i], x_corrected, x_euler)
        # Churn raises σ to the next step's σ̂ = (1 + γ) σ.
        x += self.churn_std[i] * sample_normal_per_example(keys, x.shape[1:])
        return x / jnp.hypot(1.0, self.sigma[i + 1]), d


def count_heun_timesteps(evaluation_count: int) -> int:
    """Returns the length of the time grid that takes `evaluation_count` network evaluations."""
    return evaluation_count // 2 + 1


def build_heun(
    model: Model,
    times: np.ndarray,
    evaluation_count: int | None = None,
    churn: float = 0.0,
    clip: bool = False,
) -> Heun:
    """Builds Heun's method, which evaluates the network twice per timestep except the last.

    An even `evaluation_count` omits the first step's correction. `churn` is S_churn, the total
    amount of noise that is added between steps.
    """
    require(0 <= churn < math.inf, f"churn is {churn}, but must be finite and at least 0.")
    schedule, gamma = model.schedule, min(churn / len(times), math.sqrt(2) - 1)
    skips_first_correction = evaluation_count == 2 * len(times) - 2
    rows, t_hat = [], times[0]
    for i, t_next in enumerate(get_next_timesteps(times)):
        sigma_hat, sigma_next = schedule.timestep_to_sigma([t_hat, t_next])
        steps = [(t_hat, sigma_next - sigma_hat, False)]
        if t_next >= 0 and not (skips_first_correction and i == 0):
            steps.append((t_next, sigma_next - sigma_hat, True))
        is_churned = gamma and CHURN_SIGMA_RANGE[0] <= sigma_next <= CHURN_SIGMA_RANGE[1]
        t_hat = schedule.sigma_to_timestep((1 + gamma) * sigma_next) if is_churned else t_next
        added_std = np.sqrt(max(schedule.timestep_to_sigma(t_hat) ** 2 - sigma_next**2, 0))
        rows += [(*step, 0) for step in steps[:-1]] + [(*steps[-1], added_std)]
    t, step_size, is_correction, churn_std = np.array(rows, np.float32).T
    sigma = np.float32(schedule.timestep_to_sigma([*t, -1]))
    return Heun(t, sigma, step_size, is_correction > 0, churn_std, model.clip if clip else None)
