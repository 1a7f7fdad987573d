"""Ancestral sampling: Algorithm 2 of the paper, over all T timesteps or a subsequence."""

from dataclasses import replace

import numpy as np
from jax import Array

from ddpm_jax.diffusion.config import Variance
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import ClipRange, Prediction
from ddpm_jax.diffusion.reverse import sample_previous_state
from ddpm_jax.diffusion.rng import sample_normal_per_example
from ddpm_jax.diffusion.schedule import RespacedSchedule, Schedule, get_next_timesteps
from ddpm_jax.sampling.step_rule import StepRule, static_field


class Ancestral(StepRule):
    chain: RespacedSchedule
    schedule: Schedule
    variance: Variance = static_field()
    clip: ClipRange = static_field()

    def step(
        self, i: Array, prediction: Prediction, memory: None, keys: Array
    ) -> tuple[Array, None]:
        prediction = replace(prediction.clip_x0(self.clip), at_t=self.chain.at_step(i))
        z = sample_normal_per_example(keys, prediction.x_t.shape[1:])
        return sample_previous_state(self.schedule, self.variance, prediction, z), None


def build_ancestral(model: Model, times: np.ndarray, clip: bool = True) -> Ancestral:
    """If `times` skips steps, β̃ replaces a variance that is valid only for single steps."""
    skips_steps = np.any(times - get_next_timesteps(times) != 1)
    variance = "small" if skips_steps and model.variance != "learned_range" else model.variance
    chain = model.schedule.respace(times)
    return Ancestral(times, chain, model.schedule, variance, model.clip if clip else None)
