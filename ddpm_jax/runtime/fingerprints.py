"""Short hashes and file signatures, for detecting changes to cached or stored data."""

import hashlib
import os
from collections.abc import Iterable
from typing import IO

import numpy as np


def compute_fingerprint(parts: Iterable[object]) -> str:
    """Returns a hash of each array's shape, dtype and bytes, and of each other part's `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if hasattr(part, "__array__"):
            array = np.ascontiguousarray(part)
            digest.update(repr((array.shape, array.dtype.name)).encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:24]


def get_file_signature(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Returns a value that changes on any write, even if the size and mtime are restored."""
    stat = os.stat(path)
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def compute_file_digest(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:24]
