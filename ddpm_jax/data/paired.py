"""Pairs each example with its conditioning input, for image-to-image models."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddpm_jax.data.arrays import resize_dataset
from ddpm_jax.data.cropping import downscale_originals
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.resizing import downscale_bicubic
from ddpm_jax.data.source_uri import strip_suffix
from ddpm_jax.errors import UserError, format_list, format_shape, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint

ASPECT_RATIO_TOLERANCE = 0.01


def downscale_dataset(dataset: Dataset, factor: int, origin: object) -> Dataset:
    *spatial_shape, channels = dataset.shape
    patch_size = dataset.spec and dataset.spec.patch_size
    require(
        len(spatial_shape) == 2 and not np.any(np.remainder(patch_size or spatial_shape, factor)),
        f"downscale:{factor} needs images whose height and width are multiples of {factor}, got "
        f"shape {patch_size or dataset.shape}.",
    )
    if patch_size:
        downscaled = downscale_originals(dataset, factor, origin)
    else:
        shape = (*(length // factor for length in spatial_shape), channels)
        downscaled = resize_dataset(
            replace(dataset, labels=None), shape, (origin, dataset.shape), downscale_bicubic
        )
    return replace(
        downscaled,
        fingerprint=compute_fingerprint([dataset.fingerprint, factor]),
        is_downscaled=True,
    )


def pair_examples(dataset: Dataset, condition: Dataset) -> Dataset:
    """Returns `dataset` with `condition`, matched by file stem if both have names, else by row."""
    require(
        len(condition.shape) in (1, len(dataset.shape)),
        f"The condition must be a vector or have the data's rank, got shapes {condition.shape} and "
        f"{dataset.shape}.",
    )
    require(
        not condition.has_same_examples(dataset),
        "data.condition is the same as data.source. Select an array or a column as FILE:NAME, or "
        "half of each image as SOURCE:left.",
    )
    return _with_condition(
        dataset, _match_examples(dataset, condition, "condition"), condition.unread
    )


def add_vector(dataset: Dataset, vector: Dataset) -> Dataset:
    """Returns `dataset` with `vector` as the condition of its condition."""
    condition = dataset.condition
    assert condition
    require(
        len(vector.shape) == 1 and len(condition.shape) > 1,
        f"data.vector must hold vectors and data.condition must not, got the shapes {vector.shape} "
        f"and {condition.shape}. Put all vectors in data.condition, such as FILE.csv:A,B.",
    )
    condition = _with_condition(condition, _match_examples(dataset, vector, "vector"), ())
    return _with_condition(dataset, condition, vector.unread)


def _with_condition(dataset: Dataset, condition: Dataset, unread: Sequence[str]) -> Dataset:
    notes = (f"{item} (condition)" for item in unread if item not in dataset.unread)
    dataset = dataset.with_spec(condition=condition.spec)
    return replace(dataset, condition=condition, unread=(*dataset.unread, *notes))


def _match_examples(dataset: Dataset, other: Dataset, setting: str) -> Dataset:
    """Returns `other`, the source of data.`setting`, in the order of `dataset`."""
    if dataset.names and other.names:
        rows, other_rows = _index_names_by_stem(dataset), _index_names_by_stem(other)
        reading = other.reading
        if rows.keys().isdisjoint(other_rows):
            rows, other_rows = _strip_affixes_if_equal(rows, other_rows)
            if other_row := [other_rows[stem] for stem in rows if stem in other_rows][:1]:
                reading += f", {other.names[other_row[0]]} paired with {dataset.names[0]}"
        unmatched = [dataset.names[row] for stem, row in rows.items() if stem not in other_rows]
        unmatched += [
            f"{other.names[row]} ({setting})"
            for stem, row in other_rows.items()
            if stem not in rows
        ]
        require(
            not unmatched,
            f"data.source and data.{setting} must have the same file names. Unmatched: "
            f"{format_list(unmatched, 10)}.",
        )
        other = replace(
            other.subset(np.array([other_rows[stem] for stem in rows])), reading=reading
        )
    require(
        len(other) == len(dataset),
        f"data.source has {len(dataset):,} examples, but data.{setting} has {len(other):,}.",
    )
    return other


def _strip_affixes_if_equal(*indices: dict[str, int]) -> list[dict[str, int]]:
    """Returns both indices by the varying part of their stems, if that is how they differ.

    0001x4 then matches 0001, and label_7 matches image_7.
    """
    stripped = [dict(zip(_strip_affixes(list(i)), i.values(), strict=True)) for i in indices]
    return stripped if stripped[0].keys() & stripped[1].keys() else list(indices)


def _strip_affixes(stems: list[str]) -> list[str]:
    """Removes the words and numbers that all `stems` start or end with, except for the last one."""
    tokens = [re.findall(r"\d+|[^\W\d_]+|.", stem) for stem in stems]
    for end in (-1, 0):
        while min(map(len, tokens)) > 1 and len({parts[end] for parts in tokens}) == 1:
            for parts in tokens:
                del parts[end]
    return list(map("".join, tokens))


def require_aligned_pairs(dataset: Dataset) -> None:
    """Rejects pairs whose order is ambiguous, or which the centre crop would misalign."""
    condition = dataset.condition
    if condition is None:
        return
    for part in (condition, condition.condition):
        if part and not (dataset.names and part.names):
            require_unambiguous_order(dataset.names or part.names, "the rows of the array")
    if condition.is_downscaled or len(condition.shape) != 3:
        return
    sizes, condition_sizes = dataset.get_source_sizes(), condition.get_source_sizes()
    log_ratios = np.log(sizes[:, 0] / sizes[:, 1] * condition_sizes[:, 1] / condition_sizes[:, 0])
    rounding_error = 1 / np.minimum(sizes, condition_sizes).min(1)  # One may be a resized copy.
    is_misaligned = abs(log_ratios) > np.maximum(ASPECT_RATIO_TOLERANCE, rounding_error)
    row, names = is_misaligned.argmax(), dataset.names or condition.names
    require(
        not is_misaligned.any(),
        f"{names[row] if names else f'Row {row}'} is {format_shape(sizes[row])} and its "
        f"condition {format_shape(condition_sizes[row])}, after EXIF rotation. Crop or "
        "rotate one to the same aspect ratio.",
    )


def require_unambiguous_order(names: Sequence[str], target: str) -> None:
    """Rejects file names whose alphabetical order differs from their numerical order."""
    keys = [re.sub(r"\d+", lambda match: match[0].zfill(32), name) for name in names]
    for row in range(1, len(keys)):
        if keys[row] < keys[row - 1]:
            raise UserError(
                f"The file order is ambiguous for matching {target}: {names[row - 1]} sorts "
                f"before {names[row]} as text, but after it numerically. Zero-pad the numbers."
            )


def _index_names_by_stem(dataset: Dataset) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, name in enumerate(dataset.names):
        page = "".join(posixpath.splitext(name)[1].partition("#")[1:])
        first = rows.setdefault(strip_suffix(name) + page, row)
        require(
            first == row,
            f"{dataset.names[first]} and {name} have the same stem, so pairing is ambiguous. "
            "Rename one.",
        )
    return rows
