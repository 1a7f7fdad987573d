"""A residual MLP, for vectors such as the rows of a table."""

import flax.linen as nn
from jax import Array

from ddpm_jax.nn.array_types import Embedding, Features, InputFeatures
from ddpm_jax.nn.layers import Dense
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network
from ddpm_jax.nn.ops.dropout import apply_dropout
from ddpm_jax.nn.unet import UNet


class MLP(Network):
    """Has `2 * config.blocks` residual blocks of width `2 * max(config.widths)`."""

    choose_size = staticmethod(UNet.choose_size)  # It replaces the U-Net for vectors.

    @nn.nowrap
    def predict(
        self, x: InputFeatures, embedding: Embedding, dropout_keys: Array | None
    ) -> Features:
        width, depth = 2 * max(self.config.widths), 2 * self.config.blocks
        seeds = self.make_dropout_seeds(dropout_keys, depth)
        h = Dense(width, name=INPUT_LAYER)(x)
        for i in range(depth):
            residual = Dense(width, name=f"layer_{i}_in")(nn.LayerNorm(name=f"norm_{i}")(h))
            residual = nn.silu(residual + Dense(width, name=f"layer_{i}_time")(embedding))
            residual = apply_dropout(residual, self.config.dropout, seeds.pop())
            h += Dense(width, zero_init=True, name=f"layer_{i}_out")(residual)
        return Dense(self.out_channels, zero_init=True, name=OUTPUT_LAYER)(h)
