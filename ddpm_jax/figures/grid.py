"""Image grids."""

import math
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.data.resizing import to_pil_image
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.errors import require

MIN_TILE_SIZE = 56
GAP = 2


def image_grid(images: Any, columns: int | None = None, scale: int | None = None) -> Image.Image:
    """Arranges images in a grid, row by row.

    Args:
        images: An array `[n, h, w, c]`, uint8 or in [-1, 1].
        columns: Images per row. None: about √n.
        scale: The integer upscaling factor. None: the smallest for tiles of at least 56 pixels.

    Returns:
        A PIL image.
    """
    images = np.asarray(images)
    require(
        images.ndim == 4 and len(images),
        f"images must be a non-empty NHWC array, got shape {images.shape}.",
    )
    require(np.isfinite(images).all(), "images contains NaN or infinite values.")
    scale = scale or math.ceil(MIN_TILE_SIZE / max(images.shape[1:3]))
    tiles = to_uint8(images).repeat(scale, axis=1).repeat(scale, axis=2)
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    padding = ((0, rows * columns - len(tiles)), (0, GAP), (0, GAP), (0, 0))
    tiles = np.pad(tiles, padding, constant_values=255)
    _, height, width, channels = tiles.shape
    grid = tiles.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return to_pil_image(grid.reshape(rows * height, columns * width, channels)[:-GAP, :-GAP])
