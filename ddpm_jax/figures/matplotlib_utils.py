"""Renders matplotlib figures as PIL images."""

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ddpm_jax.figures.grid import GAP, image_grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 100
TILE_SIZE = 96


def import_matplotlib() -> None:
    """Imports matplotlib even if MPLBACKEND names a backend that is not installed.

    A notebook passes its inline backend on to every subprocess, and `import matplotlib` then raises
    in any other environment. Our figures always use Agg, but the user's own keep a valid backend.
    """
    if "matplotlib" in sys.modules or not (backend := os.environ.pop("MPLBACKEND", None)):
        return
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


def create_figure(width: float, height: float) -> "Figure":
    import_matplotlib()
    from matplotlib.figure import Figure

    return Figure((width, height), DPI, layout="constrained")


def create_panels(count: int, width: float, height: float) -> tuple["Figure", list[Any]]:
    """Returns a figure with a grid of `count` axes, each about `width` × `height` inches."""
    columns = min(count, max(3, math.ceil(math.sqrt(count))))
    rows = math.ceil(count / columns)
    figure = create_figure(columns * width, rows * height)
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def render_figure(figure: "Figure") -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB")


def draw_table(
    axes: Any,
    rows: Any,
    column_names: Sequence[str],
    row_names: Sequence[str] = (),
    annotations: Sequence[Sequence[str]] = (),
) -> None:
    """Draws images of shape `[rows, columns, h, w, c]` with column and row labels.

    `annotations[row][column]` is drawn in the corner of that image.
    """
    rows = np.asarray(rows)
    _, columns, height, width, _ = rows.shape
    scale = math.ceil(TILE_SIZE / max(height, width))
    axes.imshow(image_grid(rows.reshape(-1, *rows.shape[2:]), columns, scale).convert("RGB"))
    for axis, names, size in ((axes.xaxis, column_names, width), (axes.yaxis, row_names, height)):
        axis.set_ticks((np.arange(len(names)) + 0.5) * (size * scale + GAP), names)
    box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    for (row, column), annotation in np.ndenumerate(np.array(annotations, str)):
        corner = (column + 0.04) * (width * scale + GAP), (row + 0.96) * (height * scale + GAP)
        axes.text(*corner, annotation, fontsize=8, bbox=box)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)


def render_table_figure(
    title: str,
    rows: Any,
    column_names: Sequence[str],
    row_names: Sequence[str] = (),
    annotations: Sequence[Sequence[str]] = (),
) -> Image.Image:
    count, columns, height, width, _ = np.shape(rows)
    tile_width, tile_height = np.array([width, height]) * TILE_SIZE / DPI / max(height, width)
    extra_lines = max((name.count("\n") for name in column_names), default=0)
    figure = create_figure(
        max(columns * tile_width + 0.8, 5), count * tile_height + 0.7 + 0.17 * extra_lines
    )
    figure.suptitle(title)
    draw_table(figure.subplots(), rows, column_names, row_names, annotations)
    return render_figure(figure)


def format_timesteps(times: Any) -> list[str]:
    return [f"t = {round(float(t))}" for t in times]
