"""Reads the metrics of each step from the devices, and averages them into log rows."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpm_jax.config.schema import TrainConfig
from ddpm_jax.runtime import distributed
from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.training.callbacks.base import Callback
from ddpm_jax.training.step import StepMetrics

MAX_PENDING_DISPATCHES = 2


class _Dispatch(NamedTuple):
    steps: range
    metrics: StepMetrics
    end_time: float | None
    """None if it was still running when queued. It then ends when its metrics arrive."""


class MetricLogger(Callback):
    """Calls `on_step_metrics` and `on_log` on `callbacks`.

    It reads a dispatch's metrics only after later ones are queued, so the devices stay busy.
    """

    def __init__(
        self,
        get_settings: Callable[[], TrainConfig],
        callbacks: Sequence[Callback],
        progress_bar: Any,
    ) -> None:
        self._get_settings, self._callbacks = get_settings, callbacks
        self._progress_bar = progress_bar
        self._pending: collections.deque[_Dispatch] = collections.deque()
        self._validation_metrics: dict[int, dict[str, float]] = {}
        self._window: list[StepMetrics] = []
        self._window_seconds, self._last_end_time = 0.0, time.monotonic()
        self.last_row_step = 0
        """The last dispatched step that has a log row, which may still be pending."""

    def add_validation_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Adds `metrics` to the row of `step`. Must precede `on_steps_end` for that step."""
        self._validation_metrics[step] = metrics

    def on_steps_end(self, steps: range, metrics: StepMetrics) -> None:
        self.last_row_step = max(filter(self._has_row, steps), default=self.last_row_step)
        self._progress_bar.total = self._get_settings().steps
        loss: Any = metrics.loss  # JAX's type stubs omit `is_ready`.
        end_time = time.monotonic() if loss.is_ready() else None
        self._pending.append(_Dispatch(steps, metrics, end_time))
        if len(self._pending) > MAX_PENDING_DISPATCHES:
            self._read_oldest_dispatch()

    def on_train_end(self, step: int) -> None:
        self.flush_metrics()

    def flush_metrics(self) -> None:
        """Waits for all pending dispatches, and reports their metrics."""
        while self._pending:
            self._read_oldest_dispatch()

    def _has_row(self, step: int) -> bool:
        settings = self._get_settings()
        is_periodic = step % settings.log_every == 0
        return is_periodic or step == settings.steps or step in self._validation_metrics

    def _read_oldest_dispatch(self) -> None:
        steps, stacked, end_time = self._pending.popleft()
        columns, structure = jax.tree.flatten(jax.device_get(stacked))
        end_time = end_time or time.monotonic()
        step_seconds = max(end_time - self._last_end_time, 1e-9) / len(steps)
        self._last_end_time = end_time
        for step, *values in zip(steps, *map(np.atleast_1d, columns), strict=False):
            metrics = jax.tree.unflatten(structure, values)
            self._window.append(metrics)
            self._window_seconds += step_seconds
            self._progress_bar.set_postfix(loss=f"{metrics.loss:.4f}", refresh=False)
            self._progress_bar.update()
            if self._has_row(step):
                self._log_window(step)
            for callback in self._callbacks:
                callback.on_step_metrics(step, metrics)

    def _log_window(self, step: int) -> None:
        last = self._window[-1]
        finite = [m for m in self._window if np.isfinite(m.loss + m.grad_norm)]

        def compute_mean(values: list[Any]) -> Any:
            return np.mean(values, dtype=float) if values else math.nan

        example_count = len(self._window) * self._get_settings().batch_size
        values = {
            "loss": compute_mean([m.loss for m in finite]),
            "images_per_second": example_count / self._window_seconds,
            "grad_norm": compute_mean([m.grad_norm for m in finite]),
            "lr": last.lr,
        } | {name: compute_mean([m.extra[name] for m in finite]) for name in last.extra}
        values = {name: float(f"{value:.6g}") for name, value in values.items()}
        values |= {"skipped_steps": int(last.skipped)} | self._validation_metrics.pop(step, {})
        self._window, self._window_seconds = [], 0.0
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        if distributed.is_main_process():
            for callback in self._callbacks:
                callback.on_log(step, {"step": step} | row)


class MetricWriter(Callback):
    """Writes each log row to `metrics.jsonl` and to TensorBoard."""

    def __init__(self, writer: AsyncRunWriter) -> None:
        self._writer = writer

    def on_log(self, step: int, metrics: dict[str, Any]) -> None:
        self._writer.write_metrics(metrics)
