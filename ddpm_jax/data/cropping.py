"""`data.crop = "random"`: converts a data set of whole examples to one of their patches."""

from dataclasses import replace
from typing import Any

import numpy as np

from ddpm_jax.data.dataset import Dataset, RowReader
from ddpm_jax.data.decode_cache import decode_ragged_with_cache
from ddpm_jax.data.patches import PatchGrid
from ddpm_jax.data.resizing import downscale_bicubic
from ddpm_jax.errors import UserError, format_shape, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint


def crop_dataset(dataset: Dataset) -> Dataset:
    """Returns the patches of `dataset` and of its condition, if its spec has a `patch_size`."""
    if not (dataset.spec and dataset.spec.patch_size is not None):
        return dataset
    patch_size, sizes = np.array(dataset.spec.patch_size), dataset.get_source_sizes()
    require(
        len(patch_size) == sizes.shape[1] > 0,
        f"data.crop is random, but examples of shape {dataset.shape} have {sizes.shape[1]} spatial "
        "axes. Use one data.image_size for signals and volumes, and no crop for vectors.",
    )
    row = int((sizes < patch_size).any(1).argmax())
    require(
        (sizes[row] >= patch_size).all(),
        f"{dataset.get_name(row)} is {format_shape(sizes[row])}, smaller than the patch size "
        f"{format_shape(patch_size)}. Reduce --data.image-size, or remove it.",
    )
    condition, factor = dataset.condition, _find_condition_factor(dataset)
    require(
        not (patch_size % factor).any(),
        f"data.image_size is {format_shape(patch_size)}, but must be a multiple of {factor}, the "
        "ratio of the data's resolution to the condition's.",
    )
    grid = PatchGrid.from_sizes(sizes, patch_size, factor)
    if condition and len(condition.shape) > 1:
        vector = condition.condition and _repeat_rows(condition.condition, grid)
        condition = replace(_read_patches(condition, grid, factor), condition=vector)
    elif condition:
        condition = _repeat_rows(condition, grid)
    return replace(
        _read_patches(dataset, grid, 1),
        condition=condition,
        patch_grid=grid,
        reading=f"{dataset.reading}, random patches of {len(dataset):,} whole example(s)",
    )


def describe_originals(read_original: RowReader, shapes: list[tuple[int, ...]]) -> dict[str, Any]:
    """Returns the `Dataset` fields of examples of different `shapes`.

    Until `crop_dataset` is applied, `read` cuts them to the smallest size.
    """
    shape = tuple(np.min(shapes, 0).tolist())
    return {
        "shape": shape,
        "read": lambda rows: np.stack([read_original(row)[*map(slice, shape)] for row in rows]),
        "read_original": read_original,
        "source_sizes": np.array(shapes)[:, :-1],
    }


def downscale_originals(dataset: Dataset, factor: int, origin: object) -> Dataset:
    """Downscales each whole image, without the rows and columns beyond a multiple of `factor`."""
    sizes, units = dataset.get_source_sizes() // factor, dataset.get_units()
    require(sizes.all(), f"downscale:{factor} needs images of at least {factor}×{factor} pixels.")
    is_bytes = dataset.get_original(0).dtype == np.uint8 and units.range == (0, 255)
    dtype = np.dtype(np.uint8) if is_bytes else units.dtype
    shapes = [(*size, dataset.shape[-1]) for size in sizes.tolist()]

    def downscale_row(row: int) -> np.ndarray:
        height, width, _ = shapes[row]
        image = dataset.get_original(row)[: height * factor, : width * factor]
        return downscale_bicubic(image.astype(dtype), shapes[row])

    name = compute_fingerprint([origin, factor, dataset.shape[-1], "originals"])
    version = compute_fingerprint([dataset.fingerprint, dataset.contents, dtype])
    originals = decode_ragged_with_cache(downscale_row, shapes, dtype, (name, version))
    return replace(dataset, labels=None, **describe_originals(originals, shapes))


def _find_condition_factor(dataset: Dataset) -> int:
    """Returns the integer ratio of the data's resolution to its condition's."""
    condition = dataset.condition
    if condition is None or len(condition.shape) == 1:
        return 1
    sizes, condition_sizes = dataset.get_source_sizes(), condition.get_source_sizes()
    factor = max(round(sizes.sum() / condition_sizes.sum()), 1)
    # A downscaled size is rounded down or up.
    is_misaligned = (abs(sizes - factor * condition_sizes) >= factor).any(1)
    if is_misaligned.any():
        row = int(is_misaligned.argmax())
        raise UserError(
            f"{dataset.get_name(row)} is {format_shape(sizes[row])} and its condition "
            f"{format_shape(condition_sizes[row])}. With data.crop random, all conditions must "
            "have the data's size, or be smaller by one integer factor."
        )
    return factor


def _read_patches(dataset: Dataset, grid: PatchGrid, factor: int) -> Dataset:
    """Returns the patches of `dataset`, whose resolution is 1 / `factor` of the grid's."""
    size = (grid.patch_size // factor).tolist()

    def read_patch_rows(rows: np.ndarray, variates: np.ndarray | None = None) -> np.ndarray:
        offsets = grid.get_offsets(rows, variates) // factor
        patches = np.empty((len(rows), *size, dataset.shape[-1]), dtype)
        for source in np.unique(grid.sources[rows]).tolist():
            original = dataset.get_original(source)
            for index in np.flatnonzero(grid.sources[rows] == source):
                patches[index] = original[*map(slice, offsets[index], offsets[index] + size)]
        return patches

    dtype = dataset.get_original(0).dtype
    patches = _repeat_rows(dataset, grid)
    return replace(
        patches,
        shape=(*size, dataset.shape[-1]),
        read=read_patch_rows,
        read_random=read_patch_rows,
        fingerprint=compute_fingerprint([patches.fingerprint, size]),
    )


def _repeat_rows(dataset: Dataset, grid: PatchGrid) -> Dataset:
    """Returns one row for each patch, without what describes a whole example."""
    stripped = replace(dataset, names=(), source_sizes=None, read_original=None, condition=None)
    return stripped.subset(grid.sources)
