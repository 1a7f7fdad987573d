"""Callbacks that save the state, the guide weights and the run's metadata."""

import time
from collections.abc import Callable

from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.training.callbacks.base import Callback, get_next_multiple
from ddpm_jax.training.serialization import serialize_state
from ddpm_jax.training.setup.session import TrainingSession
from ddpm_jax.training.step import StepMetrics

MIN_GUIDE_STEP = 64


class CheckpointSaver(Callback):
    """Saves at step and time intervals, after a data error, and when training ends.

    A periodic checkpoint stays due until `is_stable()` returns True.
    """

    def __init__(
        self, session: TrainingSession, writer: AsyncRunWriter, is_stable: Callable[[], bool]
    ) -> None:
        self._session, self._writer, self._is_stable = session, writer, is_stable
        self._saved_step, self._saved_time = session.step, time.monotonic()

    def get_next_trigger(self, step: int) -> int | None:
        settings = self._session.config.train
        return get_next_multiple(step, settings.checkpoint_every, settings.milestone_every)

    def on_steps_begin(self, step: int) -> None:
        is_overdue = (
            time.monotonic() - self._saved_time
            >= 60 * self._session.config.train.checkpoint_minutes
        )
        trigger = self.get_next_trigger(self._saved_step)
        if is_overdue or (trigger is not None and step >= trigger):
            self._save_checkpoint_if_stable(step)

    def on_data_error(self, step: int) -> None:
        self._save_checkpoint_if_stable(step)

    def on_train_end(self, step: int) -> None:
        self._save_checkpoint(step)

    def _save_checkpoint_if_stable(self, step: int) -> None:
        if step > self._saved_step and self._is_stable():
            self._save_checkpoint(step)

    def _save_checkpoint(self, step: int) -> None:
        session, settings = self._session, self._session.config.train
        milestone_step = get_next_multiple(self._saved_step, settings.milestone_every)
        self._writer.save_checkpoint(
            step,
            lambda: serialize_state(session.state) | {"losses": session.loss_window.to_arrays()},
            is_milestone=step >= min(milestone_step or settings.steps, settings.steps),
        )
        self._saved_step, self._saved_time = step, time.monotonic()


class GuideWeightsSaver(Callback):
    """Saves the EMA at powers of two, so any later step has guide weights from about 25% of it."""

    def __init__(self, session: TrainingSession, writer: AsyncRunWriter) -> None:
        self._session, self._writer = session, writer

    def get_next_trigger(self, step: int) -> int:
        return 1 << step.bit_length()

    def on_steps_end(self, steps: range, metrics: StepMetrics) -> None:
        session, step = self._session, steps[-1]
        is_near_quarter = 4 * step <= session.config.train.steps < 8 * step
        is_due = step.bit_count() == 1 and (step >= MIN_GUIDE_STEP or is_near_quarter)
        if is_due and session.method.saves_guide_weights:
            self._writer.save_weights(step, session.state.ema, "guide")


class TimeBudgetUpdater(Callback):
    """Applies and stores the step count that the session's time budget allows."""

    def __init__(self, session: TrainingSession, writer: AsyncRunWriter) -> None:
        self._session, self._writer = session, writer

    def on_steps_end(self, steps: range, metrics: StepMetrics) -> None:
        session = self._session
        if session.budget and session.budget.update_config(steps[-1]):
            session.config = session.budget.config
            record = session.make_record(session.config)
            self._writer.write_metadata(ModelSpec.from_model(session.model), record)
