"""Combines the built-in callbacks of a run with the user's."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ddpm_jax.errors import UserError
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.training.callbacks.base import Callback, overrides_hook
from ddpm_jax.training.callbacks.checkpoint import (
    CheckpointSaver,
    GuideWeightsSaver,
    TimeBudgetUpdater,
)
from ddpm_jax.training.callbacks.divergence import DivergenceDetector
from ddpm_jax.training.callbacks.metric_logging import MetricLogger, MetricWriter
from ddpm_jax.training.callbacks.preview import PreviewWriter
from ddpm_jax.training.callbacks.validation import ValidationRunner, Validator
from ddpm_jax.training.setup.session import TrainingSession


def create_callbacks(
    session: TrainingSession, writer: AsyncRunWriter, progress_bar: Any
) -> tuple[list[Callback], "StopCondition"]:
    """Returns all callbacks in call order, and the condition that polls their `should_stop`."""
    callbacks: list[Callback] = []
    logger = MetricLogger(lambda: session.config.train, callbacks, progress_bar)
    detector = DivergenceDetector(session.loss_window)

    def is_stable() -> bool:
        logger.flush_metrics()
        return detector.is_stable

    callbacks += [
        TimeBudgetUpdater(session, writer),
        ValidationRunner(session, writer, _create_validator(session), logger),
        logger,
        MetricWriter(writer),
        detector,
        GuideWeightsSaver(session, writer),
        CheckpointSaver(session, writer, is_stable),
        PreviewWriter(session, writer),
        *session.callbacks,
    ]
    return callbacks, StopCondition(callbacks, logger)


class StopCondition:
    """Polls `should_stop` once per log row, since that blocks on the devices and on all hosts."""

    def __init__(self, callbacks: Sequence[Callback], logger: MetricLogger) -> None:
        self._callbacks = [c for c in callbacks if overrides_hook(c, "should_stop")]
        self._logger = logger

    def __call__(self, steps: range) -> bool:
        if not self._callbacks or self._logger.last_row_step not in steps:
            return False
        self._logger.flush_metrics()
        requests = [callback.should_stop(steps[-1]) for callback in self._callbacks]
        is_requested = any(distributed.all_gather_int(any(requests)))
        if is_requested and distributed.is_main_process():
            log_message(f"A callback's should_stop ends training at step {steps[-1]}.")
        return is_requested


def _create_validator(session: TrainingSession) -> Validator | None:
    if session.validation is None:
        return None
    previous_rows = []
    with contextlib.suppress(UserError, OSError):  # The writer reports an unreadable log.
        rows = session.run.read_metrics()
        previous_rows = [r for r in rows if session.validation_start < r["step"] <= session.step]
    validator_class = session.method.validator_class or Validator
    return validator_class(session.dataset, session.validation, session.config.train, previous_rows)
