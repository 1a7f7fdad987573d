"""Data sets from NumPy arrays, in memory or in a .npy or .npz file."""

import itertools
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddpm_jax.data.class_maps import order_rows_for_sampling
from ddpm_jax.data.dataset import Dataset, iterate_index_chunks, quantize_to_uint8
from ddpm_jax.data.decode_cache import decode_with_cache
from ddpm_jax.data.layouts import adapt_spec_to_vectors, find_layout, move_channels_last
from ddpm_jax.data.lazy_arrays import ArrayOpener, read_rows
from ddpm_jax.data.npz import is_one_hot, open_npz
from ddpm_jax.data.range_inference import detect_class_maps, interpret_values
from ddpm_jax.data.resizing import get_resized_shape, resize_image
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.normalization import Normalization, fill_masked_values
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint, get_file_signature

ROWS_PER_MAPPING = 8
"""Each scattered row may make 2 MB of a mapped file resident, until the file is mapped again."""


def open_array_file(path: Path, member: str | None, spec: DataSpec, split: str) -> Dataset:
    """Opens a .npy or .npz file. Rows are read on demand, so its contents must not change."""
    signature, dataset = get_file_signature(path), _read_array_file(path, member, spec, split)

    def require_unchanged() -> None:
        nonlocal signature
        if get_file_signature(path) != signature:  # Creating a hard link also changes it.
            new_signature, reopened = (
                get_file_signature(path),
                _read_array_file(path, member, spec, split),
            )
            require(
                reopened.has_same_examples(dataset),
                f"{path} has changed since the data set was opened. Load the data set again.",
            )
            signature = new_signature

    def read_file_rows(rows: np.ndarray) -> np.ndarray:
        require_unchanged()
        values = dataset.read(rows)
        require_unchanged()
        return values

    return replace(dataset, read=read_file_rows)


def _read_array_file(path: Path, member: str | None, spec: DataSpec, split: str) -> Dataset:
    try:
        if not _is_zip(path):  # The cached copy of a remote file has no .npz suffix.
            # Mapping the file for each read keeps the resident memory bounded.
            dataset = build_array_dataset(lambda: np.lib.format.open_memmap(path, "r"), spec, path)
        else:
            npz = open_npz(path, member, split)
            dataset = build_array_dataset(npz.open_array, spec, path, npz.labels, npz.classes)
            dataset = replace(dataset, split=npz.split, splits=npz.splits, unread=npz.unread)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: {error}") from None
    return dataset


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def load_digits_dataset(spec: DataSpec) -> Dataset:
    """Returns the 1,797 handwritten digits of Alpaydin and Kaynak, from scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = quantize_to_uint8(digits.images, (0, 16))
    return build_array_dataset(lambda: pixels, spec, "digits", digits.target)


def copy_array_to_dataset(array: Any, spec: DataSpec, labels: Any = None) -> Dataset:
    """Copies `array`, unless it is a memmap, so that later writes do not affect the data set."""
    try:
        values = array if isinstance(array, np.memmap) else np.array(fill_masked_values(array))
        return build_array_dataset(lambda: values, spec, None, labels)
    except ValueError as error:  # NumPy raises it for examples of unequal shapes.
        raise UserError(f"Cannot read the array: {error}") from None


def build_array_dataset(
    open_array: ArrayOpener,
    spec: DataSpec,
    origin: object,
    labels: Any = None,
    classes: Any = None,
) -> Dataset:
    """Returns the data set of the array that `open_array` returns, which is never read whole.

    `origin` identifies the source in cache keys. `classes` maps integer `labels` to class names.
    """
    spec = adapt_spec_to_vectors(open_array().shape, spec)
    layout, folded_shape = find_layout(open_array(), spec)
    size = open_array().shape[0]
    first = read_rows(open_array(), np.arange(1))
    stored_shape = move_channels_last(first, layout, folded_shape).shape[1:]

    def read_examples(rows: np.ndarray) -> np.ndarray:
        flat = rows.ravel()
        is_scattered = (np.diff(flat) != 1).any()
        parts = np.array_split(flat, len(flat) // ROWS_PER_MAPPING + 1 if is_scattered else 1)
        values = np.concatenate([read_rows(open_array(), part) for part in parts])
        values = move_channels_last(values, layout, folded_shape).reshape(
            *rows.shape, *stored_shape
        )
        return np.ascontiguousarray(values)

    def read_original(row: int) -> np.ndarray:
        """Returns a view where the array allows it, so that a patch costs only its own bytes."""
        return move_channels_last(np.asarray(open_array()[row : row + 1]), layout, folded_shape)[0]

    dataset = Dataset(size, stored_shape, read_examples, "", spec=spec, reading=f"{layout}, ")
    shape = get_resized_shape(dataset.shape, spec)
    is_categorical = detect_class_maps(
        spec, lambda: (read_examples(row[None])[0] for row in order_rows_for_sampling(size))
    )
    dataset = interpret_values(dataset.with_spec(layout=layout), spec, is_categorical)
    labels = None if labels is None else np.asarray(labels)
    labels = labels[:, 0] if labels is not None and labels.shape[1:] == (1,) else labels

    def hash_examples(read: Callable[[np.ndarray], np.ndarray], *prefix: object) -> str:
        return compute_fingerprint(
            itertools.chain(prefix, map(read, iterate_index_chunks(size, dataset.shape)))
        )

    index_labels = labels if labels is not None and labels.ndim == 1 else None
    fingerprint = hash_examples(dataset.__getitem__, shape, index_labels)
    contents = (
        compute_fingerprint([labels]) if dataset.is_8_bit else hash_examples(read_examples, labels)
    )
    dataset = replace(dataset, fingerprint=fingerprint, contents=contents)
    if spec.patch_size:
        dataset = replace(dataset, read_original=read_original)
    if shape != dataset.shape:
        dataset = resize_dataset(dataset, shape, origin or fingerprint)
    return dataset if labels is None else _add_labels(dataset, labels, classes)


def resize_dataset(
    dataset: Dataset,
    shape: tuple[int, ...],
    origin: object,
    resize: Callable[..., Any] = resize_image,
) -> Dataset:
    """Applies `resize(example, shape, value_range)` to each example, and caches the results."""
    units = dataset.units or Normalization()
    value_range, is_uint8 = units.range, dataset.is_8_bit and units.pixels
    dtype = np.dtype(np.uint8) if is_uint8 else units.dtype
    is_resized = resize is resize_image
    resize = partial(resize_image, nearest=True) if units.class_ids and is_resized else resize

    def resize_row(row: int) -> np.ndarray:
        example = dataset[[row]] if is_uint8 else dataset.values([row]).astype(dtype)
        return np.asarray(resize(example[0], shape, value_range))

    version = compute_fingerprint(
        [dataset.fingerprint, dataset.contents, value_range, dtype, units.class_ids]
    )
    read = decode_with_cache(
        resize_row, len(dataset), shape, dtype, (compute_fingerprint([origin, shape]), version)
    )

    def read_original(row: int) -> np.ndarray:
        example = dataset.get_original(row)
        return resize_image(example, (*example.shape[:-1], shape[-1]), value_range)

    result = replace(
        dataset,
        shape=shape,
        read=read,
        source_sizes=dataset.get_source_sizes(),
        read_original=read_original if is_resized else None,
    )
    if is_uint8 and value_range and value_range != (0, 255):
        black, white = value_range
        return replace(result, read=lambda rows: black + read(rows) * ((white - black) / 255))
    if value_range is None and shape[-1] != dataset.shape[-1]:
        raise UserError(
            f"data.channels is {shape[-1]}, but the data has {dataset.shape[-1]} channels and is "
            "not pixels, so it cannot be converted. Set --data.range, or omit --data.channels."
        )
    return result


def _add_labels(dataset: Dataset, labels: np.ndarray, classes: np.ndarray | None) -> Dataset:
    if labels.ndim == 2:
        require(is_one_hot(labels), f"`labels` of shape {labels.shape} must be one-hot.")
        labels = labels.argmax(1)
    if classes is None:
        return dataset.with_labels(labels)
    require(
        np.isin(labels, np.arange(len(classes))).all(),
        f"its labels must be indices into `classes`, from 0 to {len(classes) - 1}.",
    )
    return dataset.with_labels(classes[labels.astype(int)])
