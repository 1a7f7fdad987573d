"""Runs a model at another spatial size, in overlapping tiles that are blended at every step.

The sampler receives one network output for the whole example, so tiles stay consistent
(MultiDiffusion, Bar-Tal et al. 2023).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.tile_layout import space_tiles
from ddpm_jax.errors import format_shape, require, require_count

MAX_TILE_SIZE = 2**20

Shape = tuple[int, ...]


def resize_model(model: Model, spatial_shape: Sequence[int], tile_size: int | None = None) -> Model:
    """Returns `model` for examples of `spatial_shape`, with its condition scaled in proportion.

    Args:
        model: A model at its training size.
        spatial_shape: The new `model.spatial_shape`.
        tile_size: The side of a tile, after decoding. None: the training size.

    Returns:
        A model whose network is applied tile by tile, if an example exceeds one tile.
    """
    require(
        None not in model.shape,
        f"model.shape is {model.shape}, but tiles need an image size. Pass --image-size.",
    )
    spatial_shape, tile_shape = tuple(map(int, spatial_shape)), model.spatial_shape
    if tile_size is not None:
        require_count("tile_size", tile_size, MAX_TILE_SIZE)
        require(spatial_shape, "tile_size has no effect on a model of vectors. Omit it.")
        factor = model.data_shape[0] // model.shape[0] if model.codec else 1
        tile_shape = (math.ceil(tile_size / factor),) * len(spatial_shape)
    if any(tile < size for tile, size in zip(tile_shape, spatial_shape, strict=True)):
        channels = model.shape[-1] * (1 + model.learns_variance)
        model = model.replace(apply=TiledApply(model.apply, tile_shape, channels))
    if spatial_shape == model.spatial_shape:
        return model
    spec = model.condition
    if spec and has_spatial_condition(model):
        size = scale_shape(spatial_shape, model.spatial_shape, spec.spatial_shape)
        spec = replace(spec, shape=(*size, spec.shape[-1]))
    return model.replace(shape=(*spatial_shape, model.shape[-1]), condition=spec)


def fit_model_to_inputs(model: Model, condition: Any, x_T: Any, tile_size: int | None) -> Model:
    """Returns `model` at the size of `x_T`, or else at the size that `condition` implies.

    A condition of the size of the model's samples implies no change: it is downscaled, if the
    model takes a smaller one.
    """
    size, is_resized = model.spatial_shape, False
    if model.condition and has_spatial_condition(model) and np.ndim(condition) > len(size):
        condition_size = np.shape(condition)[-len(size) - 1 : -1]
        is_resized = condition_size != model.condition.spatial_shape
        if x_T is None and condition_size != model.data_shape[:-1]:
            size = scale_shape(condition_size, model.condition.spatial_shape, size)
    if not is_resized and tile_size is None:
        return model
    return resize_model(model, size if x_T is None else np.shape(x_T)[1:-1], tile_size)


def has_spatial_condition(model: Model) -> bool:
    return bool(
        model.condition and len(model.condition.spatial_shape) == len(model.spatial_shape) > 0
    )


def get_alignment(shape: Sequence[int], other_shape: Sequence[int]) -> np.ndarray:
    """Returns, per axis, the shortest length in `shape` that is whole in `other_shape` too."""
    return np.asarray(shape // np.gcd(shape, other_shape))


def scale_shape(shape: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Shape:
    """Returns `shape` · `new` / `old`, which must be whole numbers."""
    alignment = get_alignment(old, new)
    require(
        not np.any(shape % alignment),
        f"The size {format_shape(shape)} must be a multiple of {format_shape(alignment)} for this "
        "model. Pad or crop the input.",
    )
    return tuple((np.multiply(shape, new) // old).tolist())


def get_pixel_budget() -> int:
    """Returns the number of spatial positions per network call, over all devices."""
    return (2**14 if jax.default_backend() == "cpu" else 2**18) * jax.device_count()


@dataclass(frozen=True)
class TiledApply:
    """Wraps `Model.apply`. The network's memory does not grow with the size of the example."""

    apply: Callable[..., Array]
    tile_shape: Shape
    out_channels: int

    def __call__(self, params: Any, x_t: Array, t: Array, **conditioning: Any) -> Array:
        batch_size, *size, _ = x_t.shape
        grids = [x.shape[1:-1] for x in (x_t, *conditioning.values()) if jnp.ndim(x) == x_t.ndim]
        alignment = np.lcm.reduce([get_alignment(size, grid) for grid in grids])
        tile_shape = np.minimum(-(-np.array(self.tile_shape) // alignment) * alignment, size)
        starts = np.array(list(itertools.product(*map(space_tiles, size, tile_shape, alignment))))
        max_chunk_size = max(get_pixel_budget() // (batch_size * tile_shape.prod()), 1)
        chunk_count = math.ceil(len(starts) / max_chunk_size)
        chunk_size = math.ceil(len(starts) / chunk_count)
        # The tiles that pad the last chunk have a weight of 0.
        indices = np.arange(chunk_count * chunk_size).reshape(chunk_count, chunk_size)
        chunks = starts[indices % len(starts)], (indices < len(starts)).astype(np.float32)
        window = _create_window(tile_shape)

        def cut_tiles(starts: Array, x: Any) -> Any:
            """Returns the `chunk_size` tiles of each example, or repeats a non-spatial input."""
            if jnp.ndim(x) != x_t.ndim:
                return jnp.repeat(x, chunk_size, 0) if jnp.shape(x)[:1] == (batch_size,) else x
            x = jnp.broadcast_to(x, (batch_size, *x.shape[1:]))
            scale = x.shape[1:-1] * alignment // size
            shape = (batch_size, *(tile_shape // alignment * scale).tolist(), x.shape[-1])
            tiles = jax.vmap(
                lambda start: jax.lax.dynamic_slice(x, (0, *start // alignment * scale, 0), shape),
                out_axes=1,
            )(starts)
            return tiles.reshape(-1, *shape[1:])

        def add_tile(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
            start, weight, output = tile
            # The last channel sums the weights.
            output = jnp.concatenate([output, jnp.ones_like(output[..., :1])], -1) * weight * window
            output += jax.lax.dynamic_slice(total, (0, *start, 0), output.shape)
            return jax.lax.dynamic_update_slice(total, output, (0, *start, 0)), None

        @functools.partial(jax.checkpoint, prevent_cse=False)  # For the gradient of `steer`.
        def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
            x, times, inputs = jax.tree.map(
                functools.partial(cut_tiles, chunk[0]), (x_t, t, conditioning)
            )
            outputs = self.apply(params, x, times, **inputs).astype(jnp.float32)
            outputs = outputs.reshape(batch_size, chunk_size, *outputs.shape[1:]).swapaxes(0, 1)
            return jax.lax.scan(add_tile, total, (*chunk, outputs))

        empty = jnp.zeros((batch_size, *size, self.out_channels + 1), jnp.float32)
        total, _ = jax.lax.scan(add_chunk, empty, chunks)
        return total[..., :-1] / total[..., -1:]


def _create_window(tile_shape: np.ndarray) -> np.ndarray:
    """Returns Hann weights [1, *tile_shape, 1], which are nearly 0 at a tile's borders."""
    profiles = [np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 2 for n in tile_shape]
    return np.asarray(functools.reduce(np.multiply.outer, profiles), np.float32)[None, ..., None]
