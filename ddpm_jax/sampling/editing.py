"""Editing: img2img, interpolation and inpainting, in the space that `model.from_data` maps to."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from ddpm_jax.diffusion.argument_checks import check_data, is_concrete
from ddpm_jax.diffusion.forward import q_sample
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require
from ddpm_jax.sampling.repaint import build_repaint
from ddpm_jax.sampling.sample import sample, sample_frames, sample_initial_noise
from ddpm_jax.sampling.time_grids import time_grid

DEFAULT_SIGMA = 0.7
REPAINT_JUMP, REPAINT_REPEATS = 10, 5
MIN_NOISE = 0.01
"""The std that posterior sampling assumes for exact values, so that their precision is finite."""


def get_default_timestep(model: Model) -> int:
    """Returns the t at which σ = 0.7, which preserves outlines and destroys details."""
    return int(model.schedule.sigma_to_timestep(DEFAULT_SIGMA))


def denoise(model: Model, key: Array, x_t: Array, t: float, **options: Any) -> Array:
    """Runs the reverse process from `x_t` to the data.

    Args:
        model: The diffusion model.
        key: The PRNG key.
        x_t: The noised data, of shape (batch, *model.shape).
        t: The timestep of `x_t`.
        **options: Options of `sample`.

    Returns:
        Samples of the shape of `x_t`.
    """
    return sample(model, key, x_T=x_t, start=t, **options)


def redraw(model: Model, key: Array, x_0: Array, t: float | None = None, **options: Any) -> Array:
    """Noises `x_0` to t and denoises it (img2img, or SDEdit).

    Args:
        model: The diffusion model.
        key: The PRNG key.
        x_0: The data on the model's scale, of shape (batch, *model.shape).
        t: The timestep. A larger t preserves less of `x_0`. Defaults to the t at which σ = 0.7.
        **options: Options of `sample`.

    Returns:
        Samples of the shape of `x_0`.
    """
    t = get_default_timestep(model) if t is None else t
    x_0 = _fill_missing_values(model, x_0)
    noise, _ = sample_initial_noise(key, np.arange(len(x_0)), x_0.shape[1:])
    return denoise(model, key, q_sample(model.schedule, x_0, t, noise), t, **options)


def interpolate(
    model: Model,
    key: Array,
    x_0: Array,
    x_0_other: Array,
    t: float | None = None,
    lambdas: npt.ArrayLike | None = None,
    **options: Any,
) -> Array:
    """Noises two examples to t, and denoises (1−λ) x_t + λ x′_t for each λ (section 4.4).

    Both get the same noise, so that the mixture has the noise level that the network expects.

    Args:
        model: The diffusion model.
        key: The PRNG key.
        x_0: The example at λ = 0, of shape `model.shape`.
        x_0_other: The example at λ = 1, of the same shape.
        t: The timestep. Defaults to the t at which σ = 0.7.
        lambdas: The values of λ. Defaults to 9 evenly spaced values from 0 to 1.
        **options: Options of `sample`.

    Returns:
        Samples of shape (len(lambdas), *model.shape).
    """
    t = get_default_timestep(model) if t is None else t
    require(
        x_0.shape == x_0_other.shape,
        f"x_0 and x_0_other must have equal shapes, got {x_0.shape} and {x_0_other.shape}.",
    )
    noise, _ = sample_initial_noise(key, np.arange(1), x_0.shape)
    sources = (_fill_missing_values(model, x[None]) for x in (x_0, x_0_other))
    x_t, x_t_other = (q_sample(model.schedule, x, t, noise) for x in sources)
    lambdas = jnp.linspace(0, 1, 9) if lambdas is None else jnp.asarray(lambdas, jnp.float32)
    require(
        not is_concrete(lambdas) or np.isfinite(lambdas).all(),
        f"lambdas must be finite, got {lambdas}.",
    )
    lambdas = lambdas.reshape(-1, *(1,) * x_0.ndim)
    return denoise(model, key, (1 - lambdas) * x_t + lambdas * x_t_other, t, **options)


def shared_latents(
    model: Model, key: Array, splits: int = 4, num: int = 4, steps: int | None = None
) -> tuple[Array, Array, Array]:
    """Branches one reverse chain at several timesteps, and samples from each (section 4.3).

    Args:
        model: The diffusion model.
        key: The PRNG key.
        splits: The number of timesteps at which the chain branches.
        num: The number of samples per branch point.
        steps: The maximum number of ancestral steps per chain. Defaults to every timestep.

    Returns:
        The timesteps, of shape (splits,); their x_t, of shape (splits, *model.shape); and the
        samples, of shape (splits, num, *model.shape).
    """
    chain_key, *keys = jax.random.split(key, splits + 1)
    grid = None if steps is None else "uniform"
    frames = sample_frames(
        model, chain_key, 1, frames=splits + 1, sampler="ddpm", steps=steps, grid=grid
    )
    times, x_t = frames.times[:-1], frames.x_t[:-1, 0]
    samples = [
        denoise(
            model, key, jnp.stack([x] * num), t, sampler="ddpm", steps=min(steps or t + 1, t + 1)
        )
        for key, x, t in zip(keys, x_t, times.tolist(), strict=False)
    ]
    return times, x_t, jnp.stack(samples)


def inpaint(
    model: Model,
    key: Array,
    x_0: Array,
    mask: ArrayLike | None = None,
    *,
    noise: ArrayLike | None = None,
    steps: int = 100,
    jump: int | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Array:
    """Regenerates `x_0` where `mask` is true or `x_0` is NaN, given its other values.

    Pixels use RePaint, in `steps * repeats` evaluations. Other data and noisy observations use
    posterior sampling, as `steer=` does, which stays calibrated with sparse observations.

    Args:
        model: The diffusion model.
        key: The PRNG key.
        x_0: The result of `model.from_data`, of shape (batch, *model.shape).
        mask: Booleans with the data's spatial shape, such as (height, width), or of any shape that
            broadcasts to a batch of the data. For a latent model it is in pixels.
        noise: The std of the errors in the known values, on the model's scale. It broadcasts to
            `x_0`. None: they are exact, and are returned unchanged.
        steps: The number of timesteps, capped at T.
        jump: RePaint's steps in each resampled segment. Defaults to 10.
        repeats: How many times RePaint samples each segment. Defaults to 5. Setting it or `jump`
            selects RePaint for any data.
        **options: Options of `sample`.

    Returns:
        Samples of the shape of `x_0`.
    """
    check_data("x_0", x_0, model.shape)
    require(
        mask is not None or not is_concrete(x_0) or np.isnan(x_0).any(),
        "There is nothing to inpaint. Pass a mask, or set the unknown values to NaN.",
    )
    is_unknown = jnp.isnan(x_0) | (False if mask is None else _encode_mask(model, mask, x_0.shape))
    x_0, steps = jnp.where(is_unknown, 0, x_0), min(steps, model.schedule.T)
    x_T, _ = sample_initial_noise(key, np.arange(len(x_0)), x_0.shape[1:])
    if uses_repaint(model, noise, jump, repeats):
        times = time_grid(model.schedule, steps, "quadratic")
        jump = REPAINT_JUMP if jump is None else jump
        repeats = REPAINT_REPEATS if repeats is None else repeats
        rule = build_repaint(model, times, x_0, is_unknown, jump, repeats)
        return sample(model, key, x_T=x_T, sampler=rule, **options)

    model.require_not_distilled("Inpainting")
    require(
        "steer" not in options,
        "`steer` cannot be combined with `inpaint`. Add the known values' log-likelihood to "
        "`steer`, and call `sample`.",
    )
    std = jnp.maximum(_check_noise(0.0 if noise is None else noise, x_0.shape), MIN_NOISE)
    steer = Partial(_compute_log_likelihood, x_0, jnp.where(is_unknown, 0, std**-2))
    options.setdefault("sampler", "sde")
    x = sample(model, key, x_T=x_T, steps=steps, steer=steer, **options)
    return jnp.where(is_unknown, x, x_0) if noise is None else x


def uses_repaint(model: Model, noise: Any, jump: int | None, repeats: int | None) -> bool:
    """Returns whether `inpaint` uses RePaint with these arguments, or else posterior sampling."""
    if jump is None and repeats is None:
        return noise is None and model.pixel_range is not None
    require(noise is None, "jump and repeats select RePaint, which takes no noise. Omit one.")
    return True


def _encode_mask(model: Model, mask: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Returns a mask for an x_0 of `shape`. A latent is masked if any pixel near it is."""
    data_shape = (shape[0], *model.replace(shape=shape[1:]).data_shape)
    mask = jnp.asarray(mask, bool)
    mask = mask[..., None] if mask.shape == data_shape[1:-1] else mask
    require(
        _is_broadcastable(mask.shape, data_shape),
        f"mask of shape {mask.shape} does not broadcast to the data's shape {data_shape}.",
    )
    mask = jnp.broadcast_to(mask, data_shape)
    if data_shape == shape:
        return mask
    coverage = mask.any(-1, keepdims=True).astype(jnp.float32)
    return jax.image.resize(coverage, (*shape[:-1], 1), "linear") > 0


def _check_noise(noise: ArrayLike, shape: tuple[int, ...]) -> Array:
    noise = jnp.asarray(noise, jnp.float32)
    require(
        _is_broadcastable(noise.shape, shape),
        f"noise of shape {noise.shape} does not broadcast to x_0 of shape {shape}.",
    )
    if is_concrete(noise):
        require(np.all(noise >= 0), f"noise must be at least 0, got {np.min(noise)}.")
    return jnp.broadcast_to(noise, shape)


def _is_broadcastable(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in sizes)


def _compute_log_likelihood(observed: Array, precision: Array, x_0: Array) -> Array:
    return -jnp.sum(precision * (x_0 - observed) ** 2, range(1, x_0.ndim)) / 2


def _fill_missing_values(model: Model, x_0: Array) -> Array:
    """Replaces NaN in a batch by the values that training uses."""
    if model.units and model.units.has_missing_values:
        return model.units.impute_values(x_0, jnp.isnan(x_0))
    require(
        not is_concrete(x_0) or not np.isnan(x_0).any(),
        "x_0 has NaN, but the model was trained with no missing values. Use inpaint.",
    )
    return x_0
