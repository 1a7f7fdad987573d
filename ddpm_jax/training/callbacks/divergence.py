"""Detects a diverged run from its losses."""

import collections
from dataclasses import dataclass

import numpy as np

from ddpm_jax.errors import UserError
from ddpm_jax.training.callbacks.base import Callback
from ddpm_jax.training.step import StepMetrics

MAX_UNSTABLE_STEPS, MAX_FINAL_UNSTABLE_STEPS = 20, 5
LOSS_EXPLOSION_FACTOR = 20
LOSS_WINDOW_SIZE, MIN_LOSS_WINDOW_SIZE = 50, 20


class DivergenceError(UserError):
    pass


@dataclass
class LossWindow:
    """The run's initial loss and its most recent stable losses. Stored in checkpoints."""

    initial: float | None
    recent: collections.deque[float]

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "LossWindow":
        recent = collections.deque(map(float, arrays.get("recent", ())), LOSS_WINDOW_SIZE)
        return cls(float(arrays["first"]) if recent else None, recent)

    def to_arrays(self) -> dict[str, np.ndarray]:
        if not self.recent:
            return {}
        return {"first": np.array(self.initial), "recent": np.array(self.recent)}

    def is_loss_explosion(self, loss: float) -> bool:
        """Returns whether `loss` exceeds 20 × max(|initial|, 1). An untrained model's is near 1."""
        return self.initial is not None and loss > LOSS_EXPLOSION_FACTOR * max(abs(self.initial), 1)

    def is_loss_spike(self, loss: float) -> bool:
        """Returns whether `loss` exceeds the mean by max(3·std, |mean|/2, (initial − mean)/3)."""
        if self.initial is None or len(self.recent) < MIN_LOSS_WINDOW_SIZE:
            return False
        mean, std = float(np.mean(self.recent)), float(np.std(self.recent))
        return loss > mean + max(3 * std, abs(mean) / 2, (self.initial - mean) / 3)

    def add_loss(self, loss: float) -> None:
        self.initial = loss if self.initial is None else self.initial
        self.recent.append(loss)


class DivergenceDetector(Callback):
    """Raises `DivergenceError` after `MAX_UNSTABLE_STEPS` consecutive unstable steps."""

    def __init__(self, window: LossWindow) -> None:
        self._window = window
        # Consecutive steps with an exploded or non-finite loss, and those including loss spikes.
        self._exploded_step_count = self._unstable_step_count = 0

    @property
    def is_stable(self) -> bool:
        """Whether the weights may be saved. A single loss spike is only a hard batch."""
        return self._exploded_step_count == 0 and self._unstable_step_count <= 1

    def on_step_metrics(self, step: int, metrics: StepMetrics) -> None:
        loss, window = float(metrics.loss), self._window
        is_exploded = not np.isfinite(loss + metrics.grad_norm) or window.is_loss_explosion(loss)
        is_unstable = is_exploded or window.is_loss_spike(loss)
        self._exploded_step_count = self._exploded_step_count + 1 if is_exploded else 0
        self._unstable_step_count = self._unstable_step_count + 1 if is_unstable else 0
        if not is_unstable:
            window.add_loss(loss)
        if self._unstable_step_count >= MAX_UNSTABLE_STEPS:
            raise self._create_error()

    def on_train_end(self, step: int) -> None:
        # The final checkpoint cannot be postponed, so this is more lenient than `is_stable`.
        if self._exploded_step_count > 1 or self._unstable_step_count >= MAX_FINAL_UNSTABLE_STEPS:
            raise self._create_error()

    def _create_error(self) -> DivergenceError:
        mean = f" of {np.mean(self._window.recent):.3g}" if self._window.recent else ""
        return DivergenceError(
            f"Training has diverged: the loss of {self._unstable_step_count} consecutive steps was "
            f"non-finite or far above its recent mean{mean}. Earlier checkpoints are kept.\n"
            "Resume with a lower --train.lr and --allow-changes. If it diverges again "
            "immediately, first delete the newest checkpoint."
        )
