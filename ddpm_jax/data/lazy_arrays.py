"""Reads rows of an array that is not in memory, such as an HDF5, Zarr or xarray variable."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np


class LazyArray(Protocol):
    """An array whose `array[start:stop]` reads only those rows. Missing values are NaN."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, key: Any, /) -> Any: ...


ArrayOpener = Callable[[], LazyArray]


def read_rows(array: LazyArray, rows: np.ndarray) -> np.ndarray:
    """Returns `array[rows]`, for `rows` of shape `[n]` in any order and with repeats."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)[rows]
    if not len(rows):
        return np.empty((0, *array.shape[1:]), array.dtype)
    size = array.shape[0]
    if rows.min() < -size or rows.max() >= size:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are out of bounds for size {size}.")
    # Slices are the only index that every library supports, and the fastest.
    unique_rows, inverse = np.unique(rows % size, return_inverse=True)
    runs = np.split(unique_rows, np.flatnonzero(np.diff(unique_rows) > 1) + 1)
    blocks = [np.asarray(array[int(run[0]) : int(run[-1]) + 1]) for run in runs]
    return np.concatenate(blocks, dtype=array.dtype)[inverse]
