"""Splits a data set into training and validation examples."""

from dataclasses import replace

import numpy as np

from ddpm_jax.data.batching import shuffle_indices
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.patches import PatchGrid
from ddpm_jax.data.sources import open_dataset, open_held_out_split
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import get_role
from ddpm_jax.errors import require

MIN_SIZE_TO_SPLIT, MIN_SOURCES_TO_SPLIT = 100, 20
VALIDATION_FRACTION = 0.05
MIN_VALIDATION_SIZE, MAX_VALIDATION_SIZE = 10, 512


def split_train_validation(dataset: Dataset, config: DataConfig) -> tuple[Dataset, Dataset | None]:
    """Returns the training set, and the validation set or None, as `config.validation` sets."""
    if config.validation_source:
        return dataset, _open_validation_source(dataset, config)
    if config.validation.lower() == "none":
        return dataset, None
    if dataset.spec and (
        held_out := open_held_out_split(dataset, config, dataset.spec.validation_splits)
    ):
        return dataset, held_out
    if len(dataset) < MIN_SIZE_TO_SPLIT:
        return dataset, None
    if dataset.patch_grid:
        rows, excluded_rows = _select_validation_patches(dataset.patch_grid, dataset.labels)
    else:
        rows = excluded_rows = _select_rows(len(dataset), dataset.labels, MIN_VALIDATION_SIZE)
    if not rows.size:
        return dataset, None
    return dataset.subset(np.delete(np.arange(len(dataset)), excluded_rows)), dataset.subset(rows)


def _select_rows(size: int, labels: np.ndarray | None, min_count: int) -> np.ndarray:
    """Returns rows that do not depend on the run's seed. Each class retains a training example."""
    order = shuffle_indices(size, seed=0, epoch=2**32)
    if labels is not None:
        order = np.delete(order, np.unique(np.asarray(labels)[order], return_index=True)[1])
    count = max(int(VALIDATION_FRACTION * size), min_count)
    return np.sort(order[: min(count, MAX_VALIDATION_SIZE)])


def _select_validation_patches(
    grid: PatchGrid, labels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the validation rows, and the rows that training must omit so as not to see them.

    It holds out whole sources if there are many, and otherwise the last patches of each.
    """
    sources, starts, counts = np.unique(grid.sources, return_index=True, return_counts=True)
    if len(sources) >= MIN_SOURCES_TO_SPLIT:
        held_out = _select_rows(len(sources), None if labels is None else labels[starts], 2)
        excluded_rows = np.flatnonzero(np.isin(grid.sources, sources[held_out]))
        return _limit_rows(excluded_rows), excluded_rows
    # A patch excludes up to 2^axes rows, which must be a small part of its source.
    is_large = counts >= 4 * 2 ** len(grid.patch_size)
    held_out_counts = np.ceil(VALIDATION_FRACTION * counts) * is_large
    first_held_out = np.repeat(starts + counts - held_out_counts, counts)
    rows = _limit_rows(np.flatnonzero(np.arange(len(grid.sources)) >= first_held_out))
    return rows, grid.find_overlapping_rows(rows)


def _limit_rows(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows[shuffle_indices(len(rows), seed=0, epoch=2**32)[:MAX_VALIDATION_SIZE]])


def _open_validation_source(dataset: Dataset, config: DataConfig) -> Dataset:
    require(
        not dataset.condition or config.downscale,
        "data.validation cannot name a source when data.condition is set. Add a val split to "
        "both sources, and use --data.validation auto.",
    )
    # Swapping the sources excludes a training source that is inside the validation source.
    config = replace(
        config, source=config.validation_source, validation=config.source or "none", split="train"
    )
    spec = dataset.spec or DataSpec().complete(dataset.shape, dataset.get_units())
    validation = open_dataset(config, spec)
    if get_role(validation.split or "") == "train":
        validation = open_held_out_split(validation, config, ("validation", "test")) or validation
    require(
        not validation.has_same_examples(dataset),
        f"data.validation is {config.source}, the training data. Use auto to hold out a subset.",
    )
    require(
        validation.shape == dataset.shape,
        f"The validation examples have shape {validation.shape}, expected {dataset.shape}.",
    )
    return validation
