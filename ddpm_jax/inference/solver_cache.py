"""Tuned solvers, fitted on first use and then cached."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.sources import sample_random_subset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.config import TUNED_STEPS
from ddpm_jax.sampling.tiling import TiledApply
from ddpm_jax.sampling.tuned.fit import count_tuning_evaluations, tune_solver
from ddpm_jax.sampling.tuned.solver import TunedSolver
from ddpm_jax.storage.cache import Arrays, get_or_compute_arrays
from ddpm_jax.storage.model_spec import compute_model_fingerprint

MAX_CONDITIONS = 96


def get_or_tune_solver(
    model: Model,
    steps: int | None = None,
    conditions: Dataset | None = None,
    **guidance: Any,
) -> TunedSolver:
    """Returns `tune_solver`'s result, cached by weights, steps, guidance and conditions."""
    steps = min(TUNED_STEPS, model.schedule.T) if steps is None else steps
    evaluations = count_tuning_evaluations(model, steps)
    labels = np.arange(model.num_classes) if model.classes else None

    subset = sample_random_subset(conditions, MAX_CONDITIONS, seed=0) if conditions else None
    conditioning = subset.read_as_condition(slice(None)) if subset else {}

    def fit_solver() -> Arrays:
        with create_progress_bar(
            "Tuning the solver, once", evaluations, "call", show=distributed.is_main_process()
        ) as bar:
            settings: Any = conditioning | guidance | {"labels": labels, "progress": bar.update}
            return dataclasses.asdict(tune_solver(model, jax.random.key(0), steps, **settings))

    options: Any = {k: np.asarray(v, float).tolist() for k, v in guidance.items() if v is not None}
    untiled = model
    if isinstance(model.apply, TiledApply):
        untiled, options["tiles"] = model.replace(apply=model.apply.apply), model.apply.tile_shape
    key = compute_fingerprint(
        [compute_model_fingerprint(untiled), steps, options, *conditioning.values()]
    )
    return TunedSolver(**get_or_compute_arrays("solvers", key, fit_solver))
