"""Training objectives. Each is `loss(model, examples)`, and returns one value per example."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.forward import q_sample
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Prediction, compute_squared_error_gain
from ddpm_jax.diffusion.rng import make_example_keys, sample_normal_per_example, split_keys
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.diffusion.variational_bound import average_observed_values, compute_bound_term

HYBRID_WEIGHT = 0.001  # λ in Improved DDPM, eq. 16


class Examples(NamedTuple):
    """A noised batch: x_t = √ᾱ_t x_0 + √(1−ᾱ_t) noise.

    `t` has shape `[batch]`, and the other fields `[batch, *model.shape]`. A missing value of
    `x_0` is imputed, and is marked in `model.conditioning["missing"]`.
    """

    x_0: Array
    t: Array
    noise: Array
    x_t: Array


Loss = Callable[[Model, Examples], Array | tuple[Array, dict[str, Array]]]
"""Returns the losses, or `(losses, {name: values})`. Each array has shape `[batch]`."""


def sample_noisy_examples(schedule: Schedule, x_0: Array, t: Array, noise_keys: Array) -> Examples:
    """Samples ε ~ N(0, I) with one key per example, and noises `x_0` to timestep `t` (eq. 4)."""
    noise = sample_normal_per_example(noise_keys, x_0.shape[1:])
    return Examples(x_0, t, noise, q_sample(schedule, x_0, t, noise))


def squared_error(model: Model, examples: Examples, min_snr: float | None = None) -> Array:
    """Computes L_simple = ‖ε − ε_θ(x_t, t)‖² (Ho et al. 2020, eq. 14), the default training loss.

    A model that predicts x₀, v or μ is scored on that target instead.

    Args:
        model: The model, with its conditioning bound.
        examples: The noised batch.
        min_snr: If set, caps the weight of the error in x₀ at this value (Hang et al. 2023).

    Returns:
        The mean squared error of each example, of shape `[batch]`.
    """
    return _compute_squared_error(model, model.predict(examples.x_t, examples.t), examples, min_snr)


def simple_loss(model: Model, key: Array, x_0: Array, labels: Any = None) -> Array:
    """Estimates L_simple: samples t uniformly and ε ~ N(0, I), and averages `squared_error`.

    Args:
        model: The model.
        key: The PRNG key for t and ε.
        x_0: Clean examples, of shape `[batch, *model.shape]`. NaN marks a missing value.
        labels: For a class-conditional model, class names or indices of shape `[batch]`.

    Returns:
        The scalar loss.
    """
    check_data("x_0", x_0, model.shape)
    return _estimate_simple_loss(model.bare.bind(labels=labels), key, x_0)


@jax.jit
def _estimate_simple_loss(model: Model, key: Array, x_0: Array) -> Array:
    model, x_0 = model.bind_missing(x_0)
    t_keys, keys = split_keys(make_example_keys(key, jnp.arange(len(x_0))), 2)
    noise_keys, _ = split_keys(keys, 2)
    t = jax.vmap(lambda key: jax.random.randint(key, (), 0, model.schedule.T))(t_keys)
    return squared_error(model, sample_noisy_examples(model.schedule, x_0, t, noise_keys)).mean()


def bound_loss(model: Model, examples: Examples) -> Array:
    """Computes T · L_t, a one-term estimate of the variational bound (Ho et al. 2020, eq. 12).

    Args:
        model: The model, with its conditioning bound.
        examples: The noised batch.

    Returns:
        Bits per dimension, of shape `[batch]`.
    """
    prediction = model.predict(examples.x_t, examples.t)
    return model.schedule.T * compute_bound_term(model, prediction, examples.x_0, examples.t)


def hybrid_loss(model: Model, examples: Examples, min_snr: float | None = None) -> Array:
    """Computes L_simple + 0.001 · L_vlb (Nichol and Dhariwal 2021, eq. 16).

    The gradient of L_vlb trains only the variance.

    Args:
        model: The model, with its conditioning bound.
        examples: The noised batch.
        min_snr: See `squared_error`.

    Returns:
        The loss of each example, of shape `[batch]`.
    """
    prediction = model.predict(examples.x_t, examples.t)
    frozen_mean = replace(prediction, x0=jax.lax.stop_gradient(prediction.x0))
    bound = model.schedule.T * compute_bound_term(model, frozen_mean, examples.x_0, examples.t)
    return _compute_squared_error(model, prediction, examples, min_snr) + HYBRID_WEIGHT * bound


def _compute_squared_error(
    model: Model, prediction: Prediction, examples: Examples, min_snr: float | None
) -> Array:
    at_t, target = prediction.at_t, model.prediction
    ground_truth = Prediction(at_t, examples.x_t, examples.x_0, examples.noise)
    error = (getattr(prediction, target) - getattr(ground_truth, target)) ** 2
    if min_snr is not None:
        error *= jnp.minimum(at_t.snr, min_snr) / compute_squared_error_gain(target, at_t)
    return average_observed_values(model, error)
