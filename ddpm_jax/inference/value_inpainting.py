"""Inpaints one example in the data's units, with a progress bar."""

from typing import Any

import numpy as np
from jax import Array

from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.editing import REPAINT_REPEATS, inpaint, uses_repaint


def inpaint_values(
    model: Model,
    key: Array,
    values: np.ndarray,
    mask: np.ndarray,
    num: int,
    *,
    noise: float | None,
    steps: int,
    jump: int | None,
    repeats: int | None,
    **options: Any,
) -> np.ndarray:
    """Returns `num` completions of `values`. They and `noise` are in the data's units."""
    units, scaled_noise = model.data_units, None
    scaled = units.from_data(values[None])
    if noise is not None:
        require(0 <= noise < np.inf, f"--noise must be finite and at least 0, got {noise}.")
        require(
            model.codec is None and not units.class_ids,
            "--noise has no meaning for latents or class maps. Remove it.",
        )
        # The difference also linearises a nonlinear transform, at each observed value.
        scaled_noise = np.nan_to_num(units.from_data(values[None] + noise) - scaled)
    x_0 = model.encode(np.nan_to_num(scaled)).repeat(num, 0)
    pass_count = (repeats or REPAINT_REPEATS) if uses_repaint(model, noise, jump, repeats) else 1
    options |= {"noise": scaled_noise, "steps": steps, "jump": jump, "repeats": repeats}
    total_steps = min(steps, model.schedule.T) * pass_count
    with create_progress_bar("Inpainting", total_steps, "step") as bar:
        x = inpaint(model, key, x_0, mask, progress=bar.update, **options)
    results = np.asarray(model.to_data(x))
    return np.where(mask, results, values.astype(results.dtype)) if noise is None else results
