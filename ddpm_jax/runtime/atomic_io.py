"""Locked, atomic file writes.

An output has one writer at a time, and readers never see a partial file. An input is never
replaced. A file that this package did not write is replaced only if the user names that file and
passes `--overwrite`.
"""

import contextlib
import itertools
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import filelock
from etils import epath

from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint, get_file_signature
from ddpm_jax.runtime.leases import Lease, require_lease
from ddpm_jax.runtime.paths import (
    EXPORT_MANIFEST,
    PathLike,
    as_path,
    detect_directory_type,
    get_gcs_filesystem,
    is_remote,
    is_within,
    require_atomic_uploads,
    split_bucket_url,
)
from ddpm_jax.runtime.progress import log_message

Inputs = Iterable[PathLike | None]

# The entries of a model directory that count as inputs. Other files in it may be replaced.
_MODEL_ENTRIES = (
    *("config.toml", "model.json", "metrics.jsonl", "checkpoints", "milestones", "samples"),
    *("model_index.json", "config.json", "scheduler_config.json", "unet", "scheduler"),
    *("diffusion_pytorch_model.safetensors", "model.safetensors", "guide.safetensors"),
    *(EXPORT_MANIFEST, "autoencoder"),
)
_TEMPORARY_FILE_PATTERN = re.compile(r"\.[0-9a-f]{24}\.tmp")


class OutputLockedError(UserError):
    """Another process holds the lock on the output."""

    def __init__(self, output: PathLike) -> None:
        super().__init__(f"Another process is writing {output}.")


class OutputFile:
    """An output path that `reserve_file` has checked and locked."""

    def __init__(self, name: PathLike) -> None:
        self.name, self._initial_signature = os.fspath(name), _get_signature(name)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[Any]]:
        """Yields a file to write. Uses a new name if another writer has since changed the path."""
        with contextlib.ExitStack() as stack:
            temporary = stack.enter_context(_create_temporary_path(as_path(self.name)))
            with temporary.open("wb") as file:
                yield file
            if _get_signature(self.name) not in (None, self._initial_signature):
                log_message(f"{self.name} was modified by another process, so it is not replaced.")
                self.name = stack.enter_context(reserve_unique_path(self.name)).name
            _commit_file(temporary, as_path(self.name))

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)


@contextlib.contextmanager
def reserve_file(name: PathLike, overwrite: bool, inputs: Inputs = ()) -> Iterator[OutputFile]:
    """Checks and locks the output `name`. Call it before the computation, to fail early."""
    path = as_path(name)
    require(not path.is_dir(), f"{name} is a directory.")
    require_no_input(name, inputs)
    with acquire_sibling_lock(path):
        require(overwrite or not path.exists(), f"{name} exists. Use --overwrite to replace it.")
        yield OutputFile(name)


@contextlib.contextmanager
def reserve_unique_path(name: str) -> Iterator[OutputFile]:
    """Locks and yields the first of a.png, a_2.png, … that does not exist and is not locked."""
    stem, suffix = os.path.splitext(name)
    numbered = (f"{stem}_{index}{suffix}" for index in itertools.count(2))
    for candidate in itertools.chain([name], numbered):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(acquire_sibling_lock(as_path(candidate)))
            except OutputLockedError:
                continue
            if not as_path(candidate).exists():
                yield OutputFile(candidate)
                return


def require_no_input(name: PathLike, inputs: Inputs) -> None:
    """Raises if the output `name` is an input, is inside one, or contains one."""
    if not as_path(name).exists():
        return
    for source in filter(None, inputs):
        is_model = detect_directory_type(source) != "other"
        input_paths = (
            [as_path(source) / entry_path for entry_path in _MODEL_ENTRIES]
            if is_model
            else [source]
        )
        require(
            not is_within(source, name)
            and not any(is_within(name, entry_path) for entry_path in input_paths),
            f"{name} is or contains an input ({source}), and is never replaced. Use another path.",
        )


def require_owned_files(
    entries: Iterable[epath.Path], is_owned: Callable[[epath.Path], bool]
) -> None:
    """Raises unless `is_owned` is true for all `entries` of a directory."""
    if foreign := [entry for entry in entries if not is_owned(entry)]:
        raise UserError(
            f"{foreign[0].parent} contains {format_list(entry.name for entry in foreign)}, which "
            "this command did not write. Move them, or use a new directory."
        )


@contextlib.contextmanager
def acquire_lock(lock: epath.Path, output: PathLike) -> Iterator[None]:
    """Excludes other writers. A file lock is released on process exit, and a lease expires."""
    if is_remote(lock):
        require_atomic_uploads(lock)
        lease = Lease(lock, as_path(output))
        if not lease.acquire():
            raise OutputLockedError(output)
        with lease.hold():
            yield
        return
    try:
        file_lock = filelock.FileLock(lock, blocking=False).acquire()
    except filelock.Timeout:
        raise OutputLockedError(output) from None
    with file_lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot remove an open file.
                lock.unlink()


def acquire_sibling_lock(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    real_path = path if is_remote(path) else epath.Path(os.path.realpath(path))
    is_bucket_root = is_remote(path) and not split_bucket_url(path)[1]
    directory = real_path if is_bucket_root else real_path.parent
    return acquire_lock(directory / f".{compute_fingerprint([real_path.name])}.lock", path)


@contextlib.contextmanager
def replace_file_atomically(path: PathLike) -> Iterator[epath.Path]:
    """Yields a temporary path, which atomically replaces `path` on exit."""
    with _create_temporary_path(as_path(path)) as temporary:
        yield temporary
        _commit_file(temporary, as_path(path))


def write_atomically(path: PathLike, content: str | bytes) -> None:
    with replace_file_atomically(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def append_new_bytes(path: epath.Path, content: bytes) -> None:
    """Extends a log that a reader may have open. The file must be a prefix of `content`."""
    if is_remote(path) or not path.exists():
        write_atomically(path, content)
        return
    with open(path, "r+b") as file:
        file.write(content[file.seek(0, os.SEEK_END) :])


def delete_owned_files(directory: epath.Path, owned_files: Iterable[epath.Path]) -> None:
    """Deletes the given files and any temporary files, then the directory if it is empty."""
    names = os.listdir(directory) if os.path.isdir(directory) else []
    temporary_files = [
        directory / name for name in names if _TEMPORARY_FILE_PATTERN.fullmatch(name)
    ]
    for file in (*temporary_files, *owned_files):
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.rmdir(directory)


@contextlib.contextmanager
def _create_temporary_path(target: epath.Path) -> Iterator[epath.Path]:
    """Yields a temporary path next to `target`, or a local one for an upload, which is atomic."""
    directory = epath.Path(tempfile.gettempdir()) if is_remote(target) else target.parent
    directory.mkdir(parents=True, exist_ok=True)
    temporary = directory / f".{uuid.uuid4().hex[:24]}.tmp"
    try:
        if is_remote(target):
            os.close(os.open(temporary, os.O_CREAT | os.O_EXCL, 0o600))  # Shared directory
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _commit_file(temporary: epath.Path, target: epath.Path) -> None:
    if is_remote(target):
        require_atomic_uploads(target)
        require_lease(target)
        get_gcs_filesystem(target).put_file(os.fspath(temporary), os.fspath(target))
    else:
        temporary.replace(target)


def _get_signature(name: PathLike) -> object:
    path = as_path(name)
    if not path.exists():
        return None
    return path.stat() if is_remote(path) else get_file_signature(path)
