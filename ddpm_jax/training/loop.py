"""The training loop: it reads batches, takes steps and stops. All else is a callback."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import optax

from ddpm_jax.config.schema import Config
from ddpm_jax.data.batching import iterate_device_batches
from ddpm_jax.data.sources import log_unread_inputs
from ddpm_jax.diffusion.losses import Loss
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import UserError
from ddpm_jax.runtime import devices, distributed
from ddpm_jax.runtime.paths import PathLike
from ddpm_jax.runtime.progress import create_progress_bar, log_message
from ddpm_jax.runtime.signals import handle_stop_signals
from ddpm_jax.storage.async_writer import AsyncRunWriter
from ddpm_jax.storage.model_io import attach_guide_params
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.callbacks.base import Callback
from ddpm_jax.training.callbacks.defaults import create_callbacks
from ddpm_jax.training.setup.builders import ComponentOverrides, build_lr_schedule
from ddpm_jax.training.setup.session import TrainingSession, open_run
from ddpm_jax.training.setup.summary import format_summary
from ddpm_jax.training.step_rng import derive_run_key


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint was saved."""


def train(
    config: Config,
    workdir: PathLike,
    *,
    model: Model | None = None,
    data: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    callbacks: Sequence[Callback] = (),
    allow_changes: bool = False,
    overwrite: bool = False,
) -> Model:
    """Trains a model in `workdir`, or resumes the run that is stored there.

    `model`, `data`, `optimizer` and `loss` each override all config settings for that component.
    A run stores no code, so pass them again to resume it.

    Args:
        config: The settings, from `load_config`.
        workdir: The run directory, local or `gs://`.
        model: A custom network with its initial parameters and its noise schedule.
        data: An array of shape `[count, *shape]`, or a `Dataset`.
        optimizer: An optax transformation, including its learning rate and gradient clipping.
        loss: `loss(model, examples)`. Returns losses of shape `[batch]`, or
            `(losses, {name: values})` to also log the mean of each `values` of shape `[batch]`.
        callbacks: `Callback` instances, the same on every process. They run in order.
        allow_changes: Resume even if the data, the seed or the optimizer settings have changed.
        overwrite: Start a new run. The old one is deleted once the new one has a checkpoint.

    Returns:
        The EMA model after the last step, or after the step at which a callback stopped the run.
    """
    overrides = ComponentOverrides(model, data, optimizer, loss, callbacks=callbacks)
    run, start_time = RunDirectory(workdir), time.monotonic()
    with open_run(config, run, overrides, allow_changes, overwrite, start_time) as session:
        return run_session(session)


def run_session(session: TrainingSession) -> Model:
    """Takes the session's remaining steps, and returns the EMA model."""
    if distributed.is_main_process():
        log_message(format_summary(session))
        log_unread_inputs(session.source_dataset)
    if session.step < session.config.train.steps:
        _run_steps(session)
    return _finalize_model(session, session.replaced_run or session.run)


def _run_steps(session: TrainingSession) -> None:
    config, start, is_main = session.config, session.step, distributed.is_main_process()
    key, lr_schedule = derive_run_key(config.seed, "steps"), build_lr_schedule(config.train)
    sharding = devices.get_batch_sharding(devices.create_mesh())
    batches = iterate_device_batches(
        session.dataset, config.train.batch_size, config.seed, start, sharding
    )
    with (
        handle_stop_signals() as is_signaled,
        contextlib.closing(batches),
        contextlib.closing(
            AsyncRunWriter(session.run, session.replaced_run, start, is_main)
        ) as writer,
        create_progress_bar("Training", config.train.steps, "step", start, show=is_main) as bar,
    ):
        callbacks, should_stop = create_callbacks(session, writer, bar)

        def call_hook(name: str, *arguments: Any) -> None:
            for callback in callbacks:
                getattr(callback, name)(*arguments)

        while True:
            call_hook("on_steps_begin", session.step)
            steps = _plan_dispatch(session, callbacks)
            try:
                step_batches = [next(batches) for _ in steps]
            except (UserError, OSError):
                call_hook("on_data_error", session.step)
                raise
            session.state, metrics = session.runner(session.state, key, step_batches, lr_schedule)
            session.step, signals = steps[-1], [is_signaled(step) for step in steps]
            call_hook("on_steps_end", steps, metrics)
            if session.config is not config:
                config, lr_schedule = session.config, build_lr_schedule(session.config.train)
            if any(signals) or session.step == config.train.steps or should_stop(steps):
                break

        call_hook("on_train_end", session.step)
        if any(signals) and session.step < config.train.steps:
            raise TrainingInterrupted(f"Saved step {session.step}. The same command resumes.")


def _plan_dispatch(session: TrainingSession, callbacks: Sequence[Callback]) -> range:
    """Returns the next steps: at most `steps_per_call`, and none past a callback's trigger."""
    step = session.step
    triggers = filter(None, (callback.get_next_trigger(step) for callback in callbacks))
    last_step = min(step + session.runner.steps_per_call, session.config.train.steps, *triggers)
    return range(step + 1, max(last_step, step + 1) + 1)


def _finalize_model(session: TrainingSession, run: RunDirectory) -> Model:
    """Returns the EMA model as `load` would."""
    model: Model = devices.replicate_arrays(session.state.ema_model)
    distributed.all_gather_int(0)  # A barrier: process 0 has finished writing.
    with distributed.propagate_errors():
        model = model.replace(defaults=run.read_spec().defaults)
        model = attach_guide_params(model, run, session.step)
    return model
