"""Opens a source, by name or in memory, as a `Dataset`."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ddpm_jax.data.arrays import copy_array_to_dataset
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.cropping import crop_dataset
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.image_io import list_pages, open_pil_image, wrap_decode_errors
from ddpm_jax.data.npz import has_fractions
from ddpm_jax.data.paired import (
    add_vector,
    downscale_dataset,
    pair_examples,
    require_aligned_pairs,
    require_unambiguous_order,
)
from ddpm_jax.data.source_readers import find_half, list_image_files, read_source
from ddpm_jax.data.source_uri import (
    HALVES,
    get_source_kind,
)
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import ALL_SPLITS, find_counterpart
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.dataclass_parsing import parse_dataclass
from ddpm_jax.runtime.paths import as_path
from ddpm_jax.runtime.progress import log_message


def load_dataset(
    source: Any, labels: Any = None, condition: Any = None, vector: Any = None, **settings: Any
) -> Dataset:
    """Opens a data set from any `--data.source`, or from an array.

    Args:
        source: A path, "digits", "tfds:NAME", or an array of shape `[examples, ...]`.
        labels: The class of each example, of shape `[examples]`. With an array as the source, they
            may be one-hot.
        condition: A second source or array, a `Dataset`, or "downscale:N". It holds images, or
            vectors of shape `[examples, features]` or `[examples]`.
        vector: A source, an array or a `Dataset` of vectors, beside a `condition` of images.
        **settings: The other `--data` options, such as `image_size`.

    Returns:
        A `Dataset`, whose examples have shape `[height, width, channels]`,
            `[depth, height, width, channels]`, `[length, channels]` or `[features]`.
    """
    arguments = {"source": source, "condition": condition}
    names = {key: os.fspath(v) for key, v in arguments.items() if isinstance(v, str | os.PathLike)}
    vector = os.fspath(vector) if isinstance(vector, os.PathLike) else vector
    require(
        vector is None or condition is not None,
        "`vector` is set, but `condition` is not. Pass a vector alone as `condition`.",
    )
    require(
        labels is None or not has_fractions(np.asarray(labels)),
        "`labels` has floats that are not whole numbers, so they are not classes. Pass continuous "
        "values as `condition=`.",
    )
    names |= {"vector": vector} if isinstance(vector, str) and "condition" in names else {}
    config = parse_dataclass(DataConfig, settings | names)
    spec = replace(
        DataSpec.from_config(config), is_paired=condition is not None and not config.downscale
    )
    if config.source:
        dataset = _open_source(config, spec)
        if labels is not None:
            require_unambiguous_order(dataset.names, "`labels`")
            dataset = dataset.with_labels(labels)
    else:
        dataset = open_array(source, spec, labels)
    require(
        dataset.split or config.split in ("train", ALL_SPLITS),
        f"split is {config.split!r}, but {config.source or 'an array'} has no splits.",
    )
    dataset = _add_conditions(dataset, config, spec, condition, vector)
    require_aligned_pairs(dataset)
    log_unread_inputs(dataset)
    return crop_dataset(dataset)


def open_dataset(config: DataConfig, spec: DataSpec | None = None) -> Dataset:
    """Opens the sources of `config`. `spec`, if given, overrides its preprocessing settings."""
    dataset = _open_whole_examples(config, spec)
    require_aligned_pairs(dataset)
    return crop_dataset(dataset)


def open_dataset_unchecked(config: DataConfig, spec: DataSpec | None) -> Dataset:
    """Like `open_dataset` without the alignment check, for data that a run has accepted."""
    return crop_dataset(_open_whole_examples(config, spec))


def _open_whole_examples(config: DataConfig, spec: DataSpec | None) -> Dataset:
    spec = spec or DataSpec.from_config(config)
    return _add_conditions(
        _open_source(config, spec), config, spec, config.condition, config.vector
    )


def open_array(array: Any, spec: DataSpec, labels: Any = None) -> Dataset:
    return _complete_spec(copy_array_to_dataset(array, spec, labels), spec)


def apply_spec(dataset: Dataset, spec: DataSpec) -> Dataset:
    """Returns `dataset` with the normalization of `spec`, or unchanged if it is partial."""
    return replace(dataset.with_normalization(spec.units), spec=spec) if spec.units else dataset


def log_unread_inputs(dataset: Dataset) -> None:
    if dataset.unread:
        log_message(f"Not read: {'; '.join(dataset.unread)}.")


def open_held_out_split(
    dataset: Dataset, config: DataConfig, roles: Sequence[str] = ("test", "validation")
) -> Dataset | None:
    """Opens another split of the source, with the first of `roles` that exists, or returns None."""
    condition = dataset.condition if config.condition else None
    parts = (None if config.downscale else condition, condition and condition.condition)
    paired = [part for part in parts if part]
    for role in roles if config.source else ():
        split = find_counterpart(dataset.split, role, dataset.splits)
        if split and all(find_counterpart(part.split, role, part.splits) for part in paired):
            # The condition's source may use a different name for this split.
            split = split if all(split in part.splits for part in paired) else role
            return open_dataset_unchecked(replace(config, split=split), dataset.spec)
    return None


def contains_images(config: DataConfig) -> bool:
    """Returns whether the source has standard images, not float fields. True if unreadable."""
    with contextlib.suppress(UserError):  # Opening the source reports it.
        listing, files = list_image_files(config)
        if not files:
            return False
        with wrap_decode_errors(files[0].path), listing.open(files[0]) as stream:
            return list_pages(stream)[0].is_standard_image
    return True


def find_median_short_side(config: DataConfig) -> int | None:
    """Returns the median shorter side of up to 32 image files of the training split."""
    if get_source_kind(config.source or "digits") != "files":
        return None
    listing, files = list_image_files(config)
    short_sides, part_count = [], 2 if find_half(config) else 1
    for file in files[:: len(files) // 32 + 1]:
        # Opening the source reports unreadable files.
        with (
            contextlib.suppress(UserError),
            wrap_decode_errors(file.path),
            listing.open(file) as stream,
        ):
            width, height = open_pil_image(stream).size
            short_sides.append(min(height, width // part_count))
    return int(np.median(short_sides)) if short_sides else None


def sample_random_subset(dataset: Dataset, max_size: int | None, seed: int) -> Dataset:
    """Returns at most `max_size` examples, chosen at random because sources are often sorted."""
    require(
        max_size is None or max_size >= 1, f"The example count must be at least 1, got {max_size}."
    )
    if max_size is None or max_size >= len(dataset):
        return dataset
    return dataset.subset(np.sort(np.random.default_rng(seed).permutation(len(dataset))[:max_size]))


def _add_conditions(
    dataset: Dataset, config: DataConfig, spec: DataSpec, condition: Any, vector: Any
) -> Dataset:
    """Pairs `dataset` with `condition` and `vector`: sources, arrays, data sets or None."""
    if config.downscale:
        origin = config.source or dataset.fingerprint, dataset.split
        dataset = replace(dataset, condition=downscale_dataset(dataset, config.downscale, origin))
    elif condition is not None:
        condition_spec = spec.get_condition_spec(dataset.shape)
        opened = _open_paired_dataset(condition, dataset, config, condition_spec)
        dataset = pair_examples(dataset, opened)
    if vector is not None:
        vector_spec = spec.condition and spec.condition.condition
        vector_spec = vector_spec or DataSpec(is_paired=True, target_shape=dataset.shape)
        dataset = add_vector(dataset, _open_paired_dataset(vector, dataset, config, vector_spec))
    return replace(dataset, flip=config.flip and len(dataset.shape) >= 3)


def open_paired_source(source: str, target: Dataset, spec: DataSpec) -> Dataset:
    """Opens `source`. A table that names the files of `target` gets one row for each of them."""
    return _open_source(DataConfig(source), spec, target)


def _open_paired_dataset(data: Any, target: Dataset, config: DataConfig, spec: DataSpec) -> Dataset:
    """Opens a condition of `target`, whose own source is `config.source`."""
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | os.PathLike):
        return open_array(data, spec)
    name = os.fspath(data)
    require(
        name not in HALVES or as_path(name).exists(),
        f"{name} does not exist. For side-by-side images, set --data.condition "
        f"{config.source}:{name}.",
    )
    # The other sources stay in the config, so that their files and columns are not read.
    others = [source for source in config.sources[:3] if source and source != name]
    first, second, *_ = *others, None, None
    return _open_source(replace(config, source=name, condition=first, vector=second), spec, target)


def _open_source(config: DataConfig, spec: DataSpec, target: Dataset | None = None) -> Dataset:
    dataset = read_source(config, spec, target)
    if dataset.split:
        dataset = replace(dataset, reading=f"the split {dataset.split}, {dataset.reading}")
    return _complete_spec(dataset, spec)


def _complete_spec(dataset: Dataset, spec: DataSpec) -> Dataset:
    """Returns `dataset` with a complete spec: `spec` itself, or else the inferred one."""
    if spec.is_complete:
        return apply_spec(dataset, spec)
    assert dataset.spec and dataset.units
    return replace(dataset, spec=dataset.spec.complete(dataset.shape, dataset.units))
