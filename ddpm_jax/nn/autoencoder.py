"""The KL-regularized autoencoder of Rombach et al. (2022), as diffusers' `AutoencoderKL`.

Modules have diffusers' names, so that its weights load by name.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ddpm_jax.nn.config import UNetConfig
from ddpm_jax.nn.layers import Attention, Conv, Dense, GroupNorm


@dataclass(frozen=True)
class AutoencoderConfig:
    """The architecture. The defaults are those of Stable Diffusion's autoencoder."""

    widths: tuple[int, ...] = (128, 256, 512, 512)
    blocks: int = 2
    """Residual blocks per encoder level. Each decoder level has one more."""
    groups: int = 32
    image_channels: int = 3
    latent_channels: int = 4
    middle_attention: bool = True
    has_quant_conv: bool = True
    """Whether a 1×1 convolution follows the encoder."""
    has_post_quant_conv: bool = True
    """Whether a 1×1 convolution precedes the decoder."""

    @property
    def downsampling_factor(self) -> int:
        return int(2 ** (len(self.widths) - 1))

    @property
    def layer_config(self) -> UNetConfig:
        """The settings that the U-Net's normalization and attention layers read."""
        return UNetConfig(self.widths, self.blocks, attention=(), groups=self.groups)


class AutoencoderKL(nn.Module):
    """Maps images in [−1, 1] to unnormalized latents and back. Outputs are float32."""

    config: AutoencoderConfig
    dtype: str = "float32"

    def setup(self) -> None:
        self.encoder = Encoder(self.config, self.dtype)
        self.decoder = Decoder(self.config, self.dtype)
        self.quant_conv = Dense(2 * self.config.latent_channels)
        self.post_quant_conv = Dense(self.config.latent_channels)

    def encode(self, x: Array) -> Array:
        """Returns the mean of the posterior q(z | x). Its log-variance is discarded."""
        moments = self.encoder(x)
        moments = self.quant_conv(moments) if self.config.has_quant_conv else moments
        return moments[..., : self.config.latent_channels]

    def decode(self, z: Array) -> Array:
        return self.decoder(self.post_quant_conv(z) if self.config.has_post_quant_conv else z)

    def __call__(self, x: Array) -> Array:
        return self.decode(self.encode(x))


class _Stage(nn.Module):
    """The blocks that the encoder and the decoder share."""

    config: AutoencoderConfig
    dtype: str

    @nn.nowrap
    def apply_residual_block(self, x: Array, width: int, name: str) -> Array:
        h = x
        for i in (1, 2):
            h = GroupNorm(self.config.layer_config, name=f"{name}.norm{i}")(h)
            h = Conv(width, self.dtype, name=f"{name}.conv{i}")(h)
        if x.shape[-1] != width:
            x = Dense(width, self.dtype, name=f"{name}.conv_shortcut")(x)
        return h + x

    @nn.nowrap
    def apply_middle_blocks(self, h: Array) -> Array:
        h = self.apply_residual_block(h, h.shape[-1], "mid_block.resnets.0")
        if self.config.middle_attention:
            h = Attention(self.config.layer_config, self.dtype, name="mid_block.attentions.0")(h)
        return self.apply_residual_block(h, h.shape[-1], "mid_block.resnets.1")

    @nn.nowrap
    def apply_output_layers(self, h: Array, channels: int) -> Array:
        h = GroupNorm(self.config.layer_config, name="conv_norm_out")(h)
        return Conv(channels, self.dtype, name="conv_out")(h.astype(jnp.float32))


class Encoder(_Stage):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        widths = self.config.widths
        h = Conv(widths[0], self.dtype, name="conv_in")(x.astype(self.dtype))
        for level, width in enumerate(widths):
            for i in range(self.config.blocks):
                h = self.apply_residual_block(h, width, f"down_blocks.{level}.resnets.{i}")
            if level < len(widths) - 1:
                name = f"down_blocks.{level}.downsamplers.0.conv"
                h = Conv(width, self.dtype, resize="halve", padding=(0, 1), name=name)(h)
        h = self.apply_middle_blocks(h)
        return self.apply_output_layers(h, 2 * self.config.latent_channels)


class Decoder(_Stage):
    @nn.compact
    def __call__(self, z: Array) -> Array:
        widths = self.config.widths[::-1]
        h = Conv(widths[0], self.dtype, name="conv_in")(z.astype(self.dtype))
        h = self.apply_middle_blocks(h)
        for level, width in enumerate(widths):
            for i in range(self.config.blocks + 1):
                h = self.apply_residual_block(h, width, f"up_blocks.{level}.resnets.{i}")
            if level < len(widths) - 1:
                name = f"up_blocks.{level}.upsamplers.0.conv"
                h = Conv(width, self.dtype, resize="double", name=name)(h)
        return self.apply_output_layers(h, self.config.image_channels)
