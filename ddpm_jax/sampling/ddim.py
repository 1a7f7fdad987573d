"""DDIM (Song, Meng and Ermon 2021) and DDIM inversion."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.forward import compute_posterior_variance
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import ClipRange, Prediction
from ddpm_jax.diffusion.rng import sample_normal_per_example
from ddpm_jax.diffusion.schedule import RespacedSchedule, get_next_timesteps
from ddpm_jax.errors import require
from ddpm_jax.sampling.step_rule import StepRule, static_field


class DDIM(StepRule):
    chain: RespacedSchedule
    eta: float = static_field()
    clip: ClipRange = static_field()

    def step(
        self, i: Array, prediction: Prediction, memory: None, keys: Array
    ) -> tuple[Array, None]:
        """Equation 12, with σ from equation 16."""
        prediction, at_t = prediction.clip_x0(self.clip), self.chain.at_step(i)
        sigma_squared = self.eta**2 * compute_posterior_variance(at_t)
        direction = jnp.sqrt(jnp.maximum(at_t.one_minus_alpha_bars_prev - sigma_squared, 0))
        x = jnp.sqrt(at_t.alpha_bars_prev) * prediction.x0 + direction * prediction.epsilon
        if self.eta:
            x += jnp.sqrt(sigma_squared) * sample_normal_per_example(keys, x.shape[1:])
        return x, None


def build_ddim(model: Model, times: np.ndarray, eta: float = 0.0, clip: bool = True) -> DDIM:
    require(0 <= eta <= 1, f"eta is {eta}, but must be in [0, 1].")
    return DDIM(times, model.schedule.respace(times), eta, model.clip if clip else None)


def build_inverse_ddim(model: Model, times: np.ndarray) -> DDIM:
    """Returns the DDIM steps in reverse order, from t = 0 to `times[0]`."""
    sources = np.maximum(get_next_timesteps(times), 0)[::-1].astype(times.dtype)
    return DDIM(sources, model.schedule.respace(sources, times[::-1]), eta=0.0, clip=None)
