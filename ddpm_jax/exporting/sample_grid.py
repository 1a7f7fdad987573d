"""The sample grid of a model card. It shows generated samples only, and never a condition."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ddpm_jax.diffusion.model import Model
from ddpm_jax.figures.samples import assign_class_labels, samples_figure
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.interop.model_card import SAMPLE_GRID, format_code
from ddpm_jax.sampling.sample import get_sample_shape
from ddpm_jax.storage.png import encode_png

MAX_CLASS_ROWS = 10
FAST_SAMPLER = "sde"
"""For a model with no default sampler, which would take T steps."""
NULL_CONDITION_NOTE = (
    "They use the null condition, so that no training input is shown. Samples for a real "
    "condition may look much better, especially if the model was trained without label dropout."
)


def render_sample_grid(model: Model) -> tuple[bytes, str]:
    """Returns a PNG of the first samples of seed 0, and its caption as Markdown."""
    count, labels = _choose_sample_count(model), None
    if model.classes:
        class_count = min(model.num_classes, MAX_CLASS_ROWS, count)
        count -= count % class_count
        labels = assign_class_labels(class_count, count)
    options: dict[str, Any] = {} if model.defaults else {"sampler": FAST_SAMPLER}
    plan = SamplingPlan(_drop_condition(model), jax.random.key(0), count, options, labels)
    rule = plan.build_rule()
    samples = np.concatenate(list(plan.generate_batches(rule)))
    caption = f"{count:,} samples of seed 0, with {format_code(plan.describe_sampler(rule))}."
    caption += f" {NULL_CONDITION_NOTE}" if model.condition else ""
    return encode_png(samples_figure(model, samples, labels), signed_as=SAMPLE_GRID), caption


def _choose_sample_count(model: Model) -> int:
    spatial_rank = len(get_sample_shape(model)) - 1
    if spatial_rank <= 0:
        return 1024
    return 64 if spatial_rank == 2 and max(model.data_shape[:-1]) <= 64 else 16


def _drop_condition(model: Model) -> Model:
    """Binds the null condition, on which conditioning dropout trained the model."""
    if model.condition is None:
        return model
    return model.replace(
        condition=replace(model.condition, is_downscaled=False),  # Disables back-projection.
        conditioning=model.condition.create_null_inputs(),
    )
