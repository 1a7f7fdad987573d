"""Resizes, centre-crops and converts the channels of one image."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from ddpm_jax.data.spec import DataSpec
from ddpm_jax.errors import require

LUMA = np.array([0.299, 0.587, 0.114], np.float32)

ValueRange = tuple[float, float] | None


def get_resized_shape(shape: tuple[int, ...], spec: DataSpec) -> tuple[int, ...]:
    require(
        len(shape) == 3 or spec.image_size is None,
        f"data.image_size is {spec.image_size}, but examples of shape {shape} are not images, "
        "so they cannot be resized. Omit it, or set --data.crop random.",
    )
    channels = spec.channels or shape[-1]
    require(
        channels == shape[-1]
        or (len(shape) == 3 and channels in (1, 3) and shape[-1] in (1, 3, 4)),
        f"data.channels is {channels}, but its {shape[-1]} channels cannot be converted.",
    )
    return (*(spec.image_size or shape[:-1]), channels)


def resize_image(
    pixels: np.ndarray,
    shape: tuple[int, ...],
    value_range: ValueRange = None,
    nearest: bool = False,
) -> np.ndarray:
    """Resizes and centre-crops HWC `pixels` to `shape`, and preserves their dtype.

    A second or fourth channel that `shape` lacks is alpha, and is composited on white.
    `value_range` holds the black and white levels. `nearest` selects nearest-neighbour resizing,
    for class maps.
    """
    size = (shape[0], shape[1])
    if pixels.shape == shape:
        return pixels
    if pixels.dtype == np.uint8 and shape[-1] in (1, 3) and pixels.shape[-1] <= 4:
        return resize_pil_image(to_pil_image(pixels), size, shape[-1], nearest)
    if nearest and pixels.shape[:2] != size:
        return resize_image(_resize_image_nearest(pixels, size), shape, value_range)
    values = _to_float(pixels)
    if values.shape[-1] in (2, 4) and shape[-1] in (1, 3):
        values = composite_white_background(values, value_range or (0, 1))
    if values.shape[-1] != shape[-1]:
        values = values @ LUMA[:, None] if shape[-1] == 1 else values.repeat(3, axis=-1)
    if values.shape != shape:
        values = _resize_channels(values, lambda image: _resize_lanczos(image, size))
    return _round_values_to_dtype(values, pixels.dtype)


def composite_white_background(pixels: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Composites the last channel, unassociated alpha, on the white level `value_range[1]`."""
    values, (black, white) = _to_float(pixels), value_range
    alpha = (values[..., -1:] - black) / (white - black)
    return _round_values_to_dtype(alpha * values[..., :-1] + (1 - alpha) * white, pixels.dtype)


def downscale_bicubic(
    pixels: np.ndarray, shape: tuple[int, ...], value_range: ValueRange = None
) -> np.ndarray:
    """Resizes HWC `pixels` to `shape` with the bicubic filter, as in super-resolution papers."""
    size, bicubic = (shape[1], shape[0]), Image.Resampling.BICUBIC
    values = _resize_channels(_to_float(pixels), lambda image: image.resize(size, bicubic))
    return _round_values_to_dtype(values, pixels.dtype)


def resize_pil_image(
    image: Image.Image, size: tuple[int, int] | None, channels: int, nearest: bool = False
) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if size and nearest:
        return _resize_image_nearest(np.atleast_3d(np.asarray(image)), size)
    return np.atleast_3d(np.asarray(_resize_lanczos(image, size) if size else image))


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Converts uint8 HWC `pixels` to a PIL image."""
    require(
        pixels.shape[-1] <= 4, f"An image must have at most 4 channels, got {pixels.shape[-1]}."
    )
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _resize_lanczos(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    if image.size == size[::-1]:
        return image
    return ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS)


def _resize_image_nearest(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes an image of pixel indices, which gives `_resize_lanczos`'s crop for any dtype."""
    height, width, channels = pixels.shape
    indices = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    selected = np.asarray(ImageOps.fit(indices, size[::-1], Image.Resampling.NEAREST))
    return np.asarray(pixels.reshape(-1, channels)[selected])


def _to_float(pixels: np.ndarray) -> np.ndarray:
    """Returns float32, or float64 for the dtypes whose values float32 would round."""
    return pixels.astype(np.promote_types(pixels.dtype, np.float32), copy=False)


def _resize_channels(
    values: np.ndarray, resize: Callable[[Image.Image], Image.Image]
) -> np.ndarray:
    """Resizes each channel, and clips the filter's overshoot to the channel's original range."""
    if (is_missing := np.isnan(values)).any():
        return _resize_masked_image(values, is_missing, resize)
    low, high = values.min((0, 1)), values.max((0, 1))
    # Pillow resizes in float32, which would round the variation around a large offset.
    offset = low if values.dtype == np.float64 else np.zeros_like(low)
    residuals = np.moveaxis((values - offset).astype(np.float32, copy=False), -1, 0)
    planes = [np.asarray(resize(Image.fromarray(plane))) for plane in residuals]
    return np.asarray((np.stack(planes, -1) + offset).clip(low, high))


def _resize_masked_image(
    values: np.ndarray, is_missing: np.ndarray, resize: Callable[[Image.Image], Image.Image]
) -> np.ndarray:
    """Averages the values that are present. An output is NaN if they have under half its weight."""
    low, high = np.fmin.reduce(values, (0, 1)), np.fmax.reduce(values, (0, 1))
    sums, weights = (
        np.stack([np.asarray(resize(Image.fromarray(x))) for x in np.moveaxis(planes, -1, 0)], -1)
        for planes in np.array([np.where(is_missing, 0, values - low), ~is_missing], np.float32)
    )
    return np.asarray((sums / np.where(weights >= 0.5, weights, np.nan) + low).clip(low, high))


def _round_values_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else values.round()).astype(dtype)
