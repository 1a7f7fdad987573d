"""A distance between two sets of examples that needs no network and few examples."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PATCH_SIZE, NUM_PROJECTIONS, MAX_PATCHES = 3, 64, 2**16
QUANTILES = np.linspace(0.01, 0.99, 99)


def compute_patch_distance(samples: np.ndarray, real: np.ndarray) -> float:
    """Returns the multiscale sliced Wasserstein distance between patches (Karras et al. 2018).

    The unit is the real patches' standard deviation. It is sensitive to colour, contrast and
    texture, but not to shapes.
    """
    rng, distances = np.random.default_rng(0), []
    for sample_patches, real_patches in zip(
        _iterate_patches(samples), _iterate_patches(real), strict=True
    ):
        directions = rng.standard_normal((real_patches.shape[1], NUM_PROJECTIONS), np.float32)
        a, b = (
            np.quantile(patches @ directions, QUANTILES, axis=0)
            for patches in (sample_patches, real_patches)
        )
        distances.append(abs(a - b).mean() / (b.std() + 1e-12))
    return float(np.mean(distances))


def _iterate_patches(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yields single pixels (or entire rows), and then the mean-centred patches of each scale."""
    x = x[:, None] if x.ndim == 1 else x
    axes, rng = tuple(range(1, x.ndim - 1)), np.random.default_rng(0)

    def subsample_windows(windows: np.ndarray) -> np.ndarray:
        grid_shape = windows.shape[: x.ndim - 1]
        count = math.prod(grid_shape)
        indices = rng.choice(count, min(count, MAX_PATCHES), replace=False)
        return windows[np.unravel_index(indices, grid_shape)].reshape(len(indices), x.shape[-1], -1)

    yield subsample_windows(x)[..., 0]
    while axes and min(x.shape[1:-1]) > PATCH_SIZE:
        patches = subsample_windows(sliding_window_view(x, (PATCH_SIZE,) * len(axes), axes))
        yield (patches - patches.mean(-1, keepdims=True)).reshape(len(patches), -1)
        halves = [(slice(0, -1, 2), slice(1, None, 2))] * len(axes)
        x = np.mean([x[:, *corner] for corner in itertools.product(*halves)], axis=0)
