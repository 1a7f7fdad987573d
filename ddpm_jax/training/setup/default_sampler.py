"""Chooses the default sampler of a model from its training data."""

import math
from dataclasses import replace

import numpy as np

from ddpm_jax.data.batching import get_batch_indices
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.guidance import count_network_evaluations
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.sampling.time_grids import compute_focused_grid

UNGUIDED_SAMPLER = SamplerDefaults("sde", 32)
"""Guidance narrows the distribution, which would bias measurements and ensembles."""
IMAGE_SAMPLER = SamplerDefaults("unipc", 16, autoguidance=3.0, guidance_interval=(0.1, 1.5))
"""Guidance at higher noise exaggerates brightness and color, and at lower noise gains little."""
STOCHASTIC_IMAGE_SAMPLER = SamplerDefaults("sde", 16, autoguidance=2.0, guidance_interval=(0, 1.5))
"""For ε or μ, whose errors at high noise make a deterministic sampler diverge on some samples."""
IMAGE_NFE, MIN_SIGMA = 16, 0.02
MAX_SIGMA_FACTOR, MAX_SIGMA_BOUNDS = 1.3, (3.0, 80.0)
MAX_EXAMPLE_COUNT, MAX_VALUE_COUNT = 256, 2**23


def choose_default_sampler(model: Model, dataset: Dataset) -> SamplerDefaults:
    """Returns an autoguided sampler for images without a condition, and else an unguided one."""
    is_class_map = model.units and model.units.class_ids
    if not model.is_image_model or model.condition or is_class_map:
        return UNGUIDED_SAMPLER
    if model.prediction in ("epsilon", "mean"):
        return STOCHASTIC_IMAGE_SAMPLER
    # Above the largest standard deviation of the data, x_t is nearly pure noise.
    max_sigma = np.clip(MAX_SIGMA_FACTOR * compute_principal_std(dataset), *MAX_SIGMA_BOUNDS)
    sigma_range = MIN_SIGMA, round(float(max_sigma), 1)
    sampler = replace(IMAGE_SAMPLER, sigma_range=sigma_range)

    def count_evaluations(steps: int) -> int:
        times = compute_focused_grid(model.schedule, steps, sigma_range)
        sigmas = model.schedule.timestep_to_sigma(times)
        return count_network_evaluations(
            sigmas, None, sampler.autoguidance, sampler.guidance_interval
        )

    step_counts = range(1, min(IMAGE_NFE, model.schedule.T) + 1)
    return replace(sampler, steps=max(n for n in step_counts if count_evaluations(n) <= IMAGE_NFE))


def compute_principal_std(dataset: Dataset) -> float:
    """Estimates the standard deviation of the scaled data along its first principal component."""
    count = min(MAX_EXAMPLE_COUNT, max(MAX_VALUE_COUNT // math.prod(dataset.shape), 8))
    rows = get_batch_indices(len(dataset), count, seed=0, step=0)
    x = np.nan_to_num(np.asarray(as_float(dataset.examples(rows)))).reshape(count, -1)
    x = x - x.mean(0)
    return math.sqrt(max(np.linalg.eigvalsh(x @ x.T)[-1], 0) / count)
