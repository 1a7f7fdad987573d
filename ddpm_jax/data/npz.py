"""Finds the examples and labels of a .npz file by conventional names, and memory-maps them."""

import itertools
import shlex
import shutil
import struct
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ddpm_jax.data.decode_cache import copy_with_cache, create_mmap_opener
from ddpm_jax.data.splits import ALL_SPLITS, SPLIT_NAMES, choose_split
from ddpm_jax.errors import format_list, require, require_choice
from ddpm_jax.runtime.fingerprints import compute_fingerprint, get_file_signature
from ddpm_jax.runtime.progress import log_message

MAX_DECOMPRESSED_BYTES = 16 * 2**30
MAX_LABEL_BYTES = 2**30
LABEL_NAMES = {"images": "labels", "arr_0": "arr_1", "x": "y", "X": "y", "data": "labels"}
_SPLIT_TEMPLATES = {"x_{}": "y_{}", "X_{}": "y_{}", "{}_images": "{}_labels"}


class NpzContents(NamedTuple):
    open_array: Callable[[], np.ndarray]
    labels: np.ndarray | None
    classes: np.ndarray | None
    split: str | None
    splits: tuple[str, ...]
    unread: tuple[str, ...]


def open_npz(path: Path, member: str | None, split: str) -> NpzContents:
    with zipfile.ZipFile(path) as archive:
        members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        by_split = find_split_arrays(members, split)
        selected_split = None
        if member:
            require_choice("array", member, members)
            name, label_name = member, None
        elif by_split and not (LABEL_NAMES.keys() & members.keys() and split not in by_split):
            require(
                split != ALL_SPLITS,
                f"data.split is {ALL_SPLITS}, but its splits {format_list(by_split)} cannot be "
                "concatenated. Select one with --data.split.",
            )
            selected_split = choose_split(split, by_split)
            name, label_name = by_split[selected_split]
        else:
            names = [name for name in LABEL_NAMES if name in members] or list(members)
            require(
                names and (names[0] in LABEL_NAMES or len(names) == 1),
                f"it has the arrays {format_list(members, 8)}. Select one as {path.name}:NAME.",
            )
            name, label_name = names[0], LABEL_NAMES.get(names[0])

        open_array = _create_array_opener(path, archive, members[name])
        labels = _read_label_array(archive, members.get(label_name or ""))
        if label_name in members and not are_labels(labels, len(open_array())):
            labels = None
            log_message(
                f"{label_name} in {path} has no class labels, and is ignored. To generate it "
                f"conditioned on {name}: --data.source {shlex.quote(f'{path}:{label_name}')} "
                f"--data.condition {shlex.quote(f'{path}:{name}')}"
            )
        classes = _read_label_array(archive, members.get("classes")) if name == "arr_0" else None
    used = {name, label_name, *itertools.chain(*by_split.values())}
    used |= set() if classes is None else {"classes"}
    others = [] if member else [other for other in members if other not in used]
    unread = (f"the arrays {format_list(others, 8)}",) if others else ()
    return NpzContents(
        open_array,
        labels,
        classes,
        selected_split,
        tuple(by_split) if selected_split else (),
        unread,
    )


def find_split_arrays(names: Collection[str], split: str) -> dict[str, tuple[str, str]]:
    """Returns the names of each split's examples and labels, such as x_train and y_train."""
    return {
        name: (examples.format(name), labels.format(name))
        for name in (*SPLIT_NAMES, split)
        for examples, labels in _SPLIT_TEMPLATES.items()
        if examples.format(name) in names
    }


def are_labels(labels: np.ndarray | None, size: int) -> bool:
    if labels is None:
        return False
    require(len(labels) == size, f"it has {size} examples but {len(labels)} labels.")
    if labels.size == size:
        return not has_fractions(labels)
    return is_one_hot(labels)


def has_fractions(values: np.ndarray) -> bool:
    """Returns whether `values` has floats that are not whole numbers, and so are not classes."""
    return values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all()


def is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _read_label_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo | None) -> np.ndarray | None:
    """Returns the array, or None if it is missing, too large, or not of rank 1 or 2."""
    if entry is None or entry.file_size > MAX_LABEL_BYTES:
        return None
    with archive.open(entry) as file:
        if len(read_npy_header(file)[0]) not in (1, 2):
            return None
        file.seek(0)
        return np.asarray(np.lib.format.read_array(file, allow_pickle=False))


def _create_array_opener(
    path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo
) -> Callable[[], np.ndarray]:
    """Maps an uncompressed array in place, and a compressed one from a copy in the cache."""
    with archive.open(entry) as member:
        shape, is_fortran, dtype = read_npy_header(member)
        start = member.tell()
    require(not dtype.hasobject, "it contains pickled Python objects, which are not supported.")
    if entry.compress_type == zipfile.ZIP_STORED:
        with archive.open(entry) as member:  # Reading to the end verifies the CRC.
            while member.read(2**22):
                continue
        file: IO[bytes] = path.open("rb")
        file.seek(entry.header_offset + 26)  # The lengths of the name and of the extra field
        start += entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    else:
        require(
            entry.file_size <= MAX_DECOMPRESSED_BYTES,
            f"it is over {MAX_DECOMPRESSED_BYTES >> 30} GiB uncompressed. Save it without "
            "compression.",
        )
        key = (
            compute_fingerprint([path.resolve(), entry.filename]),
            compute_fingerprint([get_file_signature(path)]),
        )
        with archive.open(entry) as member:
            file = copy_with_cache(
                lambda out: shutil.copyfileobj(member, out), entry.file_size, key
            )
    return create_mmap_opener(file, shape, dtype, start, "F" if is_fortran else "C")


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
