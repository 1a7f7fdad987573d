"""U-ViT (Hoogeboom et al. 2023): a U-Net whose lowest resolution is a transformer."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ddpm_jax.nn.array_types import Embedding, Features, InputFeatures
from ddpm_jax.nn.layers import GroupNorm, ResidualBlock
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network
from ddpm_jax.nn.sizing import MAX_TOKEN_COUNT, count_halvings
from ddpm_jax.nn.transformer import Patchify, Unpatchify, apply_transformer

MAX_CPU_TOKEN_COUNT = 64


class UViT(Network):
    """The last of `config.widths` has `config.depth` transformer blocks.

    Each level before it has `config.blocks` residual blocks in the encoder and in the decoder.
    """

    @staticmethod
    def choose_size(spatial_shape: tuple[int, ...], is_cpu: bool) -> dict[str, Any]:
        halvings = count_halvings(spatial_shape, MAX_CPU_TOKEN_COUNT if is_cpu else MAX_TOKEN_COUNT)
        has_patches = halvings >= 2
        outer_width, inner_width = (64, 128) if is_cpu else (128, 384)
        return {
            "widths": (outer_width,) * (halvings - has_patches) + (inner_width,),
            "patch_size": 2 if has_patches else 1,
            "blocks": 1 if is_cpu else 2,
            "depth": 4 if is_cpu else 8,
            "head_width": 32 if is_cpu else 64,
            "groups": outer_width // 4,
        }

    @property
    def downsampling_factor(self) -> int:
        return int(self.config.patch_size * 2 ** (len(self.config.widths) - 1))

    @nn.nowrap
    def predict(
        self, x: InputFeatures, embedding: Embedding, dropout_keys: Array | None
    ) -> Features:
        config, widths, size = self.config, self.config.widths, self.config.patch_size
        levels = range(len(widths) - 1)
        seeds = self.make_dropout_seeds(
            dropout_keys, 2 * len(levels) * config.blocks + config.depth
        )

        def apply_blocks(h: Array, name: str) -> Array:
            for i in range(config.blocks):
                block_class = self.apply_remat(ResidualBlock)
                block = block_class(config, h.shape[-1], self.dtype, name=f"{name}_{i}")
                h = block(h, embedding, seeds.pop())
            return h

        h = Patchify(widths[0], self.dtype, size=size, name=INPUT_LAYER)(x.astype(self.dtype))
        skips = []
        for level in levels:
            skips.append(apply_blocks(h, f"down_{level}"))
            h = Patchify(widths[level + 1], self.dtype, name=f"downsample_{level}")(skips[-1])
        h = apply_transformer(self, h, embedding, seeds)
        for level in reversed(levels):
            h = Unpatchify(widths[level], self.dtype, name=f"upsample_{level}")(h)
            h = apply_blocks(h + skips.pop(), f"up_{level}")
        h = GroupNorm(config, name="norm_out")(h).astype(jnp.float32)
        return Unpatchify(self.out_channels, zero_init=True, size=size, name=OUTPUT_LAYER)(h)
