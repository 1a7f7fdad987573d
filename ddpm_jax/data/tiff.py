"""Reads the examples of a TIFF file. Axes C and S are channels; T, Z and others index examples."""

import functools
import json
import math
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from ddpm_jax.data.photometric import SampleFormat
from ddpm_jax.data.raster import (
    MAX_VALUES,
    ORIENTATION_TAG,
    PIXEL_DTYPES,
    Page,
    Raster,
    get_storage_dtype,
    orient_pixels,
    orient_size,
)
from ddpm_jax.errors import require

_IMAGE_AXES = "YXCS"
_FORMATS_WITH_AXES = frozenset(
    {"imagej", "ome", "lsm", "stk", "mmstack", "fluoview", "sis"}  # Microscopes
    | {"svs", "ndpi", "scn", "bif", "qpi", "philips"}  # Slide scanners
)
_PREVIEW_NAMES = ("Thumbnail", "Label", "Macro", "Overview")


class TiffDecoder:
    """Parses the file's directories once, and then reads any page in constant time."""

    is_sequential = False

    def __init__(self, file: IO[bytes]) -> None:
        if isinstance(file, zipfile.ZipExtFile):  # Each backward seek would decompress it again.
            copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
            weakref.finalize(self, copy.close)
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            file = copy
        self._file, self._lock = file, threading.Lock()
        self._examples: dict[int, tuple[_Stack, int]] = {}
        # Closing the TiffFile closes companion OME files, and leaves `file` open.
        with TiffFile(file) as tiff:
            for first_number, stack in _find_stacks(tiff):
                for number, index in enumerate(stack.example_indices, first_number):
                    self._examples[number] = stack, index
        require(self._examples, "it contains no image.")

    def list_pages(self) -> list[Page]:
        has_no_data = any(
            _find_no_data(stack.read_example(index), stack.no_data) is not None
            for stack, index in self._examples.values()
            if stack.no_data and stack.page.dtype != "uint8"
        )
        return [
            stack.page._replace(number=number, has_no_data=has_no_data)
            for number, (stack, _) in self._examples.items()
        ]

    def decode(self, page: Page, *, raw_colors: bool, palette_indices: bool) -> Raster:
        stack, index = self._examples[page.number]
        with self._lock:
            if _needs_libtiff(stack.keyframe):
                self._pillow_image.seek(stack.keyframe.index)
                return Raster(np.asarray(self._pillow_image.convert("RGB")))
            samples = stack.read_example(index)
        is_missing = _find_no_data(samples, stack.no_data)
        height, width, plane_count, _ = samples.shape
        if stack.sample_format.is_palette and (palette_indices or plane_count > 1):
            raster = Raster(samples[..., 0].astype(page.dtype))
        else:
            planes = samples.reshape(height, width * plane_count, -1)
            raster = stack.sample_format.convert(planes, page, apply_profile=not raw_colors)
        pixels = raster.pixels.reshape(height, width, -1)
        if is_missing is not None:
            is_missing = is_missing.reshape(height, width, -1)
            # Color conversion and alpha mix or reorder the samples of a pixel.
            if raster.has_alpha or is_missing.shape != pixels.shape:
                is_missing = is_missing.any(-1, keepdims=True)
            pixels = np.where(is_missing, np.nan, pixels.astype(np.result_type(pixels, np.float32)))
        pixels = orient_pixels(pixels, stack.orientation)
        return Raster(pixels, raster.has_alpha and plane_count == 1)

    @functools.cached_property
    def _pillow_image(self) -> Image.Image:
        return Image.open(self._file, formats=["TIFF"])


class _Stack:
    """An array with named `axes`, whose trailing axes are stored in each TIFF page."""

    def __init__(
        self,
        keyframe: TiffPage,
        axes: str,
        shape: tuple[int, ...],
        read_page: Callable[[int], np.ndarray],
        is_page_present: Sequence[bool] = (True,),
    ) -> None:
        self.keyframe, self.axes, self.shape = keyframe, axes, shape
        self.sample_format = SampleFormat(keyframe)
        self.orientation = int(keyframe.tags.valueof(ORIENTATION_TAG, 1))
        self.no_data: str | None = keyframe.tags.valueof("GDAL_NODATA")
        self._sizes = dict.fromkeys(_IMAGE_AXES, 1) | dict(zip(axes, shape, strict=True))
        self.page = self._describe_page()

        self._example_axes = [i for i, axis in enumerate(axes) if axis not in _IMAGE_AXES]
        self._example_shape = [shape[i] for i in self._example_axes]
        outer_count = next(i for i in range(len(shape)) if math.prod(shape[i:]) == keyframe.size)
        self._page_indices = np.arange(math.prod(shape[:outer_count])).reshape(shape[:outer_count])
        # A volumetric page holds several examples, and is decoded once for all of them.
        is_volumetric = any(i >= outer_count for i in self._example_axes)
        self._read_page = (
            functools.lru_cache(self._sizes["C"])(read_page) if is_volumetric else read_page
        )
        self.example_indices: Sequence[int] = range(math.prod(self._example_shape))
        if not all(is_page_present):
            self.example_indices = list(self._find_present_examples(np.array(is_page_present)))

    def read_example(self, index: int) -> np.ndarray:
        """Returns the samples of example `index`, with axes YXCS."""
        shape = [self._sizes[axis] for axis in _IMAGE_AXES]
        require(
            max(math.prod(shape), self.keyframe.size) <= MAX_VALUES,
            f"it has over {MAX_VALUES:,} values.",
        )
        page_indices, key_in_page = self._locate_example(index)
        page_shape = self.shape[self._page_indices.ndim :]
        planes = [
            self._read_page(int(i)).reshape(page_shape)[key_in_page] for i in page_indices.flat
        ]
        samples = np.stack(planes).reshape(*page_indices.shape, *planes[0].shape)
        order = np.argsort([_IMAGE_AXES.index(axis) for axis in self.axes if axis in _IMAGE_AXES])
        return samples.transpose(order).reshape(shape)

    def _locate_example(self, index: int) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Returns the indices of the example's pages, and the key that selects it in each."""
        key: list[Any] = [slice(None)] * len(self.shape)
        for axis in reversed(self._example_axes):
            index, key[axis] = divmod(index, self.shape[axis])
        outer_count = self._page_indices.ndim
        return np.asarray(self._page_indices[tuple(key[:outer_count])]), tuple(key[outer_count:])

    def _find_present_examples(self, is_page_present: np.ndarray) -> Iterator[int]:
        """Yields the examples in this file, which may be one part of a multi-file OME series."""
        for index in self.example_indices:
            is_present = is_page_present[self._locate_example(index)[0]]
            require(
                is_present.all() or not is_present.any(),
                "some of its channels are missing or in other files. Export them to one file.",
            )
            if is_present.all():
                yield index

    def _describe_page(self) -> Page:
        sample_format, stored_dtype = self.sample_format, self.keyframe.dtype
        require(
            stored_dtype is not None and stored_dtype.kind in "buif",
            f"its sample type {stored_dtype} is not supported. Save it as integers or floats.",
        )
        dtype, plane_count = get_storage_dtype(np.dtype(stored_dtype)), self._sizes["C"]
        # Writers mark any fourth band as unassociated alpha by default, so in measurements
        # it remains a channel unless data.channels asks for compositing.
        is_composited = sample_format.alpha_index is not None and (
            dtype in PIXEL_DTYPES or sample_format.is_premultiplied
        )
        if plane_count == 1:
            channels = sample_format.channel_count - is_composited
        else:  # The palette of a multi-channel image is only a display setting.
            channels = plane_count * (
                1 if sample_format.is_palette else sample_format.channel_count
            )
        size = orient_size(self._sizes["Y"], self._sizes["X"], self.orientation)
        is_palette = sample_format.is_palette and plane_count == 1
        return Page(0, dtype, channels, *size, max(sample_format.bits, 8), is_palette)


def _find_stacks(tiff: TiffFile) -> Iterator[tuple[int, _Stack]]:
    """Yields each full-resolution stack, with the page number of its first example."""
    all_series = tiff.series if tiff.pages and _declares_axes(tiff) else []
    if not all_series or all_series[0].kind == "generic":
        _reject_truncated_imagej(tiff)
        # Without metadata, `series` takes quadratic time, and takes any page of half the size of
        # another for a pyramid level.
        number = 0
        for page in tiff.pages:
            keyframe = page.aspage()
            if _is_example(keyframe):
                read_page = functools.partial(_read_page, [keyframe])
                yield number, _Stack(keyframe, keyframe.axes, keyframe.shape, read_page)
            number += keyframe.imagedepth
        return
    number = 0
    for series in all_series:
        is_preview = series.name in _PREVIEW_NAMES and series is not all_series[0]
        if _is_example(series.keyframe) and not is_preview:
            stack = _build_stack(tiff, series)
            yield number, stack
            number += len(stack.example_indices)


def _declares_axes(tiff: TiffFile) -> bool:
    description = tiff.pages.first.shaped_description or ""
    metadata = json.loads(description) if description.startswith("{") else {}
    has_channel_axis = "C" in metadata.get("axes", "")
    return bool(tiff.flags & _FORMATS_WITH_AXES or has_channel_axis or metadata.get("truncated"))


def _is_example(page: TiffPage) -> bool:
    return not (page.is_reduced or page.is_mask or page.photometric == PHOTOMETRIC.MASK)


def _build_stack(tiff: TiffFile, series: TiffPageSeries) -> _Stack:
    keyframe, axes = series.keyframe, series.axes
    if keyframe.samplesperpixel > 1 and "S" not in axes:  # The channels are a page's samples.
        axes = axes.replace("C", "S")
    offset = None if series.is_multifile else series.dataoffset
    if offset is None:
        pages = list(series)
        is_present = [page is not None and page.parent is tiff for page in pages]
        return _Stack(
            keyframe, axes, series.shape, functools.partial(_read_page, pages), is_present
        )

    def read_contiguous_page(index: int) -> np.ndarray:
        """ImageJ files over 4 GB have a directory for the first page only."""
        tiff.filehandle.seek(offset + index * keyframe.nbytes)
        return tiff.filehandle.read_array(tiff.byteorder + series.dtype.char, keyframe.size)

    return _Stack(keyframe, axes, series.shape, read_contiguous_page)


def _read_page(pages: Sequence[Any], index: int) -> np.ndarray:
    return np.asarray(pages[index].asarray())


def _needs_libtiff(page: TiffPage) -> bool:
    """Returns whether `page` is old-style JPEG or non-JPEG subsampled, which tifffile rejects."""
    is_jpeg = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    return page.compression == COMPRESSION.OJPEG or (page.is_subsampled and not is_jpeg)


def _reject_truncated_imagej(tiff: TiffFile) -> None:
    """Rejects an incomplete ImageJ stack, of which tifffile would read only the first page."""
    image_count = (tiff.imagej_metadata or {}).get("images", 0) if tiff.pages else 0
    require(
        image_count <= len(tiff.pages),
        f"its ImageJ metadata declares {image_count:,} images, but it is truncated after "
        f"{len(tiff.pages):,}. Copy or export it again.",
    )


def _find_no_data(samples: np.ndarray, no_data: str | None) -> np.ndarray | None:
    """Returns where `samples` have the GDAL no-data value, if anywhere. 8-bit pixels never do."""
    if not no_data or samples.dtype in (np.uint8, np.bool_):
        return None
    value = float(no_data.replace(",", "."))
    # The tag is decimal text, which is often rounded to 6 digits for the float32 limits.
    is_rounded = samples.dtype.kind == "f" and abs(value) > 1e30
    is_no_data = np.isclose(samples, np.float64(value), 1e-5) if is_rounded else samples == value
    return is_no_data if is_no_data.any() else None
