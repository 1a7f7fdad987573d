"""Converts between named pytree leaves and the NumPy arrays of a checkpoint."""

from typing import Any

import jax
import numpy as np

from ddpm_jax.errors import format_list, require
from ddpm_jax.runtime.devices import to_host


def serialize_leaves(leaves: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns host copies, with PRNG keys as key data and no empty arrays, as Orbax requires."""
    return {name: to_host(_unwrap_key(leaf)) for name, leaf in leaves.items() if np.size(leaf)}


def deserialize_leaves(
    stored: dict[str, np.ndarray], like: dict[str, Any], error_prefix: str
) -> dict[str, Any]:
    """Returns the stored array for each leaf of `like`. Raises if names or shapes differ."""
    shapes = {
        name: jax.eval_shape(_unwrap_key, leaf).shape if _is_key(leaf) else np.shape(leaf)
        for name, leaf in like.items()
    }
    shapes = {name: shape for name, shape in shapes.items() if 0 not in shape}
    errors = [f"{name} is not stored" for name in shapes if name not in stored]
    errors += [f"{name} is stored, but not expected" for name in stored if name not in shapes]
    errors += [
        f"{name} is {shape}, but stored as {stored[name].shape}"
        for name, shape in shapes.items()
        if name in stored and stored[name].shape != shape
    ]
    require(not errors, f"{error_prefix}: {format_list(errors)}.")

    def restore_leaf(name: str, leaf: Any) -> Any:
        if name not in stored:
            return np.zeros(leaf.shape, leaf.dtype)
        if _is_key(leaf):
            return jax.random.wrap_key_data(jax.numpy.asarray(stored[name]))
        return stored[name]

    return {name: restore_leaf(name, leaf) for name, leaf in like.items()}


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
