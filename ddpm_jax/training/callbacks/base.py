"""The interface of all side effects of the training loop, built-in or custom."""

from collections.abc import Mapping
from typing import Any

from ddpm_jax.diffusion.model import Model
from ddpm_jax.training.step import StepMetrics


class Callback:
    """Hooks into `train`. Override any of the methods, and pass the same list on every process.

    Most callbacks need only `on_log`, `on_validation` and `should_stop`.
    """

    def on_log(self, step: int, metrics: dict[str, Any]) -> None:
        """Receives each row of `metrics.jsonl`, on process 0.

        Args:
            step: The step of the row. Training may be up to two dispatches further.
            metrics: The row, including "step". A non-finite value is None.
        """

    def on_validation(self, step: int, model: Model) -> Mapping[str, Any] | None:
        """Runs at each validation interval and after the last step, on every process.

        Args:
            step: The number of completed steps.
            model: A copy of the EMA model, which stays valid after the call.

        Returns:
            Scalars to add to the row of `step`, or None.
        """
        return None

    def should_stop(self, step: int) -> bool:
        """Runs on every process after each logged row, and after that row's `on_log`.

        Args:
            step: The number of completed steps.

        Returns:
            True, on any process, to save a checkpoint and return the model from `train`.
        """
        return False

    def get_next_trigger(self, step: int) -> int | None:
        """Returns the next step after `step` at which a multi-step dispatch must end, if any."""
        return None

    def on_steps_begin(self, step: int) -> None:
        """Runs before each dispatch, when `step` steps are complete."""

    def on_steps_end(self, steps: range, metrics: StepMetrics) -> None:
        """Runs after each dispatch. Reading `metrics` blocks until the devices finish `steps`."""

    def on_step_metrics(self, step: int, metrics: StepMetrics) -> None:
        """Receives the metrics of each step once they are in host memory."""

    def on_data_error(self, step: int) -> None:
        """Runs when a batch cannot be read, before the error propagates."""

    def on_train_end(self, step: int) -> None:
        """Runs on every process after the last step, or after a signal or `should_stop`.

        Args:
            step: The number of completed steps.
        """


def overrides_hook(callback: Callback, name: str) -> bool:
    """Returns whether `callback` replaces the default method `name`."""
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)


def get_next_multiple(step: int, *intervals: int) -> int | None:
    """Returns the first step after `step` that is a multiple of a nonzero interval, if any."""
    return min(((step // n + 1) * n for n in intervals if n), default=None)
