"""Maps fields and class maps to colours. Missing values are grey."""

import math
from typing import Any

import numpy as np

from ddpm_jax.figures.matplotlib_utils import import_matplotlib

MISSING_COLOR = "0.75"
MAX_TICK_COUNT = 20


def create_color_scale(values: np.ndarray, class_ids: tuple[int, ...] = ()) -> Any:
    """Returns a `ScalarMappable` with one colour per class, or else for the range of `values`."""
    import_matplotlib()
    from matplotlib import cm, colormaps, colors

    if class_ids:
        count, ids = len(class_ids), np.array(class_ids, float)
        palette = colormaps["tab10" if count <= 10 else "tab20"]
        class_colors = colors.ListedColormap(palette(np.arange(count) % palette.N))
        boundaries = [ids[0] - 0.5, *(ids[1:] + ids[:-1]) / 2, ids[-1] + 0.5]
        return cm.ScalarMappable(colors.BoundaryNorm(boundaries, count), class_colors)
    known = values[np.isfinite(values)]
    # Quantiles, so that a heavy tail does not hide the other values.
    low, high = np.quantile(known, [0.002, 0.998]) if known.size else (0, 1)
    colormap = colormaps["viridis"].with_extremes(bad=MISSING_COLOR)
    return cm.ScalarMappable(colors.Normalize(low, high), colormap)


def add_colorbar(axes: Any, scale: Any, class_ids: tuple[int, ...]) -> None:
    colorbar = axes.figure.colorbar(scale, ax=axes, extend="neither" if class_ids else "both")
    if class_ids:
        boundaries, stride = scale.norm.boundaries, math.ceil(len(class_ids) / MAX_TICK_COUNT)
        centres = (boundaries[1:] + boundaries[:-1]) / 2
        colorbar.set_ticks(centres[::stride], labels=map(str, class_ids[::stride]))
        colorbar.minorticks_off()


def apply_color_scale(scale: Any, values: np.ndarray) -> np.ndarray:
    """Returns uint8 RGB of shape `[*values.shape, 3]`."""
    colors = scale.to_rgba(np.ma.masked_invalid(values.ravel()), bytes=True)
    return np.reshape(colors[:, :3], (*values.shape, 3))
