"""The reverse loop, which every sampler runs with its own `StepRule`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.prediction import Denoiser, Prediction
from ddpm_jax.diffusion.rng import fold_in_keys
from ddpm_jax.sampling.step_rule import StepRule

PROGRESS_UPDATE_COUNT = 50

Progress = Callable[[int], object]
"""Called with the number of units of work finished since its last call."""


class Frames(NamedTuple):
    """x_t and x̂₀ at some of the times, each of shape (times, batch, ...)."""

    times: Array
    x_t: Array
    x_0: Array


class LoopState(NamedTuple):
    x: Array
    memory: Any
    frames: Frames | None


RunSteps = Callable[[Denoiser, StepRule, Array, LoopState, Any, Any], LoopState]


def run_reverse_process(
    denoiser: Denoiser,
    rule: StepRule,
    keys: Array,
    x_T: Array,
    frame_steps: np.ndarray | None = None,
    progress: Progress | None = None,
    run_steps: RunSteps | None = None,
) -> tuple[Array, Any]:
    """Runs `rule` from `x_T`. Returns the final x, and `Frames` at `frame_steps` or None.

    `run_steps` replaces `jax.jit(scan_steps)`, for a caller that compiles it differently.
    """
    run_steps = run_steps or _scan_steps
    steps = np.arange(len(rule.times), dtype=np.int32)
    state = _init_state(rule, x_T, frame_steps)
    if progress is None:
        state = run_steps(denoiser, rule, keys, state, frame_steps, steps)
        return state.x, state.frames

    # Chunks of equal size share one compiled program, and change no result.
    chunk_size = max(
        n for n in range(1, len(steps) // PROGRESS_UPDATE_COUNT + 2) if len(steps) % n == 0
    )
    first_chunk, *other_chunks = steps.reshape(-1, chunk_size)
    state = run_steps(denoiser, rule, keys, state, frame_steps, first_chunk)
    for chunk in other_chunks:
        previous_state, state = state, run_steps(denoiser, rule, keys, state, frame_steps, chunk)
        previous_state.x.block_until_ready()  # Lags one chunk, to keep the device busy.
        progress(chunk_size)
    state.x.block_until_ready()
    progress(chunk_size)
    return state.x, state.frames


@jax.jit
def _init_state(rule: StepRule, x_T: Array, frame_steps: Array | None) -> LoopState:
    x, memory = rule.start(x_T.astype(jnp.float32))
    if frame_steps is None:
        return LoopState(x, memory, None)
    empty = jnp.zeros((len(frame_steps), *x.shape), x.dtype)
    return LoopState(x, memory, Frames(rule.times[frame_steps], empty, empty))


def scan_steps(
    denoiser: Denoiser,
    rule: StepRule,
    keys: Array,
    state: LoopState,
    frame_steps: Array,
    steps: Array,
) -> LoopState:
    """Takes the steps whose indices are in `steps`."""

    @partial(jax.checkpoint, prevent_cse=False)  # A gradient stores one step's activations.
    def take_step(state: LoopState, i: Array) -> tuple[LoopState, None]:
        prediction = denoiser(state.x, rule.times[i])
        return advance_state(rule, keys, state, frame_steps, i, prediction), None

    return jax.lax.scan(take_step, state, steps)[0]


_scan_steps = jax.jit(scan_steps)


def advance_state(
    rule: StepRule,
    keys: Array,
    state: LoopState,
    frame_steps: Array,
    i: Array,
    prediction: Prediction,
) -> LoopState:
    """Applies step `i` of `rule` to the denoiser's `prediction`."""
    x, memory = rule.step(i, prediction, state.memory, fold_in_keys(keys, i))
    frames = (
        None if state.frames is None else _record_frame(state.frames, frame_steps == i, prediction)
    )
    return LoopState(x, memory, frames)


def _record_frame(frames: Frames, is_current: Array, prediction: Prediction) -> Frames:
    # If the current step is not a frame, the index is out of bounds and the write is dropped.
    index = jnp.where(is_current.any(), is_current.argmax(), len(is_current))
    return frames._replace(
        x_t=frames.x_t.at[index].set(prediction.x_t, mode="drop"),
        x_0=frames.x_0.at[index].set(prediction.x0, mode="drop"),
    )
