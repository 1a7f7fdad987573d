"""Decodes image files to upright sRGB pixels or bands, at their stored bit depth."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from ddpm_jax.data.color_profiles import convert_image_to_srgb, convert_pixels_to_srgb
from ddpm_jax.data.dataset import quantize_to_uint8
from ddpm_jax.data.raster import (
    MAX_VALUES,
    ORIENTATION_TAG,
    PIXEL_DTYPES,
    UNREADABLE_PAGE,
    Page,
    Raster,
    orient_pixels,
    orient_size,
    unpremultiply_alpha,
)
from ddpm_jax.data.resizing import composite_white_background, resize_image, resize_pil_image
from ddpm_jax.errors import UserError, require, require_count
from ddpm_jax.runtime.paths import PathLike, as_path

if TYPE_CHECKING:
    from ddpm_jax.data.tiff import TiffDecoder

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "HEIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".ppm", ".pgm", ".heic", ".heif"),
)
_TIFF_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24


def read_image(
    file: PathLike | IO[bytes], size: int | tuple[int, int] | None = None, channels: int = 3
) -> np.ndarray:
    """Reads an image file, with its EXIF orientation and ICC profile applied.

    Args:
        file: A path or a binary file object. Of a multi-page file, the first page is read.
        size: The side length, or (height, width), to resize and centre-crop to. None: the original
            size.
        channels: 1 for greyscale, or 3 for RGB. Alpha is composited on white.

    Returns:
        uint8 pixels of shape `[height, width, channels]`.
    """
    size = (size, size) if isinstance(size, int | np.integer) else size
    require(
        size is None or len(size) == 2, f"`size` must be an integer or (height, width), got {size}."
    )
    for length in size or ():
        require_count("size", length, 2**14)
    require(channels in (1, 3), f"`channels` must be 1 or 3, got {channels}.")
    with wrap_decode_errors(file):
        stream: Any = file if hasattr(file, "read") else io.BytesIO(as_path(file).read_bytes())
        decoder = open_decoder(stream)
        page = decoder.list_pages()[0]
        require(
            page.dtype in PIXEL_DTYPES,
            f"its {page.dtype} values have no known range. Use `load_dataset`.",
        )
        require(not page.has_no_data, "it contains its no-data value. Use `load_dataset`.")
        pixels = read_page(decoder, page, size, channels)
    return quantize_to_uint8(pixels, (0, page.white_level))


def list_pages(file: IO[bytes]) -> list[Page]:
    """Returns a description of each example in `file`, from its header."""
    try:
        return open_decoder(file).list_pages()
    except (Image.UnidentifiedImageError, Image.DecompressionBombError):
        # Decoding raises this again, and then reports all unreadable files in one error.
        return [UNREADABLE_PAGE]


def open_decoder(file: IO[bytes]) -> "PillowDecoder | TiffDecoder":
    """Returns a decoder for `file`, which must stay open while the decoder is in use."""
    file.seek(0)
    is_tiff = file.read(4) in _TIFF_MAGIC_NUMBERS
    file.seek(0)
    if not is_tiff:
        return PillowDecoder(file)
    from ddpm_jax.data.tiff import TiffDecoder

    return TiffDecoder(file)


def read_page(
    decoder: "PillowDecoder | TiffDecoder",
    page: Page,
    size: tuple[int, int] | None,
    channels: int,
    nearest: bool = False,
) -> np.ndarray:
    """Returns `page` as HWC pixels of `page.dtype`, resized and centre-cropped to `size`.

    `nearest` reads a class map: it resizes by nearest neighbour, ignores the ICC profile, and
    returns the indices of a palette image if `channels` is 1.
    """
    palette_indices = nearest and channels == 1 and page.is_palette
    if not isinstance(decoder, PillowDecoder):
        raster = decoder.decode(page, raw_colors=nearest, palette_indices=palette_indices)
    elif page.dtype == "uint16":
        raster = decoder.decode_high_depth(page, raw_colors=nearest)
    else:
        image = decoder.decode(page, draft_size=None if nearest else size)
        image = image if nearest else convert_image_to_srgb(image)
        if palette_indices:
            raster = Raster(np.atleast_3d(image))
        elif channels in (1, 3):
            return resize_pil_image(image, size, channels, nearest)
        else:
            mode = Image.getmodebase(image.mode).replace("P", "RGB")
            has_alpha = image.has_transparency_data
            raster = Raster(np.atleast_3d(image.convert(mode + "A" * has_alpha)), has_alpha)
    return _resize_raster(raster, page.white_level, size, channels, nearest)


def _resize_raster(
    raster: Raster, white_level: int, size: tuple[int, int] | None, channels: int, nearest: bool
) -> np.ndarray:
    pixels = raster.pixels
    color_count = pixels.shape[-1] - raster.has_alpha
    is_convertible = {channels, color_count} <= {1, 3}
    require(
        is_convertible or channels in (color_count, pixels.shape[-1]),
        f"it has {color_count} channels, not {channels}.",
    )
    if raster.has_alpha and channels != pixels.shape[-1]:
        require(
            pixels.dtype.name in PIXEL_DTYPES
            or (pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels[..., -1].max() <= 1),
            f"its {pixels.dtype} values have no known white level for compositing alpha. "
            f"Read it with --data.channels {pixels.shape[-1]}.",
        )
        if not is_convertible:  # `resize_image` composites greyscale and RGB.
            pixels = composite_white_background(pixels, (0, white_level))
    return resize_image(pixels, (*(size or pixels.shape[:2]), channels), (0, white_level), nearest)


class PillowDecoder:
    """Decodes all formats except TIFF. It is not thread-safe."""

    is_sequential = True
    """An animation frame depends on the previous frames, so pages are fastest to read in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._image = file, open_pil_image(file)
        self._primary_index = self._image.tell()

    def list_pages(self) -> list[Page]:
        image = self._image
        # The additional images of an MPO are previews, gain maps or the other stereo view.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if image.format != "HEIF":
            page = self._describe_frame(0)
            # Pillow decodes the later frames of a GIF to RGB, because each may have a new palette.
            is_palette = page.is_palette and (frame_count == 1 or image.format != "GIF")
            return [page._replace(number=i, is_palette=is_palette) for i in range(frame_count)]
        indices = sorted(range(frame_count), key=lambda index: index != self._primary_index)
        return [self._describe_frame(index) for index in indices]

    def decode(self, page: Page, draft_size: tuple[int, int] | None) -> Image.Image:
        """Returns the upright 8-bit frame, at a reduced scale that covers `draft_size` if fast."""
        image = self._image
        image.seek(page.number)
        if draft_size:
            image.draft(None, (max(draft_size),) * 2)
        if image.format != "MPO" and getattr(image, "is_animated", False):
            return ImageOps.exif_transpose(image)  # A copy: the next frame is drawn over this one.
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def decode_high_depth(self, page: Page, *, raw_colors: bool) -> Raster:
        """Returns a frame of more than 8 bits per sample, which Pillow would reduce to 8."""
        if self._image.format == "HEIF":  # libheif applies the orientation.
            frame = self._heif_file[page.number]
            pixels, profile = np.atleast_3d(frame), frame.info.get("icc_profile")
            if frame.premultiplied_alpha:
                pixels = unpremultiply_alpha(pixels, page.white_level)
        else:
            pixels = orient_pixels(self._high_depth_frames[page.number], self._orientation)
            profile = self._image.info.get("icc_profile")
        if not raw_colors:
            color = convert_pixels_to_srgb(pixels[..., :3], profile, page.white_level)
            pixels = np.dstack([color, pixels[..., 3:]])
        return Raster(pixels, has_alpha=pixels.shape[-1] in (2, 4))

    def _describe_frame(self, index: int) -> Page:
        image = self._image
        image.seek(index)
        size = orient_size(image.height, image.width, self._orientation)
        bits = self._read_bit_depth()
        if bits <= 8:
            return Page(index, "uint8", 0, *size, is_palette=image.mode == "P")
        return Page(index, "uint16", 3 if image.mode.startswith("RGB") else 1, *size, bits)

    def _read_bit_depth(self) -> int:
        match self._image.format:
            case "PNG":
                return self._content[_PNG_BIT_DEPTH_OFFSET]
            case "HEIF":
                return int(self._image.info["bit_depth"])
            case "AVIF":
                import imagecodecs

                return int(imagecodecs.avif_info(self._content)["bitspersample"])
        return 16 if self._image.mode == "I" else 8  # Pillow scales a PGM to 16 bits.

    @functools.cached_property
    def _orientation(self) -> int:
        image = self._image
        # PNG's getexif decodes all pixels, to find metadata that is stored after them.
        markers = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
        if image.format == "PNG" and not any(marker in self._content for marker in markers):
            return 1
        return int(image.getexif().get(ORIENTATION_TAG, 1))

    @functools.cached_property
    def _content(self) -> bytes:
        position = self._file.tell()
        self._file.seek(0)
        content = self._file.read()
        self._file.seek(position)
        return content

    @functools.cached_property
    def _heif_file(self) -> Any:
        import pillow_heif

        return pillow_heif.open_heif(self._content, convert_hdr_to_8bit=False, hdr_to_16bit=False)

    @functools.cached_property
    def _high_depth_frames(self) -> np.ndarray:
        """Shape (frames, height, width, channels)."""
        import imagecodecs

        image = self._image
        shape = (getattr(image, "n_frames", 1), image.height, image.width)
        require(np.prod(shape) <= MAX_VALUES, f"it has over {MAX_VALUES:,} values.")
        if image.format == "AVIF":
            frames = imagecodecs.avif_decode(self._content)
        elif image.format == "PNG":
            decode = imagecodecs.png_decode if shape[0] == 1 else imagecodecs.apng_decode
            frames = decode(self._content)
        else:
            frames = np.asarray(image)
        return frames.astype(np.uint16, copy=False).reshape(*shape, -1)


def open_pil_image(file: Any) -> Image.Image:
    _register_heif()
    return Image.open(file, formats=FORMATS)


@contextlib.contextmanager
def wrap_decode_errors(file: object) -> Iterator[None]:
    """Converts a decoder's exception to a `UserError` that names `file`."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UserError(
            f"{file} is not in a supported image format ({', '.join(FORMATS)})."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # The decoders have no common exception type.
        raise UserError(f"{file} cannot be read: {error}") from None


@functools.cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()
