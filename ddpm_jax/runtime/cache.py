"""A size-limited LRU disk cache. If it is not writable, values are computed without it."""

import contextlib
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import platformdirs

from ddpm_jax.errors import UserError

KINDS = ("data", "compiled", "solvers", "statistics", "weights")
DEFAULT_GIGABYTES = 32
SECONDS_PER_DAY = 24 * 3600
# The cache directory may contain a user's files, so only names that match are ever deleted.
_ENTRY_PATTERN = re.compile(
    r"[0-9a-f]{24}(-[0-9a-f]{24})?\.(labels|raw|json|copy|draft|arrays|pth|stablehlo)"
    r"|.+-[0-9a-f]{64}-cache"  # JAX's compilation cache
)


class Entry(NamedTuple):
    last_used_at: float
    size: int
    path: Path


def get_cache_directory() -> Path:
    try:
        return Path(os.environ.get("DDPM_JAX_CACHE") or platformdirs.user_cache_dir("ddpm_jax"))
    except RuntimeError:  # No home directory, as in some containers: disable the cache.
        return Path(os.devnull)


def get_size_limit() -> int:
    """Returns the maximum size of the cache in bytes."""
    gigabytes = os.environ.get("DDPM_JAX_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"DDPM_JAX_CACHE_GB must be a number, got {gigabytes!r}.") from None


def get_available_bytes(kind: str) -> int:
    """Returns the maximum size of a new entry in bytes, or 0 if the cache is not writable."""
    directory = get_cache_directory() / kind
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # It contains user data.
        free_bytes = shutil.disk_usage(directory).free
    except OSError:
        return 0
    return min(get_size_limit(), free_bytes // 2) if os.access(directory, os.W_OK) else 0


def open_or_create_entry(
    kind: str, key: str, version: str, suffix: str, size: int, write: Callable[[IO[bytes]], object]
) -> IO[bytes] | None:
    """Opens an entry of `size` bytes, calling `write` on a miss. Returns None if it does not fit.

    A cache key identifies one item, such as a directory at one image size. Only its latest
    `version` is retained.
    """
    path = get_cache_directory() / kind / f"{key}-{version}{suffix}"
    if (file := _open_entry(path)) and os.fstat(file.fileno()).st_size == size:
        return file
    return _open_entry(path) if _write_entry(path, size, write) else None


def get_or_compute(
    kind: str, key: str, version: str, suffix: str, compute: Callable[[], bytes]
) -> bytes:
    """Returns the cached bytes. On a miss, computes and stores them."""
    content = read_entry(kind, key, version, suffix)
    return write_entry(kind, key, version, suffix, compute()) if content is None else content


def read_entry(kind: str, key: str, version: str, suffix: str) -> bytes | None:
    """Returns the content of an entry, or None if it is missing or its checksum is wrong."""
    file = _open_entry(get_cache_directory() / kind / f"{key}-{version}{suffix}")
    if file is None:
        return None
    with file:
        checksum, content = file.read(4), file.read()
    return content if checksum == _compute_checksum(content) else None


def write_entry(kind: str, key: str, version: str, suffix: str, content: bytes) -> bytes:
    path = get_cache_directory() / kind / f"{key}-{version}{suffix}"
    _write_entry(
        path, len(content) + 4, lambda file: file.write(_compute_checksum(content) + content)
    )
    return content


def list_entries(*kinds: str) -> list[Entry]:
    """Returns the entries of `kinds`, or of all kinds, least recently used first."""
    return sorted(
        entry for kind in kinds or KINDS for entry in _iterate_entries(get_cache_directory() / kind)
    )


def evict_entries(max_bytes: int) -> None:
    """Evicts the least recently used entries until the cache is within the given size in bytes."""
    all_entries = list_entries()
    excess_bytes = sum(entry.size for entry in all_entries) - max_bytes
    for entry in all_entries:
        if excess_bytes > 0 or max_bytes == 0:
            _delete_entries([entry])
            excess_bytes -= entry.size


def _open_entry(path: Path) -> IO[bytes] | None:
    try:
        file = path.open("rb")
    except OSError:
        return None
    with contextlib.suppress(OSError):  # Updates the access time, even on a noatime mount.
        if time.time() - path.stat().st_atime > SECONDS_PER_DAY:
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return file


def _write_entry(path: Path, size: int, write: Callable[[IO[bytes]], object]) -> bool:
    kind, key = path.parent.name, path.name.partition("-")[0]
    _delete_entries(
        [entry for entry in list_entries(kind) if entry.path.match(f"{key}-*{path.suffix}")]
    )
    if size >= get_available_bytes(kind):
        return False
    evict_entries(get_size_limit() - size)
    temporary = path.with_name(f"{uuid.uuid4().hex[:24]}.draft")
    try:
        with temporary.open("wb") as file:
            write(file)
        temporary.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return True


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _iterate_entries(directory: Path) -> Iterator[Entry]:
    with contextlib.suppress(OSError):
        for path in directory.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process may evict it.
                if _ENTRY_PATTERN.fullmatch(path.name):
                    stat = path.stat()
                    yield Entry(max(stat.st_mtime, stat.st_atime), stat.st_size, path)


def _delete_entries(entries_to_delete: list[Entry]) -> None:
    """Deletes the entries. A process that has one open can still read it."""
    for entry in entries_to_delete:
        with contextlib.suppress(OSError):
            entry.path.unlink()
