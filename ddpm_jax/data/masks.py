"""Reads inpainting masks."""

import io

import numpy as np
from PIL import Image, ImageOps

from ddpm_jax.data.color_profiles import convert_image_to_srgb
from ddpm_jax.data.image_io import open_pil_image, read_image, wrap_decode_errors
from ddpm_jax.data.resizing import resize_pil_image
from ddpm_jax.errors import require
from ddpm_jax.runtime.paths import PathLike, as_path

DARK_THRESHOLD, LIGHT_THRESHOLD = 64, 192


def read_mask(file: PathLike, image_file: PathLike, size: tuple[int, int]) -> np.ndarray:
    """Returns a boolean mask of shape `[*size, 1]` that is true where the image is inpainted."""
    grey, image_size = read_image(file, channels=1)[..., 0], read_image(image_file).shape[:2]
    require(
        abs(image_size[0] * grey.shape[1] / (image_size[1] * grey.shape[0]) - 1) < 0.02,
        f"The image is {image_size[::-1]} and the mask is {grey.shape[::-1]}. They must have the "
        "same aspect ratio.",
    )
    with wrap_decode_errors(file):
        mask_image = ImageOps.exif_transpose(open_pil_image(io.BytesIO(as_path(file).read_bytes())))
        mask_image = convert_image_to_srgb(mask_image)
        alpha = np.asarray(mask_image.convert("RGBA"))[..., 3]
    if alpha.min() == 255:
        require(
            _compute_midtone_fraction(grey) < 0.5,
            f"The mask {file} is mostly grey or coloured. Use white for the region to inpaint, "
            "and black elsewhere.",
        )
        is_masked = grey > 127
    else:
        image_grey = read_image(image_file, (grey.shape[0], grey.shape[1]), channels=1)[..., 0]
        is_masked = _interpret_transparent_mask(
            file, np.asarray(mask_image.convert("RGBA").convert("L")), alpha, image_grey
        )
    mask = resize_pil_image(Image.fromarray(is_masked), size, channels=1) > 127
    require(mask.any(), f"The mask {file} has no white or transparent pixels to inpaint.")
    return mask


def _interpret_transparent_mask(
    file: PathLike, grey: np.ndarray, alpha: np.ndarray, image_grey: np.ndarray
) -> np.ndarray:
    """Returns the region to inpaint: white strokes on a transparent layer, or an erased region."""
    opaque = alpha > alpha.max() / 2
    require(opaque.any(), f"The mask {file} is fully transparent. Make the region to keep opaque.")
    opaque_values = grey[opaque].astype(float)
    if np.mean(opaque_values >= LIGHT_THRESHOLD) > 0.99 and opaque_values.std() < 4:
        require(not opaque.all(), f"The mask {file} is all white. Make the region to keep black.")
        return opaque
    matches_image = np.abs(opaque_values - image_grey[opaque]).mean() < 8
    require(
        matches_image or opaque_values.std() >= 4 or opaque_values.mean() < DARK_THRESHOLD,
        f"The mask {file} has one colour, which is ambiguous. Use white for the region to "
        "inpaint, or black for the region to keep.",
    )
    if matches_image or _compute_midtone_fraction(opaque_values) > 0.1:
        return ~opaque
    return np.asarray(~opaque | (grey > 127))


def _compute_midtone_fraction(grey: np.ndarray) -> float:
    return float(np.mean((grey >= DARK_THRESHOLD) & (grey < LIGHT_THRESHOLD)))
