"""Lists the files of a directory, a bucket or a zip archive, behind one interface."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

from ddpm_jax.diffusion.labels import normalize_unicode
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.fingerprints import get_file_signature
from ddpm_jax.runtime.paths import detect_directory_type, get_gcs_filesystem, is_remote

MAX_MEMBER_BYTES = 2**30
MAX_COMPRESSION_RATIO = 200
"""Applies to archives of over 1 GiB uncompressed."""
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


class FileEntry(NamedTuple):
    name: str
    """The path relative to the source, with forward slashes and normalized Unicode."""
    path: str
    size: int
    signature: object
    """Changes when the file is modified."""


@dataclass(frozen=True)
class FileListing:
    origin: str
    files: list[FileEntry]
    open: Callable[[FileEntry], IO[bytes]]
    excluded: frozenset[str] = frozenset()
    """The names of files that belong to another source, such as the validation data."""
    reserved_members: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The columns or fields that other sources read, by real path. Empty if they name none."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(file.name for file in self.files)

    def get_reserved_members(self, path: str) -> tuple[str, ...] | None:
        """Returns the members of `path` that another source names, or None if none reads it."""
        return self.reserved_members.get(resolve_source_path(path))

    def exclude_paths(self, root: str, paths: Iterable[str]) -> "FileListing":
        """Returns a copy that excludes the files under `paths`. `root` is the listed path."""
        prefixes = tuple(
            normalize_unicode(os.path.relpath(resolve(path), resolve(root)).replace(os.sep, "/"))
            + "/"
            for path in paths
            for resolve in (_normalize_path_lexically, _resolve_links)
        )
        excluded = frozenset(name for name in self.names if f"{name}/".startswith(prefixes))
        return replace(self, excluded=excluded)


def resolve_source_path(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else _resolve_links(path)


def _normalize_path_lexically(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _resolve_links(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def list_directory(root: Path) -> FileListing:
    """Lists the files under `root`, or `root` itself if it is a file."""
    paths = [str(root)] if root.is_file() else _walk_files(root)
    prefix = os.path.join(root.parent if root.is_file() else root, "")

    def create_entry(path: str) -> FileEntry:
        # A broken symlink raises only if it is read.
        signature = get_file_signature(path) if os.path.exists(path) else (0,)
        name = path.removeprefix(prefix).replace(os.sep, "/")
        return FileEntry(normalize_unicode(name), path, signature[0], signature)

    return FileListing(
        os.path.realpath(root), sorted(map(create_entry, paths)), _open_unmodified_file
    )


def _walk_files(root: Path) -> Iterator[str]:
    """Follows symlinks. Skips hidden files, and run directories, whose previews are not data."""

    def raise_error(error: OSError) -> None:
        raise error

    visited = set()
    for directory, subdirectories, names in os.walk(root, onerror=raise_error, followlinks=True):
        is_run = "config.toml" in names and detect_directory_type(directory) == "run"
        if is_run or os.path.realpath(directory) in visited:
            subdirectories.clear()
            continue
        visited.add(os.path.realpath(directory))
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        yield from (os.path.join(directory, name) for name in names if not name.startswith("."))


def list_bucket(url: str) -> FileListing:
    filesystem, root = get_gcs_filesystem(url), url.partition("://")[2].rstrip("/")

    def get_prefix(path: str) -> str:
        return f"{os.path.dirname(root) if path == root else root}/"  # `url` may be one file.

    files = [
        FileEntry(name, path, info["size"], info.get("generation") or info.get("updated"))
        for path, info in sorted(filesystem.find(root, detail=True).items())
        if is_visible(name := normalize_unicode(path.removeprefix(get_prefix(path))))
        and info["type"] == "file"
    ]
    return FileListing(url, files, lambda file: filesystem.open(file.path, size=file.size))


def list_zip(file: IO[bytes], origin: str) -> FileListing:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise UserError(f"{origin} cannot be read: {error}.") from None
    members = {
        entry.filename: entry
        for entry in archive.infolist()
        if not entry.is_dir() and is_visible(entry.filename)
    }
    sizes = [entry.file_size for entry in members.values()]
    max_total_bytes = max(MAX_MEMBER_BYTES, MAX_COMPRESSION_RATIO * file.seek(0, os.SEEK_END))
    require(
        max(sizes, default=0) <= MAX_MEMBER_BYTES and sum(sizes) <= max_total_bytes,
        f"{origin} is {sum(sizes) / 2**30:,.1f} GiB uncompressed. The limits are 1 GiB per file, "
        f"and a compression ratio of {MAX_COMPRESSION_RATIO}. Extract it first.",
    )
    top_levels = {name.partition("/")[0] + "/" for name in members}
    common_root = top_levels.pop() if len(top_levels) == 1 else ""  # The directory that was zipped
    files = [
        FileEntry(
            normalize_unicode(_decode_member_name(entry).split("/", bool(common_root))[-1]),
            name,
            entry.file_size,
            entry.CRC,
        )
        for name, entry in members.items()
    ]
    return FileListing(origin, sorted(files), lambda file: archive.open(file.path))


def _decode_member_name(entry: zipfile.ZipInfo) -> str:
    """Treats names without the UTF-8 flag as raw bytes, because macOS omits the flag."""
    has_utf8_flag = entry.flag_bits & 0x800
    return entry.filename if has_utf8_flag else os.fsdecode(entry.filename.encode("cp437"))


def is_visible(name: str) -> bool:
    return not any(part.startswith(_IGNORED_PREFIXES) for part in name.split("/") if part != ".")


def _open_unmodified_file(file: FileEntry) -> IO[bytes]:
    require(
        get_file_signature(file.path) == file.signature,
        "it has changed since the data set was opened.",
    )
    return open(file.path, "rb")
