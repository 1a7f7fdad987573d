"""`tune_solver`: fits a few-step solver to a model, without data.

A many-step solver computes reference trajectories. Each step of the tuned solver is regressed on
its own previous predictions, so later steps learn to correct the errors of earlier ones.
"""

import math
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ddpm_jax.diffusion.config import SigmaInterval
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require, require_count
from ddpm_jax.sampling.config import MAX_TUNED_STEPS, TUNED_STEPS
from ddpm_jax.sampling.loop import Progress
from ddpm_jax.sampling.sample import get_sample_shape
from ddpm_jax.sampling.time_grids import time_grid
from ddpm_jax.sampling.tuned.reference_trajectories import ReferenceSolver, Trajectories
from ddpm_jax.sampling.tuned.regression import compute_rms, fit_step
from ddpm_jax.sampling.tuned.solver import TunedSolver, from_spectrum, to_host_spectrum

COARSE_STEPS = 16
FIT_TO_COARSE_RATIO = 3
STEP_FRACTIONS, DIFFICULTY_FRACTIONS = (0, 0.25, 0.6, 0.91, 1), (0, 0.25, 0.5, 0.95, 1)
"""Steps are concentrated in the second quarter of the cumulative difficulty.

An image's layout is determined there, and errors grow faster than the Gaussian estimate predicts.
"""


def tune_solver(
    model: Model,
    key: Array,
    steps: int = TUNED_STEPS,
    *,
    labels: ArrayLike | None = None,
    condition: Any = None,
    vector: Any = None,
    guidance: float | None = None,
    autoguidance: float | None = None,
    guidance_interval: SigmaInterval | None = None,
    images: int | None = None,
    progress: Progress | None = None,
) -> TunedSolver:
    """Fits a few-step solver to `model`.

    Args:
        model: The diffusion model. It must not be distilled.
        key: The PRNG key of the reference trajectories.
        steps: The solver's number of network evaluations (NFE), at most 20.
        labels: Any number of labels that are representative of those used in sampling.
        condition: Any number of representative conditions.
        vector: The vector of each condition, if the model takes one.
        guidance: The classifier-free guidance scale that sampling will use.
        autoguidance: The autoguidance scale that sampling will use.
        guidance_interval: The noise levels at which sampling will apply either.
        images: The number of trajectories that determine the time grid: by default 28, or fewer for
            large examples. The weights are fitted on three times as many.
        progress: Called with the number of per-example evaluations since its last call.

    Returns:
        A `StepRule` for `sample(..., sampler=)`, valid for examples of `model.shape`.
    """
    coarse_count = _count_coarse_trajectories(model, steps, images)
    model = model.bind(labels=labels, condition=condition, vector=vector)
    settings = {
        "guidance": guidance,
        "autoguidance": autoguidance,
        "guidance_interval": guidance_interval,
    }
    reference = ReferenceSolver(model, settings, key, math.ceil(coarse_count / 2), progress)
    min_lambda = -math.log(model.schedule.timestep_to_sigma(time_grid(model.schedule, 1))[0])
    max_lambda = -math.log(model.schedule.timestep_to_sigma(0))
    coarse, fit_count = (
        np.linspace(min_lambda, max_lambda, COARSE_STEPS),
        FIT_TO_COARSE_RATIO * coarse_count,
    )
    difficulty = _compute_cumulative_difficulty(reference.solve(coarse, coarse_count))

    def find_lambdas(fractions: np.ndarray) -> np.ndarray:
        """Returns the λ at which the cumulative difficulty reaches each of `fractions`."""
        return np.asarray(np.interp(fractions, difficulty, coarse))

    targets = reference.solve(
        find_lambdas(np.linspace(0, 1, _count_reference_steps(steps))), fit_count
    )
    fractions = np.interp(
        np.arange(1, steps + 1) / (steps + 1), STEP_FRACTIONS, DIFFICULTY_FRACTIONS
    )
    return _fit_solver(reference, targets, find_lambdas(fractions))


def count_tuning_evaluations(model: Model, steps: int, images: int | None = None) -> int:
    """Returns the total that `tune_solver` reports to `progress`: per-example evaluations."""
    fit = FIT_TO_COARSE_RATIO * (_count_reference_steps(steps) + steps)
    return _count_coarse_trajectories(model, steps, images) * (COARSE_STEPS + fit)


def _fit_solver(
    reference: ReferenceSolver, targets: Trajectories, lambdas: np.ndarray
) -> TunedSolver:
    terms, weights, offsets = [to_host_spectrum(targets.x_T)], [], []
    for lambda_ in (*lambdas, None):
        target = to_host_spectrum(
            targets.x_0 if lambda_ is None else targets.interpolate_state(lambda_)
        )
        fit = fit_step(terms, target)
        weights.append(np.pad(fit.weights, ((0, len(lambdas) + 1 - len(terms)), (0, 0))))
        offsets.append(fit.offset)
        if lambda_ is not None:
            x_t = np.asarray(from_spectrum(fit.fitted.astype(np.float32)))
            terms.append(to_host_spectrum(reference.predict(x_t, lambda_)))
    return TunedSolver(
        reference.to_timesteps(lambdas),
        np.array(weights, np.float32),
        np.array(offsets, np.float32),
    )


def _compute_cumulative_difficulty(coarse: Trajectories) -> np.ndarray:
    """Returns the fraction of the total difficulty that precedes each λ of a coarse grid.

    An interval is difficult if the last few states predict the next one poorly. For Gaussian data,
    an error in x/α reaches the sample scaled by √(power / (power + σ²)) at each frequency.
    """
    power, errors = to_host_spectrum(coarse.x_0).var(0), []
    for i, sigma in enumerate(np.exp(-coarse.lambdas[1:]), 1):
        *previous_states, state = map(to_host_spectrum, coarse.x_t[max(i - 3, 0) : i + 1])
        error = (fit_step(previous_states, state).fitted - state) * math.hypot(1, sigma)
        errors.append(compute_rms(error * np.sqrt(power / (power + sigma**2))).mean())
    density = np.sqrt(errors) + 1e-12
    total = np.append(0, np.cumsum(np.maximum(density, 0.2 * density.max())))
    return np.asarray(total / total[-1])


def _count_coarse_trajectories(model: Model, steps: int, images: int | None) -> int:
    model.require_not_distilled("The sampler tuned")
    max_steps = min(MAX_TUNED_STEPS, model.schedule.T)
    require_count("steps", steps, max_steps)
    if images is None:
        return min(max(2**19 // math.prod(get_sample_shape(model)[:-1]), 8), 28)
    require(images >= 4, f"images is {images}, but must be at least 4.")
    return images


def _count_reference_steps(steps: int) -> int:
    return 10 + 2 * steps
