"""Conversions between ε, x₀, v, the flow, μ and the score. No other module converts them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ddpm_jax.diffusion.config import Target
from ddpm_jax.diffusion.forward import compute_posterior, compute_posterior_weights
from ddpm_jax.diffusion.schedule import Coefficients
from ddpm_jax.nn.array_types import Data, Time

ClipRange = tuple[float, float] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prediction:
    """A decomposition of x_t into signal and noise: x_t = √ᾱ_t x₀ + √(1−ᾱ_t) ε."""

    at_t: Coefficients
    x_t: Data
    x0: Data
    epsilon: Data
    variance_output: Array | None = None
    """The second half of the network's output, if it learns its variance."""

    @classmethod
    def of(cls, target: Target, value: Data, at_t: Coefficients, x_t: Data) -> "Prediction":
        """Returns the decomposition of `x_t` in which `target` equals `value`."""
        alpha, sigma = _compute_alpha_sigma(at_t)
        if target == "epsilon":
            return cls(at_t, x_t, (x_t - sigma * value) / alpha, value)
        if target == "v":
            return cls(at_t, x_t, alpha * x_t - sigma * value, sigma * x_t + alpha * value)
        if target == "flow":
            scale = alpha + sigma
            return cls(at_t, x_t, (x_t - sigma * value) / scale, (x_t + alpha * value) / scale)
        if target == "mean":
            weight_0, weight_t = compute_posterior_weights(at_t)
            value = (value - weight_t * x_t) / weight_0
        return cls(at_t, x_t, value, (x_t - alpha * value) / sigma)

    @property
    def v(self) -> Data:
        alpha, sigma = _compute_alpha_sigma(self.at_t)
        return alpha * self.epsilon - sigma * self.x0

    @property
    def flow(self) -> Data:
        """The velocity of rectified flow, whose state x_t / (α + σ) is (1 − τ) x₀ + τ ε."""
        return self.epsilon - self.x0

    @property
    def mean(self) -> Data:
        """μ_θ (eq. 11)."""
        return compute_posterior(self.at_t, self.x0, self.x_t).mean

    @property
    def score(self) -> Data:
        """∇ log q(x_t)."""
        return -self.epsilon / _compute_alpha_sigma(self.at_t)[1]

    def with_x0(self, x0: Data) -> "Prediction":
        """Returns the prediction with x̂₀ replaced and ε recomputed from it."""
        epsilon = Prediction.of("x0", x0, self.at_t, self.x_t).epsilon
        return replace(self, x0=x0, epsilon=epsilon)

    def clip_x0(self, bounds: ClipRange) -> "Prediction":
        return self if bounds is None else self.with_x0(jnp.clip(self.x0, *bounds))

    def extrapolate_from(self, other: "Prediction", weight: ArrayLike) -> "Prediction":
        """Returns other + weight · (self − other), which is the same in every parameterisation."""
        return replace(
            self,
            x0=other.x0 + weight * (self.x0 - other.x0),
            epsilon=other.epsilon + weight * (self.epsilon - other.epsilon),
        )


Denoiser = Callable[[Data, Time], Prediction]
"""Maps (x_t, t) to a `Prediction`."""


def compute_squared_error_gain(target: Target, at_t: Coefficients) -> Array:
    """Returns the ratio of squared error in `target` to that in x₀. For ε it is the SNR."""
    ones = jnp.ones_like(at_t.betas)
    unit_error = Prediction.of("x0", ones, at_t, x_t=0 * ones)
    return jnp.square(getattr(unit_error, target))


def _compute_alpha_sigma(at_t: Coefficients) -> tuple[Array, Array]:
    return jnp.sqrt(at_t.alpha_bars), jnp.sqrt(at_t.one_minus_alpha_bars)
