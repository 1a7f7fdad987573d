"""Figures of conditional samples beside their conditions and their real targets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.figures.colors import apply_color_scale, create_color_scale
from ddpm_jax.figures.matplotlib_utils import create_panels, render_figure, render_table_figure

MAX_CHANNELS, MAX_VECTOR_VALUES = 8, 4


def render_pairs_figure(
    model: Model, conditioning: dict[str, Any], samples: Any, real: Any
) -> Image.Image:
    """Shows one column or panel per pair, with any vector condition as its title.

    `samples` are as `sample` returns them. `real` and `conditioning` are scaled, but not encoded.
    """
    assert model.condition
    spec, units = model.condition, model.data_units
    condition = np.asarray(conditioning["condition"])
    values = {"sample": model.to_data(samples), "real": units.to_data(np.asarray(real))}
    values = {name: np.asarray(each) for name, each in values.items()}
    if spec.vector:
        titles = _format_vectors(spec.vector, conditioning["vector"])
    else:
        titles = [] if spec.spatial_shape else _format_vectors(spec, condition)
    is_spatial = condition.ndim == values["real"].ndim
    conditions = {"condition": np.asarray(spec.units.to_data(condition))} if is_spatial else {}
    if len(model.spatial_shape) == 1:
        return _render_signal_pairs(conditions | values, titles)
    rows = dict([*_color_channels(conditions, spec.units), *_color_channels(values, units)])
    size = list(rows.values())[-1].shape[1:3]
    tiles = [_resize_images_nearest(images, size) for images in rows.values()]
    names = ["\n".join(title) for title in titles]
    return render_table_figure("Samples and their conditions", tiles, names, list(rows))


def _format_vectors(spec: ConditionSpec, vectors: Any) -> list[list[str]]:
    """Returns the first values of each vector, in its own units."""
    suffix = ["…"] * (spec.shape[0] > MAX_VECTOR_VALUES)
    rows = spec.units.to_data(np.asarray(vectors))[:, :MAX_VECTOR_VALUES]
    return [[*(f"{value:.4g}" for value in row), *suffix] for row in rows]


def _color_channels(
    arrays: dict[str, np.ndarray], units: Normalization
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields named rows of RGB images, on one scale per channel. A volume shows its middle."""
    if not arrays:
        return
    arrays = {name: x[:, x.shape[1] // 2] if x.ndim == 5 else x for name, x in arrays.items()}
    stacked = np.stack(list(arrays.values()))
    channel_count = stacked.shape[-1]
    if units.pixels and not units.class_ids and channel_count in (1, 3):
        for name, x in arrays.items():
            pixels = to_uint8(np.nan_to_num(units.from_data(x)))
            yield name, pixels.repeat(3 // channel_count, -1)
        return
    for channel in range(min(channel_count, MAX_CHANNELS)):
        scale = create_color_scale(stacked[..., channel], units.class_ids)
        for name, x in arrays.items():
            label = name if channel_count == 1 else f"{name} {channel}"
            yield label, apply_color_scale(scale, x[..., channel])


def _resize_images_nearest(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    rows, columns = (np.arange(n) * m // n for n, m in zip(size, images.shape[1:3], strict=True))
    return images[:, rows][:, :, columns]


def _render_signal_pairs(signals: dict[str, np.ndarray], titles: list[list[str]]) -> Image.Image:
    """Plots the first channel of each signal. The condition has a y axis of its own."""
    length = signals["real"].shape[1]
    figure, panels = create_panels(len(signals["real"]), 4, 2.2)
    styles = {"condition": "C0:", "sample": "C1-", "real": "k-"}
    for i, axes in enumerate(panels):
        lines = []
        for name, values in signals.items():
            positions = (np.arange(values.shape[1]) + 0.5) * length / values.shape[1] - 0.5
            target = axes.twinx() if name == "condition" else axes
            lines += target.plot(positions, values[i, :, 0], styles[name], linewidth=1)
        axes.set_title(", ".join(titles[i]) if titles else "")
    figure.legend(lines, list(signals), loc="outside upper center", ncols=3)
    return render_figure(figure)
