"""The positions of overlapping tiles, for tiled sampling and tiled autoencoding."""

import math

import numpy as np

MIN_OVERLAP = 1 / 4
"""The fraction of a tile that it shares with the next one."""


def space_tiles(length: int, tile_length: int, alignment: int = 1) -> np.ndarray:
    """Returns evenly spaced multiples of `alignment`, where tiles that cover `length` start."""
    stride = max(int(tile_length * (1 - MIN_OVERLAP) / alignment), 1)
    last = (length - tile_length) // alignment
    return np.linspace(0, last, math.ceil(last / stride) + 1).round().astype(np.int32) * alignment
