"""Per-example PRNG keys: an example's random values depend on its index, not on its batch."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def make_example_keys(key: Array, indices: ArrayLike) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(indices))


def fold_in_keys(keys: Array, index: ArrayLike) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, index)


def split_keys(keys: Array, count: int) -> list[Array]:
    return [fold_in_keys(keys, i) for i in range(count)]


def sample_normal_per_example(keys: Array, shape: tuple[int, ...]) -> Array:
    return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(keys)


def sample_uniform_per_example(keys: Array) -> Array:
    return jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32))(keys)
