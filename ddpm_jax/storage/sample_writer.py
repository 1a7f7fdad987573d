"""Writes a set of samples as an .npy file, an .npz file or a directory of one file each.

Batches accumulate in `OUT.partial`, so an interrupted job can resume. OUT changes only when the set
is complete.
"""

import contextlib
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from ddpm_jax.errors import require
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.paths import as_path, list_visible_entries
from ddpm_jax.storage.sample_files import encode_sample, is_signed

_BATCH_PATTERN = re.compile(r"(\d+)-(\d+)\.(uint8|uint16|float32|float64)")
_METADATA_FILES = ("recipe.json", "complete")


class SampleLayout(NamedTuple):
    batch_shape: tuple[int, ...]
    """The leading axes of an array file. Their product is the number of samples."""
    dtype: np.dtype
    """A directory holds PNG files of integers, or .npy files of floats."""
    get_shape: Callable[[int], tuple[int, ...]]
    get_name: Callable[[int], str]
    """Maps a sample's index to its path in a directory, without a suffix."""


@contextlib.contextmanager
def reserve_samples(
    name: str,
    layout: SampleLayout,
    manifest: dict[str, Any],
    overwrite: bool,
    inputs: atomic_io.Inputs,
) -> Iterator["SampleWriter"]:
    """Locks the output `name` and yields its writer.

    The manifest is a JSON dict of all settings that determine the samples. A job resumes only if it
    equals the stored one.
    """
    atomic_io.require_no_input(name, inputs)
    with atomic_io.acquire_sibling_lock(as_path(name)):
        writer = SampleWriter(name, layout, manifest)
        writer.check_output(overwrite)
        yield writer


class SampleWriter:
    def __init__(self, name: str, layout: SampleLayout, manifest: dict[str, Any]) -> None:
        self.path, self._layout = as_path(name), layout
        self._manifest = json.loads(json.dumps(manifest))  # As it is read back, with no tuples.
        self._suffix, self._dtype = self.path.suffix.lower(), layout.dtype
        self._file = atomic_io.OutputFile(name) if self._suffix in (".npy", ".npz") else None
        self._partial_directory = self.path.parent / f"{self.path.name}.partial"
        manifest_file = self._partial_directory / "recipe.json"
        self._stored_manifest = (
            json.loads(manifest_file.read_text()) if manifest_file.is_file() else None
        )

    @property
    def completed_count(self) -> int:
        """The number of samples that an interrupted job with the same manifest has written."""
        batches = self._list_batches() if self._stored_manifest == self._manifest else []
        return max((stop for _, stop, _ in batches), default=0)

    def check_output(self, overwrite: bool) -> None:
        """Raises if the output or its partial directory must not be replaced."""
        is_resumed, exists = self._stored_manifest == self._manifest, self.path.exists()
        if self._file:
            require(not self.path.is_dir(), f"{self.path} is a directory.")
        elif exists:
            require(self.path.is_dir(), f"{self.path} is a file, but not an .npz or .npy file.")
            entries = _list_files(self.path)
            atomic_io.require_owned_files([] if is_resumed else entries, is_signed)
            exists = any(map(is_signed, entries))
        require(
            overwrite
            or not exists
            or (is_resumed and (self._partial_directory / "complete").exists()),
            f"{self.path} exists. Use --overwrite to replace it.",
        )
        if self._stored_manifest is None:
            atomic_io.require_owned_files(
                list_visible_entries(self._partial_directory), lambda entry: False
            )
        elif not is_resumed and self._list_batches():
            differing = [
                name
                for name in self._manifest | self._stored_manifest
                if self._stored_manifest.get(name) != self._manifest.get(name)
            ]
            require(
                overwrite,
                f"{self._partial_directory} was started with other values of: "
                f"{', '.join(differing)}.\n"
                "Resume with those options (and --step, if training continued), or --overwrite.",
            )

    def add_batch(self, start: int, samples: Sequence[np.ndarray]) -> None:
        if start == 0:
            self._delete_partial_directory()
            atomic_io.write_atomically(
                self._partial_directory / "recipe.json", json.dumps(self._manifest)
            )
        name = f"{start}-{start + len(samples)}.{self._dtype.name}"
        atomic_io.write_atomically(
            self._partial_directory / name,
            b"".join(x.astype(self._dtype).tobytes() for x in samples),
        )

    def finish_output(self, labels: np.ndarray | None, classes: Sequence[str]) -> str:
        """Assembles the output from the batches, and returns the path that was written."""
        if self._file is None:
            self._write_directory()
        else:
            with self._file.open() as file:
                if self._suffix == ".npy":
                    self._write_npy(file)
                else:
                    self._write_npz(file, labels, classes)
                atomic_io.write_atomically(self._partial_directory / "complete", "")
        self._delete_partial_directory()
        return self._file.name if self._file else str(self.path)

    def _write_directory(self) -> None:
        suffix = ".npy" if self._dtype.kind == "f" else ".png"
        indices = range(math.prod(self._layout.batch_shape))
        paths = [self.path / (self._layout.get_name(index) + suffix) for index in indices]
        entries = _list_files(self.path)
        collisions = set(entries) & {each for path in paths for each in (path, *path.parents)}
        atomic_io.require_owned_files(sorted(collisions), is_signed)
        atomic_io.write_atomically(self._partial_directory / "complete", "")
        for entry in filter(is_signed, entries):
            entry.unlink()
            for parent in entry.parents[: len(entry.parts) - len(self.path.parts) - 1]:
                atomic_io.delete_owned_files(parent, [])  # Only if it is empty.
        for path, values in zip(paths, self._read_samples(), strict=True):
            atomic_io.write_atomically(path, encode_sample(values, path.name))

    def _write_npz(
        self, file: IO[bytes], labels: np.ndarray | None, classes: Sequence[str]
    ) -> None:
        extra_arrays = {} if labels is None else {"arr_1": labels, "classes": np.array(classes)}
        with zipfile.ZipFile(file, "w") as npz:
            with npz.open("arr_0.npy", "w", force_zip64=True) as member:
                self._write_npy(member)
            for name, array in extra_arrays.items():
                with npz.open(f"{name}.npy", "w") as member:
                    np.save(member, array)

    def _write_npy(self, file: IO[bytes]) -> None:
        """Writes one batch at a time, because `np.save` needs all samples in memory."""
        shape = (*self._layout.batch_shape, *self._layout.get_shape(0))
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, _, path in self._list_batches():
            file.write(path.read_bytes())

    def _list_batches(self) -> list[tuple[int, int, epath.Path]]:
        matches = (
            (_BATCH_PATTERN.fullmatch(path.name), path)
            for path in list_visible_entries(self._partial_directory)
        )
        return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)

    def _read_samples(self) -> Iterator[np.ndarray]:
        for start, stop, path in self._list_batches():
            values = np.frombuffer(path.read_bytes(), self._dtype)
            for shape in map(self._layout.get_shape, range(start, stop)):
                sample, values = np.split(values, [math.prod(shape)])
                yield sample.reshape(shape)

    def _delete_partial_directory(self) -> None:
        """Deletes the last batch first, so that an interruption leaves a contiguous prefix."""
        batches = [path for _, _, path in reversed(self._list_batches())]
        atomic_io.delete_owned_files(
            self._partial_directory,
            [*batches, *(self._partial_directory / name for name in _METADATA_FILES[::-1])],
        )


def _list_files(directory: epath.Path) -> list[epath.Path]:
    """Returns the visible files at any depth. A link to a directory counts as a file."""
    files = []
    for entry in list_visible_entries(directory):
        # In a bucket each query is a request, so an output's name is taken to be a file's.
        is_file = entry.suffix in (".png", ".npy") and not os.path.isdir(entry)
        is_file = is_file or os.path.islink(entry) or not entry.is_dir()
        files += [entry] if is_file else _list_files(entry)
    return files
