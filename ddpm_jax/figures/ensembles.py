"""Diagnostics of ensembles: the rank histogram and power spectra."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.errors import require
from ddpm_jax.figures.matplotlib_utils import create_panels, render_figure

MAX_CHANNELS = 16


def rank_histogram_figure(ensembles: Any, targets: Any) -> Image.Image:
    """Plots the rank of each target value among its ensemble (the Talagrand diagram).

    It is flat for a calibrated ensemble, U-shaped if the spread is too small, and sloped if the
    mean is biased. NaN is ignored.

    Args:
        ensembles: Samples of shape `[n, K, ..., channels]`.
        targets: The true values, of shape `[n, ..., channels]`.

    Returns:
        An RGB image, with one panel for each of the first 16 channels.
    """
    counts = count_ranks(ensembles, targets)[:MAX_CHANNELS]
    figure, panels = create_panels(len(counts), 4.5, 3)
    for channel, (axes, row) in enumerate(zip(panels, counts, strict=True)):
        axes.bar(np.arange(len(row)), row / max(row.sum(), 1), width=0.9)
        axes.axhline(1 / len(row), color="black", linestyle="--", label="calibrated")
        axes.set(xlabel="members below the target", ylabel="frequency", title=f"channel {channel}")
        axes.locator_params("x", integer=True)
    panels[0].legend(loc="lower right")
    return render_figure(figure)


def count_ranks(ensembles: Any, targets: Any) -> np.ndarray:
    """Returns the count of each rank from 0 to K, of shape `[channels, K + 1]`."""
    x, y = np.asarray(ensembles), np.asarray(targets)
    require(
        y.ndim >= 2 and (len(x), *x.shape[2:]) == y.shape,
        f"ensembles must have shape (n, K, ..., channels) for targets of shape (n, ..., channels), "
        f"got {x.shape} and {y.shape}.",
    )
    below, ties = (x < y[:, None]).sum(1), (x == y[:, None]).sum(1)
    # Ties, such as zero rainfall or a saturated pixel, are broken at random.
    ranks = below + np.random.default_rng(0).integers(ties + 1)
    is_known = ~(np.isnan(y) | np.isnan(x).any(1))
    return np.array(
        [
            np.bincount(ranks[..., c][is_known[..., c]], minlength=x.shape[1] + 1)
            for c in range(y.shape[-1])
        ]
    )


def power_spectra_figure(samples: Any, real: Any) -> Image.Image:
    """Plots the radially averaged power spectra of generated and real signals, fields or volumes.

    Args:
        samples: Samples of shape `[n, *spatial, channels]`, in the data's units.
        real: Real examples of the same shape. Values that are NaN in either are left out of both.

    Returns:
        An RGB image, with one panel for each of the first 16 channels.
    """
    samples, real = np.asarray(samples), np.asarray(real)
    require(
        samples.shape == real.shape,
        f"samples and real must have equal shapes, got {samples.shape} and {real.shape}.",
    )
    require(real.ndim >= 3, f"A spectrum needs a spatial axis, got examples of {real.shape[1:]}.")
    is_missing = np.isnan(samples) | np.isnan(real)
    figure, panels = create_panels(min(real.shape[-1], MAX_CHANNELS), 4.8, 3.4)
    for name, values, style in (("real", real, "k-"), ("samples", samples, "C1--")):
        frequencies, power = compute_power_spectrum(np.where(is_missing, np.nan, values))
        for channel, axes in enumerate(panels):
            axes.plot(frequencies, power[:, channel], style, label=name)
    for channel, axes in enumerate(panels):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="cycles per grid step", title=f"channel {channel}")
        axes.set(yscale="log" if axes.dataLim.ymax > 0 else "linear", ylabel="power")
        axes.grid(alpha=0.3)
    panels[0].legend()
    return render_figure(figure)


def compute_power_spectrum(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns frequencies `[bins]` and the mean power `[bins, channels]` in shells around them.

    White noise has its variance as its power. Each example's mean is removed, NaN is set to that
    mean, and a Hann window suppresses the leakage from edges that are not periodic.
    """
    shape, axes = values.shape[1:-1], tuple(range(1, values.ndim - 1))
    masked = np.ma.masked_invalid(values.astype(float))
    anomalies = (masked - masked.mean(axes, keepdims=True)).filled(0)
    window = functools.reduce(np.multiply.outer, [np.hanning(size + 2)[1:-1] for size in shape])
    transform = np.fft.fftn(anomalies * window[..., None], axes=axes)
    power = np.mean(abs(transform) ** 2, 0) / np.sum(window**2)
    radii = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
    shells, wavenumbers = np.round(radii * max(shape)), np.arange(1, max(shape) // 2 + 1)
    require(len(wavenumbers), f"A spectrum needs at least 2 grid points, got {shape}.")
    return wavenumbers / max(shape), np.array([power[shells == k].mean(0) for k in wavenumbers])
