"""Lists the variables of an HDF5 file, a NetCDF file or a Zarr store, without reading them."""

import base64
import contextlib
import importlib.util
import os
import posixpath
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddpm_jax.data.extras import import_extra
from ddpm_jax.data.file_listing import list_bucket
from ddpm_jax.data.variables import Tile, Variable, decode_variable
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint, get_file_signature
from ddpm_jax.runtime.paths import is_remote

NETCDF_CHUNK_CACHE_BYTES = 2**22
_READ_LOCK = threading.Lock()
"""The NetCDF C library is not thread-safe, even across files."""


class StoredArray(NamedTuple):
    """An array of h5py, netCDF4 or zarr, with its metadata."""

    array: Any
    dtype: np.dtype
    chunks: Sequence[int] | None
    dimensions: Sequence[str | None] | None
    attributes: Mapping[str, Any]


class VariableStore(NamedTuple):
    origin: str
    variables: dict[str, Variable]
    """By path within the store."""
    coordinates: frozenset[str]
    """The paths of the variables that only describe the axes of others."""
    get_version: Callable[[str], object]
    """Maps the path of a variable to a value that changes when it is modified."""
    close: Callable[[], None]
    split: str | None = None
    """The split of a directory whose files these are. It is part of the cache key."""


def open_hdf5(path: Path, origin: str) -> VariableStore:
    h5py = import_extra("h5py", "hdf5", origin)
    if importlib.util.find_spec("hdf5plugin"):  # It registers the Blosc, LZ4 and Zstandard filters.
        importlib.import_module("hdf5plugin")
    arrays: dict[str, Any] = {}

    def add_array(name: str, link: Any) -> None:
        item = None if isinstance(link, h5py.ExternalLink) else file.get(name)
        if isinstance(item, h5py.Dataset) and item.shape:
            dimensions = [
                axis.label or (posixpath.basename(axis[0].name) if len(axis) else "")
                for axis in item.dims
            ]
            dimensions = [posixpath.basename(name)] if item.is_scale else dimensions
            arrays[name] = StoredArray(item, item.dtype, item.chunks, dimensions, item.attrs)

    with _wrap_read_errors(origin):
        file = h5py.File(path, "r", locking="best-effort")
        file.visititems_links(add_array)
        return _create_store(origin, arrays, lambda _: get_file_signature(path), file.close)


def open_netcdf(path: Path, origin: str) -> VariableStore:
    netcdf = import_extra("netCDF4", "netcdf", origin)

    def iterate_arrays(group: Any) -> Iterator[tuple[str, StoredArray]]:
        for name, item in group.variables.items():
            # Automatic masking would treat 255 in uint8 pixels as the default fill value.
            item.set_auto_maskandscale(False)
            dtype, attributes = np.dtype(item.dtype), item.__dict__
            if dtype.kind == "f" or (dtype.kind == "i" and "scale_factor" in attributes):
                # Unwritten values have it. In int8, it is also a valid value.
                default = netcdf.default_fillvals[dtype.str[1:]] if dtype.itemsize > 1 else None
                attributes = {"_FillValue": default} | attributes
            chunks = item.chunking() if isinstance(item.chunking(), list) else None
            if chunks:  # Copying reads each chunk once, so the default 64 MB would be wasted.
                item.set_var_chunk_cache(size=NETCDF_CHUNK_CACHE_BYTES)
            array = StoredArray(item, dtype, chunks, item.dimensions, attributes)
            yield posixpath.join(group.path, name).lstrip("/"), array
        for subgroup in group.groups.values():
            yield from iterate_arrays(subgroup)

    with _READ_LOCK, _wrap_read_errors(origin):
        file = netcdf.Dataset(path)
        stack = contextlib.ExitStack()  # Closing twice could close another file with the same ID.
        arrays = dict(iterate_arrays(stack.enter_context(file)))
        return _create_store(origin, arrays, lambda _: get_file_signature(path), stack.close)


def open_zarr(location: str, origin: str) -> VariableStore:
    zarr = import_extra("zarr", "zarr", origin)
    is_zip = not is_remote(location) and os.path.isfile(location)

    def get_version(name: str) -> object:
        directory = posixpath.join(location, name) if isinstance(root, zarr.Group) else location
        if is_remote(location):
            return compute_fingerprint(list_bucket(directory).files)
        paths = [Path(location)] if is_zip else Path(directory).rglob("*")
        # A sum does not depend on the order, so the chunks need not be held in memory to be sorted.
        return sum(int(compute_fingerprint([p, get_file_signature(p)]), 16) for p in paths)

    with _wrap_read_errors(origin):
        root = zarr.open(zarr.storage.ZipStore(location) if is_zip else location, mode="r")
        members = root.members(max_depth=None) if isinstance(root, zarr.Group) else [("data", root)]
        arrays = {
            name: _describe_zarr_array(item)
            for name, item in sorted(members, key=lambda member: member[0])
            if isinstance(item, zarr.Array) and not _uses_pickle(item)
        }
        return _create_store(origin, arrays, get_version, root.store.close)


def _uses_pickle(array: Any) -> bool:
    metadata = array.metadata.to_dict()
    return "pickle" in str([metadata.get(k) for k in ("filters", "compressor", "codecs")]).lower()


def _describe_zarr_array(array: Any) -> StoredArray:
    """Reads xarray's conventions for dimension names and fill values, in Zarr formats 2 and 3."""
    attributes = dict(array.attrs)
    dimensions = attributes.get("_ARRAY_DIMENSIONS")
    if dimensions:
        attributes.setdefault("_FillValue", array.fill_value)
    if array.dtype.kind == "f" and isinstance(attributes.get("_FillValue"), str):
        (attributes["_FillValue"],) = struct.unpack(
            "<d", base64.b64decode(attributes["_FillValue"])
        )
    dimensions = dimensions or getattr(array.metadata, "dimension_names", None)
    return StoredArray(array, array.dtype, array.chunks, dimensions, attributes)


def _create_store(
    origin: str,
    arrays: dict[str, StoredArray],
    get_version: Callable[[str], object],
    close: Callable[[], None],
) -> VariableStore:
    arrays = {name: stored for name, stored in arrays.items() if stored.array.shape}
    require(arrays, f"{origin} contains no arrays. Pickled arrays are never read.")
    coordinate_names = {name for stored in arrays.values() for name in stored.dimensions or ()}
    for stored in arrays.values():
        for key in ("coordinates", "bounds"):
            coordinate_names.update(str(stored.attributes.get(key, "")).split())
    coordinates = frozenset(
        name
        for name in arrays
        if posixpath.basename(name) in coordinate_names or name.endswith(("_bnds", "_bounds"))
    )
    variables = {name: _create_variable(f"{origin}:{name}", arrays[name]) for name in arrays}
    return VariableStore(origin, variables, coordinates, get_version, close)


def _create_variable(name: str, stored: StoredArray) -> Variable:
    def read_tile(tile: Tile) -> np.ndarray:
        with _READ_LOCK, _wrap_read_errors(name):
            return np.asarray(stored.array[tile])

    shape = tuple(map(int, stored.array.shape))
    chunks = tuple(stored.chunks or (1,) * len(shape))
    dimensions = tuple(name or "" for name in stored.dimensions or ("",) * len(shape))
    variable = Variable(shape, stored.dtype, read_tile, chunks, dimensions)
    return decode_variable(variable, stored.attributes)


@contextlib.contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, UserError):
        raise
    except Exception as error:  # The libraries and their codecs have no common exception type.
        lacks_filter = "plugin" in str(error) or "required filter" in str(error)
        hint = " Its compression filter may need: pip install hdf5plugin" if lacks_filter else ""
        raise UserError(f"{name} cannot be read: {error!s:.300}.{hint}") from None
