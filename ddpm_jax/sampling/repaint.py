"""RePaint inpainting (Lugmayr et al. 2022): ancestral steps that reset the known pixels."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.diffusion.rng import sample_normal_per_example, split_keys
from ddpm_jax.diffusion.schedule import get_next_timesteps
from ddpm_jax.errors import require
from ddpm_jax.sampling.ancestral import Ancestral, build_ancestral
from ddpm_jax.sampling.step_rule import StepRule


class RePaint(StepRule):
    ancestral: Ancestral
    step_indices: Any
    """For each evaluation, the index of its step in `ancestral`."""
    signal_fraction: Any
    """For each evaluation, the α of the forward jump after it, or 1 if there is no jump."""
    x_0: Array
    mask: Array

    def step(
        self, i: Array, prediction: Prediction, memory: None, keys: Array
    ) -> tuple[Array, None]:
        step_keys, known_keys, jump_keys = split_keys(keys, 3)
        unknown, _ = self.ancestral.step(self.step_indices[i], prediction, None, step_keys)
        known = _add_noise(
            self.x_0, self.ancestral.chain.alpha_bars_prev[self.step_indices[i]], known_keys
        )
        return _add_noise(
            jnp.where(self.mask, unknown, known), self.signal_fraction[i], jump_keys
        ), None


def build_repaint(
    model: Model, times: np.ndarray, x_0: Array, mask: Array, jump: int, repeats: int
) -> RePaint:
    """Repeats each segment of `jump` steps `repeats` times, to match new pixels to known ones."""
    require(
        jump >= 1 and repeats >= 1,
        f"jump and repeats must be at least 1, got {jump} and {repeats}.",
    )
    segments = np.split(np.arange(len(times)), range(jump, len(times), jump))
    step_indices = np.concatenate([np.tile(segment, repeats) for segment in segments])
    next_times = get_next_timesteps(times)[step_indices]
    get_alpha_bars = model.schedule.interpolate_alpha_bars
    signal_fraction = get_alpha_bars(get_next_timesteps(times[step_indices])) / get_alpha_bars(
        next_times
    )
    return RePaint(
        times[step_indices],
        build_ancestral(model, times),
        step_indices,
        np.float32(signal_fraction),
        x_0,
        mask,
    )


def _add_noise(x: Array, signal_fraction: Array, keys: Array) -> Array:
    noise = sample_normal_per_example(keys, x.shape[1:])
    return jnp.sqrt(signal_fraction) * x + jnp.sqrt(1 - signal_fraction) * noise
