"""Lists the members of tar archives, and the fields and labels of WebDataset shards."""

import collections
import gzip
import io
import json
import posixpath
import shutil
import tarfile
import threading
import weakref
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from ddpm_jax.data.decode_cache import copy_with_cache
from ddpm_jax.data.file_listing import MAX_MEMBER_BYTES, FileEntry, FileListing, is_visible
from ddpm_jax.data.metadata import LABEL_COLUMNS, MetadataFile, find_column
from ddpm_jax.data.source_uri import strip_suffix
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.labels import normalize_unicode
from ddpm_jax.errors import UserError, format_list, require, require_choice
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import create_progress_bar

MAX_FIELD_COUNT = 16
_SIDECAR_FIELDS = ("cls", "json", "txt")


class ShardIndex(NamedTuple):
    byte_count: int
    """The uncompressed size."""
    members: list[tuple[str, int, int]]
    """The name, offset and size of each file that is not a sidecar."""
    labels: dict[str, str]
    """By sample key."""
    unread_fields: list[str]


class ShardContents(NamedTuple):
    listing: FileListing
    metadata: list[MetadataFile]
    unread: list[str]


def list_shards(
    listing: FileListing,
    shards: list[FileEntry],
    spec: DataSpec,
    field: str | None,
    data_suffixes: tuple[str, ...],
) -> ShardContents:
    """Lists the members of `shards`. `field`, such as depth.png, selects one file per sample."""
    reader = _ShardReader(listing)
    files, labels, unread_fields = [], [], set()
    for shard, index in zip(shards, _load_indices(listing, shards, spec.label_column), strict=True):
        shard_id = reader.add_shard(shard, index.byte_count)
        for name, offset, size in index.members:
            files.append(FileEntry(name, f"{shard.path}/{name}", size, (shard_id, offset)))
            labels.append(index.labels.get(_split_key(name)[0]))
        unread_fields.update(index.unread_fields)

    reserved = listing.get_reserved_members(listing.origin) or ()
    field, other_fields = _choose_field(files, field, reserved, data_suffixes, listing.origin)
    rows = [i for i, file in enumerate(files) if not field or _split_key(file.name)[1] == field]
    files = _assign_names([files[row] for row in rows], bool(field), reader.shards)
    labelled = {
        file.name: label for file, row in zip(files, rows, strict=True) if (label := labels[row])
    }
    columns = {spec.label_column or "label": list(labelled.values())}
    metadata = [MetadataFile(shards[0], list(labelled), columns)] if labelled else []
    unread_fields.update(other_fields)
    unread = [f"the fields {format_list(sorted(unread_fields), 8)}"] if unread_fields else []
    return ShardContents(FileListing(listing.origin, files, reader.open_member), metadata, unread)


def _split_key(name: str) -> tuple[str, str]:
    """Returns the sample key and the field, which the first dot of the base name separates."""
    field = name.rpartition("/")[2].partition(".")[2]
    return name.removesuffix(f".{field}"), field


def _choose_field(
    files: list[FileEntry],
    requested: str | None,
    reserved: Collection[str],
    data_suffixes: tuple[str, ...],
    origin: str,
) -> tuple[str | None, list[str]]:
    """Returns the field to read, or None for all files, and the other fields that hold data."""
    names = [file.name for file in files if file.name.lower().endswith(data_suffixes)]
    fields = sorted({_split_key(name)[1] for name in names})
    if requested:
        matches = [field for field in fields if requested in (field, strip_suffix(field))]
        require_choice(
            f"field of {origin}:", matches[0] if len(matches) == 1 else requested, fields
        )
        return matches[0], []
    # The dots in a name such as cat.123.jpg do not delimit a field.
    if not 1 < len(fields) <= MAX_FIELD_COUNT or any(field[0].isdigit() for field in fields):
        return None, []
    samples = {(file.signature[0], _split_key(file.name)[0]) for file in files}  # type: ignore[index]
    if len(names) < 1.5 * len(samples):  # One image per sample, in various formats
        return None, []
    fields = [field for field in fields if not {field, strip_suffix(field)} & set(reserved)]
    images = [field for field in fields if not field.endswith("npy")] or fields
    require(
        len(images) == 1,
        f"The samples of {origin} have the fields {format_list(fields, 8)}. Select one as "
        f"{posixpath.basename(origin)}:FIELD.",
    )
    return images[0], [field for field in fields if field != images[0]]


def _assign_names(
    files: list[FileEntry], has_fields: bool, shards: dict[str, tuple[FileEntry, int]]
) -> list[FileEntry]:
    """Removes the field from each name, and adds the shard's name if keys repeat across shards."""
    if has_fields:
        files = [
            file._replace(name=_split_key(file.name)[0] + file.name[len(strip_suffix(file.name)) :])
            for file in files
        ]
    if len({file.name for file in files}) == len(files):
        return files

    def add_shard_name(file: Any) -> FileEntry:
        prefix = strip_suffix(shards[file.signature[0]][0].name).replace("/", "_")
        directory, name = posixpath.split(file.name)
        return file._replace(name=posixpath.join(directory, f"{prefix}_{name}"))

    return list(map(add_shard_name, files))


def _load_indices(
    listing: FileListing, shards: list[FileEntry], label_column: str | None
) -> Iterator[ShardIndex]:
    """Yields the index of each shard. A tar archive has none, so they are cached."""

    def scan_shards() -> bytes:
        lines = []
        with create_progress_bar("Indexing", len(shards), "shard", show=len(shards) > 1) as bar:
            for shard in shards:
                try:
                    with listing.open(shard) as stream:
                        lines.append(json.dumps(_scan_shard(stream, label_column)).encode())
                except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error) as error:
                    reason = str(error).splitlines()[0].rstrip(":")
                    raise UserError(f"{shard.path} cannot be read: {reason}") from None
                bar.update()
        return b"\n".join(lines)

    key = compute_fingerprint(
        [listing.origin, "tar", [shard.name for shard in shards], label_column]
    )
    content = cache.get_or_compute("data", key, compute_fingerprint(shards), ".json", scan_shards)
    return (ShardIndex(*json.loads(line)) for line in io.BytesIO(content))


def _scan_shard(stream: IO[bytes], label_column: str | None) -> ShardIndex:
    extents: dict[str, tuple[int, int]] = {}
    labels: dict[str, dict[str, str]] = collections.defaultdict(dict)
    stream = _decompress_stream(stream)
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            name = _normalize_name(member.name)
            if member.isdir() or not is_visible(name):
                continue
            if member.issym() or member.islnk():
                base = posixpath.dirname(name) if member.issym() else ""
                target = _normalize_name(posixpath.join(base, member.linkname))
                require(target in extents, f"its link {name} has no target before it. Extract it.")
                extents[name] = extents[target]
                continue
            require(
                member.isreg() and not member.issparse() and member.size <= MAX_MEMBER_BYTES,
                f"its member {name} is not a regular file of at most 1 GiB. Extract it first.",
            )
            require(name not in extents, f"it has several members named {name}.")
            extents[name] = member.offset_data, member.size
            key, field = _split_key(name)
            if field in ("cls", "json") and label_column != "":
                stream.seek(member.offset_data)
                if label := _parse_label(stream.read(member.size), field, label_column):
                    labels[field][key] = label
    byte_count = stream.seek(0, io.SEEK_END)

    keys = {key for key, field in map(_split_key, extents) if field not in _SIDECAR_FIELDS}
    members, sidecar_fields = [], set()
    for name, extent in sorted(extents.items()):
        key, field = _split_key(name)
        if field in _SIDECAR_FIELDS and key in keys:
            sidecar_fields.add(field)
        else:
            members.append((name, *extent))
    label_field = min(labels, default="")  # cls precedes json.
    return ShardIndex(
        byte_count, members, labels[label_field], sorted(sidecar_fields - {label_field})
    )


def _normalize_name(name: str) -> str:
    return normalize_unicode(posixpath.normpath(name).lstrip("/"))


def _parse_label(content: bytes, field: str, label_column: str | None) -> str | None:
    if field == "cls":
        is_selected = label_column in (None, "cls", "label")
        return content.decode(errors="replace").strip() if is_selected else None
    try:
        value = json.loads(content)
    except ValueError:  # The sample then has no label, which is reported if others have one.
        return None
    if isinstance(value, dict):
        is_default = label_column in (None, "label")
        candidates = (*LABEL_COLUMNS, "cls") if is_default else (str(label_column).lower(),)
        value = value.get(find_column(value, candidates))
    is_whole_number = isinstance(value, float) and value.is_integer()
    value = int(value) if is_whole_number else value
    return str(value) if isinstance(value, str | int | float) else None


def _decompress_stream(stream: IO[bytes]) -> Any:
    is_compressed = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    return gzip.GzipFile(fileobj=stream) if is_compressed else stream


class _ShardReader:
    """Reads members on any thread. One shard is open at a time, since they are read in order."""

    def __init__(self, listing: FileListing) -> None:
        self.shards: dict[str, tuple[FileEntry, int]] = {}
        self._listing, self._lock = listing, threading.Lock()
        self._streams: dict[str, IO[bytes]] = {}
        weakref.finalize(self, _close_streams, self._streams)

    def add_shard(self, shard: FileEntry, byte_count: int) -> str:
        """Returns an ID that changes when `shard` is modified."""
        shard_id = compute_fingerprint([shard])
        self.shards[shard_id] = shard, byte_count
        return shard_id

    def open_member(self, file: Any) -> IO[bytes]:
        shard_id, offset = file.signature
        with self._lock:
            if shard_id not in self._streams:
                _close_streams(self._streams)
                self._streams[shard_id] = self._open_shard(shard_id)
            self._streams[shard_id].seek(offset)
            return io.BytesIO(self._streams[shard_id].read(file.size))

    def _open_shard(self, shard_id: str) -> IO[bytes]:
        shard, byte_count = self.shards[shard_id]
        stream = self._listing.open(shard)
        if (contents := _decompress_stream(stream)) is stream:
            return stream
        with stream:  # A gzip stream has no random access.
            key = compute_fingerprint([shard.path, "tar"]), shard_id
            return copy_with_cache(lambda file: shutil.copyfileobj(contents, file), byte_count, key)


def _close_streams(streams: dict[str, IO[bytes]]) -> None:
    while streams:
        streams.popitem()[1].close()
