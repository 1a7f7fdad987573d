"""Periodic figures of the samples of the EMA model."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from PIL import Image

from ddpm_jax.config.schema import TrainConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.figures.pairs import render_pairs_figure
from ddpm_jax.figures.samples import MAX_VOLUMES, assign_class_labels, samples_figure
from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.training.callbacks.base import Callback, get_next_multiple
from ddpm_jax.training.inference import generate_samples
from ddpm_jax.training.step_rng import derive_run_key

if TYPE_CHECKING:
    from ddpm_jax.training.setup.session import TrainingSession

MIN_PIXELS, MAX_PIXELS = 2**14, 2**18
POINT_COUNT, SIGNAL_COUNT, PAIR_COUNT = 1024, 16, 8
PREVIEW_NFE = 16
PREVIEW_SAMPLER = SamplerDefaults("sde", PREVIEW_NFE)
"""For a model with no default. Deterministic samplers drift on an undertrained model."""
TIME_FRACTION = 0.01
"""The fraction of training time for previews. A short run samples fewer images, down to a batch."""


class PreviewWriter(Callback):
    """Writes a preview every `train.sample_every` steps, and after the last step."""

    def __init__(self, session: "TrainingSession", writer: AsyncRunWriter) -> None:
        self._session, self._writer = session, writer
        self._interval_count = self._count_intervals(session.step)

    def get_next_trigger(self, step: int) -> int | None:
        return get_next_multiple(step, self._session.config.train.sample_every)

    def on_steps_begin(self, step: int) -> None:
        # Counting gives one preview per interval, even if a time budget changes `sample_every`.
        if self._count_intervals(step) > self._interval_count:
            self._interval_count = self._count_intervals(step)
            self._write_preview(step)

    def on_train_end(self, step: int) -> None:
        settings = self._session.config.train
        if settings.sample_every and step == settings.steps:
            self._write_preview(step)

    def _count_intervals(self, step: int) -> int:
        interval = self._session.config.train.sample_every
        return step // interval if interval else 0

    def _write_preview(self, step: int) -> None:
        session, config = self._session, self._session.config
        key = derive_run_key(config.seed, "previews")
        self._writer.write_preview(
            step, lambda: render_preview(session.model, key, session.source_dataset, config.train)
        )


def render_preview(
    model: Model, key: jax.Array, dataset: Dataset, train: TrainConfig
) -> Image.Image:
    count = _count_samples(model, train)
    conditioning: dict[str, Any] = (
        {"labels": assign_class_labels(model.num_classes, count)} if model.classes else {}
    )
    if dataset.condition:
        indices = np.linspace(0, len(dataset) - 1, count).astype(int)
        conditioning = dataset.conditioning(indices)
    defaults = model.defaults or PREVIEW_SAMPLER
    defaults = replace(defaults, steps=min(defaults.steps, PREVIEW_NFE), autoguidance=None)
    model = model.replace(defaults=defaults)
    samples = generate_samples(model, key, count, train.microbatch_size, conditioning)
    samples = np.nan_to_num(samples)
    if dataset.condition and len(model.spatial_shape) in (1, 2, 3):
        targets = as_float(dataset.examples(indices))
        return render_pairs_figure(model, conditioning, samples, targets)
    return samples_figure(model, samples, conditioning.get("labels"))


def _count_samples(model: Model, train: TrainConfig) -> int:
    if not model.spatial_shape:
        return min(POINT_COUNT, 8 * train.microbatch_size)
    if model.condition:
        return PAIR_COUNT
    if len(model.spatial_shape) != 2:
        return SIGNAL_COUNT if len(model.spatial_shape) == 1 else MAX_VOLUMES // 2
    budgeted_count = int(TIME_FRACTION * train.sample_every * 3 * train.batch_size / PREVIEW_NFE)
    pixels = math.prod(model.data_shape[:2])
    count = max(budgeted_count, train.microbatch_size, MIN_PIXELS // pixels)
    grid_size = math.isqrt(min(count, MAX_PIXELS // pixels))
    return min(max(grid_size, 2), 8 if model.is_image_model else 4) ** 2
