"""Argument checks for the pure functions, which run before `jit` replaces values by tracers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpm_jax.errors import require


def check_data(name: str, x: Any, shape: tuple[int | None, ...] | None = None) -> None:
    """Raises `UserError` unless `x` is a float batch with the rank and channels of `shape`."""
    require(
        jnp.issubdtype(jnp.result_type(x), jnp.floating),
        f"{name} is {jnp.result_type(x)}, but must be floats. `to_float` scales uint8 to [-1, 1].",
    )
    if shape is not None:
        # Only the last axis is fixed: a convolutional network takes images of any size.
        require(
            np.ndim(x) == len(shape) + 1 and (not shape or np.shape(x)[-1] == shape[-1]),
            f"{name} has shape {np.shape(x)}, but the model takes a batch of {shape}.",
        )


def check_range(name: str, values: Any, max_value: int) -> None:
    """Raises `UserError` if concrete `values` lie outside 0..max_value."""
    if values is None or not is_concrete(values):
        return
    values = np.asarray(values)
    outside = values[~((values >= 0) & (values <= max_value))]
    require(not outside.size, f"{name} = {outside.flat[:1].tolist()} is outside 0..{max_value}.")


def is_concrete(values: Any) -> bool:
    """Returns False for a tracer, or for an array with shards on another host."""
    if isinstance(values, jax.core.Tracer):
        return False
    return not isinstance(values, jax.Array) or values.is_fully_addressable
