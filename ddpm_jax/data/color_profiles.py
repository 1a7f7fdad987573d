"""Converts images with an RGB or CMYK ICC profile to sRGB.

Greyscale profiles are ignored: editors attach them to measurements and label masks, whose values
a tone curve would corrupt. So are invalid profiles, as in browsers.
"""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

from ddpm_jax.data.raster import rescale_depth

SRGB_TOLERANCE = 2
"""The maximum difference between variants of the sRGB profile, in 8-bit levels."""


def convert_image_to_srgb(image: Image.Image) -> Image.Image:
    """Returns `image` in sRGB, or `image` itself if no conversion is needed."""
    mode = {"P": "RGB", "RGBA": "RGB"}.get(image.mode, image.mode)
    transform = _build_transform(image.info.get("icc_profile"), mode)
    if transform is None:
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    rgba = image.convert("RGBA")
    result = transform.apply(rgba.convert(mode))
    result.putalpha(rgba.getchannel("A"))
    return result


def convert_pixels_to_srgb(
    pixels: np.ndarray, icc_profile: bytes | None, white_level: int
) -> np.ndarray:
    """Returns RGB or CMYK `pixels` in sRGB, or unchanged if the profile does not apply to them."""
    mode = {3: "RGB", 4: "CMYK"}.get(pixels.shape[-1], "")
    transform = _build_transform(icc_profile, mode)
    if transform is None or pixels.dtype not in (np.uint8, np.uint16):
        return pixels
    if pixels.dtype == np.uint8:
        image = Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
        return np.asarray(transform.apply(image))
    assert icc_profile is not None
    srgb = _transform_array(rescale_depth(pixels, white_level, 65535), icc_profile, mode.lower())
    return rescale_depth(srgb, 65535, white_level)


def convert_lab_to_srgb(lab: np.ndarray) -> np.ndarray:
    """Converts float CIE L*a*b* (D50, L* from 0 to 100) to sRGB from 0 to 1."""
    import imagecodecs

    return _transform_array(lab, imagecodecs.cms_profile("lab4"), "lab")


def _transform_array(pixels: np.ndarray, icc_profile: bytes, color_space: str) -> np.ndarray:
    """Calls Little CMS through imagecodecs, because Pillow has no color mode above 8 bits."""
    import imagecodecs

    return imagecodecs.cms_transform(
        np.ascontiguousarray(pixels),
        icc_profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=color_space,
        outcolorspace="rgb",
        planar=False,
    )


@functools.lru_cache(maxsize=32)
def _build_transform(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB, or None if the profile is sRGB or is invalid for `mode`."""
    if not icc_profile or mode not in ("RGB", "CMYK"):
        return None
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    # Profile names are unreliable, so compare the transform with the identity.
    colors = np.array([list(itertools.product((16, 48, 128, 192, 240), repeat=3))], np.uint8)
    error = np.abs(np.asarray(transform.apply(Image.fromarray(colors)), int) - colors).max()
    return transform if error > SRGB_TOLERANCE else None
