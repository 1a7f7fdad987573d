"""Reads and normalizes data to match a given model."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.cropping import crop_dataset
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.sources import apply_spec, open_array, open_dataset
from ddpm_jax.data.spec import DEFAULT_LAYOUTS, DataSpec
from ddpm_jax.diffusion.labels import is_number, normalize_unicode
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.normalization import Normalization, get_default_units
from ddpm_jax.errors import format_list, require
from ddpm_jax.runtime.dataclass_parsing import parse_dataclass


def open_data_argument(data: Any, model: Model | None, spec: DataSpec | None) -> Dataset:
    """Opens a `Dataset`, a source name or an array. `spec` must be None or complete."""
    if isinstance(data, Dataset):
        return apply_spec(data, spec) if spec else data
    if isinstance(data, str | os.PathLike):
        return open_dataset(DataConfig(os.fspath(data)), spec)
    if model is None or np.shape(data)[1:] != model.data_shape:
        return crop_dataset(open_array(data, spec or DataSpec()))
    has_new_units = spec and spec.units and not spec.units.is_affine
    # Runs before format 4 read volumes as flat rows, and stored no spec.
    is_flat_volume = len(model.shape) == 4 and spec and not spec.dtype and not has_new_units
    if len(model.shape) in DEFAULT_LAYOUTS and not is_flat_volume:
        return open_array(data, spec or DataSpec(layout=DEFAULT_LAYOUTS[len(model.shape)]))
    # No layout has this rank. Normalize per channel of the last axis, as for time series.
    flat = np.reshape(data, (len(data), -1))
    signals = flat.reshape(len(data), -1, *(model.shape[-1:] or (1,)))
    units = spec.units if spec else open_array(signals, DataSpec(layout="NLC")).units
    rows = open_array(flat, DataSpec(layout="ND"))
    return replace(
        rows,
        shape=model.shape,
        read=lambda indices: rows.read(indices).reshape(-1, *model.shape),
        units=units,
        spec=None,
    )


def adapt_dataset_to_model(
    model: Model, dataset: Dataset, allow_unknown_classes: bool = False
) -> Dataset:
    """Returns `dataset` with the model's normalization and label indices.

    A class that the model lacks raises, or gets the null label with `allow_unknown_classes`.
    """
    dataset = dataset.with_normalization(model.units) if model.units else dataset
    if model.units == Normalization():
        dataset = replace(dataset, reading="values as they are")
    if model.condition and dataset.condition:
        condition = dataset.condition.with_normalization(model.condition.units)
        if model.condition.vector and condition.condition:
            vector = condition.condition.with_normalization(model.condition.vector.units)
            condition = replace(condition, condition=vector)
        dataset = replace(dataset, condition=condition)
    if not model.classes:
        return replace(dataset, labels=None)
    if dataset.labels is None:
        return replace(dataset, labels=np.full(len(dataset), model.num_classes, np.int32))
    if not dataset.classes:  # A user-constructed data set has the model's label indices.
        return replace(dataset, labels=model.bind(labels=dataset.labels).conditioning["labels"])
    label_by_name = {normalize_unicode(name): label for label, name in enumerate(model.classes)}
    if not any(map(is_number, model.classes)):
        label_by_name |= {str(label): label for label in range(model.num_classes)}
    unknown = [name for name in dataset.classes if name not in label_by_name]
    require(
        allow_unknown_classes or not unknown,
        f"The data has the classes {format_list(unknown)}, but the model has "
        f"{format_list(model.classes)}.",
    )
    label_map = np.array(
        [label_by_name.get(name, model.num_classes) for name in dataset.classes], np.int32
    )
    return replace(dataset, labels=label_map[dataset.labels], classes=model.classes)


def get_data_spec(model: Any, run_metadata: dict[str, Any] | None) -> DataSpec:
    """Returns the complete spec of a `Model` or `ModelSpec`, with its run's stored fields."""
    stored = parse_dataclass(DataSpec, (run_metadata or {}).get("dataset", {}).get("spec", {}))
    shape = model.data_shape
    stored = replace(stored, patch_size=shape[:-1]) if stored.patch_size else stored
    spec = stored.complete(shape, model.units or get_default_units(shape))
    if model.condition is None:
        return spec
    condition_spec = stored if model.condition.is_downscaled else stored.condition or DataSpec()
    vector_spec = None
    if vector := model.condition.vector:
        vector_spec = (stored.condition and stored.condition.condition) or DataSpec()
        vector_spec = vector_spec.complete(vector.shape, vector.units)
    # A condition is cut into patches only together with the data.
    condition_spec = replace(condition_spec, patch_size=None, condition=vector_spec)
    return replace(
        spec, condition=condition_spec.complete(model.condition.shape, model.condition.units)
    )
