"""Builds the config of the diffusers scheduler that is nearest to a model's default sampler."""

from typing import Any

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.schedule import describe_schedule
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.diffusers.distilled_export import DISTILLED_STEPS_KEY


def build_scheduler_config(model: Model) -> dict[str, Any]:
    config, betas = describe_schedule(model.schedule), model.schedule.exact_betas
    return {
        **_choose_solver(model),
        "num_train_timesteps": model.schedule.T,
        "beta_schedule": "squaredcos_cap_v2" if config.schedule == "cosine" else "linear",
        "beta_start": betas[0],
        "beta_end": betas[-1],
        "trained_betas": config.betas,
        "prediction_type": names.PREDICTION_TYPES[model.prediction],
        "variance_type": names.VARIANCE_TYPES[model.variance],
        "clip_sample": model.clip is not None,
        "clip_sample_range": model.clip[1] if model.clip else 1.0,
    }


def _choose_solver(model: Model) -> dict[str, Any]:
    defaults = model.defaults
    if defaults is None:
        return {"_class_name": "DDPMScheduler"}
    # Only "trailing" starts from pure noise at any number of steps, as our time grids do.
    settings: dict[str, Any] = {"_class_name": "DDPMScheduler", "timestep_spacing": "trailing"}
    if model.fixed_timesteps:
        return settings | {DISTILLED_STEPS_KEY: defaults.steps}
    settings[names.DEFAULT_SAMPLER_KEY] = defaults.sampler, defaults.steps
    is_stochastic = defaults.sampler in ("ddpm", "sde")
    if defaults.sampler == "ddpm" or model.learns_variance:  # The others take no variance output.
        return settings
    if defaults.sampler == "ddim" or model.clip not in (None, (-1, 1)):
        return settings if is_stochastic else settings | {"_class_name": "DDIMScheduler"}
    # `DDPMPipeline` cannot call diffusers' UniPC and Heun schedulers, so they get this one too.
    return settings | {
        "_class_name": "DPMSolverMultistepScheduler",
        "algorithm_type": "sde-dpmsolver++" if is_stochastic else "dpmsolver++",
        # It has no clip_sample, but thresholding with a maximum of 1 is clipping.
        "thresholding": model.clip is not None,
        "sample_max_value": 1.0,
    }
