"""Plans one output for each input of a conditional model, at the input's own size."""

import posixpath
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.model_inputs import adapt_dataset_to_model
from ddpm_jax.diffusion.model import Model
from ddpm_jax.inference.output_names import name_outputs
from ddpm_jax.inference.sample_set import SampleSet
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.sampling.tiling import get_alignment, has_spatial_condition, scale_shape

MAX_UNPADDED_SIZES = 4
"""Each size compiles the sampler again. With more sizes than this, inputs share padded sizes."""
MAX_PADDING_RATIO = 1.6
"""The largest ratio of an input's padded area to its own."""


def plan_outputs(plan: SamplingPlan, samples_per_condition: int | None = None) -> SampleSet:
    """Returns the set of samples for `plan.conditions`, in place of `plan.num` samples.

    Args:
        plan: `labels` is one class, or None to use those of the conditions.
        samples_per_condition: The ensemble size. None: one sample, and no ensemble axis.

    Returns:
        A set with one plan for each group of inputs that are sampled at the same size.
    """
    model, inputs = plan.model, plan.conditions
    assert inputs and model.condition
    labels: Any = _get_input_labels(model, inputs) if plan.labels is None else plan.labels
    plan = replace(plan, num=len(inputs), labels=labels)
    names = name_outputs([posixpath.join(inputs.common_directory, name) for name in inputs.names])
    if not has_spatial_condition(model):
        return SampleSet([plan], names, ensemble_size=samples_per_condition)

    sizes, training_size = inputs.get_source_sizes(), model.condition.spatial_shape
    groups = group_rows_by_size(sizes, get_alignment(training_size, model.spatial_shape))
    plans = [
        replace(
            plan,
            key=jax.random.fold_in(plan.key, index) if index else plan.key,
            num=len(rows),
            labels=labels[rows] if np.size(labels) > 1 else labels,
            conditions=_pad_inputs(inputs.subset(rows), size),
            spatial_shape=scale_shape(size, training_size, model.spatial_shape),
        )
        for index, (size, rows) in enumerate(groups.items())
    ]
    order = np.concatenate(list(groups.values()))
    output_sizes = -(-sizes[order] * model.data_shape[:-1] // training_size)  # Rounded up.
    names = [names[row] for row in order] if names else []
    return SampleSet(plans, names, output_sizes, samples_per_condition)


def group_rows_by_size(sizes: np.ndarray, alignment: Any) -> dict[tuple[int, ...], np.ndarray]:
    """Maps each padded size, a multiple of `alignment`, to the rows of `sizes` that it holds."""
    unique, inverse = np.unique(-(-sizes // alignment) * alignment, axis=0, return_inverse=True)
    max_ratio = MAX_PADDING_RATIO if len(unique) > MAX_UNPADDED_SIZES else 1
    groups: list[list[int]] = []
    for index in np.argsort(unique.prod(1), kind="stable"):
        for group in groups:  # Its first size is its smallest.
            if unique[[*group, index]].max(0).prod() <= max_ratio * unique[group[0]].prod():
                group.append(index)
                break
        else:
            groups.append([index])
    return {
        tuple(unique[group].max(0).tolist()): np.flatnonzero(np.isin(inverse, group))
        for group in groups
    }


def _pad_inputs(inputs: Dataset, size: tuple[int, ...]) -> Dataset:
    """Returns `inputs` at their own resolution, mirrored at their far edges to fill `size`."""

    def read_padded_row(row: int) -> np.ndarray:
        values = inputs.get_original(row)
        assert values.shape[:-1] == tuple(inputs.get_source_sizes()[row])
        padding = [(0, n - length) for n, length in zip(size, values.shape, strict=False)]
        return np.pad(values, [*padding, (0, 0)], "symmetric")

    if (inputs.get_source_sizes() == size).all() and inputs.shape[:-1] == size:
        return inputs
    return replace(
        inputs,
        shape=(*size, inputs.shape[-1]),
        read=lambda rows: np.stack([read_padded_row(row) for row in rows.tolist()]),
        fingerprint=compute_fingerprint([inputs.fingerprint, size]),
    )


def _get_input_labels(model: Model, inputs: Dataset) -> np.ndarray | None:
    """Returns the class of each input, or None if the source has none of the model's classes."""
    if not model.classes:
        return None
    labelled = replace(inputs, condition=None)
    labels = adapt_dataset_to_model(model, labelled, allow_unknown_classes=True).labels
    assert labels is not None
    if unlabelled_count := int(np.sum(labels == model.num_classes)):
        log_message(
            f"{unlabelled_count:,} input(s) have none of the model's classes, and are sampled "
            "without a class. Set one with --label."
        )
    return None if unlabelled_count == len(labels) else labels
