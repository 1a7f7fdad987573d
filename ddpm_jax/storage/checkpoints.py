"""Orbax checkpoints in one directory, named by step. No other module uses Orbax.

One process writes, from host memory, without a barrier. A commit file marks a complete checkpoint,
because an object store cannot rename a directory. Orbax's v1 API is not used because it always runs
a collective over all processes, and its `CheckpointManager` deletes old steps without verifying the
new one.
"""

import contextlib
import json
import os
import re
import tempfile
import time
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from ddpm_jax.errors import UserError
from ddpm_jax.runtime.atomic_io import write_atomically
from ddpm_jax.runtime.leases import require_lease
from ddpm_jax.runtime.paths import is_remote, list_visible_entries, read_bytes

COMMIT_FILE = "commit_success.txt"
STEP_METADATA = "_CHECKPOINT_METADATA"
RETRY_DELAYS_SECONDS = (0.2, 1)
# TensorStore's status codes for a missing, truncated or corrupt file.
_CORRUPTION_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")
_SAFE_PATH_PATTERN = r"[\w /.,=+-]+" if os.name == "posix" else r"[^\[]+"

Parts = dict[str, dict[str, np.ndarray]]
"""Checkpoint items, each of which can be read separately. Slashes in array names nest them."""


class CorruptCheckpointError(UserError):
    pass


class _InvalidMetadataError(ValueError):
    pass


def list_checkpoint_steps(directory: epath.Path) -> list[int]:
    """Returns the steps of the committed checkpoints, in ascending order."""
    return [
        step
        for step in _list_all_steps(directory)
        if (directory / str(step) / COMMIT_FILE).exists()
    ]


def list_uncommitted_steps(directory: epath.Path) -> list[int]:
    """Returns the steps that were completely written, but whose commit file is missing."""

    def is_write_finished(step: int) -> bool:
        try:
            metadata = _read_step_metadata(directory / str(step))
        except (FileNotFoundError, _InvalidMetadataError):
            return False
        return (
            bool(metadata.commit_timestamp_nsecs)
            and not _get_write_marker(directory, step).exists()
        )

    uncommitted = set(_list_all_steps(directory)) - set(list_checkpoint_steps(directory))
    return sorted(filter(is_write_finished, uncommitted))


def list_written_steps(directory: epath.Path) -> list[int]:
    """Returns all steps, readable or not, except those whose write is unfinished."""
    return [
        step
        for step in _list_all_steps(directory)
        if not _get_write_marker(directory, step).exists()
    ]


def write_checkpoint(directory: epath.Path, step: int, parts: Parts, verify: bool = False) -> None:
    trees = {name: unflatten_dict(part, sep="/") for name, part in parts.items() if part}
    checksums = {name: _compute_checksum(tree) for name, tree in trees.items()}
    try:
        write_atomically(_get_write_marker(directory, step), "")
        _delete_checkpoint(directory / str(step))
        with _use_safe_path(directory) as safe_directory:
            _write_trees(safe_directory / str(step), trees, checksums)
        if verify:
            read_checkpoint(directory, step, trees.keys(), discard=True)
        require_lease(directory)
        _get_write_marker(directory, step).unlink()
    except Exception as error:  # Orbax and TensorStore raise many types for a full disk.
        # Writes of other arrays may still be pending. The next save deletes their files.
        # After a lost lease, `_delete_checkpoint` raises: the step may belong to the new holder.
        with contextlib.suppress(OSError):
            _delete_checkpoint(directory / str(step))
        is_disk_full = "No space left" in str(error) or "RESOURCE_EXHAUSTED" in str(error)
        reason = "the disk is full" if is_disk_full else _get_first_line(error)
        raise UserError(
            f"Step {step} could not be saved in {directory}: {reason}. "
            "Earlier checkpoints are intact."
        ) from error


def read_checkpoint(
    directory: epath.Path, step: int, names: Collection[str] | None = None, discard: bool = False
) -> Parts:
    """Returns the items in `names`, or all items. An I/O error is not reported as corruption.

    With `discard`, it only verifies them, with one item in memory at a time.
    """
    path = directory / str(step)
    for delay in (*RETRY_DELAYS_SECONDS, None):
        try:
            with _use_safe_path(directory) as safe_directory:
                trees, is_intact = _read_trees(safe_directory / str(step), names, discard)
            break
        except MemoryError:
            raise
        except Exception as error:  # The exception type depends on the affected file.
            # Orbax reports some failed reads as missing files, so every error is retried.
            if delay is not None:
                time.sleep(delay)
            elif _is_corruption_error(error):
                raise CorruptCheckpointError(
                    f"{path} is corrupt ({_get_first_line(error)})."
                ) from error
            else:
                raise UserError(
                    f"{path} cannot be read just now ({_get_first_line(error)}). "
                    "Nothing was changed."
                ) from error
    if not is_intact:
        raise CorruptCheckpointError(f"{path} is corrupt (checksum mismatch).")
    return {name: flatten_dict(tree, sep="/") for name, tree in trees.items()}


def copy_checkpoint(source: epath.Path, target: epath.Path, step: int) -> None:
    def copy_directory(old: epath.Path, new: epath.Path) -> None:
        new.mkdir(parents=True, exist_ok=True)
        for entry in sorted(old.iterdir(), key=lambda entry: entry.name == COMMIT_FILE):
            if entry.is_dir():
                copy_directory(entry, new / entry.name)
            else:
                require_lease(new)
                entry.copy(new / entry.name, overwrite=True)

    copy_directory(source / str(step), target / str(step))


def prune_checkpoints(directory: epath.Path, retained_steps: Collection[int]) -> None:
    for step in set(_list_all_steps(directory)) - set(retained_steps):
        _delete_checkpoint(directory / str(step))
        _get_write_marker(directory, step).unlink(missing_ok=True)


def _read_trees(
    path: epath.Path, names: Collection[str] | None, discard: bool
) -> tuple[dict[str, Any], bool]:
    """Returns the trees of `names`, or all trees, and whether their checksums match."""
    # The handler is called directly, because `Checkpointer.metadata` suppresses read errors.
    ocp, handler = import_orbax(), _create_handler()
    checksums = _read_step_metadata(path).custom_metadata or {}
    stored = handler.metadata(path).tree
    trees: dict[str, Any] = {}
    for name in names or {*checksums, *stored}:
        if name not in stored:
            return {}, False
        item = {name: stored[name]}
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
        arguments = ocp.args.PyTreeRestore(item, as_numpy, partial_restore=True)
        trees |= handler.restore(path, args=arguments)
        if _compute_checksum(trees.pop(name) if discard else trees[name]) != checksums.get(name):
            return {}, False
    return trees, True


def _read_step_metadata(path: epath.Path) -> Any:
    read_bytes(path / STEP_METADATA)  # Raises the I/O error that Orbax would suppress.
    try:
        return import_orbax().metadata.get_step_metadata(path)
    except ValueError as error:
        raise _InvalidMetadataError(f"{STEP_METADATA} is invalid") from error


def _is_corruption_error(error: Exception) -> bool:
    corruption_types = FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError | KeyError
    return isinstance(error, corruption_types | _InvalidMetadataError) or str(error).startswith(
        _CORRUPTION_CODES
    )


@contextlib.contextmanager
def _use_safe_path(directory: epath.Path) -> Iterator[epath.Path]:
    """Yields `directory`, or a symlink to it if its path has special characters.

    Orbax parses a path as a glob, and TensorStore as a UTF-8 URL.
    """
    if not is_remote(directory):  # TensorStore rejects "..". Only the file system can resolve it.
        directory = epath.Path(os.path.realpath(directory))
    if is_remote(directory) or re.fullmatch(_SAFE_PATH_PATTERN, os.fspath(directory)):
        yield directory
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            link = epath.Path(temporary_directory) / "checkpoints"
            os.symlink(directory, link, target_is_directory=True)
            yield link


def _get_write_marker(directory: epath.Path, step: int) -> epath.Path:
    """Returns the path of the file that exists while `step` is being written."""
    return directory / f".writing-{step}"


def _delete_checkpoint(path: epath.Path) -> None:
    require_lease(path)
    if path.exists():
        (path / COMMIT_FILE).unlink(missing_ok=True)  # First, in case the process is killed.
        (path / STEP_METADATA).unlink(missing_ok=True)
        path.rmtree()


def _list_all_steps(directory: epath.Path) -> list[int]:
    entries = list_visible_entries(directory)
    return sorted(int(entry.name) for entry in entries if entry.name.isdecimal())


def import_orbax() -> Any:
    """Imports Orbax on demand. The import takes a second, and not every command needs it."""
    import orbax.checkpoint

    return orbax.checkpoint


def _write_trees(path: epath.Path, trees: dict[str, Any], checksums: dict[str, int]) -> None:
    ocp = import_orbax()
    with ocp.Checkpointer(
        _create_handler(),
        multiprocessing_options=_create_single_process_options(),
        temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
    ) as checkpointer:
        checkpointer.save(path, ocp.args.PyTreeSave(trees), custom_metadata=checksums)


def _create_single_process_options() -> Any:
    index = jax.process_index()
    return import_orbax().options.MultiprocessingOptions(
        index, {index}, barrier_sync_key_prefix=f"process_{index}"
    )


def _create_handler() -> Any:
    ocp = import_orbax()
    # Compression (8% smaller) and a defensive copy would each hold another copy in memory.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # Orbax warns without it.
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=_create_single_process_options(),
        type_handler_registry=registry,
        use_compression=False,
    )


def _compute_checksum(tree: Any) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ravel(leaf).view(np.uint8).data, checksum)
    return checksum


def _get_first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]
