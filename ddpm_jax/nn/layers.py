"""The U-Net's layers. Parameters are float32; `dtype` is the compute dtype of products."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ddpm_jax.nn.array_types import DropoutSeeds, Embedding, Features, InputFeatures
from ddpm_jax.nn.config import UNetConfig
from ddpm_jax.nn.ops.attention import compute_attention
from ddpm_jax.nn.ops.convolution import convolve
from ddpm_jax.nn.ops.group_norm import NormSpec, apply_group_norm
from ddpm_jax.nn.ops.upsampling import upsample_convolve
from ddpm_jax.nn.precision import get_matmul_precision


def embed_timesteps(t: Array | np.ndarray, config: UNetConfig) -> Array:
    """Returns sinusoidal embeddings of t in float32, since bfloat16 cannot tell 997 from 999."""
    frequency_count = config.widths[0] // 2
    frequencies = jnp.exp(
        -math.log(10_000)
        * jnp.arange(frequency_count, dtype=jnp.float32)
        / (frequency_count - config.frequency_shift)
    )
    angles = t.astype(jnp.float32)[:, None] * frequencies[None]
    sinusoids = [jnp.sin(angles), jnp.cos(angles)]
    return jnp.concatenate(sinusoids[::-1] if config.cos_first else sinusoids, axis=-1)


def get_kernel_size(x: Array) -> tuple[int, ...]:
    return (3,) * (x.ndim - 2)


def apply_linear(x: Array, kernel: Array, dtype: str) -> Array:
    y = jnp.dot(x.astype(dtype), kernel.astype(dtype), precision=get_matmul_precision(dtype))
    return y.astype(x.dtype)


def add_bias(x: Array, bias: Array) -> Array:
    return x + jnp.broadcast_to(bias.astype(x.dtype), x.shape)


class Affine(nn.Module):
    """A layer with a kernel and a bias, initialised as in the paper."""

    width: int
    dtype: str = "float32"
    zero_init: bool = False

    def create_params(self, *fan_in: int, out_width: int | None = None) -> tuple[Array, Array]:
        width = out_width or self.width
        init = nn.initializers.zeros if self.zero_init else nn.initializers.xavier_uniform()
        kernel = self.param("kernel", init, (*fan_in, width))
        return kernel, self.param("bias", nn.initializers.zeros, (width,))


class Dense(Affine):
    """A linear layer over the last axis."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel, bias = self.create_params(x.shape[-1])
        return add_bias(apply_linear(x, kernel, self.dtype), bias)


class AffineParams(Affine):
    """Returns a kernel and a bias, for a block that fuses them into other operations."""

    @nn.compact
    def __call__(self, *fan_in: int) -> tuple[Array, Array]:
        return self.create_params(*fan_in)


class Conv(Affine):
    """A convolution with kernel size 3 that keeps, halves or doubles the spatial size."""

    resize: Literal["keep", "halve", "double"] = "keep"
    padding: tuple[int, int] = (1, 1)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel, bias = self.create_params(*get_kernel_size(x), x.shape[-1])
        if self.resize == "double":
            y = upsample_convolve(x, kernel, self.dtype)
        else:
            stride = 2 if self.resize == "halve" else 1
            y = convolve(x, kernel, self.dtype, self.padding, stride)
        return add_bias(y, bias)


class GroupNorm(nn.Module):
    """GroupNorm of `x + offset`, then SiLU and dropout."""

    config: UNetConfig
    silu: bool = True

    @nn.compact
    def __call__(
        self,
        x: Features,
        offset: ArrayLike = 0.0,
        modulation: Array | None = None,
        dropout_seeds: DropoutSeeds | None = None,
    ) -> Features:
        """`offset` has shape (batch, channels); `modulation` concatenates a scale and a shift."""
        config, shape = self.config, (len(x), x.shape[-1])
        scale = self.param("scale", nn.initializers.ones, shape[1:])
        bias = self.param("bias", nn.initializers.zeros, shape[1:])
        offset, scale, bias = (jnp.broadcast_to(array, shape) for array in (offset, scale, bias))
        if modulation is not None:
            time_scale, time_shift = jnp.split(modulation, 2, axis=-1)
            scale, bias = scale * (1 + time_scale), bias * (1 + time_scale) + time_shift
        spec = NormSpec(config.groups, config.norm_eps, self.silu, config.dropout)
        return apply_group_norm(spec, x, offset, scale, bias, dropout_seeds)


class ResidualBlock(nn.Module):
    """Two convolutions, with the time embedding added between them."""

    config: UNetConfig
    width: int
    dtype: str

    @nn.compact
    def __call__(
        self, x: InputFeatures, embedding: Embedding, dropout_seeds: DropoutSeeds | None
    ) -> Features:
        config, width = self.config, self.width
        h = GroupNorm(config, name="norm1")(x)
        # The second norm adds this convolution's bias, which saves a pass over `h`.
        kernel, bias = AffineParams(width, name="conv1")(*get_kernel_size(h), h.shape[-1])
        h = convolve(h, kernel, self.dtype, (1, 1))

        time = Dense(width * (1 + config.scale_shift), name="time")(embedding)
        offset, modulation = (bias, time) if config.scale_shift else (bias[None] + time, None)
        h = GroupNorm(config, name="norm2")(h, offset, modulation, dropout_seeds)
        h = Conv(width, self.dtype, zero_init=True, name="conv2")(h)

        if x.shape[-1] != width:
            x = Dense(width, self.dtype, name="shortcut")(x)
        return h + x


class Attention(nn.Module):
    """Self-attention over all pixels, with a float32 softmax."""

    config: UNetConfig
    dtype: str
    has_norm: bool = True

    @nn.compact
    def __call__(self, x: Features) -> Features:
        channels = x.shape[-1]
        h = GroupNorm(self.config, silu=False, name="norm")(x) if self.has_norm else x
        shape = (len(x), math.prod(x.shape[1:-1]), -1, self.config.head_width or channels)
        query, key, value = (
            Dense(channels, self.dtype, name=name)(h).reshape(shape)
            for name in ("query", "key", "value")
        )
        h = compute_attention(query, key, value).reshape(x.shape)
        return x + Dense(channels, self.dtype, zero_init=True, name="out")(h)
