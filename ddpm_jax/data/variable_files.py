"""Concatenates the variables of several HDF5 or NetCDF files, such as one file for each year."""

import bisect
import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddpm_jax.data.variable_stores import VariableStore
from ddpm_jax.data.variables import Tile, Variable, ensure_example_axis, find_example_axes
from ddpm_jax.errors import require

StoreOpener = Callable[[], VariableStore]


def concatenate_stores(
    openers: Sequence[StoreOpener], origin: str, split: str | None, version: object
) -> VariableStore:
    """Returns a store with the variables of the first file, concatenated over all files."""
    stores = []
    for open_store in openers:  # There may be more files than a process can keep open.
        with contextlib.closing(open_store()) as store:
            stores.append(store)
    reader = _StoreReader(openers)
    variables = {name: _concatenate_variable(name, stores, reader) for name in stores[0].variables}
    return VariableStore(
        origin, variables, stores[0].coordinates, lambda _: version, reader.close, split
    )


class _StoreReader:
    """Reads from any of the files, on any thread, and keeps the last one open."""

    def __init__(self, openers: Sequence[StoreOpener]) -> None:
        self._openers, self._lock = openers, threading.Lock()
        self._stores: dict[int, VariableStore] = {}

    def read_tile(self, index: int, name: str, tile: Tile) -> np.ndarray:
        with self._lock:
            if index not in self._stores:
                self.close()
                self._stores[index] = self._openers[index]()
            return ensure_example_axis(self._stores[index].variables[name]).read(tile)

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1].close()


def _concatenate_variable(name: str, stores: list[VariableStore], reader: _StoreReader) -> Variable:
    """A file that lacks `name`, or has another shape, raises only if the variable is read."""
    first = ensure_example_axis(stores[0].variables[name])
    axis = find_example_axes(first.dimensions)[-1]
    parts = [ensure_example_axis(s.variables[name]) for s in stores if name in s.variables]

    def describe_example(variable: Variable) -> object:
        return variable.dimensions, variable.shape[:axis], variable.shape[axis + 1 :]

    mismatched = [
        store.origin
        for store in stores
        if name not in store.variables
        or describe_example(ensure_example_axis(store.variables[name])) != describe_example(first)
    ]
    parts = [first] if mismatched else parts
    offsets = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()
    dtype = np.result_type(*(part.dtype for part in parts))

    def read_tile(tile: Tile) -> np.ndarray:
        require(
            not mismatched,
            f"{''.join(mismatched[:1])} has no variable {name} with examples of the same shape as "
            f"in {stores[0].origin}. Move that file.",
        )
        start, stop, _ = tile[axis].indices(offsets[-1])
        blocks = []
        for index in range(
            bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)
        ):
            rows = slice(max(start - offsets[index], 0), stop - offsets[index])
            blocks.append(reader.read_tile(index, name, (*tile[:axis], rows, *tile[axis + 1 :])))
        return np.concatenate(blocks, axis, dtype=dtype if dtype.kind in "buif" else None)

    shape = (*first.shape[:axis], offsets[-1], *first.shape[axis + 1 :])
    return replace(first, shape=shape, dtype=dtype, read=read_tile)
