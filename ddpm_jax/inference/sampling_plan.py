"""Generates a set of samples with a progress bar, for the commands and for evaluation."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.guidance import is_guidance_active
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import format_shape, require, require_count
from ddpm_jax.inference.batched_sampling import sample_batches
from ddpm_jax.inference.solver_cache import get_or_tune_solver
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.config import MAX_SAMPLES
from ddpm_jax.sampling.loop import Progress
from ddpm_jax.sampling.registry import build_step_rule
from ddpm_jax.sampling.sample import get_sample_shape, split_sampler_options
from ddpm_jax.sampling.step_rule import StepRule
from ddpm_jax.sampling.tiling import resize_model

MAX_RETUNED_PIXELS = 2**16
"""Tuning for another size holds about 1,000 examples of that size in memory."""


@dataclass(frozen=True)
class SamplingPlan:
    model: Model
    key: Array
    num: int
    options: dict[str, Any]
    """Sampler and guidance options, as for `sample`. The model's defaults complete them."""
    labels: Any = None
    conditions: Dataset | None = None
    """Sample i gets condition ⌊i / samples_per_condition⌋, modulo their count."""
    batch_size: int | None = None
    model_name: str = "The model"
    """For error messages."""
    samples_per_condition: int = 1
    spatial_shape: tuple[int, ...] | None = None
    """The samples' size before decoding. None: the model's."""
    tile_size: int | None = None

    @property
    def sized_model(self) -> Model:
        """`model` for `spatial_shape` and `tile_size`."""
        if self.spatial_shape is None and self.tile_size is None:
            return self.model
        size = self.spatial_shape or get_sample_shape(self.model)[:-1]
        return resize_model(self.model, size, self.tile_size)

    def build_rule(self) -> StepRule:
        """Returns the step rule. The tuned solver is fitted on first use, and then cached."""
        options, guidance = split_sampler_options(self.model, self.options)
        if options["sampler"] != "tuned":
            return build_step_rule(self.model, **options)
        for name in options:
            require(name in ("sampler", "steps"), f"The tuned sampler has no setting {name}.")
        model = self.sized_model
        require(
            model.shape == self.model.shape or math.prod(model.spatial_shape) <= MAX_RETUNED_PIXELS,
            f"The tuned sampler is fitted for each size, and {format_shape(model.spatial_shape)} "
            "is too large for that. Use --sampler unipc.",
        )
        return get_or_tune_solver(model, options.get("steps"), self.conditions, **guidance)

    def describe_sampler(self, rule: StepRule) -> str:
        options, guidance = split_sampler_options(self.model, self.options)
        interval = guidance.pop("guidance_interval", None)
        parts = [options["sampler"], f"{len(rule.times)} steps"]
        parts += [
            f"{name} {np.mean(w):g}" for name, w in guidance.items() if is_guidance_active(name, w)
        ]
        parts += [] if interval is None else ["for σ from {:g} to {:g}".format(*interval)]
        return ", ".join(map(str, parts))

    def generate_batches(
        self,
        rule: StepRule,
        first: int = 0,
        x_T: np.ndarray | None = None,
        progress: Progress | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields undecoded batches of the samples with indices `first` to `num` − 1.

        `progress` replaces the progress bar.
        """
        options = {"labels": self.labels, "sampler": rule, "x_T": x_T, "first": first}
        options |= split_sampler_options(self.model, self.options)[1]
        options["batch_size"] = self.batch_size
        if (conditions := self.conditions) is not None:
            options["condition"] = lambda indices: conditions.read_as_condition(
                indices // self.samples_per_condition % len(conditions)
            )
        with contextlib.ExitStack() as stack:
            options["progress"] = (
                progress or stack.enter_context(create_sampling_bar(rule, self.num, first)).update
            )
            for batch in sample_batches(self.sized_model, self.key, self.num, **options):
                require(
                    np.isfinite(batch).all(),
                    f"{self.model_name} generated NaN. Try an earlier checkpoint, with --step.",
                )
                yield batch

    def repeat_conditions(self, count: int) -> "SamplingPlan":
        """Returns the plan that generates `count` consecutive samples in place of each."""
        require_count("samples_per_condition", count, MAX_SAMPLES // self.num)
        labels = np.repeat(self.labels, count) if np.size(self.labels) > 1 else self.labels
        return replace(self, num=self.num * count, labels=labels, samples_per_condition=count)

    def generate_ensembles(self, rule: StepRule, count: int) -> Iterator[np.ndarray]:
        """Yields `count` undecoded samples for each of `num` inputs, as [inputs, count, *shape]."""
        pending = np.empty((0, *self.sized_model.shape), np.float32)
        for batch in self.repeat_conditions(count).generate_batches(rule):
            pending = np.concatenate([pending, batch])
            complete, pending = np.split(pending, [len(pending) // count * count])
            if len(complete):
                yield complete.reshape(-1, count, *self.sized_model.shape)


def create_sampling_bar(rule: StepRule, num: int, first: int) -> Any:
    steps, show = len(rule.times), distributed.is_main_process()
    return create_progress_bar("Sampling", num * steps, "call", first * steps, show)
