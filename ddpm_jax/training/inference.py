"""Runs the network for validation and previews, with one compiled program.

Both call it at one batch size, with one t per example, outside any enclosing `jit`.
"""

import contextlib
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion.model import Model, compute_output
from ddpm_jax.diffusion.prediction import Denoiser, Prediction
from ddpm_jax.inference.batched_sampling import sample_batches
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.programs import compile_in_background, jit_with_options
from ddpm_jax.sampling.loop import LoopState, advance_state
from ddpm_jax.sampling.step_rule import StepRule


def precompile_network(model: Model, batch: Batch, batch_size: int) -> None:
    """Starts compiling the program for `batch_size` examples like those of `batch`."""
    mesh = devices.create_mesh()
    inputs = np.zeros((1, *model.shape), np.float32), np.zeros(1, np.int32), batch.conditioning
    x_t, t, conditioning = devices.get_abstract_batch(inputs, batch_size, mesh)
    params = devices.get_abstract_arrays(model.params, devices.get_replicated_sharding(mesh))
    model = model.bare.replace(params=params, conditioning=conditioning)
    with contextlib.suppress(Exception):  # The first real call raises the same error.
        compile_in_background(compute_output.lower(model, x_t, t))


def call_denoiser(denoiser: Denoiser, x_t: Array, t: Any) -> Prediction:
    """Calls `denoiser` with the shapes and the sharding that the program was compiled for."""
    inputs = x_t, np.broadcast_to(devices.to_host(t), len(x_t))
    return denoiser(*devices.wait_on_cpu(devices.shard_batch(inputs)))


def generate_samples(
    model: Model, key: Array, count: int, batch_size: int, conditioning: dict[str, Any]
) -> np.ndarray:
    """Returns `count` undecoded samples from the default sampler, one per row of `conditioning`."""
    padded_count = math.ceil(count / batch_size) * batch_size
    conditioning = jax.tree.map(lambda rows: rows[np.arange(padded_count) % count], conditioning)
    batches = sample_batches(
        model, key, padded_count, batch_size=batch_size, run_steps=_run_steps, **conditioning
    )
    return np.concatenate(list(batches))[:count]


def _run_steps(
    denoiser: Denoiser, rule: StepRule, keys: Array, state: LoopState, keep: Any, steps: np.ndarray
) -> LoopState:
    """Runs the reverse loop in Python instead of `lax.scan`."""
    times = devices.to_host(rule.times)
    for i in steps:
        prediction = call_denoiser(denoiser, state.x, times[i])
        state = devices.wait_on_cpu(
            jit_with_options(advance_state)(rule, keys, state, keep, i, prediction)
        )
    return state
