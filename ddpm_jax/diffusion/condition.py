"""The spec of each conditioning input: its shape, its scaling and its null value for guidance.

Augmentation moves an input together with the example if, and only if, it has spatial axes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.argument_checks import check_data, is_concrete
from ddpm_jax.diffusion.labels import to_labels
from ddpm_jax.diffusion.normalization import BYTES, Normalization
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import require

NULL_MARGIN = 2.0
"""The distance of an out-of-range null value from the training data, on the model's scale."""


@dataclass(frozen=True)
class LabelSpec:
    """A class label. It has the interface of `ConditionSpec`, but is stored as `Model.classes`."""

    classes: tuple[str, ...]
    shape, dtype, has_null_flag = (), np.int32, False

    @property
    def null_value(self) -> int:
        return len(self.classes)

    def prepare_batch(self, labels: Any, example_shape: tuple[int, ...]) -> Any:
        """Checks class names or indices, and returns int32 indices."""
        return to_labels(labels, self.classes)


@dataclass(frozen=True)
class ConditionSpec:
    """An image, a field, a class map or a vector."""

    shape: tuple[int, ...]
    units: Normalization = BYTES
    is_downscaled: bool = False
    """Whether the condition is the example itself, downscaled bicubically (super-resolution)."""
    has_null_flag: bool = False
    """Whether the network takes `condition_dropped`, with one boolean per example."""
    null_value: float = 0.0
    """The value that replaces a dropped condition."""
    is_one_hot: bool = False
    """Whether the network gets a class map as one channel per class."""
    vector: "ConditionSpec | None" = None
    """A vector that accompanies a spatial condition, as the network's `vector` input."""
    patch_size: int = 1
    """The side of the patches that are folded into channels (space-to-depth), so that a latent
    model receives every pixel of its condition."""

    dtype = np.float32

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """`shape` without the channels. It is empty for a vector."""
        return self.shape[:-1]

    def with_out_of_range_null(self) -> "ConditionSpec":
        """Moves `null_value` outside the data's range, for a network with no null flag.

        Such a network could not distinguish 0 from the mean of the real conditions.
        """
        low, high = self.units.scaled_range
        null_value = min(low - NULL_MARGIN, high + NULL_MARGIN, key=abs)
        vector = self.vector and self.vector.with_out_of_range_null()
        return replace(self, null_value=null_value, vector=vector)

    def create_null_inputs(self) -> dict[str, Array]:
        """Returns the network's keywords for one example whose condition is dropped."""
        specs = list_condition_specs(self)
        inputs = {name: jnp.zeros((1, *spec.shape)) for name, spec in specs.items()}
        return drop_inputs(specs, inputs, jnp.ones(1, bool))

    def expand_channels(self, condition: Array) -> Array:
        """Returns the network's input: one-hot classes, or values and missing-value indicators."""
        if self.is_one_hot:
            class_count = len(self.units.class_ids)
            indices = jnp.round((condition[..., 0] + 1) / 2 * (class_count - 1))
            indices = jnp.nan_to_num(indices, nan=-1)  # A missing value has no class.
            condition = jax.nn.one_hot(indices.astype(jnp.int32), class_count)
        elif self.units.has_missing_values:
            is_missing = jnp.isnan(condition)
            condition = jnp.concatenate(
                [jnp.where(is_missing, 0, condition), is_missing], -1, jnp.float32
            )
        if self.patch_size > 1 and is_image_shape(condition.shape[1:]):
            (n, h, w, c), p = condition.shape, self.patch_size
            patches = condition.reshape(n, h // p, p, w // p, p, c).swapaxes(2, 3)
            return patches.reshape(n, h // p, w // p, p * p * c)
        return condition

    def prepare_batch(self, condition: Any, example_shape: tuple[int, ...]) -> Any:
        """Checks one scaled condition or a batch, and returns a batch of `shape`."""
        condition = condition[None] if jnp.ndim(condition) == len(self.shape) else condition
        check_data("condition", condition, self.shape)
        if is_concrete(condition):
            squares = np.square(np.asarray(condition), dtype=float).reshape(-1, self.shape[-1])
            is_missing = np.isnan(squares)
            require(
                self.units.has_missing_values or not is_missing.any(),
                "condition contains NaN, but the model's training conditions had no missing "
                "values. Fill them in.",
            )
            rms = np.sqrt(np.nansum(squares, 0) / np.maximum((~is_missing).sum(0), 1))
            hint = "Scale values in the data's own units with `model.normalize_condition`."
            self.units.require_plausible(rms, "condition", hint)
        if condition.shape[1:] == self.shape:
            return condition
        require(
            condition.shape[1:-1] == example_shape[:-1],
            f"condition has shape {condition.shape}, but the model takes a batch of {self.shape}.",
        )
        return jax.image.resize(condition, (len(condition), *self.shape), "cubic")


def list_condition_specs(condition: ConditionSpec | None) -> dict[str, ConditionSpec]:
    """Returns the specs of a model's `condition` and of its vector, by network keyword."""
    specs = {"condition": condition, "vector": condition and condition.vector}
    return {name: spec for name, spec in specs.items() if spec}


def drop_inputs(
    specs: Mapping[str, ConditionSpec | LabelSpec], inputs: dict[str, Any], dropped: Array
) -> dict[str, Any]:
    """Returns `inputs`, with the null value of each of `specs` where `dropped` is true."""
    inputs = dict(inputs)
    for name, spec in specs.items():
        require(name in inputs, f"This model needs a {name}: pass {name}=.")
        mask = jnp.expand_dims(dropped, range(1, inputs[name].ndim))
        inputs[name] = jnp.where(mask, spec.null_value, inputs[name])
        inputs |= {"condition_dropped": dropped} if spec.has_null_flag else {}
    return inputs
