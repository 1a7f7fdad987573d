"""The forward process q. Throughout, t is a scalar or one value per example."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.schedule import Coefficients, Schedule
from ddpm_jax.nn.array_types import Data, Time


class Gaussian(NamedTuple):
    mean: Data
    variance: Array


def q_step(schedule: Schedule, x_prev: Data, t: Time, noise: Data) -> Data:
    """Takes one forward step, x_t = √(1−β_t) x_{t−1} + √β_t ε (eq. 2).

    Args:
        schedule: The noise schedule.
        x_prev: x_{t−1}, of shape (batch, ...).
        t: The timestep in 0..T−1: a scalar, or shape (batch,).
        noise: Standard normal ε, of the shape of `x_prev`.

    Returns:
        x_t, of the shape of `x_prev`.
    """
    check_data("x_prev", x_prev)
    at_t = schedule.at(t, x_prev)
    return jnp.sqrt(at_t.alphas) * x_prev + jnp.sqrt(at_t.betas) * noise


@jax.jit
def q_chain(schedule: Schedule, key: Array, x_0: Data) -> Array:
    """Runs all T forward steps in sequence.

    Args:
        schedule: The noise schedule.
        key: The PRNG key of the noise.
        x_0: The data, of shape (batch, ...).

    Returns:
        Every x_t, of shape (T, batch, ...).
    """
    check_data("x_0", x_0)

    def take_step(x: Array, t: Array) -> tuple[Array, Array]:
        noise = jax.random.normal(jax.random.fold_in(key, t), x.shape, x.dtype)
        x = q_step(schedule, x, t, noise)
        return x, x

    return jax.lax.scan(take_step, x_0.astype(jnp.float32), jnp.arange(schedule.T))[1]


def q_sample(schedule: Schedule, x_0: Data, t: Time, noise: Data) -> Data:
    """Samples x_t in closed form, x_t = √ᾱ_t x₀ + √(1−ᾱ_t) ε (eq. 4).

    Args:
        schedule: The noise schedule.
        x_0: The data, of shape (batch, ...).
        t: The timestep in 0..T−1: a scalar, or shape (batch,).
        noise: Standard normal ε, of the shape of `x_0`.

    Returns:
        x_t, of the shape of `x_0`.
    """
    check_data("x_0", x_0)
    at_t = schedule.at(t, x_0)
    return jnp.sqrt(at_t.alpha_bars) * x_0 + jnp.sqrt(at_t.one_minus_alpha_bars) * noise


def q_posterior(schedule: Schedule, x_0: Data, x_t: Data, t: Time) -> Gaussian:
    """Computes the forward process posterior q(x_{t−1} | x_t, x₀) (eq. 6).

    Args:
        schedule: The noise schedule.
        x_0: The data, of shape (batch, ...).
        x_t: The noised data, of the same shape.
        t: The timestep in 0..T−1: a scalar, or shape (batch,).

    Returns:
        A `Gaussian` whose `mean` has the shape of `x_t`, and whose `variance` broadcasts to it.
    """
    check_data("x_0", x_0)
    check_data("x_t", x_t)
    return compute_posterior(schedule.at(t, x_t), x_0, x_t)


def compute_posterior(at_t: Coefficients, x_0: Data, x_t: Data) -> Gaussian:
    """Returns μ̃_t and β̃_t (eq. 7), given the schedule's coefficients at t."""
    weight_0, weight_t = compute_posterior_weights(at_t)
    return Gaussian(weight_0 * x_0 + weight_t * x_t, compute_posterior_variance(at_t))


def compute_posterior_weights(at_t: Coefficients) -> tuple[Array, Array]:
    """Returns the weights of x₀ and of x_t in μ̃_t."""
    return (
        jnp.sqrt(at_t.alpha_bars_prev) * at_t.betas / at_t.one_minus_alpha_bars,
        jnp.sqrt(at_t.alphas) * at_t.one_minus_alpha_bars_prev / at_t.one_minus_alpha_bars,
    )


def compute_posterior_variance(at_t: Coefficients | Schedule) -> Array:
    return at_t.betas * at_t.one_minus_alpha_bars_prev / at_t.one_minus_alpha_bars
