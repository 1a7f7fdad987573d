"""Parses source names. It does not import JAX, so that argument parsing can use it."""

import os
import posixpath
import re
import urllib.parse
from typing import Literal

from ddpm_jax.runtime.paths import as_path, is_remote, to_absolute_path

SourceKind = Literal["digits", "tfds", "array", "files"]
ArrayFormat = Literal["numpy", "hdf5", "netcdf", "zarr"]

SUPPORTED_SOURCES = (
    "digits, tfds:NAME, a directory, or a .zip, .tar, .npy, .npz, .h5, .nc, .zarr, .nii, .parquet "
    "or .csv file"
)
ARRAY_SUFFIXES: dict[ArrayFormat, tuple[str, ...]] = {
    "numpy": (".npy", ".npz"),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5"),
    "netcdf": (".nc", ".nc4", ".cdf"),
    "zarr": (".zarr", ".zarr.zip"),
}
HALVES = ("left", "right")
"""The members of a source of side-by-side images."""
_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_SOURCE_WITH_MEMBER = re.compile(
    r"(.*?\.(?:npz|h5|hdf5?|he5|nc4?|cdf|zarr/?|zip|parquet|arrow|[ct]sv|tar|tgz|tar\.gz)):(.+)",
    re.IGNORECASE | re.DOTALL,
)


def get_source_kind(source: str) -> SourceKind:
    if source == "digits" or source.startswith("tfds:"):
        return "digits" if source == "digits" else "tfds"
    name = get_source_path(source) or ""
    if get_array_format(name):
        return "array"
    # Hugging Face's data sets have a dataset_info.json too.
    is_tfds = all((as_path(name) / n).exists() for n in ("dataset_info.json", "features.json"))
    return "tfds" if is_tfds else "files"


def get_array_format(name: str) -> ArrayFormat | None:
    """Returns the format of a path that holds whole arrays, not one file per example."""
    path = as_path(name)
    if path.is_dir():
        return "zarr" if any((path / marker).exists() for marker in _ZARR_MARKERS) else None
    formats = (key for key, suffixes in ARRAY_SUFFIXES.items() if name.lower().endswith(suffixes))
    return next(formats, None)


def get_source_path(source: str | None) -> str | None:
    """Returns the file or directory path in `source`, or None if it has none."""
    return _split_source(source)[0]


def get_source_member(source: str | None) -> str | None:
    """Returns MEMBER of PATH:MEMBER: an array, columns, a field of tar shards, or an image half."""
    return _split_source(source)[1]


def _split_source(source: str | None) -> tuple[str | None, str | None]:
    if not source or source == "digits" or source.startswith(("tfds:", "downscale:")):
        return None, None
    if source.startswith("file://"):
        source = urllib.parse.unquote(source.removeprefix("file://"), errors="surrogateescape")
    path, _, member = source.rpartition(":")
    if path in ("", "gs") or os.path.exists(os.path.expanduser(source)):
        return source, None
    if match := _SOURCE_WITH_MEMBER.fullmatch(source):
        return match[1], match[2]
    has_member = "/" not in member or os.path.isdir(os.path.expanduser(path))
    return (path, member or None) if has_member else (source, None)


def strip_suffix(name: str) -> str:
    """Returns `name` without its suffix, which may be a compressed one such as .nii.gz."""
    return posixpath.splitext(re.sub(r"(?i)\.gz$", "", name))[0]


def to_absolute_source(source: str, base_directory: str = ".") -> str:
    """Returns `source` with its path made absolute, relative to `base_directory`."""
    path = get_source_path(source)
    if path is None or is_remote(path):
        return source
    path, member = os.path.expanduser(path), get_source_member(source)
    absolute_path = os.path.realpath(
        to_absolute_path(base_directory) / os.path.dirname(path.rstrip("/"))
    )
    absolute_path = os.path.normpath(
        os.path.join(absolute_path, os.path.basename(path.rstrip("/")))
    )
    return to_toml_path(absolute_path) + (f":{member}" if member else "")


def to_toml_path(path: str) -> str:
    """Returns `path`, or a file:// URL if it is not valid UTF-8, which TOML requires."""
    if re.search("[\ud800-\udfff]", path):
        return "file://" + urllib.parse.quote(os.fsencode(path))
    return path
