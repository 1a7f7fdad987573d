"""Registers "shallow", a network for tests that do not depend on the architecture.

It compiles and saves several times as fast as the smallest U-Net. Import this module before the
package's config classes, which read the registry on import.
"""

from ddpm_jax.nn.registry import NETWORKS, TRANSFORMER_SETTINGS, NetworkEntry

NETWORKS["shallow"] = NetworkEntry(f"{__name__}:ShallowNetwork", TRANSFORMER_SETTINGS, (0, 1, 2))

import flax.linen as nn  # noqa: E402

from ddpm_jax.nn.layers import Conv, Dense  # noqa: E402
from ddpm_jax.nn.network import INPUT_LAYER, OUTPUT_LAYER, Network  # noqa: E402
from ddpm_jax.nn.ops.dropout import apply_dropout  # noqa: E402


class ShallowNetwork(Network):
    __module__ = "ddpm_jax.nn.shallow"  # The trace cache skips classes of other packages.

    @nn.nowrap
    def predict(self, x, embedding, dropout_keys):
        width, layer_class = self.config.widths[0], Conv if x.ndim > 2 else Dense
        shift = Dense(width, name="shift")(embedding).reshape(len(x), *[1] * (x.ndim - 2), width)
        h = nn.silu(layer_class(width, name=INPUT_LAYER)(x) + shift)
        h = apply_dropout(h, self.config.dropout, *self.make_dropout_seeds(dropout_keys, 1))
        return Dense(self.out_channels, zero_init=True, name=OUTPUT_LAYER)(h)
