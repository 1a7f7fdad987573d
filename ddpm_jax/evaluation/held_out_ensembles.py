"""Generates ensembles for held-out examples, and pairs them with their targets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.errors import require
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.sampling.step_rule import StepRule


def require_ensemble_model(model: Model | None, feature: str) -> None:
    """Raises unless each target has a predictive distribution over continuous values."""
    require(
        model and (model.condition or model.classes),
        f"{feature} needs a conditional model, to compare its samples with each target.",
    )
    require(
        model and not model.data_units.class_ids,
        f"{feature} has no meaning for a class map, whose IDs are categories.",
    )


def plan_target_ensembles(plan: SamplingPlan, targets: Dataset) -> SamplingPlan:
    """Returns a plan whose input i has the condition and the label of target i."""
    require(
        plan.conditions is None and plan.labels is None,
        "Ensembles take each condition and label from its target. Remove --condition and --label.",
    )
    labels = None if "labels" in plan.model.conditioning else targets.labels
    return replace(plan, num=len(targets), conditions=targets.condition, labels=labels)


def iterate_ensembles(
    plan: SamplingPlan, rule: StepRule, targets: Dataset, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields ensembles `[n, size, ...]` and their targets `[n, ...]`, in the data's units."""
    model, start = plan.model, 0
    for batch in plan.generate_ensembles(rule, size):
        values = np.asarray(model.to_data(batch.reshape(-1, *batch.shape[2:])))
        rows = np.arange(start, start := start + len(batch))
        yield values.reshape(len(batch), size, *values.shape[1:]), read_values(model, targets, rows)


def collect_ensembles(
    plan: SamplingPlan, targets: Dataset, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns all batches of `iterate_ensembles`, concatenated."""
    plan = plan_target_ensembles(plan, targets)
    ensembles, values = zip(*iterate_ensembles(plan, plan.build_rule(), targets, size), strict=True)
    return np.concatenate(ensembles), np.concatenate(values)


def read_values(model: Model, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Returns examples in the units of `model.to_data`, even if their files have another depth."""
    if dataset.units and not dataset.units.pixels:
        return dataset.values(rows)
    return np.asarray(model.data_units.to_data(as_float(dataset.examples(rows))))
