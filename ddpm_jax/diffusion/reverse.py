"""The reverse process p_θ, one step at a time."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ddpm_jax.diffusion.config import Variance
from ddpm_jax.diffusion.forward import Gaussian, compute_posterior_variance
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.diffusion.schedule import Coefficients, Schedule
from ddpm_jax.nn.array_types import Data, Time


def p_step(model: Model, x_t: Data, t: Time, noise: Data, labels: ArrayLike | None = None) -> Data:
    """Takes one reverse step, x_{t−1} = μ_θ + σ_t z (line 4 of Algorithm 2).

    μ_θ is computed from x̂₀ after clipping it to `model.clip`.

    Args:
        model: The diffusion model.
        x_t: The current state, of shape (batch, *model.shape).
        t: The timestep in 0..T−1: a scalar, or shape (batch,).
        noise: Standard normal z, of the shape of `x_t`. Ignored at t = 0.
        labels: The class labels of a class-conditional model: one, or shape (batch,).

    Returns:
        x_{t−1}, of the shape of `x_t`.
    """
    prediction = model.predict(x_t, t, labels).clip_x0(model.clip)
    return sample_previous_state(model.schedule, model.variance, prediction, noise)


def sample_previous_state(
    schedule: Schedule, variance: Variance, prediction: Prediction, noise: Data
) -> Data:
    """Samples from p_θ(x_{t−1} | x_t). The final step adds no noise."""
    p = p_transition(schedule, variance, prediction)
    sigma = jnp.where(_is_final_step(prediction.at_t), 0, jnp.sqrt(p.variance))
    return p.mean + sigma * noise


def p_transition(schedule: Schedule, variance: Variance, prediction: Prediction) -> Gaussian:
    """Returns p_θ(x_{t−1} | x_t) = N(μ_θ, σ_t²) (eq. 1)."""
    at_t, output = prediction.at_t, prediction.variance_output
    # β̃ is 0 at t = 0, so the decoder uses β̃ at t = 1, as the paper's code does.
    decoder_variance = compute_posterior_variance(schedule)[1]
    small = jnp.where(_is_final_step(at_t), decoder_variance, compute_posterior_variance(at_t))
    if variance == "small":
        return Gaussian(prediction.mean, small)
    if variance == "large":
        return Gaussian(
            prediction.mean, jnp.where(_is_final_step(at_t), decoder_variance, at_t.betas)
        )
    assert output is not None
    if variance == "learned":
        return Gaussian(prediction.mean, jnp.exp(output))
    v = (output + 1) / 2  # Improved DDPM, eq. 15
    return Gaussian(prediction.mean, jnp.exp(v * jnp.log(at_t.betas) + (1 - v) * jnp.log(small)))


def _is_final_step(at_t: Coefficients) -> Array:
    return at_t.one_minus_alpha_bars_prev == 0
