"""The variational bound on the negative log-likelihood (eq. 5), in bits per dimension."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.forward import (
    Gaussian,
    compute_posterior_variance,
    compute_posterior_weights,
    q_sample,
)
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.diffusion.reverse import p_transition
from ddpm_jax.diffusion.rng import fold_in_keys, make_example_keys, sample_normal_per_example
from ddpm_jax.errors import require


class Bound(NamedTuple):
    """Bits per dimension for each example: total = prior + decoder + terms.sum(1)."""

    total: Array
    prior: Array
    """L_T."""
    decoder: Array
    """L₀."""
    terms: Array
    """L₁ to L_{T−1}, of shape (batch, T−1)."""
    squared_error: Array
    """The mean squared error of x̂₀ at each t, of shape (batch, T)."""


def variational_bound(
    model: Model,
    key: Array,
    x_0: Array,
    steps: int | None = None,
    labels: ArrayLike | None = None,
    first: ArrayLike = 0,
    condition: Array | None = None,
    vector: Array | None = None,
) -> Bound:
    """Computes the variational bound (eq. 5), with x̂₀ clipped as in the paper's code.

    For pixels it bounds the negative log-likelihood of the 8-bit values. For other data it bounds
    the negative log-density of the scaled values.

    Args:
        model: The diffusion model. It must not be distilled.
        key: The PRNG key of the noise.
        x_0: The data on the model's scale, of shape (batch, *model.shape). NaN is left out.
        steps: The network evaluations per example; the other terms are interpolated. Defaults to T.
        labels: The class labels of a class-conditional model: one, or shape (batch,).
        first: The index of `x_0[0]` in the data set, so that batching changes no result.
        condition: The scaled condition of a conditional model: one, or a batch.
        vector: The scaled vector that accompanies a spatial condition.

    Returns:
        A `Bound` in bits per dimension, whose `total` has shape (batch,).
    """
    model.require_not_distilled("The bound")
    check_data("x_0", x_0, model.shape)
    steps = model.schedule.T if steps is None else steps
    return _compute_bound(
        model.bare.bind(labels=labels, condition=condition, vector=vector), key, x_0, steps, first
    )


@partial(jax.jit, static_argnames="steps")
def _compute_bound(model: Model, key: Array, x_0: Array, steps: int, first: ArrayLike) -> Bound:
    T, (model, x_0) = model.schedule.T, model.bind_missing(x_0)
    times = _select_timesteps(T, steps)
    keys = make_example_keys(key, first + jnp.arange(len(x_0)))

    def evaluate_timestep(t: Array) -> tuple[Array, Array]:
        x_t = q_sample(
            model.schedule, x_0, t, sample_normal_per_example(fold_in_keys(keys, t), x_0.shape[1:])
        )
        prediction = model.predict(x_t, t).clip_x0(model.clip)
        return compute_bound_term(model, prediction, x_0, t), average_observed_values(
            model, (prediction.x0 - x_0) ** 2
        )

    terms, squared_error = jax.lax.map(evaluate_timestep, jnp.asarray(times))
    terms, squared_error = (
        _interpolate_terms(times, terms, T),
        _interpolate_terms(times, squared_error, T),
    )
    prior = _compute_prior_term(model, x_0)
    return Bound(prior + terms.sum(1), prior, terms[:, 0], terms[:, 1:], squared_error)


def compute_bound_term(model: Model, prediction: Prediction, x_0: Array, t: Array) -> Array:
    """Returns each example's term at t in bits per dimension: L₀ at t = 0, else a KL term."""
    at_t = prediction.at_t
    p = p_transition(model.schedule, model.variance, prediction)
    # The means differ only through x₀. Subtracting them directly would cancel catastrophically.
    mean_difference = compute_posterior_weights(at_t)[0] * (prediction.x0 - x_0)
    q_variance = compute_posterior_variance(at_t)
    variance_ratio = jnp.where(q_variance > 0, q_variance / p.variance, 1)
    kl = _compute_gaussian_kl(mean_difference**2 / p.variance, variance_ratio)
    if model.units is None or model.units.pixels:
        decoder = decoder_log_likelihood(x_0, p)
    else:  # Continuous data has no bins, so use the density.
        decoder = norm.logpdf(x_0, p.mean, jnp.sqrt(p.variance))
    nats = jnp.where(t == 0, -average_observed_values(model, decoder), _average_kl(model, kl))
    return nats / math.log(2)


def decoder_log_likelihood(x_0: Array, p: Gaussian) -> Array:
    """Returns the log-mass of p in each pixel's bin of ±1/255, with open end bins (eq. 13)."""
    scale = jax.lax.rsqrt(p.variance)
    low, high = (x_0 - 1 / 255 - p.mean) * scale, (x_0 + 1 / 255 - p.mean) * scale
    # Mirrored into the lower tail, where log Φ keeps its precision.
    log_near, log_far = log_ndtr(jnp.minimum(high, -low)), log_ndtr(jnp.minimum(low, -high))
    inner = log_near + jnp.log(-jnp.expm1(jnp.minimum(log_far - log_near, -1e-12)))
    return jnp.where(x_0 < -0.999, log_ndtr(high), jnp.where(x_0 > 0.999, log_ndtr(-low), inner))


def mean_per_example(x: Array) -> Array:
    return x.reshape(len(x), -1).mean(1)


def average_observed_values(model: Model, x: Array) -> Array:
    """Returns each example's mean over the values that are not missing, or 0 if it has none."""
    is_missing = model.get_missing(x.shape)
    if is_missing is None:
        return mean_per_example(x)
    axes = tuple(range(1, x.ndim))
    return jnp.where(is_missing, 0, x).sum(axes) / jnp.maximum((~is_missing).sum(axes), 1)


def _average_kl(model: Model, kl: Array) -> Array:
    """Returns the KL divergence of each example, per observed value.

    At an imputed position, x_t carries information about the observed values, so its KL counts.
    """
    is_missing = model.get_missing(kl.shape)
    if is_missing is None or model.data_units.imputer is None:
        return average_observed_values(model, kl)
    axes = tuple(range(1, kl.ndim))
    return kl.sum(axes) / jnp.maximum((~is_missing).sum(axes), 1)


def _compute_gaussian_kl(scaled_squared_difference: Array, variance_ratio: Array) -> Array:
    """Returns KL(q ‖ p), given (μ_q − μ_p)²/σ_p² and σ_q²/σ_p²."""
    return (scaled_squared_difference + (variance_ratio - 1 - jnp.log(variance_ratio))) / 2


def _compute_prior_term(model: Model, x_0: Array) -> Array:
    """Returns L_T = KL(q(x_T | x₀) ‖ N(0, I))."""
    at_T = model.schedule.at(model.schedule.T - 1, x_0)
    kl = _compute_gaussian_kl(at_T.alpha_bars * x_0**2, at_T.one_minus_alpha_bars)
    return _average_kl(model, kl) / math.log(2)


def _select_timesteps(T: int, steps: int) -> np.ndarray:
    """Returns every early t, where the terms are large and vary fast, then geometric spacing.

    The last few timesteps are included too, since the cosine schedule's terms rise sharply there.
    """
    min_steps = min(T, 8)
    require(
        min_steps <= steps <= T,
        f"steps is {steps}, but the bound needs a value from {min_steps} to {T}.",
    )
    tail_count = steps // 20 + 1
    times = [0, 1]
    for remaining in range(steps - tail_count - 1, 0, -1):
        ratio = ((T - tail_count) / times[-1]) ** (1 / remaining)
        times.append(max(times[-1] + 1, round(times[-1] * ratio)))
    return np.unique([*times, *range(T - tail_count, T)])


def _interpolate_terms(times: np.ndarray, values: Array, T: int) -> Array:
    """Interpolates `values` from (times, batch) to (batch, T), linearly on log-log axes."""
    if len(times) == T:
        return values.T
    log_t, log_values = (
        np.log1p(np.arange(T, dtype=np.float32)),
        jnp.log(jnp.maximum(values, 1e-30)),
    )
    return jnp.exp(jax.vmap(jnp.interp, (None, None, 1))(log_t, log_t[times], log_values))
