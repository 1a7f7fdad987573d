"""L_simple at fixed t and noise, on both validation and training examples."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.config.schema import TrainConfig
from ddpm_jax.data.batching import Batch, get_batch_indices, read_batch
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.losses import sample_noisy_examples
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.diffusion.rng import make_example_keys
from ddpm_jax.errors import require
from ddpm_jax.runtime import devices, distributed
from ddpm_jax.runtime.programs import jit_with_options
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.training.callbacks.base import Callback, get_next_multiple, overrides_hook
from ddpm_jax.training.callbacks.metric_logging import MetricLogger
from ddpm_jax.training.inference import call_denoiser
from ddpm_jax.training.step import StepMetrics, check_metric_names

if TYPE_CHECKING:
    from ddpm_jax.training.setup.session import TrainingSession

MIN_VALIDATION_INTERVAL, MAX_VALIDATION_COUNT = 140, 50
VALIDATION_BATCH_COUNT = 4
"""Per split. Both splits together cost less than three training steps."""
OVERFIT_RATIO_THRESHOLD = 1.15
"""The growth of validation_loss / training_loss over its minimum that triggers a warning."""


class ValidationRunner(Callback):
    """Logs the validator's losses and the results of the custom callbacks' `on_validation`.

    It also saves the EMA with the lowest validation loss.
    """

    def __init__(
        self,
        session: "TrainingSession",
        writer: AsyncRunWriter,
        validator: "Validator | None",
        logger: MetricLogger,
    ) -> None:
        self._session, self._writer, self._logger = session, writer, logger
        self._validator = validator
        self._callbacks = [c for c in session.callbacks if overrides_hook(c, "on_validation")]
        is_enabled = validator or self._callbacks
        self._interval = choose_validation_interval(session.config.train) if is_enabled else 0

    def get_next_trigger(self, step: int) -> int | None:
        return get_next_multiple(step, self._interval)

    def on_steps_end(self, steps: range, metrics: StepMetrics) -> None:
        session, step = self._session, steps[-1]
        if not self._interval or (step % self._interval and step != session.config.train.steps):
            return
        scores: dict[str, float] = {}
        if self._validator:
            scores = self._validator.compute_losses(session.model)
            if self._validator.is_best(scores):
                self._writer.save_weights(step, session.state.ema, "best")
        for callback in self._callbacks:
            result = callback.on_validation(step, session.copy_model())
            source = f"{type(callback).__name__}.on_validation"
            scores |= _convert_scores(result, source, used_names=[*metrics.extra, *scores])
        self._logger.add_validation_metrics(step, scores)


def choose_validation_interval(settings: TrainConfig) -> int:
    """Returns `validate_every`, or by default a multiple of `log_every` that suits `steps`."""
    interval = max(settings.steps / MAX_VALIDATION_COUNT, MIN_VALIDATION_INTERVAL)
    row_count = math.ceil(min(interval, settings.steps / 2) / settings.log_every)
    return settings.validate_every or row_count * settings.log_every


def _convert_scores(result: Any, source: str, used_names: list[str]) -> dict[str, float]:
    if result is None:
        return {}
    require(
        isinstance(result, Mapping),
        f"{source} must return a dict of scalars or None, got {type(result).__name__}.",
    )
    check_metric_names(result, source, used_names)
    for name, value in result.items():
        require(
            np.ndim(value) == 0 and hasattr(value, "__float__"),
            f"{source} must return scalars, but {name!r} is {value!r:.60}.",
        )
    return {name: float(value) for name, value in result.items()}


class Validator:
    """Computes `validation_loss` and `training_loss` on fixed batches, and tracks their minima."""

    warns_of_overfitting = True

    def __init__(
        self,
        training: Dataset,
        validation: Dataset,
        settings: TrainConfig,
        previous_rows: Sequence[dict[str, Any]],
    ) -> None:
        size, count = settings.microbatch_size, VALIDATION_BATCH_COUNT * settings.accumulate
        self._batches = {
            name: [read_batch(data, get_batch_indices(len(data), size, 0, i)) for i in range(count)]
            for name, data in (("validation_loss", validation), ("training_loss", training))
        }
        self._indices = np.arange(count * size, dtype=np.int32).reshape(count, size)
        self._min_loss = self._min_ratio = math.inf
        self._should_warn = distributed.is_main_process() and self.warns_of_overfitting
        for row in previous_rows:
            if row.get("validation_loss") and row.get("training_loss"):
                self.is_best(row)

    def compute_losses(self, model: Model) -> dict[str, float]:
        """Returns both losses by name. All processes must call it."""
        return {name: float(f"{score:.6g}") for name, score in self._score_splits(model).items()}

    def is_best(self, losses: dict[str, float]) -> bool:
        """Records `losses`, and returns whether the validation loss is the lowest so far.

        It warns once of overfitting. The splits differ by chance, so only a growing ratio counts.
        """
        loss = losses["validation_loss"]
        ratio = loss / max(losses["training_loss"], 1e-30)
        is_best = loss < self._min_loss
        self._min_loss, self._min_ratio = min(self._min_loss, loss), min(self._min_ratio, ratio)
        if ratio > OVERFIT_RATIO_THRESHOLD * self._min_ratio and self._should_warn:
            log_message(
                f"validation_loss has grown to {ratio:.2f}× training_loss, so the model may be "
                "overfitting and copying its data. Check with `ddpm-jax evaluate`; try --step best."
            )
            self._should_warn = False
        return is_best

    def _score_splits(self, model: Model) -> dict[str, float]:
        model = devices.replicate_arrays(model.bare)

        def compute_loss(batch: Batch, indices: np.ndarray) -> Array:
            t = ((indices + 0.5) / self._indices.size * model.schedule.T).astype(np.int32)
            batch, *arguments = devices.shard_batch((batch, t, indices))
            x_t, noise, missing = jit_with_options(_add_noise)(
                model.replace(params=None), batch.images, *arguments
            )
            bound_model = model.replace(conditioning=batch.conditioning).bind(missing=missing)
            prediction = call_denoiser(bound_model.predict, x_t, t)
            loss = _compute_mean_squared_error(prediction.epsilon, noise, missing)
            return jnp.asarray(devices.wait_on_cpu(loss))

        return {
            name: float(np.mean(jax.device_get(list(map(compute_loss, batches, self._indices)))))
            for name, batches in self._batches.items()
        }


def _add_noise(
    model: Model, images: Array, t: Array, indices: Array
) -> tuple[Array, Array, Array | None]:
    """Returns x_t, its noise, and the mask of missing values or None."""
    noise_keys = make_example_keys(jax.random.key(0), indices)
    model, x_0 = model.bind_missing(as_float(images))
    examples = sample_noisy_examples(model.schedule, x_0, t, noise_keys)
    return examples.x_t, examples.noise, model.conditioning.get("missing")


@jax.jit
def _compute_mean_squared_error(a: Array, b: Array, is_missing: Array | None) -> Array:
    if is_missing is None:
        return jnp.mean((a - b) ** 2)
    return jnp.where(is_missing, 0, (a - b) ** 2).sum() / jnp.maximum((~is_missing).sum(), 1)
