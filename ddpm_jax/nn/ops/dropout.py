"""Dropout whose mask is a hash of a seed and the element's index.

With `jax.random.bernoulli`, a CPU train step takes about 7% longer. Changing the hash would also
change how stored runs resume.
"""

import math

import jax.numpy as jnp
from jax import Array


def apply_dropout(x: Array, rate: float, seeds: Array | None) -> Array:
    """Applies inverted dropout, given one uint32 seed per example. Without seeds, returns `x`."""
    if seeds is None:
        return x
    indices = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32)
    bits = seeds[:, None] + indices[None] * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)  # MurmurHash3's finaliser
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    keep = bits.reshape(x.shape) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(keep, x / (1 - rate), 0)
