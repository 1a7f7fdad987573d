"""Decodes a data set once, in parallel, into the disk cache."""

import contextlib
import functools
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from ddpm_jax.data.dataset import Reader, RowReader, iterate_index_chunks
from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.progress import create_progress_bar, log_message

CacheKey = tuple[str, str]
"""The name and the version of a cache entry."""

IN_MEMORY_BYTES = 2**28
"""The largest data set that is held in memory if there is no cache."""
MAX_COPIED_BYTES = 2**24
"""The largest cache entry that is copied into memory. A larger one is memory-mapped."""
MAX_REPORTED_ERRORS = 10
MIN_SIZE_FOR_PROGRESS_BAR = 100


def decode_with_cache(
    decode: Callable[[Any], np.ndarray],
    size: int,
    shape: tuple[int, ...],
    dtype: npt.DTypeLike,
    key: CacheKey,
    fetch: Callable[[int], Any] = int,
) -> Reader:
    """Returns a reader of `decode(fetch(row))`. Raises `UserError` if any row cannot be decoded.

    `fetch` is called on one thread, in order. A large data set that does not fit in the cache is
    validated now, and decoded again on each read.
    """
    byte_count = size * math.prod(shape) * np.dtype(dtype).itemsize

    def decode_all_rows() -> Iterator[np.ndarray]:
        return map_in_parallel(
            lambda row: decode(row).astype(dtype), fetch, size, shape, "Decoding"
        )

    def write_contents(file: IO[bytes]) -> None:
        file.writelines(example.tobytes() for example in decode_all_rows())

    file = cache.open_or_create_entry("data", *key, ".raw", byte_count, write_contents)
    if file is None and byte_count <= IN_MEMORY_BYTES:
        return np.fromiter(decode_all_rows(), np.dtype((dtype, shape))).__getitem__
    if file is None:
        log_message(
            f"The decoded data ({byte_count / 1e9:.1f} GB) does not fit in the cache, so each "
            "epoch decodes it again. See DDPM_JAX_CACHE_GB."
        )
        for _ in decode_all_rows():
            continue
        return lambda rows: np.stack(
            list(_get_thread_pool().map(decode, map(fetch, rows.tolist()))),
            dtype=dtype,
            casting="unsafe",
        )
    open_array = create_mmap_opener(file, (size, *shape), np.dtype(dtype))
    if byte_count <= MAX_COPIED_BYTES:
        return np.array(open_array()).__getitem__
    return lambda rows: np.asarray(open_array()[rows])


def decode_ragged_with_cache(
    decode: Callable[[Any], np.ndarray],
    shapes: list[tuple[int, ...]],
    dtype: np.dtype,
    key: CacheKey,
    fetch: Callable[[int], Any] = int,
) -> RowReader:
    """Like `decode_with_cache`, for rows of different `shapes`. The reader returns a view.

    A patch must not cost the decoding of its whole image, so a temporary file replaces the cache.
    """
    bounds = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    byte_count = bounds[-1] * dtype.itemsize

    def write_contents(file: IO[bytes]) -> None:
        # A chunk of 2^28 values still gives several threads a large photo each.
        chunk_shape = (max(map(math.prod, shapes)) // 2**8 + 1,)
        examples = map_in_parallel(decode, fetch, len(shapes), chunk_shape, "Decoding")
        file.writelines(example.astype(dtype, copy=False).tobytes() for example in examples)

    file = copy_with_cache(write_contents, byte_count, key)
    open_array = create_mmap_opener(file, (bounds[-1],), dtype)
    return lambda row: open_array()[bounds[row] : bounds[row + 1]].reshape(shapes[row])


def map_in_parallel(
    process: Callable[[Any], Any],
    fetch: Callable[[int], Any],
    size: int,
    shape: tuple[int, ...],
    title: str,
) -> Iterator[Any]:
    """Yields `process(fetch(row))` for each row, in order. Combines all `UserError`s into one."""
    errors: list[str] = []

    def try_process(item: Any) -> Any:
        try:
            return process(item)
        except UserError as error:
            errors.append(str(error))

    with create_progress_bar(title, size, "file", show=size >= MIN_SIZE_FOR_PROGRESS_BAR) as bar:
        for rows in iterate_index_chunks(size, (16, *shape)):
            results = list(_get_thread_pool().map(try_process, map(fetch, rows.tolist())))
            if len(errors) >= MAX_REPORTED_ERRORS:
                break
            yield from [] if errors else results
            bar.update(len(rows))
    reported = sorted(errors)[:MAX_REPORTED_ERRORS]
    require(not errors, "\n".join(["Fix or remove these files:", *reported]))


def copy_with_cache(
    write_contents: Callable[[IO[bytes]], object], size: int, key: CacheKey
) -> IO[bytes]:
    """Returns a file of the `size` bytes from `write_contents`: cached, or else temporary."""
    if file := cache.open_or_create_entry("data", *key, ".copy", size, write_contents):
        return file
    require(
        size < shutil.disk_usage(tempfile.gettempdir()).free,
        f"The decoded data ({size / 1e9:.1f} GB) fits neither in the cache nor in "
        f"{tempfile.gettempdir()}. Increase DDPM_JAX_CACHE_GB, or set DDPM_JAX_CACHE or TMPDIR.",
    )
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        write_contents(file)
        file.seek(0)
        on_failure.pop_all()
        return file


def create_mmap_opener(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, start: int = 0, order: Any = "C"
) -> Callable[[], np.ndarray]:
    """Returns a function that maps `file` on each call, which keeps the resident memory bounded."""

    def open_array() -> np.ndarray:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(buffer, dtype, math.prod(shape), start).reshape(shape, order=order)

    weakref.finalize(open_array, file.close)
    return open_array


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())  # The decoders release the GIL.
