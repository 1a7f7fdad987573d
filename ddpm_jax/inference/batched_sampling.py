"""Batched sampling on all devices of all hosts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.guidance import is_guidance_active
from ddpm_jax.diffusion.model import GuideParams, Model
from ddpm_jax.errors import require, require_count
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.programs import jit_program, jit_with_options
from ddpm_jax.sampling.config import MAX_SAMPLES
from ddpm_jax.sampling.loop import Progress, RunSteps, run_reverse_process, scan_steps
from ddpm_jax.sampling.registry import resolve_sampler_options
from ddpm_jax.sampling.sample import (
    build_sampler,
    clip_to_data_range,
    get_sample_shape,
    sample_initial_noise,
)
from ddpm_jax.sampling.tiling import fit_model_to_inputs, get_pixel_budget


def sample_batches(
    model: Model,
    key: Array,
    num: int,
    *,
    batch_size: int | None = None,
    first: int = 0,
    x_T: Any = None,
    labels: Any = None,
    condition: Any = None,
    vector: Any = None,
    progress: Progress | None = None,
    run_steps: RunSteps | None = None,
    tile_size: int | None = None,
    **settings: Any,
) -> Iterator[np.ndarray]:
    """Yields the samples of `sample(model, key, num)` in batches, on all devices of all hosts.

    Args:
        model: The model to sample from.
        key: The PRNG key. Sample i depends only on `key` and i.
        num: The total number of samples.
        batch_size: Samples per batch, over all devices. None: chosen from the sample size.
        first: The index of the first sample, to resume an interrupted set.
        x_T: Initial noise `[num, *model.shape]`. None: sampled from `key`.
        labels: One class, or one per sample.
        condition: One condition, one per sample, or a function from sample indices to conditions
            or to a dict of `condition` and `vector`.
        vector: One vector, or one per sample, beside a spatial condition.
        progress: Called with counts of steps × samples.
        run_steps: As in `run_reverse_process`.
        tile_size: As in `sample`.
        **settings: The sampler and guidance options of `sample`.

    Returns:
        An iterator of NumPy arrays `[batch, *model.shape]`, for samples `first` to `num` − 1.
    """
    require_count("num", num, MAX_SAMPLES)
    if x_T is not None:
        check_data("x_T", x_T, model.shape)
        require(len(x_T) == num, f"num is {num}, but x_T has {len(x_T)} examples.")
    static_condition = None if callable(condition) else condition
    model = fit_model_to_inputs(model, static_condition, x_T, tile_size)
    batch_size = choose_batch_size(model, num, batch_size)
    conditioning = model.bind(labels=labels, condition=static_condition, vector=vector).conditioning
    model = devices.replicate_arrays(model.replace(conditioning={}))
    autoguidance = resolve_sampler_options(model, settings).get("autoguidance")
    if model.weaker and is_guidance_active("autoguidance", autoguidance):
        model = model.replace(weaker=GuideParams(devices.replicate_arrays(model.weaker.params)))
    for indices, count in devices.iterate_padded_batches(first, num, batch_size):
        batch_conditioning = jax.tree.map(
            functools.partial(_select_rows, indices, num), conditioning
        )
        if callable(condition):
            inputs = condition(indices)
            inputs = inputs if isinstance(inputs, dict) else {"condition": inputs}
            batch_conditioning |= model.bind(**inputs).conditioning
        batch_x_T = None if x_T is None else np.asarray(x_T[indices])
        indices, batch_conditioning, batch_x_T = devices.shard_batch(
            (indices, batch_conditioning, batch_x_T)
        )
        denoiser, rule = build_sampler(model.replace(conditioning=batch_conditioning), **settings)
        noise, keys = jit_with_options(sample_initial_noise, static_argnums=2)(
            key, indices, get_sample_shape(model)
        )
        batch_progress = (
            None if progress is None else functools.partial(_report_progress, progress, count)
        )
        rule = devices.replicate_arrays(rule)
        x = noise if batch_x_T is None else batch_x_T
        devices.wait_on_cpu((denoiser, rule, keys, x))
        x_0, _ = run_reverse_process(
            denoiser, rule, keys, x, None, batch_progress, run_steps or _get_jitted_scan()
        )
        yield devices.gather_to_host(clip_to_data_range(model, x_0))[:count]


def choose_batch_size(model: Model, num: int, batch_size: int | None = None) -> int:
    """Returns `batch_size`, or else a size that splits `num` evenly within a memory budget."""
    if batch_size is not None:
        require_count("batch_size", batch_size, MAX_SAMPLES)
        return min(batch_size, num)
    pixels = get_pixel_budget() // jax.device_count()
    max_batch_size = max(pixels // math.prod(get_sample_shape(model)[:-1]), 1) * jax.device_count()
    batch_count = math.ceil(num / max_batch_size)
    return math.ceil(num / batch_count)


@functools.cache
def _get_jitted_scan() -> RunSteps:
    return jit_program(scan_steps, lambda denoiser, rule, keys, state, *_: state)


def _select_rows(indices: np.ndarray, num: int, values: Any) -> np.ndarray:
    values = np.atleast_1d(values)
    require(
        len(values) in (1, num),
        f"{len(values)} labels or conditions do not fit {num} samples. Pass 1 or {num}.",
    )
    return np.asarray(values[indices % len(values)])


def _report_progress(progress: Progress, image_count: int, evaluations: int) -> None:
    progress(image_count * evaluations)
