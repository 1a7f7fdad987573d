"""`sample` and `sample_frames`. Sample i depends only on the key and on i."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.guidance import build_denoiser
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.posterior_sampling import Steer
from ddpm_jax.diffusion.prediction import Denoiser
from ddpm_jax.diffusion.rng import make_example_keys, sample_normal_per_example, split_keys
from ddpm_jax.errors import require, require_count
from ddpm_jax.sampling.config import MAX_SAMPLES
from ddpm_jax.sampling.loop import Frames, Progress, run_reverse_process
from ddpm_jax.sampling.registry import build_step_rule, resolve_sampler_options
from ddpm_jax.sampling.step_rule import StepRule
from ddpm_jax.sampling.tiling import fit_model_to_inputs

GUIDANCE_OPTIONS = ("guidance", "autoguidance", "guidance_interval")


def sample(
    model: Model,
    key: Array,
    num: int | None = None,
    *,
    x_T: Array | None = None,
    sampler: str | StepRule | None = None,
    steps: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Array:
    """Generates samples by running the reverse process.

    Args:
        model: The diffusion model.
        key: The PRNG key.
        num: The number of samples. None: one for each `x_T`, or else for each condition.
        x_T: The initial noise, of shape (num, *model.shape). By default it is sampled from `key`.
        sampler: "ddpm", "sde", "ddim", "dpm++", "unipc", "heun" or a `StepRule`. Defaults to
            `model.defaults`, including its autoguidance, or else to "ddpm".
        steps: The number of network evaluations (NFE), before guidance multiplies it.
        progress: Called with the number of steps finished since its last call.
        **settings: Any of the following.
        grid: "uniform", "quadratic", "log_snr", "karras", or a list of decreasing timesteps.
        clip: Whether to clip x̂₀ at each step.
        eta: The stochasticity of ddim, in [0, 1].
        order: The order of dpm++ or unipc, from 1 to 3.
        churn: S_churn for heun.
        labels: Class names or indices into `model.classes`: one, or shape (num,).
        condition: One condition or a batch of `num`, scaled by `model.normalize_condition`. A
            spatial condition of another size gives samples of that size, times the model's
            upscaling factor. One of the size of the model's own samples is downscaled instead.
        tile_size: The network runs on overlapping tiles with this side. By default, a condition
            that is larger than in training is split into tiles of the training size.
        vector: The vector beside a spatial condition, scaled by `model.normalize_vector`.
        guidance: The classifier-free guidance (CFG) scale. Any value but 1 doubles the NFE.
        autoguidance: The autoguidance scale, against `model.weaker`. It also doubles the NFE.
        guidance_interval: The noise levels (σ_low, σ_high) between which either guidance applies.
        steer: For posterior sampling, a function from a batch of x̂₀ to log-likelihoods.

    Returns:
        Float32 samples on the model's scale, of shape (num, *model.shape).
    """
    model, num = _fit_model_to_condition(model, num, x_T, settings)
    denoiser, rule = build_sampler(model, sampler=sampler, steps=steps, **settings)
    x_T, keys = _prepare_initial_state(model, key, num, x_T)
    x_0, _ = run_reverse_process(denoiser, rule, keys, x_T, progress=progress)
    return clip_to_data_range(model, x_0)


def sample_frames(
    model: Model,
    key: Array,
    num: int | None = None,
    *,
    frames: int = 10,
    x_T: Array | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Frames:
    """Records x_t and x̂₀ at evenly spaced steps of `sample` (progressive generation).

    Args:
        model: The diffusion model.
        key: The PRNG key.
        num: The number of samples. None: one for each `x_T`, or else for each condition.
        frames: The number of steps to record, including the first and the last.
        x_T: The initial noise, of shape (num, *model.shape).
        progress: Called with the number of steps finished since its last call.
        **settings: Other options of `sample`.

    Returns:
        `Frames` with `times` of shape (n,), and `x_t` and `x_0` of shape (n, num, *model.shape),
        where n = min(frames, steps).
    """
    require(frames >= 2, f"frames is {frames}, but must be at least 2.")
    model, num = _fit_model_to_condition(model, num, x_T, settings)
    denoiser, rule = build_sampler(model, **settings)
    steps = len(rule.times)
    frame_steps = np.linspace(0, steps - 1, min(frames, steps)).round().astype(np.int32)
    x_T, keys = _prepare_initial_state(model, key, num, x_T)
    recorded: Frames = run_reverse_process(denoiser, rule, keys, x_T, frame_steps, progress)[1]
    return recorded._replace(x_0=clip_to_data_range(model, recorded.x_0))


def build_sampler(
    model: Model,
    labels: Any = None,
    condition: Any = None,
    steer: Steer | None = None,
    vector: Any = None,
    **settings: Any,
) -> tuple[Denoiser, StepRule]:
    """Returns the denoiser and the step rule for the options of `sample`."""
    rule_options, guidance = split_sampler_options(model, settings)
    bound = model.bind(labels=labels, condition=condition, vector=vector)
    denoiser = build_denoiser(bound, steer=steer, **guidance)
    return denoiser, build_step_rule(model, is_steered=steer is not None, **rule_options)


def split_sampler_options(
    model: Model, settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options of the step rule and those of guidance, with the model's defaults."""
    options = resolve_sampler_options(model, settings)
    guidance = {name: options.pop(name) for name in GUIDANCE_OPTIONS if name in options}
    return options, guidance


def get_sample_shape(model: Model) -> tuple[int, ...]:
    require(
        None not in model.shape,
        "model.shape has no image size. Pass --image-size, or load(..., image_size=N).",
    )
    return model.shape


def clip_to_data_range(model: Model, x: Array) -> Array:
    return x if model.clip is None else jnp.clip(x, *model.clip)


@partial(jax.jit, static_argnames="shape")
def sample_initial_noise(key: Array, indices: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns, for each sample index, x_T and the key for the noise of its later steps."""
    noise_keys, step_keys = split_keys(make_example_keys(key, indices), 2)
    return sample_normal_per_example(noise_keys, shape), step_keys


def _fit_model_to_condition(
    model: Model, num: int | None, x_T: Array | None, settings: dict[str, Any]
) -> tuple[Model, int | None]:
    """Returns the model at the samples' size, and their count. Pops `tile_size` from `settings`."""
    condition = settings.get("condition")
    if x_T is not None:
        check_data("x_T", x_T, model.shape)
    elif num is None and model.condition and condition is not None:
        num = len(condition) if np.ndim(condition) > len(model.condition.shape) else 1
    return fit_model_to_inputs(model, condition, x_T, settings.pop("tile_size", None)), num


def _prepare_initial_state(
    model: Model, key: Array, num: Any, x_T: Array | None
) -> tuple[Array, Array]:
    if x_T is None:
        require_count("num", num, MAX_SAMPLES)
        noise, keys = sample_initial_noise(
            key, np.arange(num, dtype=np.int32), get_sample_shape(model)
        )
        return noise, keys
    require(num in (None, len(x_T)), f"num is {num}, but x_T has {len(x_T)} examples.")
    return x_T, sample_initial_noise(key, np.arange(len(x_T), dtype=np.int32), ())[1]
