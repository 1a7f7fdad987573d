"""Figures of samples of any rank: images, fields, class maps, volumes, signals or points."""

import math
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.errors import require
from ddpm_jax.figures.colors import add_colorbar, apply_color_scale, create_color_scale
from ddpm_jax.figures.grid import image_grid
from ddpm_jax.figures.matplotlib_utils import create_panels, render_figure

MAX_PANELS = 64
MAX_VOLUMES, SLICE_COUNT = 8, 6


def samples_figure(model: Model, samples: Any, labels: Any = None) -> Image.Image:
    """Shows images as a grid, and plots other data per channel in its original units.

    A volume is a row of slices along its first axis. Missing values are grey.

    Args:
        model: The model that generated the samples.
        samples: An array `[n, *model.shape]`, as `sample` returns it. Latents are decoded.
        labels: Class indices `[n]`. Images get one row per class, and points one colour.

    Returns:
        A PIL image.
    """
    samples = np.asarray(samples)
    require(np.isfinite(samples).all(), "samples contains NaN or infinite values.")
    if not _is_shown_as_pixels(model):
        return _render_values(model, np.asarray(model.to_data(samples)), labels)
    images = np.asarray(model.decode(samples))
    return image_grid(images) if labels is None else _render_class_grid(images, np.asarray(labels))


def render_variants(model: Model, values: np.ndarray) -> Image.Image:
    """Shows edited examples in the data's units. A single image keeps its own size."""
    if not model.is_image_model:
        return _render_values(model, values, None)
    images = np.nan_to_num(model.data_units.from_data(values))
    return image_grid(images, scale=1 if len(images) == 1 else None)


def assign_class_labels(num_classes: int, num: int) -> np.ndarray:
    """Returns `num` sorted labels, with class counts that differ by at most 1."""
    return np.sort(np.arange(num) % num_classes)


def _is_shown_as_pixels(model: Model) -> bool:
    units = model.data_units
    return model.is_image_model and not units.class_ids


def _render_values(model: Model, values: np.ndarray, labels: Any) -> Image.Image:
    class_ids = model.data_units.class_ids
    if values.ndim <= 2:
        return _render_points(values.reshape(len(values), -1), labels)
    if values.ndim == 3:
        return _render_signals(values)
    if values.ndim == 4:
        return _render_fields(values, math.ceil(math.sqrt(len(values))), class_ids)
    volumes = values.reshape(len(values), -1, *values.shape[-3:])[:MAX_VOLUMES]
    depth = volumes.shape[1]
    count = min(SLICE_COUNT, depth)
    indices = ((np.arange(count) + 0.5) * depth / count).astype(int)
    slices = volumes[:, indices].reshape(-1, *volumes.shape[2:])
    return _render_fields(slices, count, class_ids, f", slices {', '.join(map(str, indices))}")


def _render_class_grid(images: np.ndarray, labels: np.ndarray) -> Image.Image:
    classes, counts = np.unique(labels, return_counts=True)
    if (
        len(classes) == 1 or len(classes) > 10 * counts.max()
    ):  # One row per class would be too narrow.
        return image_grid(images)
    cells = np.full((len(classes), counts.max(), *images.shape[1:]), 255, np.uint8)
    for row, label in enumerate(classes):
        cells[row, : counts[row]] = to_uint8(images[labels == label])
    return image_grid(cells.reshape(-1, *images.shape[1:]), int(counts.max()))


def _render_points(values: np.ndarray, labels: Any) -> Image.Image:
    """Plots each pair of columns as a scatter plot, and an unpaired last one as a histogram."""
    first_columns = range(0, min(values.shape[1], 32), 2)
    figure, grid = create_panels(len(first_columns), 4, 4)
    for axes, i in zip(grid, first_columns, strict=True):
        if i + 1 == values.shape[1]:
            axes.hist(values[~np.isnan(values[:, i]), i], 50)
        else:
            colours = (
                {}
                if labels is None
                else {"c": np.asarray(labels) % 10, "cmap": "tab10", "vmin": 0, "vmax": 9}
            )
            axes.scatter(values[:, i], values[:, i + 1], s=5, **colours)
            axes.set_ylabel(f"column {i + 1}")
        axes.set_xlabel(f"column {i}")
        axes.ticklabel_format(scilimits=(-3, 4))  # Longer labels would overlap.
    return render_figure(figure)


def _render_signals(values: np.ndarray) -> Image.Image:
    figure, grid = create_panels(min(values.shape[-1], MAX_PANELS), 5, 2.5)
    for channel, axes in enumerate(grid):
        axes.plot(values[..., channel].T, linewidth=0.8)
        axes.set_title(f"channel {channel}")
    return render_figure(figure)


def _render_fields(
    values: np.ndarray, columns: int, class_ids: tuple[int, ...], title_suffix: str = ""
) -> Image.Image:
    figure, grid = create_panels(min(values.shape[-1], MAX_PANELS), 5.2, 4.6)
    for channel, axes in enumerate(grid):
        scale = create_color_scale(values[..., channel], class_ids)
        tiles = apply_color_scale(scale, values[..., channel])
        axes.imshow(image_grid(tiles, columns), interpolation="nearest")
        add_colorbar(axes, scale, class_ids)
        axes.set_title(f"channel {channel}{title_suffix}")
        axes.set_axis_off()
    return render_figure(figure)
