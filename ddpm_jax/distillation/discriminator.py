"""A small patch discriminator with three scales."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from ddpm_jax.nn.ops.convolution import convolve

WIDTHS = (32, 64, 64)
KERNEL_GAIN = 8
"""Kernels are stored divided by this, to train from scratch at a fine-tuning learning rate."""


class Discriminator(nn.Module):
    """Classifies patches as real or generated at each of `levels` noise levels."""

    levels: int

    @nn.compact
    def __call__(self, x: Array, level: Array) -> list[Array]:
        """Returns one map of real-patch logits per scale. They are 0 at initialization."""
        init = nn.initializers.variance_scaling(2 / KERNEL_GAIN**2, "fan_in", "normal")
        logits = []
        for i, width in enumerate(WIDTHS):
            kernel = self.param(f"kernel_{i}", init, (3, 3, x.shape[-1], width))
            bias, readout = (
                self.param(name, nn.initializers.zeros, (self.levels, width))[level, None, None]
                for name in (f"bias_{i}", f"readout_embedding_{i}")
            )
            x = convolve(x, KERNEL_GAIN * kernel, "float32", (1, 1), 2 if i else 1)
            x = nn.leaky_relu(x + bias, 0.2)
            x *= lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3)
            logits.append(jnp.sum(x * readout, -1))
        return logits
