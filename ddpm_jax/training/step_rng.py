"""The random values of a step. They depend only on the seed, the step and the example's index."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ddpm_jax.diffusion.condition import LabelSpec, drop_inputs, list_condition_specs
from ddpm_jax.diffusion.model import Conditioning, Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.diffusion.rng import make_example_keys, sample_uniform_per_example, split_keys
from ddpm_jax.errors import require


def derive_run_key(seed: int, purpose: str) -> Array:
    """Returns the run's independent PRNG key for `purpose`."""
    index = ("weights", "steps", "previews").index(purpose)
    return jax.random.fold_in(jax.random.key(seed), index)


class StepRandomness(NamedTuple):
    """Per-example PRNG keys, and variates that are uniform in [0, 1)."""

    flip: Array
    t: Array
    label: Array
    condition: Array
    noise_keys: Array
    dropout_keys: Array
    augment_keys: Array
    indices: Array
    """The index of each example in the global batch."""
    permutation: Array
    """A random permutation of the global batch."""

    @classmethod
    def from_key(cls, key: Array, size: int, axis_name: str | None) -> "StepRandomness":
        indices, global_size = jnp.arange(size), size
        if axis_name is not None:
            indices += jax.lax.axis_index(axis_name) * size
            global_size *= jax.lax.axis_size(axis_name)
        flip, t, label, keys, condition, augment_keys = split_keys(
            make_example_keys(key, indices), 6
        )
        flip, t, label, condition = map(sample_uniform_per_example, (flip, t, label, condition))
        noise_keys, dropout_keys = split_keys(keys, 2)
        permutation = jax.random.permutation(jax.random.fold_in(key, global_size), global_size)
        return cls(
            flip, t, label, condition, noise_keys, dropout_keys, augment_keys, indices, permutation
        )

    def stratify_t(self, shuffle: bool) -> Array:
        """Returns one variate in each of the equal strata of [0, 1)."""
        strata = self.permutation[self.indices] if shuffle else self.indices
        return (strata.astype(self.t.dtype) + self.t) / len(self.permutation)


def apply_conditioning_dropout(
    model: Model, conditioning: Conditioning, rng: StepRandomness, drop_probability: float
) -> Conditioning:
    """Drops labels and conditions with `drop_probability`, and adds `dropout_keys`."""
    result = {name: value for name, value in conditioning.items() if name != "labels"}
    if model.classes:
        labels: Any = model.bind(labels=conditioning.get("labels")).conditioning.get("labels")
        require(
            labels is not None and labels.shape == rng.label.shape,
            f"The model has classes, so the batch needs `labels` of shape {rng.label.shape}.",
        )
        specs = {"labels": LabelSpec(model.classes)}
        result |= drop_inputs(specs, {"labels": labels}, rng.label < drop_probability)
    if "condition" in result:
        result["condition"] = as_float(result["condition"])
        result = drop_inputs(
            list_condition_specs(model.condition), result, rng.condition < drop_probability
        )
    return result | {"dropout_keys": rng.dropout_keys}


def apply_random_flip(tree: Any, rng: StepRandomness) -> Any:
    """Flips the last spatial axis of an example's images or volumes, with probability 0.5."""
    return jax.tree.map(
        lambda x: _select_examples(rng.flip < 0.5, x[..., ::-1, :], x) if x.ndim >= 4 else x, tree
    )


def _select_examples(mask: Array, on_true: Array, on_false: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(1, on_true.ndim)), on_true, on_false)
