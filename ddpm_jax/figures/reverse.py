"""Figures of the reverse process."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.figures.matplotlib_utils import format_timesteps, render_table_figure
from ddpm_jax.sampling.loop import Frames

X_T, X_0 = "$x_t$", r"$\hat{x}_0$"
FRAME_MS, LAST_FRAME_MS = 100, 2000


@dataclass(frozen=True)
class Animation:
    """A GIF that notebooks display inline."""

    gif: bytes = field(repr=False)

    def save(self, path: str | Path) -> None:
        Path(path).write_bytes(self.gif)

    def _repr_html_(self) -> str:
        return f'<img src="data:image/gif;base64,{base64.b64encode(self.gif).decode()}">'


def progressive_figure(frames: Frames) -> Image.Image:
    """Shows x_t above x̂₀ for each sample, as t decreases (the paper's figures 6 and 14).

    Args:
        frames: The result of `sample_frames`, with arrays `[frames, n, h, w, c]`.

    Returns:
        An RGB image.
    """
    pairs = np.stack([frames.x_t, frames.x_0]).transpose(2, 0, 1, 3, 4, 5)
    rows = pairs.reshape(-1, *pairs.shape[2:])
    names = [X_T, X_0] * len(pairs)
    return render_table_figure(
        "Progressive generation", rows, format_timesteps(frames.times), names
    )


def progressive_animation(frames: Frames) -> Animation:
    """Animates x_t and x̂₀ as t decreases.

    Args:
        frames: The result of `sample_frames`, with arrays `[frames, n, h, w, c]`.

    Returns:
        A GIF that notebooks display. Its `save(path)` writes a file.
    """
    images = [
        render_table_figure(name, [x_t, x_0], [], [X_T, X_0])
        for name, x_t, x_0 in zip(
            format_timesteps(frames.times), frames.x_t, frames.x_0, strict=True
        )
    ]
    gif, durations = io.BytesIO(), [FRAME_MS] * (len(images) - 1) + [LAST_FRAME_MS]
    images[0].save(gif, "GIF", append_images=images[1:], duration=durations, loop=0)
    return Animation(gif.getvalue())


def shared_latents_figure(times: Any, x_t: Any, samples: Any) -> Image.Image:
    """Shows the result of `shared_latents`, with one row per timestep (the paper's figure 7).

    Args:
        times: The timesteps `[rows]` at which the samples branch.
        x_t: The shared latents `[rows, h, w, c]`.
        samples: The samples `[rows, n, h, w, c]`.

    Returns:
        An RGB image.
    """
    rows = np.concatenate([np.asarray(x_t)[:, None], samples], axis=1)
    names = [X_T, *(f"sample {i + 1}" for i in range(samples.shape[1]))]
    return render_table_figure("Samples that share a latent", rows, names, format_timesteps(times))


def interpolation_figure(
    x_0: Any, x_0_other: Any, rows: Any, times: Sequence[int], lambdas: Sequence[float]
) -> Image.Image:
    """Shows results of `interpolate` between their sources (the paper's figures 8 and 9).

    Args:
        x_0: The first source image `[h, w, c]`.
        x_0_other: The second source image.
        rows: The interpolated images `[len(times), len(lambdas), h, w, c]`.
        times: The timestep of each row.
        lambdas: The interpolation weight of each column.

    Returns:
        An RGB image.
    """
    names = ["source", *(f"λ = {weight:g}" for weight in lambdas), "source"]
    rows = [[x_0, *row, x_0_other] for row in rows]
    return render_table_figure("Interpolation", rows, names, format_timesteps(times))


def neighbours_figure(samples: Any, neighbours: Any, distances: Any = None) -> Image.Image:
    """Shows each sample beside its nearest training images (the paper's figure 15).

    Args:
        samples: Images `[n, h, w, c]`, uint8 or in [-1, 1].
        neighbours: Their neighbours `[n, k, h, w, c]`, nearest first.
        distances: Distances `[n, k]` to print on the neighbours.

    Returns:
        An RGB image.
    """
    rows = [to_uint8(np.asarray(samples))[:, None], to_uint8(np.asarray(neighbours))]
    names = ["sample", *(f"real {i + 1}" for i in range(rows[1].shape[1]))]
    title, annotations = "Samples and their nearest training images", []
    if distances is not None:
        title += ", with RMS distances"
        annotations = [["", *(f"{distance:.1f}" for distance in row)] for row in distances]
    return render_table_figure(title, np.hstack(rows), names, annotations=annotations)
