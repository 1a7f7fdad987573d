"""Converts `train.minutes` to a number of steps, and corrects it while the run is training."""

import collections
import contextlib
import math
import time
from collections.abc import Callable

import jax

from ddpm_jax.config.schema import Config, TrainConfig
from ddpm_jax.data.batching import iterate_device_batches
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.runtime import devices, distributed
from ddpm_jax.training.callbacks.preview import PREVIEW_NFE
from ddpm_jax.training.callbacks.validation import VALIDATION_BATCH_COUNT
from ddpm_jax.training.setup.builders import build_lr_schedule
from ddpm_jax.training.sharding import StepRunner
from ddpm_jax.training.step import TrainState

TRIAL_SECONDS = 0.5
PERIODIC_OVERHEAD = 1.03
"""The factor by which previews and validation lengthen the mean step."""
EXIT_SECONDS = 2.0
"""The time reserved for the last checkpoint and process exit."""
CHECK_COUNT, CHECKS_PER_WINDOW = 25, 6
TOLERANCE = 0.03
"""The fraction of the budget by which the end may be off before the step count changes."""
MIN_TRAINING_FRACTION = 0.25
"""The fraction of the budget that is spent on steps even if start-up has exceeded it."""


class TimeBudget:
    """The deadline of a run with `train.minutes`. All processes use process 0's step counts."""

    def __init__(
        self,
        settings: TrainConfig,
        start_time: float,
        first_step: int,
        step_seconds: float,
        resolve_config: Callable[[int], Config],
    ) -> None:
        """`start_time` is from `time.monotonic`. `resolve_config` takes a total step count."""
        self._seconds, self._step_seconds = 60 * (settings.minutes or 0), step_seconds
        self._resolve_config, self._next_check = resolve_config, first_step
        # The budget covers the whole run, so a resumed run has spent part of it.
        self.deadline = start_time + self._seconds - first_step * step_seconds
        self._min_seconds = MIN_TRAINING_FRACTION * self._seconds - first_step * step_seconds
        self._training_start: float | None = None
        self._checks: collections.deque[tuple[int, float]] = collections.deque(
            maxlen=CHECKS_PER_WINDOW
        )
        self.config = resolve_config(self._count_steps(first_step, settings))

    def update_config(self, step: int) -> bool:
        """Measures the recent step time. Returns whether that changed `config.train.steps`."""
        planned_steps = self.config.train.steps
        if not self._next_check <= step < planned_steps:
            return False
        self._next_check = step + math.ceil(planned_steps / CHECK_COUNT)
        self._training_start = self._training_start or time.monotonic()
        self._checks.append((step, time.monotonic()))
        (first_step, first_time), (_, now) = self._checks[0], self._checks[-1]
        if step > first_step:
            self._step_seconds = (now - first_time) / (step - first_step)
        steps = self._count_steps(step, self.config.train)
        is_on_time = abs(steps - planned_steps) * self._step_seconds <= TOLERANCE * self._seconds
        if not distributed.all_gather_int(is_on_time)[0]:
            self.config = self._resolve_config(max(steps, step + 1))
        return self.config.train.steps != planned_steps

    def _count_steps(self, step: int, settings: TrainConfig) -> int:
        now = time.monotonic()
        closing_seconds = estimate_closing_seconds(settings, self._step_seconds)
        earliest_end = (self._training_start or now) + self._min_seconds
        remaining = max(self.deadline - closing_seconds, earliest_end) - now
        steps = step + math.ceil(remaining / self._step_seconds)
        return distributed.all_gather_int(min(max(steps, step, 1), 2**30))[0]


def estimate_closing_seconds(settings: TrainConfig, step_seconds: float) -> float:
    """Estimates the time after the last step: validation, a preview and a save."""
    batch_size = settings.microbatch_size
    examples = (
        2 * VALIDATION_BATCH_COUNT * settings.batch_size
        + bool(settings.sample_every) * PREVIEW_NFE * batch_size
    )
    # A step costs about three forward passes.
    return EXIT_SECONDS + step_seconds * examples / (3 * settings.batch_size)


def measure_step_seconds(
    runner: StepRunner, state: TrainState, key: jax.Array, dataset: Dataset, config: Config
) -> float:
    """Times a few steps on `state`, which is donated. The result includes `PERIODIC_OVERHEAD`."""
    sharding, lr_schedule = (
        devices.get_batch_sharding(devices.create_mesh()),
        build_lr_schedule(config.train),
    )
    batches = iterate_device_batches(dataset, config.train.batch_size, config.seed, 0, sharding)
    steps_per_call = runner.steps_per_call

    def time_dispatches(dispatch_count: int) -> float:
        nonlocal state
        start, previous = time.monotonic(), None
        for _ in range(dispatch_count):
            state, metrics = runner(
                state, key, [next(batches) for _ in range(steps_per_call)], lr_schedule
            )
            jax.block_until_ready(previous)  # One dispatch behind, as in the loop.
            previous = metrics
        state.step.block_until_ready()
        return (time.monotonic() - start) / (dispatch_count * steps_per_call)

    with contextlib.closing(batches):
        time_dispatches(1)  # Includes compilation.
        seconds = time_dispatches(1)
        dispatch_count = distributed.all_gather_int(
            int(min(TRIAL_SECONDS / seconds, config.train.steps) / steps_per_call)
        )[0]
        return PERIODIC_OVERHEAD * (
            time_dispatches(dispatch_count) if dispatch_count > 1 else seconds
        )
