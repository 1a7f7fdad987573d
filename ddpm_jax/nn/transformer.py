"""The layers of the transformer networks, for one, two or three spatial axes."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.nn.array_types import DropoutSeeds, Embedding, Features, Heads
from ddpm_jax.nn.config import UNetConfig
from ddpm_jax.nn.layers import Affine, Dense, add_bias, apply_linear
from ddpm_jax.nn.network import Network
from ddpm_jax.nn.ops.attention import compute_attention
from ddpm_jax.nn.ops.dropout import apply_dropout

MLP_EXPANSION = 4
ROTARY_BASE = 100.0
"""Rotary frequencies fall from 1 to about 1/ROTARY_BASE radians per token."""
MODULATION_COUNT = 6
"""A scale, a shift and a gate, for the attention and for the MLP."""


class Patchify(Affine):
    """Projects each non-overlapping patch of `size` elements per axis to one token."""

    size: int = 2

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, *spatial_shape, channels = x.shape
        rank, grid = len(spatial_shape), [length // self.size for length in spatial_shape]
        kernel, bias = self.create_params(*(self.size,) * rank, channels)
        x = x.reshape(batch, *(n for count in grid for n in (count, self.size)), channels)
        x = x.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
        patches = x.reshape(batch, *grid, -1)
        return add_bias(apply_linear(patches, kernel.reshape(-1, self.width), self.dtype), bias)


class Unpatchify(Affine):
    """Projects each token to a patch of `size` elements per axis, with `width` channels."""

    size: int = 2

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, *grid, channels = x.shape
        rank = len(grid)
        patch_shape = (*(self.size,) * rank, self.width)
        kernel, bias = self.create_params(channels, out_width=math.prod(patch_shape))
        x = add_bias(apply_linear(x, kernel, self.dtype), bias).reshape(batch, *grid, *patch_shape)
        x = x.transpose(0, *(1 + axis + n for axis in range(rank) for n in (0, rank)), -1)
        return x.reshape(batch, *(count * self.size for count in grid), self.width)


def normalize_rms(x: Array, epsilon: float) -> Array:
    """Returns RMSNorm over the last axis, in float32 and without a learned scale."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def rotate_by_position(x: Heads, grid: tuple[int, ...]) -> Heads:
    """Applies axial rotary position embeddings (RoPE), given the `grid` of the tokens.

    Channels i and i + width/2 are a pair. Each spatial axis rotates an equal share of the pairs.
    """
    pair_count = x.shape[-1] // 2
    axes, steps = np.arange(pair_count) % len(grid), np.arange(pair_count) // len(grid)
    frequencies = ROTARY_BASE ** (-steps * len(grid) / pair_count)
    positions = np.indices(grid).reshape(len(grid), -1).T
    angles = (positions[:, axes] * frequencies).astype(np.float32)[None, :, None]
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class TransformerBlock(nn.Module):
    """Self-attention with QK-norm and RoPE, then an MLP. Time scales, shifts and gates both."""

    config: UNetConfig
    dtype: str

    @nn.compact
    def __call__(
        self, x: Features, modulation: Array, dropout_seeds: DropoutSeeds | None
    ) -> Features:
        config, width, grid = self.config, x.shape[-1], x.shape[1:-1]
        modulation = add_bias(
            modulation, self.param("modulation_bias", nn.initializers.zeros, modulation.shape[1:])
        )
        attention_modulation, mlp_modulation = jnp.split(modulation[:, None], 2, axis=-1)

        def apply_modulation(h: Array, parameters: Array) -> tuple[Array, Array]:
            scale, shift, gate = jnp.split(parameters, 3, axis=-1)
            normalized = normalize_rms(h, config.norm_eps) * (1 + scale) + shift
            return normalized.astype(h.dtype), (1 + gate).astype(h.dtype)

        tokens = x.reshape(len(x), math.prod(grid), width)
        h, gate = apply_modulation(tokens, attention_modulation)
        head_shape = (*h.shape[:2], -1, config.head_width or width)
        query, key, value = (
            Dense(width, self.dtype, name=name)(h).reshape(head_shape)
            for name in ("query", "key", "value")
        )
        query, key = (
            rotate_by_position(normalize_rms(each, config.norm_eps), grid).astype(h.dtype)
            for each in (query, key)
        )
        h = compute_attention(query, key, value).reshape(h.shape)
        tokens += gate * Dense(width, self.dtype, zero_init=True, name="out")(h)

        h, gate = apply_modulation(tokens, mlp_modulation)
        h = nn.silu(Dense(MLP_EXPANSION * width, self.dtype, name="mlp_in")(h))
        h = apply_dropout(h, config.dropout, dropout_seeds)
        tokens += gate * Dense(width, self.dtype, zero_init=True, name="mlp_out")(h)
        return tokens.reshape(x.shape)


def apply_transformer(
    network: Network, x: Features, embedding: Embedding, seeds: list[Array | None]
) -> Features:
    """Applies `config.depth` blocks, which share one projection of `embedding` (adaLN-single)."""
    project = Dense(MODULATION_COUNT * x.shape[-1], zero_init=True, name="modulation")
    modulation, block_class = project(embedding), network.apply_remat(TransformerBlock)
    for i in range(network.config.depth):
        block = block_class(network.config, network.dtype, name=f"transformer_{i}")
        x = block(x, modulation, seeds.pop())
    return x
