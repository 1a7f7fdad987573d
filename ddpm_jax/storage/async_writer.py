"""Writes a run's files on one background thread, so that the devices never wait for I/O.

A failed checkpoint or a lost lease ends the run. Any other failure is only reported.
"""

import collections
import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

from PIL import Image

from ddpm_jax.runtime.atomic_io import write_atomically
from ddpm_jax.runtime.leases import LeaseLostError
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.storage.array_serialization import serialize_leaves
from ddpm_jax.storage.checkpoints import Parts, import_orbax
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.storage.png import encode_png
from ddpm_jax.storage.run_directory import Record, RunDirectory
from ddpm_jax.storage.run_replacement import finish_replacement
from ddpm_jax.storage.tensorboard import EventFile
from ddpm_jax.tree_utils import flatten_with_names

FLUSH_INTERVAL_SECONDS = 5


class AsyncRunWriter:
    """Queues writes. If `is_active` is False, as on all processes but 0, it writes nothing."""

    def __init__(
        self, run: RunDirectory, replaced_run: RunDirectory | None, first_step: int, is_active: bool
    ) -> None:
        self._run, self._replaced_run, self._first_step = run, replaced_run, first_step
        self._is_active, self._executor = is_active, ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._events, self._flush_time = EventFile(first_step), -math.inf
        self._previous_lines: list[str] | None = None
        self._lines: list[str] = []
        self._reported_failures: set[str] = set()
        self._submit_write(import_orbax)  # Overlaps with the compilation of the first step.

    def write_metrics(self, row: dict[str, Any]) -> None:
        """Appends `row`, which includes "step". TensorBoard omits the values that are None."""

        def append_row() -> None:
            self._lines.append(json.dumps(row))
            scalars = {name: value for name, value in row.items() if value is not None}
            self._events.add_scalars(scalars.pop("step"), scalars)
            if time.monotonic() > self._flush_time + FLUSH_INTERVAL_SECONDS:
                self._flush_logs()

        self._submit_write(append_row)

    def write_metadata(self, spec: ModelSpec, record: Record) -> None:
        self._submit_write(lambda: self._run.write_metadata(spec, record))

    def write_preview(self, step: int, render: Callable[[], Image.Image]) -> None:
        """Calls `render`, which is collective over all processes, and queues its image."""
        with self._report_failure("A preview"):
            image = render()

            def write_png() -> None:
                with self._report_failure("A preview"):
                    png = encode_png(image)
                    self._events.add_image(step, image.size, png)
                    write_atomically(self._run.samples / f"step_{step:07}.png", png)

            self._submit_write(write_png)

    def save_checkpoint(
        self, step: int, copy_state: Callable[[], Parts], is_milestone: bool
    ) -> None:
        if not self._is_active:
            return
        self._collect_results(wait=True)  # At most one copy of the state is in host memory.
        items = copy_state()

        def write_checkpoint() -> None:
            self._flush_logs()
            if is_milestone:
                self._run.save_milestone(step, items)
            self._run.save_checkpoint(step, items)
            if self._replaced_run:
                finish_replacement(self._replaced_run)
                self._run, self._replaced_run = self._replaced_run, None

        self._submit_write(write_checkpoint)

    def save_weights(self, step: int, ema: Any, kind: Literal["best", "guide"]) -> None:
        if not self._is_active:
            return
        self._collect_results(wait=True)
        stored = serialize_leaves(flatten_with_names(ema))

        def write_weights() -> None:
            with self._report_failure(f"The {kind} weights"):
                (self._run.save_best_weights if kind == "best" else self._run.save_guide_weights)(
                    step, stored
                )

        self._submit_write(write_weights)

    def close(self) -> None:
        with self._executor:
            self._submit_write(self._flush_logs)
            self._collect_results(wait=True)

    def _flush_logs(self) -> None:
        with self._report_failure("The log"):
            if self._previous_lines is None:  # Steps past the checkpoint are logged again.
                rows = [row for row in self._run.read_metrics() if row["step"] <= self._first_step]
                self._previous_lines = list(map(json.dumps, rows))
            write_atomically(
                self._run.metrics, "\n".join([*self._previous_lines, *self._lines, ""])
            )
        with self._report_failure("TensorBoard's log"):
            self._events.flush(self._run.tensorboard)
        self._flush_time = time.monotonic()

    @contextlib.contextmanager
    def _report_failure(self, description: str) -> Iterator[None]:
        try:
            yield
        except LeaseLostError:
            raise
        except Exception as error:
            if description not in self._reported_failures:
                log_message(
                    f"{description} could not be written, but training continues: {error!s:.300}"
                )
            self._reported_failures.add(description)

    def _submit_write(self, write: Callable[[], None]) -> None:
        if self._is_active:
            self._pending.append(self._executor.submit(write))
            self._collect_results(wait=False)

    def _collect_results(self, wait: bool) -> None:
        """Re-raises the errors of completed writes on the training thread."""
        while self._pending and (wait or self._pending[0].done()):
            self._pending.popleft().result()
