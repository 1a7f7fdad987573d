"""Chooses the reader of a source by its name and its contents."""

import importlib.util
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ddpm_jax.data.arrays import load_digits_dataset, open_array_file
from ddpm_jax.data.config import DataConfig, FileType
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.directory import open_files
from ddpm_jax.data.file_listing import (
    FileEntry,
    FileListing,
    list_bucket,
    list_directory,
    list_zip,
    resolve_source_path,
)
from ddpm_jax.data.metadata import may_be_metadata
from ddpm_jax.data.paired import (
    require_unambiguous_order,
)
from ddpm_jax.data.selection import Selection, select_files, select_members
from ddpm_jax.data.source_uri import (
    HALVES,
    SUPPORTED_SOURCES,
    get_array_format,
    get_source_kind,
    get_source_member,
    get_source_path,
)
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import ALL_SPLITS
from ddpm_jax.data.variable_dataset import open_variables
from ddpm_jax.data.variable_files import concatenate_stores
from ddpm_jax.data.variable_stores import VariableStore, open_hdf5, open_netcdf, open_zarr
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import as_path, is_remote, to_absolute_path


def read_source(config: DataConfig, spec: DataSpec, target: Dataset | None) -> Dataset:
    if not config.source:
        raise UserError(f"data.source is not set. Set --data.source to {SUPPORTED_SOURCES}.")
    kind, name = get_source_kind(config.source), get_source_path(config.source)
    if kind == "digits":
        return load_digits_dataset(spec)
    if kind == "tfds" or name is None:
        require(
            all(map(importlib.util.find_spec, ("tensorflow_datasets", "array_record"))),
            "TFDS sources need tensorflow-datasets and array_record, which are installed on "
            "Linux with Python 3.14 only. Otherwise use a directory or a .npz file.",
        )
        from ddpm_jax.data.tfds import open_tfds

        return open_tfds(name or config.source.removeprefix("tfds:"), config, spec)
    _require_path_exists(name)
    return (
        _read_arrays(name, config, spec) if kind == "array" else _read_files(config, spec, target)
    )


def _read_arrays(name: str, config: DataConfig, spec: DataSpec) -> Dataset:
    array_format, member = get_array_format(name), get_source_member(config.source)
    if array_format == "numpy":
        require(
            not member or name.lower().endswith(".npz"),
            f"{name} holds one array, so :{member} has no effect. Remove it.",
        )
        return open_array_file(_get_local_path(name), member, spec, config.split)
    return _read_variables(_open_store(name), config, spec, config.split)


def _open_store(name: str) -> VariableStore:
    array_format, origin = get_array_format(name), resolve_source_path(name)
    if array_format == "zarr":
        return open_zarr(origin if as_path(name).is_dir() else str(_get_local_path(name)), origin)
    return (open_hdf5 if array_format == "hdf5" else open_netcdf)(_get_local_path(name), origin)


def _read_variables(
    store: VariableStore, config: DataConfig, spec: DataSpec, split: str
) -> Dataset:
    reserved = _get_reserved_members(config).get(store.origin, ())
    try:
        return open_variables(store, get_source_member(config.source), spec, split, reserved)
    except UserError:
        store.close()  # An open HDF5 file cannot be rewritten.
        raise


def _read_variable_files(
    listing: FileListing, selection: Selection, config: DataConfig, spec: DataSpec
) -> Dataset:
    files, origin = selection.files, resolve_source_path(listing.origin)
    require(
        as_path(origin).is_dir(), f"{files[0].name} cannot be read inside {origin}. Extract it."
    )
    if spec.is_paired:
        require_unambiguous_order([file.name for file in files], "the rows of the other source")
    scheme = "gs://" if is_remote(origin) else ""
    openers = [partial(_open_store, scheme + file.path) for file in files]
    store = concatenate_stores(openers, origin, selection.split, files)
    dataset = _read_variables(store, config, spec, ALL_SPLITS if selection.split else config.split)
    return replace(
        dataset,
        split=selection.split or dataset.split,
        splits=selection.splits or dataset.splits,
        reading=f"{len(files):,} concatenated files, {dataset.reading}",
    )


def _read_files(config: DataConfig, spec: DataSpec, target: Dataset | None) -> Dataset:
    listing, selection, file_type = _select_source_files(_list_source(config), config, spec)
    member, half = get_source_member(config.source), find_half(config)
    if selection.file_type == "table":
        from ddpm_jax.data.table_dataset import open_table

        dataset = open_table(listing, selection, spec, config.split, member, target)
    elif selection.file_type == "variables":
        dataset = _read_variable_files(listing, selection, config, spec)
    else:
        require(
            selection.file_type == "image" if half else file_type == "tar" or not member,
            f"{config.source}: {listing.origin} has {selection.file_type} files, which have no "
            f"member {member or half}. Only image files have one: left or right.",
        )
        dataset = open_files(listing, selection, spec, half)
    dataset = dataset.with_spec(file_type=file_type)
    if any(table.is_label_file for table in selection.metadata):
        dataset = dataset.with_spec(reads_label_files=True)
    return replace(dataset, unread=(*selection.unread, *dataset.unread))


def list_image_files(config: DataConfig) -> tuple[FileListing, list[FileEntry]]:
    """Lists the source's image files, to inspect their headers. It parses no metadata."""
    listing, spec = _list_source(config), DataSpec.from_config(config)
    listing = replace(listing, files=[f for f in listing.files if not may_be_metadata(f.name)])
    if not listing.files:
        return listing, []
    try:
        listing, selection, _ = _select_source_files(listing, config, spec)
    except UserError:  # The metadata may define the splits.
        listing, selection, _ = _select_source_files(
            listing, replace(config, split=ALL_SPLITS), spec
        )
    return listing, selection.files if selection.file_type == "image" else []


def _select_source_files(
    listing: FileListing, config: DataConfig, spec: DataSpec
) -> tuple[FileListing, Selection, FileType]:
    """Returns the files to read, inside any tar archives, and the type of the source's files."""
    selection = select_files(listing, spec, config.split)
    if selection.file_type != "tar":
        return listing, selection, selection.file_type
    field = None if find_half(config) else get_source_member(config.source)
    return *select_members(listing, selection, spec, config.split, field), "tar"


def find_half(config: DataConfig) -> str | None:
    """Returns the half of each image that the source names, or that its condition leaves."""
    if member := get_source_member(config.source):
        return member if member in HALVES else None
    path = resolve_source_path(get_source_path(config.source) or "")
    halves = [half for half in HALVES if half not in _get_reserved_members(config).get(path, ())]
    return halves[0] if len(halves) == 1 else None


def _get_reserved_members(config: DataConfig) -> dict[str, tuple[str, ...]]:
    """Returns the members that the conditions of `config` name, by real path."""
    reserved: dict[str, tuple[str, ...]] = {}
    for source in (config.condition, config.vector):
        if path := get_source_path(source):
            names = (get_source_member(source) or "").split(",")
            key = resolve_source_path(path)
            reserved[key] = (*reserved.get(key, ()), *(n.strip(" /") for n in names if n))
    return reserved


def _list_source(config: DataConfig) -> FileListing:
    """Lists `config.source`, and excludes the other sources that are inside it."""
    name = get_source_path(config.source) or ""
    _require_path_exists(name)
    if name.lower().endswith(".zip") and not as_path(name).is_dir():
        listing = list_zip(_get_local_path(name).open("rb"), os.fspath(as_path(name)))
    else:
        listing = list_bucket(name) if is_remote(name) else list_directory(to_absolute_path(name))
        listing = listing.exclude_paths(
            name, filter(None, map(get_source_path, config.sources[1:]))
        )
    return replace(listing, reserved_members=_get_reserved_members(config))


def _require_path_exists(name: str) -> None:
    require(as_path(name).exists(), f"{name} does not exist. A source must be {SUPPORTED_SOURCES}.")


def _get_local_path(name: str) -> Path:
    if not is_remote(name):
        return to_absolute_path(name)
    remote = as_path(name)
    stat = remote.stat()

    def download_file(file: Any) -> None:
        with remote.open("rb") as stream:
            shutil.copyfileobj(stream, file, 2**24)

    copy = cache.open_or_create_entry(
        "data",
        compute_fingerprint([name]),
        compute_fingerprint([stat]),
        ".copy",
        stat.length,
        download_file,
    )
    if copy is None:
        raise UserError(
            f"{name} does not fit in the cache. Download it, or increase DDPM_JAX_CACHE_GB."
        )
    with copy:
        return Path(copy.name)
