"""Image shapes, and conversions between 8-bit pixels and the range [-1, 1] (section 3.3)."""

from typing import Any

import numpy as np

from ddpm_jax.errors import require


def is_image_shape(example_shape: tuple[Any, ...]) -> bool:
    """Returns whether an example has two spatial axes, as an image or a 2-D field does."""
    return len(example_shape) == 3


def to_float(images: Any) -> Any:
    """Scales 8-bit pixels to [-1, 1].

    Args:
        images: A uint8 NumPy or JAX array of any shape.

    Returns:
        A float32 array of the same shape and array type.
    """
    require(images.dtype == np.uint8, f"to_float takes uint8 images, not {images.dtype}.")
    return images.astype(np.float32) / 127.5 - 1


def as_float(x: Any) -> Any:
    """Applies `to_float` to a uint8 array, and returns any other array unchanged."""
    return to_float(x) if x.dtype == np.uint8 else x


def to_uint8(x: Any) -> Any:
    """Rounds values in [-1, 1] to 8-bit pixels, clipping those outside.

    Args:
        x: A NumPy or JAX array of any shape. A uint8 array is returned unchanged.

    Returns:
        A uint8 array of the same shape and array type.
    """
    if x.dtype == np.uint8:
        return x
    return ((x.astype(np.float32) + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
