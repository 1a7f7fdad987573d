"""The diffusion transformer, DiT (Peebles and Xie 2023)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ddpm_jax.nn.array_types import Embedding, Features, InputFeatures
from ddpm_jax.nn.config import MAX_PATCH_SIZE
from ddpm_jax.nn.layers import Dense
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network
from ddpm_jax.nn.sizing import MAX_TOKEN_COUNT, count_halvings
from ddpm_jax.nn.transformer import Patchify, Unpatchify, apply_transformer, normalize_rms


class DiT(Network):
    """Has `config.depth` transformer blocks of width `config.widths[-1]`, on patches."""

    @staticmethod
    def choose_size(spatial_shape: tuple[int, ...], is_cpu: bool) -> dict[str, Any]:
        return {
            "widths": (96,) if is_cpu else (384,),
            "patch_size": min(2 ** count_halvings(spatial_shape, MAX_TOKEN_COUNT), MAX_PATCH_SIZE),
            "depth": 4 if is_cpu else 12,
            "head_width": 48 if is_cpu else 64,
        }

    @property
    def downsampling_factor(self) -> int:
        return self.config.patch_size

    @nn.nowrap
    def predict(
        self, x: InputFeatures, embedding: Embedding, dropout_keys: Array | None
    ) -> Features:
        config, width, size = self.config, self.config.widths[-1], self.config.patch_size
        seeds = self.make_dropout_seeds(dropout_keys, config.depth)
        h = Patchify(width, self.dtype, size=size, name=INPUT_LAYER)(x.astype(self.dtype))
        h = apply_transformer(self, h, embedding, seeds)
        modulation = Dense(2 * width, zero_init=True, name="out_modulation")(embedding)
        scale, shift = jnp.split(jnp.expand_dims(modulation, range(1, h.ndim - 1)), 2, axis=-1)
        h = normalize_rms(h, config.norm_eps) * (1 + scale) + shift
        return Unpatchify(self.out_channels, zero_init=True, size=size, name=OUTPUT_LAYER)(h)
