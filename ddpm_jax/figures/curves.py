"""Plots of a model's bound and of a run's loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.diffusion.variational_bound import Bound
from ddpm_jax.errors import require
from ddpm_jax.figures.matplotlib_utils import create_figure, render_figure

MetricRows = Sequence[Mapping[str, Any]]

RATE, DISTORTION, STEPS = "rate (bits/dim)", "distortion (RMSE, 0–255)", "reverse steps taken"


def rate_distortion_figure(bound: Bound) -> Image.Image:
    """Plots the bits that encode x_t against the error of its x̂₀ (the paper's figure 5).

    Args:
        bound: The result of `variational_bound`. It is averaged over the examples.

    Returns:
        An RGB image.
    """
    bits = np.append(np.mean(bound.prior), np.mean(bound.terms, axis=0)[::-1])
    curves = {
        RATE: np.cumsum(bits),
        DISTORTION: 127.5 * np.sqrt(np.mean(bound.squared_error, axis=0))[::-1],
        STEPS: np.arange(len(bits)),
    }
    figure = create_figure(10, 3)
    pairs = ((STEPS, DISTORTION), (STEPS, RATE), (RATE, DISTORTION))
    for axes, (x, y) in zip(figure.subplots(1, 3), pairs, strict=True):
        axes.plot(curves[x], curves[y])
        axes.set(xlabel=x, ylabel=y)
        axes.grid(alpha=0.3)
    return render_figure(figure)


def loss_figure(metrics: MetricRows | Mapping[str, MetricRows]) -> Image.Image:
    """Plots the training loss, and the validation loss if there is one.

    Args:
        metrics: The rows of `read_metrics`, or a mapping from run names to such rows.

    Returns:
        An RGB image.
    """
    runs = metrics if isinstance(metrics, Mapping) else {"": metrics}
    for name, rows in runs.items():
        require(rows, f"{name or 'This run'} has logged no loss yet.")
    has_validation = any("validation_loss" in row for rows in runs.values() for row in rows)
    figure = create_figure(10 if has_validation else 6, 3.4)
    panels = figure.subplots(1, 1 + has_validation, squeeze=False)[0]

    def plot_metric(axes: Any, rows: MetricRows, name: str, **style: Any) -> Any:
        points = np.array([(row["step"], row[name]) for row in rows if name in row], float)
        return axes.plot(*points.reshape(-1, 2).T, marker="." * (len(points) < 50), **style)[0]

    curves = [plot_metric(panels[0], rows, "loss") for rows in runs.values()]
    panels[0].set(ylabel="training loss")
    if len(runs) > 1:
        for text in panels[0].legend(curves, runs).get_texts():
            text.set_parse_math(False)
    if has_validation:
        styles = {"validation_loss": "-", "training_loss": ":"}
        handles = [
            plot_metric(panels[1], rows, name, color=curve.get_color(), linestyle=style)
            for rows, curve in zip(runs.values(), curves, strict=True)
            for name, style in styles.items()
        ]
        panels[1].legend(handles[:2], ["validation data", "training data"])
        panels[1].set(ylabel="loss at fixed t and noise")
    for axes in panels:
        axes.set(xlabel="step", yscale="log")
        axes.grid(alpha=0.3, which="both")
    return render_figure(figure)
