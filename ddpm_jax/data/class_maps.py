"""Detects class maps, such as segmentation masks, whose values are IDs and not intensities."""

from collections.abc import Iterable

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.errors import format_list, require

SAMPLE_SIZE = 64
MAX_CLASSES = 256
MAX_CLASSES_PER_EXAMPLE = 48
MIN_FLAT_FRACTION = 0.5
"""Fraction of foreground pixels that equal their left neighbour. It is far lower in photos."""
MAX_UNKNOWN_FRACTION = 0.02
"""Fraction of pixels that may have unknown IDs: the training split may lack a rare class."""
VOID_ID = 255
MAX_ID_OF_FEW_CLASSES, MAX_ID_OF_MANY_CLASSES, MAX_DENSE_ID = 63, 127, 200


def order_rows_for_sampling(row_count: int) -> np.ndarray:
    """Returns evenly spaced row indices, then the rest, which are read if most masks are empty."""
    spaced = np.unique(np.linspace(0, row_count - 1, SAMPLE_SIZE).astype(int))
    return np.concatenate([spaced, np.delete(np.arange(row_count), spaced)])


def is_class_map(examples: Iterable[np.ndarray]) -> bool:
    """Returns whether the unresized `examples` are class maps.

    It stops at the first counterexample, or after `SAMPLE_SIZE` non-constant examples.
    """
    sample_count = 0
    ids, flat_count, foreground_count, is_uint8 = set(), 0, 0, True
    for example in examples:
        if (
            example.ndim < 3
            or example.shape[-1] not in (1, 3)
            or (example.shape[-1] == 3 and (example != example[..., :1]).any())
        ):
            return False
        plane, is_uint8 = example[..., 0], example.dtype == np.uint8
        is_present = ~np.isnan(plane)
        values, counts = np.unique(plane[is_present], return_counts=True)
        if not len(values):
            continue
        if len(values) > MAX_CLASSES_PER_EXAMPLE or not _are_integers(values):
            return False
        ids.update(values.tolist())
        foreground = (plane[:, 1:] != values[counts.argmax()]) & is_present[:, 1:]
        flat_count += int(np.sum(foreground & (plane[:, 1:] == plane[:, :-1])))
        foreground_count += int(foreground.sum())
        sample_count += len(values) > 1
        if sample_count == SAMPLE_SIZE:
            break
    if ids == {0, 1}:
        return True
    ids.discard(VOID_ID)
    if len(ids) < 2 or flat_count <= MIN_FLAT_FRACTION * foreground_count:
        return False
    # Flat regions whose grey levels span the 8-bit range are a drawing.
    is_dense = max(ids) <= max(
        MAX_ID_OF_MANY_CLASSES if len(ids) > 4 else MAX_ID_OF_FEW_CLASSES,
        min(2 * len(ids), MAX_DENSE_ID),
    )
    return is_dense or not (is_uint8 or max(ids) <= VOID_ID or max(ids) == 65535)


def find_class_ids(dataset: Dataset) -> tuple[int, ...]:
    """Returns the sorted IDs of all examples, or () if the values cannot be class IDs."""
    ids = np.empty(0)
    for _, values in dataset.iterate_stored_values():
        ids = np.union1d(ids, np.unique(values))
        ids = ids[~np.isnan(ids)]
        if len(ids) > MAX_CLASSES or not _are_integers(ids):
            return ()
    return tuple(map(int, ids)) if len(ids) > 1 else ()


def require_known_ids(dataset: Dataset, class_ids: tuple[int, ...]) -> None:
    """Rejects too many IDs outside `class_ids`. A binary mask may have another foreground ID."""
    unknown, unknown_count = np.empty(0), 0
    total_count = 0
    for _, values in dataset.iterate_stored_values():
        total_count += values.size
        values = values[~(np.isin(values, class_ids) | np.isnan(values))]
        unknown = np.union1d(unknown, values)[:MAX_CLASSES]
        unknown_count += len(values)
    is_binary = len(class_ids) == 2 and len(unknown) == 1 and unknown[0] > class_ids[-1]
    require(
        is_binary or unknown_count <= MAX_UNKNOWN_FRACTION * total_count,
        f"The model takes the class IDs {format_list(class_ids, 8)}, but the data also has "
        f"{format_list((f'{value:g}' for value in unknown), 8)}.",
    )


def _are_integers(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (values == np.round(values.astype(float))).all())
