"""Masks of missing values: their stored form, and the imputation of the values."""

import base64
import math
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class MissingMask:
    """The positions that are missing in every training example, such as land in an ocean field."""

    shape: tuple[int, ...]
    bits: str
    """One bit per value, compressed with zlib and encoded as base64."""

    @classmethod
    def from_array(cls, is_missing: np.ndarray) -> "MissingMask":
        compressed = zlib.compress(np.packbits(is_missing).tobytes(), 9)
        return cls(is_missing.shape, base64.b64encode(compressed).decode())

    def to_array(self) -> np.ndarray:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        return np.unpackbits(packed, count=math.prod(self.shape)).reshape(self.shape).astype(bool)


@dataclass(frozen=True)
class Imputer:
    """A linear estimate of the missing values of x₀ from its observed values.

    Samples are complete, so a network that is trained on incomplete examples must extrapolate.
    Imputing x₀ before noise is added makes its training inputs resemble complete ones.
    The loss omits imputed values, and the mask lets the network discount them.
    """

    correlation: tuple[tuple[float, ...], ...] = ()
    """The positive definite correlation matrix of vector data. Empty for spatial data."""

    def impute_values(self, x: Array, is_missing: Array) -> Array:
        if not self.correlation:
            return fill_missing_values(x, is_missing)
        correlation = jnp.array(self.correlation)
        return jax.vmap(_regress_missing_values, (0, 0, None))(x, is_missing, correlation)


def _regress_missing_values(x: Array, is_missing: Array, correlation: Array) -> Array:
    """Replaces the missing values of one vector by their Gaussian conditional mean."""
    observed_block = jnp.where(is_missing[:, None] | is_missing[None], jnp.eye(len(x)), correlation)
    weights = jax.scipy.linalg.solve(observed_block, jnp.where(is_missing, 0, x), assume_a="pos")
    return jnp.where(is_missing, jnp.matmul(correlation, weights, precision="highest"), x)


def fill_missing_values(x: Array, is_missing: Array) -> Array:
    """Replaces each missing value by the mean of its observed spatial neighbours, or else by 0."""
    window = (1, *(3,) * (x.ndim - 2), 1)[: x.ndim]

    def sum_neighbours(values: Array) -> Array:
        return jnp.asarray(
            jax.lax.reduce_window(values, 0.0, jax.lax.add, window, (1,) * x.ndim, "SAME")
        )

    total, count = sum_neighbours(jnp.where(is_missing, 0, x)), sum_neighbours(1.0 - is_missing)
    return jnp.where(is_missing, total / jnp.maximum(count, 1), x)
