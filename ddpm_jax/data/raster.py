"""The output types of the image decoders, and operations on their samples."""

from typing import NamedTuple

import numpy as np

MAX_VALUES = 2**29
PIXEL_DTYPES = ("uint8", "uint16")
ORIENTATION_TAG = 274


class Page(NamedTuple):
    """One example of a file: an image, an animation frame, or a TIFF plane with its channels."""

    number: int
    """Identifies the page within its file. -1 for a .npy file."""
    dtype: str
    channels: int
    """Excludes alpha that is composited. 0 for an 8-bit image that Pillow converts."""
    height: int
    """After the orientation tag is applied, as is `width`."""
    width: int
    bits: int = 8
    """The declared bit depth of the decoded samples, such as 12 in uint16."""
    is_palette: bool = False
    has_no_data: bool = False
    """Whether its file contains its no-data value, which decodes to NaN."""
    depth: int = 0
    """The depth of a volume. A signal has only a width."""

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return tuple(length for length in (self.depth, self.height, self.width) if length)

    @property
    def is_npy(self) -> bool:
        return self.number < 0

    @property
    def is_standard_image(self) -> bool:
        """Whether the page is greyscale or RGB with at most 16 bits per sample."""
        return self.dtype in PIXEL_DTYPES and self.channels in (0, 1, 3) and not self.has_no_data

    @property
    def white_level(self) -> int:
        kind = np.dtype(self.dtype).kind
        magnitude_bits = self.bits - 1 if kind == "i" else self.bits
        return 1 if kind == "f" else (1 << magnitude_bits) - 1


UNREADABLE_PAGE = Page(0, "uint8", 0, 0, 0)
"""Stands for a file whose header cannot be parsed, until decoding reports the error."""


class Raster(NamedTuple):
    """The upright samples of a page."""

    pixels: np.ndarray
    """Shape (height, width, channels)."""
    has_alpha: bool = False
    """Whether the last channel is unassociated alpha."""


def get_storage_dtype(dtype: np.dtype) -> str:
    """Returns the name of a dtype that holds all values of `dtype` and that can be resized."""
    return {"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name)


def orient_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    """Returns (height, width) after EXIF `orientation`, 1 to 8, is applied."""
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies EXIF `orientation`, 1 to 8, to HWC `pixels`."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def quantize(values: np.ndarray, dtype: np.dtype, white_level: int) -> np.ndarray:
    """Clips `values` to [0, `white_level`] and converts them to `dtype`, rounding if necessary."""
    values = values.clip(0, white_level)
    return (values if dtype.kind == "f" else values.round()).astype(dtype)


def rescale_depth(pixels: np.ndarray, white_level: int, new_white_level: int) -> np.ndarray:
    """Maps [0, `white_level`] to [0, `new_white_level`], in the smallest dtype that holds it."""
    if white_level == new_white_level:
        return pixels
    values = pixels * (new_white_level / white_level)
    return quantize(values, np.min_scalar_type(new_white_level), new_white_level)


def unpremultiply_alpha(pixels: np.ndarray, white_level: int) -> np.ndarray:
    """Converts associated alpha, in the last channel, to unassociated alpha."""
    alpha = pixels[..., -1:]
    color = pixels[..., :-1] * (white_level / np.where(alpha > 0, alpha, white_level))
    return np.dstack([quantize(color, pixels.dtype, white_level), alpha])
