"""Figures of the forward process."""

import jax
import numpy as np
from jax import Array
from PIL import Image

from ddpm_jax.diffusion.forward import q_chain, q_sample
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.errors import require
from ddpm_jax.figures.matplotlib_utils import (
    create_figure,
    draw_table,
    format_timesteps,
    render_figure,
    render_table_figure,
)

MAX_CHAIN_VALUES = 2**28


def noising_figure(schedule: Schedule, key: Array, x_0: Array) -> Image.Image:
    """Shows an image at increasing noise levels.

    Args:
        schedule: The noise schedule.
        key: The PRNG key of the noise.
        x_0: An image `[h, w, c]` in [-1, 1].

    Returns:
        An RGB image.
    """
    times = _select_timesteps(schedule, 8)
    row = [x_0, *_sample_closed_form(schedule, key, x_0, times)]
    return render_table_figure("The forward process", [row], ["image", *format_timesteps(times)])


def schedules_figure(**schedules: Schedule) -> Image.Image:
    """Plots β, α, ᾱ and log-SNR against t.

    Args:
        **schedules: The schedules, by their names in the legend.

    Returns:
        An RGB image.
    """
    figure = create_figure(11, 2.8)
    titles = {"betas": "β", "alphas": "α = 1 − β", "alpha_bars": "ᾱ", "log_snr": "log-SNR"}
    panels = figure.subplots(1, 4)
    for axes, (array, title) in zip(panels, titles.items(), strict=True):
        for name, schedule in schedules.items():
            axes.plot(getattr(schedule, array), label=name)
        axes.set(title=title, xlabel="t")
    panels[0].set_yscale("log")
    panels[2].legend()
    return render_figure(figure)


def chain_figure(schedule: Schedule, key: Array, x_0: Array) -> Image.Image:
    """Compares the chain of `q_step` with the closed form `q_sample`, in images and statistics.

    Args:
        schedule: The noise schedule.
        key: The PRNG key of the noise.
        x_0: An image `[h, w, c]` in [-1, 1].

    Returns:
        An RGB image.
    """
    require(
        schedule.T * x_0.size <= MAX_CHAIN_VALUES,
        f"x_0 has shape {x_0.shape}, which is too large to store all {schedule.T:,} steps of the "
        "chain. Use a smaller image.",
    )
    chain, times = np.asarray(q_chain(schedule, key, x_0)), _select_timesteps(schedule, 8)
    figure = create_figure(9, 5)
    panels = figure.subplot_mosaic([["images", "images"], ["signal", "noise"]])
    rows = [chain[times], _sample_closed_form(schedule, key, x_0, times)]
    draw_table(panels["images"], rows, format_timesteps(times), ["chain", "closed\nform"])

    x, flat = np.ravel(x_0), chain.reshape(schedule.T, -1)
    signal = flat @ x / (x @ x)
    noise = np.std(flat - signal[:, None] * x, axis=1)
    for name, title, measured, formula, exact in (
        ("signal", "Weight of x₀ in $x_t$", signal, r"$\sqrt{\bar\alpha_t}$", schedule.alpha_bars),
        (
            "noise",
            "Std of the rest",
            noise,
            r"$\sqrt{1-\bar\alpha_t}$",
            schedule.one_minus_alpha_bars,
        ),
    ):
        panels[name].plot(measured, linewidth=3, label="chain, measured")
        panels[name].plot(np.sqrt(exact), "k--", label=formula)
        panels[name].set(title=title, xlabel="t")
        panels[name].legend()
    return render_figure(figure)


def gaussian_limit_figure(schedule: Schedule, key: Array, x_0: Array | None = None) -> Image.Image:
    """Plots histograms of x_t, which converge to N(0, 1).

    Args:
        schedule: The noise schedule.
        key: The PRNG key of the noise.
        x_0: Values of any shape. None: a mixture of three narrow Gaussians.

    Returns:
        An RGB image.
    """
    if x_0 is None:
        peak_key, spread_key = jax.random.split(jax.random.fold_in(key, 1))
        peaks = jax.random.choice(peak_key, np.array([-1.8, 0.4, 0.4, 1.5], np.float32), (50_000,))
        x_0 = peaks + 0.12 * jax.random.normal(spread_key, peaks.shape)
    figure, z, times = (
        create_figure(11, 2.4),
        np.linspace(-3.5, 3.5, 101),
        _select_timesteps(schedule, 5),
    )
    panels = figure.subplots(1, len(times), sharey=True)
    noised = _sample_closed_form(schedule, key, x_0, times)
    for axes, x_t, name in zip(panels, noised, format_timesteps(times), strict=True):
        axes.hist(np.ravel(x_t), z, density=True, label="$q(x_t)$")
        axes.plot(z, np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), "k--", label="N(0, 1)")
        axes.set(title=name, xlabel="$x_t$")
    panels[0].set_ylabel("density")
    panels[-1].legend()
    return render_figure(figure)


def _select_timesteps(schedule: Schedule, count: int) -> np.ndarray:
    """Returns up to `count` timesteps, denser at small t, where the image changes most."""
    return np.unique(np.round(np.linspace(0, 1, count) ** 2 * (schedule.T - 1)).astype(int))


def _sample_closed_form(
    schedule: Schedule, key: Array, x_0: Array, times: np.ndarray
) -> list[Array]:
    noise = jax.random.normal(key, x_0.shape)
    return [q_sample(schedule, x_0, t, noise) for t in times]
