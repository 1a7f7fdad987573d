"""The base class of the built-in networks, which prepares their inputs."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.errors import format_shape, require
from ddpm_jax.nn.array_types import Embedding, Features, InputFeatures
from ddpm_jax.nn.config import UNetConfig
from ddpm_jax.nn.layers import Dense, apply_linear, embed_timesteps

AUGMENT_LABEL_COUNT = 7
AUGMENT_WEIGHT = "augment_embedding"
NULL_CONDITION_WEIGHT = "null_condition_embedding"
VECTOR_WEIGHT = "vector_embedding"
LABEL_LAYER = "label"
INPUT_LAYER, OUTPUT_LAYER = "conv_in", "conv_out"
"""Every network's names for its first and last layers, which Muon and fine-tuning look up."""


class Network(nn.Module):
    """Maps a batch and one t per example to float32 outputs with `out_channels` channels.

    A subclass defines `predict`, and may override the static methods. The label `num_classes` is
    the null class. `remat` enables gradient checkpointing, which recomputes each block in the
    backward pass to save memory.
    """

    config: UNetConfig
    out_channels: int
    num_classes: int = 0
    dtype: str = "float32"
    remat: bool = False

    @staticmethod
    def choose_size(spatial_shape: tuple[int, ...], is_cpu: bool) -> dict[str, Any]:
        """Returns default values of `UNetConfig` fields, for the data's size and the hardware."""
        return {}

    @staticmethod
    def is_hidden_kernel(path: str, weight: Array) -> bool:
        """Returns whether Muon updates `weight`. A stored optimizer state depends on the result."""
        excluded_names = ("embed", "bias", INPUT_LAYER, OUTPUT_LAYER)
        return jnp.ndim(weight) > 1 and not any(name in path.lower() for name in excluded_names)

    @staticmethod
    def expand_input_params(params: Any, new_shapes: Any) -> Any:
        """Returns `params` extended to `new_shapes`, without changing the network's outputs.

        New input channels and embeddings get zero weights. New classes copy the null class.
        """
        params = dict(params)
        kernel, new_kernel = (tree[INPUT_LAYER]["kernel"] for tree in (params, new_shapes))
        padding = [(0, new - old) for old, new in zip(kernel.shape, new_kernel.shape, strict=True)]
        params[INPUT_LAYER] = params[INPUT_LAYER] | {"kernel": np.pad(kernel, padding)}
        if LABEL_LAYER in new_shapes:
            row_count, width = new_shapes[LABEL_LAYER]["embedding"].shape
            table = np.asarray(
                params.get(LABEL_LAYER, {}).get("embedding", np.zeros((1, width), "f4"))
            )
            params[LABEL_LAYER] = {
                "embedding": table[np.minimum(np.arange(row_count), len(table) - 1)]
            }
        new_names = new_shapes.keys() - params.keys()
        return params | {name: np.zeros(new_shapes[name].shape, np.float32) for name in new_names}

    @property
    def downsampling_factor(self) -> int:
        """`predict` gets spatial sizes that are multiples of this."""
        return 1

    @nn.nowrap
    def predict(
        self, x: InputFeatures, embedding: Embedding, dropout_keys: Array | None
    ) -> Features:
        """Returns `out_channels` float32 channels. `embedding` holds t, the labels and vectors."""
        raise NotImplementedError

    @nn.compact
    def __call__(
        self,
        x: Array,
        t: Array,
        labels: Array | None = None,
        condition: Array | None = None,
        dropout_keys: Array | None = None,
        augment: Array | None = None,
        condition_dropped: Array | None = None,
        vector: Array | None = None,
        missing: Array | None = None,
    ) -> Array:
        """A `condition` of the rank of `x` is appended as channels, and a vector is embedded."""
        if condition is not None and condition.ndim < x.ndim:
            condition, vector = None, condition
        embedding = self._embed_conditioning(t, labels, vector, condition_dropped, augment)
        spatial_shape = x.shape[1:-1]
        if condition is not None:
            condition = jax.image.resize(condition, (*x.shape[:-1], condition.shape[-1]), "cubic")
        x = jnp.concatenate(
            [each.astype(x.dtype) for each in (x, condition, missing) if each is not None], axis=-1
        )
        # Mirrored values have the statistics of x_t, so a size not seen in training works too.
        padding = [(0, -size % self.downsampling_factor) for size in spatial_shape]
        output = self.predict(
            jnp.pad(x, [(0, 0), *padding, (0, 0)], "symmetric"), embedding, dropout_keys
        )
        return output[:, *map(slice, spatial_shape)]

    @nn.nowrap
    def check_spatial_shape(self, spatial_shape: tuple[int, ...]) -> None:
        """Raises if the network would downsample an axis to less than one element."""
        require(
            min(spatial_shape, default=1) >= self.downsampling_factor,
            f"The size {format_shape(spatial_shape)} is too small for a network that "
            f"downsamples by {self.downsampling_factor}. Use fewer widths, or a larger size.",
        )

    @nn.nowrap
    def make_dropout_seeds(self, keys: Array | None, layer_count: int) -> list[Array | None]:
        """Returns, for each layer, one uint32 seed per example, or None if dropout is off."""
        if keys is None or not self.config.dropout:
            return [None] * layer_count
        table = jax.vmap(lambda key: jax.random.bits(key, (layer_count,), jnp.uint32))(keys)
        return list(jnp.unstack(table, axis=1))

    @nn.nowrap
    def apply_remat(self, block_class: Any) -> Any:
        return nn.remat(block_class) if self.remat else block_class

    @nn.nowrap
    def _embed_conditioning(
        self,
        t: Array,
        labels: Array | None,
        vector: Array | None,
        condition_dropped: Array | None,
        augment: Array | None,
    ) -> Array:
        width, normal = 4 * self.config.widths[0], nn.initializers.normal
        embedding = Dense(width, name="time_1")(embed_timesteps(t, self.config))
        if vector is not None:  # It shares the time embedding's hidden layer.
            size = vector.shape[-1]
            kernel = self.param(VECTOR_WEIGHT, normal(size**-0.5), (size, width))
            embedding += apply_linear(vector, kernel, "float32")
        embedding = Dense(width, name="time_2")(nn.silu(embedding))
        if self.num_classes:
            table = nn.Embed(
                self.num_classes + 1, width, embedding_init=normal(1.0), name=LABEL_LAYER
            )
            embedding += table(jnp.full(t.shape, self.num_classes) if labels is None else labels)
        if self.config.augment:
            # It has no bias, so an unaugmented example does not depend on this parameter.
            kernel = self.param(AUGMENT_WEIGHT, normal(0.5), (AUGMENT_LABEL_COUNT, width))
            embedding += 0 if augment is None else apply_linear(augment, kernel, "float32")
        if condition_dropped is not None:
            null = self.param(NULL_CONDITION_WEIGHT, normal(1.0), (width,))
            embedding += jnp.where(condition_dropped[:, None], null[None], 0)
        return nn.silu(embedding)


@dataclass(frozen=True)
class NetworkApply:
    """A hashable `network.apply`, so that equal networks share compiled programs."""

    network: Network

    def __call__(self, params: Any, x_t: Array, t: Array, **conditioning: Any) -> Array:
        return jnp.asarray(self.network.apply({"params": params}, x_t, t, **conditioning))
