"""GroupNorm, SiLU and dropout as one function, which is traced once for each shape."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpm_jax.nn.ops.dropout import apply_dropout


class NormSpec(NamedTuple):
    groups: int
    epsilon: float
    silu: bool
    dropout_rate: float


@partial(jax.jit, static_argnums=0)
def apply_group_norm(
    spec: NormSpec, x: Array, offset: Array, scale: Array, bias: Array, seeds: Array | None
) -> Array:
    """Computes dropout(silu(scale · normalize(x + offset) + bias)), with float32 statistics.

    Args:
        spec: The static settings.
        x: Shape (batch, *spatial, channels).
        offset: Float32, shape (batch, channels). `scale` and `bias` have the same shape.
        seeds: One uint32 dropout seed per example, or None for no dropout.

    Returns:
        An array of the shape and dtype of `x`.
    """
    # XLA on a CPU sums over one axis faster than over several.
    pixels = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)
    mean, mean_square = pixels.mean(1), (pixels * pixels).mean(1)
    moments = jnp.stack([mean + offset, mean_square + offset * (2 * mean + offset)])
    moments = moments.reshape(2, len(x), spec.groups, -1)
    mean, mean_square = moments.mean(-1).repeat(moments.shape[-1], -1)
    gain = scale * lax.rsqrt(jnp.maximum(mean_square - mean * mean, 0) + spec.epsilon)
    shift = bias + gain * (offset - mean)
    y = (pixels * gain[:, None] + shift[:, None]).astype(x.dtype).reshape(x.shape)
    return apply_dropout(jax.nn.silu(y) if spec.silu else y, spec.dropout_rate, seeds)
