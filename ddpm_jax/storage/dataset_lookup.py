"""Locates a run's training data, and opens other sources with the run's `DataSpec`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ddpm_jax.config.loading import (
    flatten_tables,
    parse_config,
)
from ddpm_jax.config.schema import Config
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.model_inputs import get_data_spec
from ddpm_jax.data.source_uri import (
    get_source_kind,
    get_source_member,
    get_source_path,
    to_absolute_source,
)
from ddpm_jax.data.sources import apply_spec, open_dataset, open_dataset_unchecked
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import get_role
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import is_remote
from ddpm_jax.storage.run_directory import Record, RunDirectory

_SOURCE_FIELDS = ("layout", "folded_shape", "file_type", "columns", "label_column")
"""The `DataSpec` fields that describe a source's storage, and may differ for another source."""

Changes = dict[str, tuple[Any, Any]]
"""The stored value and the new value, by name."""


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    metadata = {
        "images": len(dataset),
        "size": list(dataset.shape[:-1]),
        "channels": dataset.shape[-1] if dataset.shape else 1,
        "fingerprint": str(dataset.fingerprint),
        "contents": dataset.contents,
        "labels": compute_fingerprint([dataset.labels]),
        "classes": list(dataset.classes),
    }
    if condition := dataset.condition:
        metadata |= {
            "condition": "".join(
                part.fingerprint + part.contents
                for part in (condition, condition.condition)
                if part
            ),
            "condition_shape": list(condition.shape),
        }
    return metadata


def find_dataset_changes(stored: dict[str, Any], new: dict[str, Any]) -> Changes:
    """Compares two `[dataset]` tables. Older run formats lack `contents` or `labels`."""
    names = ["images", "size", "channels", "fingerprint", "condition", "condition_shape"]
    names += [name for name in ("contents", "labels") if name in stored]
    return {
        f"dataset.{n}": (stored.get(n), new.get(n)) for n in names if stored.get(n) != new.get(n)
    }


def read_stored_config(run: RunDirectory, record: Record) -> Config:
    try:
        return parse_config(flatten_tables(record))
    except UserError as error:
        raise UserError(f"{run.config}: {error}") from None


def list_dataset_locations(run: RunDirectory, record: Record) -> list[DataConfig]:
    """Returns the recorded location of the data, and its location if it moved with the run."""
    config = read_stored_config(run, record).data
    if not config.source:
        return []
    old_run_path = get_source_path(record.get("dataset", {}).get("run_folder"))

    def rebase_source(source: str | None, directory: str) -> str | None:
        path = get_source_path(source)
        if source is None or path is None or is_remote(path):
            return source
        if old_run_path and os.path.isabs(path):
            path = os.path.relpath(path, old_run_path)
        member = get_source_member(source)
        return to_absolute_source(path + (f":{member}" if member else ""), directory)

    # Without `run_folder`, the paths are relative to an unrecorded working directory.
    bases = [] if is_remote(run.path) else [run.path] if old_run_path else list(run.path.parents)
    rebased = [
        replace(
            config,
            source=rebase_source(config.source, directory),
            condition=rebase_source(config.condition, directory),
            vector=rebase_source(config.vector, directory),
            validation=rebase_source(config.validation_source, directory) or config.validation,
        )
        for directory in map(os.fspath, bases)
    ]
    return list(dict.fromkeys([config, *rebased] if old_run_path else [*rebased, config]))


def get_stored_spec(run: RunDirectory, record: Record) -> DataSpec | None:
    """Returns the run's `DataSpec`, or None if the run stores no normalization."""
    model = run.read_spec()
    return get_data_spec(model, record) if model.units else None


def is_training_data(dataset: Dataset, record: Record) -> bool:
    return not find_dataset_changes(record.get("dataset", {}), describe_dataset(dataset))


def find_training_data(
    run: RunDirectory, record: Record, spec: DataSpec | None, configs: list[DataConfig]
) -> tuple[DataConfig, Dataset]:
    """Returns the first of `configs` whose data matches the run's fingerprint, and that data."""
    require(configs, f"{run.path} records no data source. Set --data.source.")
    splits = record.get("dataset", {}).get("fallback_splits", ())
    fallbacks = [replace(config, split=split) for split in splits for config in configs]
    errors, mismatches = [], []
    for config in configs + fallbacks:
        try:
            dataset = reopen_data(partial(open_dataset_unchecked, config), spec, record)
        except UserError as error:
            errors.append(str(error).splitlines()[0])
            continue
        changes = find_dataset_changes(record.get("dataset", {}), describe_dataset(dataset))
        if not changes:
            return config, dataset
        mismatches.append(f"{config.source} holds other data now: {', '.join(changes)} changed.")
    raise UserError(
        f"The training data of {run.path} was not found. {(mismatches or errors)[0]}\n"
        "Set --data.source."
    )


def reopen_data(
    open_data: Callable[..., Dataset], spec: DataSpec | None, record: Record
) -> Dataset:
    """Opens a run's data with its `spec`.

    A custom model may define its normalization. The stored fingerprint is then that of the data
    under the inferred normalization.
    """
    dataset = open_data(spec)
    if spec and "model" in record.get("passed", ()) and not is_training_data(dataset, record):
        inferred = open_data(None)
        return apply_spec(inferred, spec) if is_training_data(inferred, record) else dataset
    return dataset


def open_model_data(
    model: Model, run: RunDirectory | None, requested: DataConfig
) -> tuple[DataConfig, Dataset]:
    """Opens the source in `requested`, or else the training data, with the model's `DataSpec`."""
    record = (run and run.read_record()) or {}
    spec, requested_spec = get_data_spec(model, record), DataSpec.from_config(requested)
    overrides = {name: getattr(requested_spec, name) for name in _SOURCE_FIELDS}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if requested.source:
        trained = read_stored_config(run, record).data if run else DataConfig()
        config = replace(
            requested,
            condition=requested.condition or (trained.condition if trained.downscale else None),
            flip=requested.flip or trained.flip,
        )
        if to_absolute_source(requested.source) == trained.source:
            config = replace(config, split=trained.split, validation=trained.validation)
        elif (
            get_source_kind(requested.source) == "files"
            and get_role(trained.split) == requested.split == "train"
        ):
            config = replace(config, split=trained.split)
        return config, open_dataset(config, replace(spec, **overrides))
    require(
        not (requested.condition or requested.vector or overrides),
        "--data.condition, --data.vector and --data.layout require --data.source.",
    )
    if run is None:
        raise UserError("An in-memory Model records no data source. Pass data=.")
    if requested.tfds_dir:
        record = record | {"data": record.get("data", {}) | {"tfds_dir": requested.tfds_dir}}
    stored = get_stored_spec(run, record) if record else None
    config, dataset = find_training_data(run, record, stored, list_dataset_locations(run, record))
    return config, dataset if dataset.shape == model.data_shape else open_dataset_unchecked(
        config, spec
    )
