"""Data sets whose examples are encoded individually, as images or as .npy files."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ddpm_jax.data.class_maps import order_rows_for_sampling
from ddpm_jax.data.cropping import describe_originals
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.decode_cache import decode_ragged_with_cache, decode_with_cache, map_in_parallel
from ddpm_jax.data.page_reader import EncodedFiles, PageReader
from ddpm_jax.data.range_inference import detect_class_maps, interpret_values
from ddpm_jax.data.raster import PIXEL_DTYPES, UNREADABLE_PAGE, Page, rescale_depth
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.normalization import BYTES
from ddpm_jax.errors import UserError, format_list, format_shape, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint

_PendingPage = tuple[int, Callable[[], np.ndarray]]
"""A row index, and the function that decodes that row."""


def decode_files(encoded: EncodedFiles, spec: DataSpec) -> tuple[Dataset, np.ndarray]:
    """Decodes every page of every file. Returns the data set, and each row's file index."""
    reader = PageReader(encoded, spec)
    require(
        reader.is_npy or spec.is_complete or not (spec.layout or spec.folded_shape),
        "data.layout and data.shape have no effect on image files. Omit them.",
    )
    if spec.image_size is None and not spec.patch_size:
        _require_same_size(reader)
    is_categorical = detect_class_maps(spec, lambda: _read_sample(reader, spec))
    dtype, white_level = _choose_common_depth(reader.pages, encoded.origin, is_categorical)
    dataset = _decode_pages(reader, spec, dtype, white_level, is_categorical)

    # An image file's header gives its white level, unless `spec` overrides it.
    uses_header = (
        not (is_categorical or spec.range or spec.transform) and (spec.units or BYTES).pixels
    )
    is_8_bit = uses_header and dtype == np.uint8 and not reader.is_npy
    if uses_header and white_level:
        header_spec = replace(spec, range=(0, white_level), units=None)
        dataset = interpret_values(dataset, header_spec, is_categorical=False)
    # A model that was trained on 0/255 masks may be given 0/1 masks, which need a rescale.
    elif is_8_bit and not (spec.dtype and dataset[:1].max() <= 1):
        dataset = replace(
            dataset.with_spec(dtype=dtype.name), units=BYTES, is_8_bit=True, reading="8-bit pixels"
        )
    else:
        dataset = interpret_values(dataset, spec, is_categorical)
    reader.close_files()

    # Runs store this fingerprint, so an optional part is added only in the case that needs it.
    identity = [dataset.shape, *encoded.identity]
    value_range = dataset.get_units().range
    if dtype.name not in PIXEL_DTYPES or value_range != (0, np.iinfo(dtype).max):
        identity.append(value_range)
    if spec.patch_size:
        identity.append(dataset.source_sizes)
    if is_categorical:
        identity.append("nearest")
    if len(dataset) > len(encoded.names):
        identity.append(len(dataset))
        reading = f"every page of {len(encoded.names):,} files, {dataset.reading}"
        dataset = replace(dataset, reading=reading)
    return replace(dataset, fingerprint=compute_fingerprint(identity)), reader.file_indices


def _decode_pages(
    reader: PageReader,
    spec: DataSpec,
    dtype: np.dtype,
    white_level: int | None,
    is_categorical: bool,
) -> Dataset:
    """Returns the decoded pages as a data set without units or a fingerprint."""
    pages, names = reader.pages, reader.names
    channels = _choose_channel_count(pages, spec, is_categorical)
    decode_spec = spec if reader.is_npy else replace(spec, channels=channels)

    def fetch_page(row: int, decode_spec: DataSpec = decode_spec) -> _PendingPage:
        return row, reader.fetch(row, decode_spec, is_categorical)

    def decode_page(pending: _PendingPage) -> np.ndarray:
        row, read_pixels = pending
        pixels = read_pixels()
        if is_categorical and not reader.is_npy:
            pixels = pixels[..., :1].repeat(spec.channels or 1, -1)
        elif white_level:
            pixels = rescale_depth(pixels, pages[row].white_level, white_level)
        return pixels.astype(dtype, copy=False)

    first, *_ = map_in_parallel(decode_page, fetch_page, min(len(pages), 4), (1,), "Reading")
    shape = first.shape
    shapes = [(*page.spatial_shape, shape[-1]) for page in pages] if spec.patch_size else None

    def decode_and_check_page(pending: _PendingPage) -> np.ndarray:
        pixels, row = decode_page(pending), pending[0]
        require(
            pixels.shape == (shapes[row] if shapes else shape) and pixels.ndim == len(shape),
            f"{names[row]} has shape {pixels.shape}, but {names[0]} has {shape}.",
        )
        return pixels

    settings = [shape, channels, spec.layout, spec.folded_shape, is_categorical]
    key = compute_fingerprint([reader.encoded.origin, *settings]), reader.encoded.cache_version
    create_dataset = partial(
        Dataset, len(pages), fingerprint="", contents=reader.contents, names=names, spec=spec
    )
    if shapes and len(shape) > 1:
        originals = decode_ragged_with_cache(decode_and_check_page, shapes, dtype, key, fetch_page)
        return create_dataset(**describe_originals(originals, shapes))
    read = decode_with_cache(decode_and_check_page, len(pages), shape, dtype, key, fetch_page)

    def read_original(row: int) -> np.ndarray:
        return decode_page(fetch_page(row, replace(decode_spec, image_size=None)))

    return create_dataset(
        shape,
        read,
        source_sizes=np.array([page.spatial_shape for page in pages], int),
        read_original=read_original if spec.image_size else None,
    )


def _require_same_size(reader: PageReader) -> None:
    """Skips unreadable files, which decoding reports."""
    name_by_size: dict[str, str] = {}
    for page, name in zip(reader.pages, reader.names, strict=True):
        if page != UNREADABLE_PAGE:
            name_by_size.setdefault(format_shape(page.spatial_shape), name)
    sizes = format_list(f"{name} is {size}" for size, name in name_by_size.items())
    require(
        len(name_by_size) < 2,
        f"The images differ in size: {sizes}. Set --data.image-size, "
        "and --data.crop random to cut patches instead of resizing.",
    )


def _read_sample(reader: PageReader, spec: DataSpec) -> Iterator[np.ndarray]:
    """Yields the examples at their original size, decoded as class maps."""
    for row in order_rows_for_sampling(len(reader.pages)):
        page = reader.pages[row]
        channels = 1 if page.is_palette and spec.is_paired else page.channels or 3
        native = replace(spec, image_size=None, channels=None if page.is_npy else channels)
        with contextlib.suppress(UserError):  # `_decode_pages` reports it.
            yield reader.fetch(row, native, nearest=True)()


def _choose_channel_count(pages: list[Page], spec: DataSpec, is_categorical: bool) -> int:
    """Returns the channel count to decode. With 1, a palette class map decodes to its indices."""
    if is_categorical and (spec.is_paired or not any(page.is_palette for page in pages)):
        return 1
    if spec.channels and not is_categorical:
        return spec.channels
    is_standard = all(page.is_standard_image for page in pages)
    return 3 if is_standard and not spec.transform else max(page.channels for page in pages) or 3


def _choose_common_depth(
    pages: list[Page], origin: object, is_categorical: bool
) -> tuple[np.dtype, int | None]:
    """Returns the dtype that holds all `pages`, and their white level if the headers fix one."""
    dtypes = {page.dtype for page in pages if page != UNREADABLE_PAGE} or {"uint8"}
    dtype = np.result_type(*dtypes)
    if any(page.has_no_data for page in pages):
        return np.result_type(dtype, np.float32), None
    if is_categorical or dtypes.isdisjoint(PIXEL_DTYPES):
        return dtype, None
    require(
        dtypes.issubset(PIXEL_DTYPES),
        f"{origin} mixes {' and '.join(sorted(dtypes))} files, which have no common scale. "
        "Convert them to one dtype.",
    )
    bits = {page.bits for page in pages}
    # A 16-bit file often holds the values of a 10- to 14-bit sensor, so its level is inferred.
    return dtype, None if bits in ({8}, {16}) else 2 ** max(bits) - 1
