"""The U-Net of Ho et al. (2020), appendix B."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ddpm_jax.nn.array_types import Embedding, Features, InputFeatures
from ddpm_jax.nn.layers import Attention, Conv, GroupNorm, ResidualBlock
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network
from ddpm_jax.nn.sizing import MAX_TOKEN_COUNT, count_tokens, count_unet_levels

CPU_WIDTHS, ACCELERATOR_WIDTHS = (32, 64, 64), (64, 128, 256, 256)


class UNet(Network):
    """Takes signals (NLC), images (NHWC) or volumes (NDHWC)."""

    @staticmethod
    def choose_size(spatial_shape: tuple[int, ...], is_cpu: bool) -> dict[str, Any]:
        levels = min(count_unet_levels(min(spatial_shape)), min(spatial_shape).bit_length())
        widths = (CPU_WIDTHS if is_cpu else ACCELERATOR_WIDTHS)[:levels]
        widths = widths[:1] * (levels - len(widths)) + widths
        attention = [
            i for i in range(1, levels) if count_tokens(spatial_shape, i) <= MAX_TOKEN_COUNT
        ]
        return {
            "widths": widths,
            "blocks": 1 if is_cpu else 2,
            "attention": [] if is_cpu else attention,
            "head_width": None if is_cpu else 64,
            "groups": widths[0] // 4,
        }

    @property
    def downsampling_factor(self) -> int:
        return int(2 ** (len(self.config.widths) - 1))

    @nn.nowrap
    def predict(
        self, x: InputFeatures, embedding: Embedding, dropout_keys: Array | None
    ) -> Features:
        config, widths = self.config, self.config.widths
        residual_class, attention_class = map(self.apply_remat, (ResidualBlock, Attention))
        conv = partial(Conv, dtype=self.dtype)
        seeds = self.make_dropout_seeds(dropout_keys, len(widths) * (2 * config.blocks + 1) + 2)

        def apply_block(h: Array, name: str, width: int, has_attention: bool) -> Array:
            h = residual_class(config, width, self.dtype, name=name)(h, embedding, seeds.pop())
            if not has_attention:
                return h
            has_norm = config.middle_norm or name != "middle_0"
            return attention_class(config, self.dtype, has_norm, name=f"{name}_attention")(h)

        h = conv(widths[0], name=INPUT_LAYER)(x.astype(self.dtype))
        skips = [h]
        for level, width in enumerate(widths):
            for i in range(config.blocks):
                h = apply_block(h, f"down_{level}_{i}", width, level in config.attention)
                skips.append(h)
            if level < len(widths) - 1:
                padding = (int(config.centred_downsampling), 1)
                h = conv(width, resize="halve", padding=padding, name=f"downsample_{level}")(h)
                skips.append(h)

        h = apply_block(h, "middle_0", widths[-1], config.middle_attention)
        h = apply_block(h, "middle_1", widths[-1], has_attention=False)

        for level, width in reversed(list(enumerate(widths))):
            for i in range(config.blocks + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = apply_block(h, f"up_{level}_{i}", width, level in config.decoder_attention)
            if level > 0:
                h = conv(width, resize="double", name=f"upsample_{level}")(h)

        h = GroupNorm(config, name="norm_out")(h)
        return conv(self.out_channels, zero_init=True, name=OUTPUT_LAYER)(h.astype(jnp.float32))
