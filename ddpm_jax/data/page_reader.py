"""Scans and decodes files that hold one example per page."""

import functools
import io
import json
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ddpm_jax.data.decode_cache import map_in_parallel
from ddpm_jax.data.image_io import (
    PillowDecoder,
    list_pages,
    open_decoder,
    read_page,
    wrap_decode_errors,
)
from ddpm_jax.data.layouts import find_layout, move_channels_last
from ddpm_jax.data.nifti import NIFTI_SUFFIXES, read_nifti
from ddpm_jax.data.raster import Page, get_storage_dtype
from ddpm_jax.data.resizing import get_resized_shape, resize_image
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.errors import require
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_file_digest, compute_fingerprint

if TYPE_CHECKING:
    from ddpm_jax.data.tiff import TiffDecoder

FileOpener = Callable[[], IO[bytes]]

DECODER_VERSION = 3
"""Part of the cache keys. Increment it when `Page` or the decoded values of any file change."""
MAX_OPEN_FILES = 16


class EncodedFiles(NamedTuple):
    names: list[str]
    fetch: Callable[[int], FileOpener]
    """Maps a file index to its opener. Called in order if possible; openers run on any thread."""
    identity: list[Any]
    """The inputs of the fingerprint, which are the same on every host."""
    origin: object
    version: str
    """Changes when the local files are modified."""
    half: str | None = None
    """left or right: the half of each side-by-side image that is the example."""

    @property
    def cache_version(self) -> str:
        return compute_fingerprint([self.version, DECODER_VERSION])


class PageReader:
    """Indexes the pages of all files as consecutive rows."""

    def __init__(self, encoded: EncodedFiles, spec: DataSpec) -> None:
        self.encoded = encoded
        self._pages_by_file, self.contents = _scan_files(encoded, spec)
        counts = list(map(len, self._pages_by_file))
        self.file_indices = np.repeat(np.arange(len(counts)), counts)
        self.pages = [page for pages in self._pages_by_file for page in pages]
        self.is_npy = self.pages[0].is_npy
        self.names = [
            name if len(pages) == 1 else f"{name}#{page.number}"
            for name, pages in zip(encoded.names, self._pages_by_file, strict=True)
            for page in pages
        ]
        if encoded.half:
            self.pages = list(map(_halve_page, self.pages, self.names))
        self._get_shared_file = functools.lru_cache(MAX_OPEN_FILES)(
            lambda index: _SharedFile(encoded.fetch(index))
        )

    def fetch(self, row: int, spec: DataSpec, nearest: bool) -> Callable[[], np.ndarray]:
        """Returns a function that decodes `row` at the spec's size and channels, on any thread."""
        page, index = self.pages[row], int(self.file_indices[row])
        half = self.encoded.half  # It is cut from the full-size image.
        full_page = page._replace(width=2 * page.width) if half else page
        options: Any = (full_page, None if half else spec.image_size, spec.channels, nearest)
        is_shared = len(self._pages_by_file[index]) > 1
        source: Any = (
            self._get_shared_file(index).schedule(*options)
            if is_shared
            else self.encoded.fetch(index)
        )

        def decode_page() -> np.ndarray:
            with wrap_decode_errors(self.names[row]):
                if is_shared:
                    return np.asarray(source())
                with source() as file:
                    if page.is_npy:
                        return _read_npy(file, self.names[row], spec, nearest)
                    return read_page(open_decoder(file), *options)

        def decode_half() -> np.ndarray:
            pixels = np.split(decode_page(), 2, axis=1)[half == "right"]
            shape = (*(spec.image_size or pixels.shape[:2]), pixels.shape[-1])
            return resize_image(pixels, shape, (0, page.white_level), nearest)

        return decode_half if half else decode_page

    def close_files(self) -> None:
        self._get_shared_file.cache_clear()


def _halve_page(page: Page, name: str) -> Page:
    require(
        page.width % 2 == 0,
        f"{name} is {page.width} pixels wide, so it is not two images side by side.",
    )
    return page._replace(width=page.width // 2)


class _SharedFile:
    """A multi-page file that stays open, because parsing it for each page takes quadratic time."""

    def __init__(self, open_file: FileOpener) -> None:
        self._open_file, self._lock = open_file, threading.Lock()

    def schedule(self, *options: Any) -> Callable[[], np.ndarray]:
        """Returns a thunk for `read_page(decoder, *options)`. Call this in page order."""
        result: Future[np.ndarray] = Future()
        try:
            with self._lock:
                decoder = self._decoder
                if not decoder.is_sequential:  # The reference to `self` keeps the file open.
                    return lambda: read_page(self._decoder, *options)
                result.set_result(read_page(decoder, *options))
        except Exception as error:  # The caller reports it under the page's name.
            result.set_exception(error)
        return result.result

    @functools.cached_property
    def _decoder(self) -> "PillowDecoder | TiffDecoder":
        file = self._open_file()
        weakref.finalize(self, file.close)
        return open_decoder(file)


def _scan_files(encoded: EncodedFiles, spec: DataSpec) -> tuple[list[list[Page]], str]:
    """Returns each file's pages, and a digest of the contents of all files."""

    def fetch_file(index: int) -> tuple[str, FileOpener]:
        return encoded.names[index], encoded.fetch(index)

    def scan_file(item: tuple[str, FileOpener]) -> tuple[list[Page], str]:
        name, open_file = item
        with wrap_decode_errors(name), open_file() as file:
            digest = compute_file_digest(file)
            is_npy = name.lower().endswith((".npy", *NIFTI_SUFFIXES))
            return [_describe_npy(file, name, spec)] if is_npy else list_pages(file), digest

    def scan_all_files() -> bytes:
        results = map_in_parallel(scan_file, fetch_file, len(encoded.names), (2**12,), "Reading")
        pages_by_file, digests = zip(*results, strict=True)
        return json.dumps([pages_by_file, compute_fingerprint(digests)]).encode()

    name = compute_fingerprint([encoded.origin])
    version = compute_fingerprint([encoded.cache_version, spec.layout, spec.folded_shape])
    fields, contents = json.loads(
        cache.get_or_compute("data", name, version, ".json", scan_all_files)
    )
    create_page = functools.cache(Page)  # Equal pages share one object, to save memory.
    return [[create_page(*page) for page in pages] for pages in fields], contents


def _describe_npy(file: IO[bytes], name: str, spec: DataSpec) -> Page:
    file.seek(0)
    example = _load_npy(file, name, spec)
    *_, depth, height, width = 0, 0, 0, *example.shape[:-1]
    return Page(-1, example.dtype.name, 0, height, width, 8 * example.itemsize, depth=depth)


def _read_npy(file: IO[bytes], name: str, spec: DataSpec, nearest: bool) -> np.ndarray:
    example = _load_npy(file, name, spec)
    shape = get_resized_shape(example.shape, spec)
    value_range = (0, 65535) if example.dtype == np.uint16 else None
    return example if example.shape == shape else resize_image(example, shape, value_range, nearest)


def _load_npy(file: IO[bytes], name: str, spec: DataSpec) -> np.ndarray:
    if name.lower().endswith(NIFTI_SUFFIXES):
        example = read_nifti(file)
    else:
        array = np.lib.format.read_array(io.BytesIO(file.read()), allow_pickle=False)[None]
        example = move_channels_last(array, *find_layout(array, spec))[0]
    return np.asarray(example, get_storage_dtype(example.dtype))
