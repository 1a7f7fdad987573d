"""Prepares a new or resumed run. Nothing is written until every check has passed."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ddpm_jax.config.loading import reset_settings
from ddpm_jax.config.schema import Config
from ddpm_jax.data.batching import read_batch
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.source_uri import get_source_path
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import require
from ddpm_jax.runtime import devices, distributed
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import is_within
from ddpm_jax.runtime.programs import compile_in_background
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.storage.checkpoints import Parts
from ddpm_jax.storage.dataset_lookup import read_stored_config
from ddpm_jax.storage.migrations import may_lack_final_milestone
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.storage.run_directory import Record, RunDirectory
from ddpm_jax.storage.run_replacement import (
    begin_replacement,
    commit_or_discard_replacement,
    resolve_run_directory,
)
from ddpm_jax.training.callbacks.base import Callback
from ddpm_jax.training.callbacks.divergence import LossWindow
from ddpm_jax.training.inference import precompile_network
from ddpm_jax.training.method import TrainingMethod
from ddpm_jax.training.serialization import restore_state
from ddpm_jax.training.setup import auto_defaults, run_metadata
from ddpm_jax.training.setup.builders import ComponentOverrides, build_lr_schedule
from ddpm_jax.training.setup.default_sampler import choose_default_sampler
from ddpm_jax.training.setup.resolve import (
    ResolvedRun,
    encode_run_data,
    resolve_new_run,
    resolve_resumed_run,
)
from ddpm_jax.training.sharding import StepRunner, choose_steps_per_call, jit_initializer
from ddpm_jax.training.step import TrainState
from ddpm_jax.training.step_rng import derive_run_key
from ddpm_jax.training.time_budget import TimeBudget, estimate_closing_seconds, measure_step_seconds


@dataclass
class TrainingSession:
    """A run that is ready to take steps."""

    config: Config
    dataset: Dataset
    validation: Dataset | None
    """Both are what the train step reads: latents, if the model has a codec."""
    source_dataset: Dataset
    source_validation: Dataset | None
    """The same splits before encoding."""
    validation_count: int
    """The number of examples held out of the training split."""
    validation_start: int
    """Validation losses up to this step were measured on a different validation set."""
    defaults: SamplerDefaults | None
    runner: StepRunner
    budget: TimeBudget | None
    make_record: Callable[[Config], Record]
    estimated_seconds: float | None
    """The expected duration of the remaining steps, if the step was timed."""
    state: TrainState
    step: int
    loss_window: LossWindow
    run: RunDirectory
    """The output directory. With a `replaced_run`, it is a temporary one until a checkpoint."""
    replaced_run: RunDirectory | None
    callbacks: Sequence[Callback]
    """The user's callbacks."""
    method: TrainingMethod

    @property
    def model(self) -> Model:
        """The EMA model with its sampler defaults. The next step invalidates its arrays."""
        return self.state.ema_model.replace(defaults=self.defaults)

    def copy_model(self) -> Model:
        """Returns `model`, replicated on all devices, in arrays that no step donates."""
        params = devices.replicate_arrays(jax.tree.map(jnp.copy, self.state.ema))
        return self.model.replace(params=params)


@contextlib.contextmanager
def open_run(
    config: Config,
    run: RunDirectory,
    overrides: ComponentOverrides,
    allow_changes: bool,
    overwrite: bool,
    start_time: float,
) -> Iterator[TrainingSession]:
    """Yields the session, under the run's lock. `train.minutes` counts from `start_time`."""
    config = reset_settings(config, overrides.settings)
    with contextlib.ExitStack() as stack:
        with distributed.propagate_errors():
            stored_record, changes = _read_resumable_record(config, run, overwrite), set()
            if stored_record:
                resolved = resolve_resumed_run(config, overrides, run, stored_record)
                new_record = run_metadata.build_run_record(
                    resolved.config, overrides, resolved.dataset_table, run
                )
                changes = run_metadata.validate_resume(
                    run, stored_record, new_record, allow_changes
                )
            else:
                resolved = resolve_new_run(config, overrides)
            if distributed.is_main_process():
                stack.enter_context(run.acquire_lock())
                is_unchanged = stored_record == _read_resumable_record(config, run, overwrite)
                require(
                    is_unchanged, f"Another process changed {run.path} during start-up. Try again."
                )
                if not overwrite:  # Needs the lock: a live run's milestone precedes its checkpoint.
                    resolve_run_directory(run.path).require_resumable_run()
                commit_or_discard_replacement(run)
        distributed.require_shared_directory(run.path)
        encoding_start = time.monotonic()
        with distributed.propagate_errors():
            resolved = encode_run_data(resolved, overrides)
        if resolved.model.codec:  # `train.minutes` excludes the one-time encoding.
            start_time += time.monotonic() - encoding_start
        yield _create_session(resolved, overrides, run, stored_record, changes, start_time)


def _create_session(
    resolved: ResolvedRun,
    overrides: ComponentOverrides,
    run: RunDirectory,
    stored_record: Record | None,
    changes: set[str],
    start_time: float,
) -> TrainingSession:
    config, metadata = resolved.config, resolved.dataset_table
    with distributed.propagate_errors():
        defaults = resolved.defaults
        if config.train.choose_sampler and not defaults:
            defaults = choose_default_sampler(resolved.model, resolved.dataset)
        items = run.read_checkpoint() if stored_record else {}
        restored = restore_state(items, resolved.shapes, run.path) if stored_record else None
    if restored:  # The step donates its state, so the caller's frozen parameters are copied.
        frozen_params = jax.tree.map(devices.to_host, overrides.method.frozen_params)
        objective = restored.objective._replace(frozen_params=frozen_params)
        restored = restored._replace(objective=objective)
    step = 0 if restored is None else int(restored.step)
    distributed.require_equal_across_processes(
        step=step, data=int(compute_fingerprint([metadata["fingerprint"]])[:7], 16)
    )

    validation_start = run_metadata.get_validation_start(stored_record, metadata, changes, step)
    metadata = metadata | {"validation_start": validation_start}

    stored_config = read_stored_config(run, stored_record) if stored_record else None
    needs_timing = auto_defaults.needs_timing(config, stored_config)
    if restored is None or needs_timing:
        create_state = _create_initializer(resolved, overrides)
    runner = _create_runner(resolved, overrides)
    if needs_timing or step < config.train.steps:
        _precompile_programs(resolved, runner)
    make_record = partial(
        run_metadata.build_run_record, overrides=overrides, dataset_table=metadata, run=run
    )

    resolve_schedule = partial(auto_defaults.resolve_schedule, config, overrides, stored_config)
    budget, seconds = None, None
    if needs_timing:
        if distributed.is_main_process():
            log_message("Compiling and timing the train step.")
        key = derive_run_key(config.seed, "steps")
        step_seconds = measure_step_seconds(runner, create_state(), key, resolved.dataset, config)
        if config.train.minutes:
            budget = TimeBudget(config.train, start_time, step, step_seconds, resolve_schedule)
    config = budget.config if budget else resolve_schedule()
    if needs_timing:
        seconds = (config.train.steps - step) * step_seconds
        seconds += estimate_closing_seconds(config.train, step_seconds)

    replaced_run = run if stored_record is None and run.contains_weights() else None
    with distributed.propagate_errors():
        if distributed.is_main_process() and step < config.train.steps:
            run = begin_replacement(run) if replaced_run else run
            _prepare_run_directory(run, step, items)
            run.delete_best_until(validation_start)
            spec = ModelSpec.from_model(resolved.model.replace(defaults=defaults))
            run.write_metadata(spec, make_record(config))

    # New data or a new loss changes the loss level. A new learning rate is checked against the old.
    is_comparable = all(name.startswith(("train.", "seed")) for name in changes)
    return TrainingSession(
        config=config,
        dataset=resolved.dataset,
        validation=resolved.validation,
        source_dataset=resolved.source_dataset,
        source_validation=resolved.source_validation,
        validation_count=metadata["set_aside"],
        validation_start=validation_start,
        defaults=defaults,
        runner=runner,
        budget=budget,
        make_record=make_record,
        estimated_seconds=seconds,
        state=create_state()
        if restored is None
        else devices.put_on_devices(restored, resolved.shardings),
        step=step,
        loss_window=LossWindow.from_arrays(items.get("losses", {}) if is_comparable else {}),
        run=run,
        replaced_run=replaced_run,
        callbacks=overrides.callbacks,
        method=overrides.method,
    )


def _create_initializer(
    resolved: ResolvedRun, overrides: ComponentOverrides
) -> Callable[[], TrainState]:
    """Returns a function that creates the initial state, and starts compiling it."""
    create_state = jit_initializer(resolved.recipe, resolved.shardings, resolved.optimizer_factory)
    arguments = (
        resolved.model,
        derive_run_key(resolved.config.seed, "weights"),
        overrides.method.frozen_params,
    )
    arguments = devices.replicate_arrays(arguments)
    compile_in_background(create_state.lower(*arguments))
    return partial(create_state, *arguments)


def _create_runner(resolved: ResolvedRun, overrides: ComponentOverrides) -> StepRunner:
    train, model = resolved.config.train, resolved.shapes.model
    per_call = train.steps_per_call or choose_steps_per_call(model, train.batch_size)
    # Only one call of the built-in image network is known to repeat no autodiff convolution.
    inline_calls = bool(overrides.model or overrides.loss) or not is_image_shape(model.shape)
    return StepRunner(
        resolved.recipe, resolved.shardings, resolved.optimizer_factory, per_call, inline_calls
    )


def _precompile_programs(resolved: ResolvedRun, runner: StepRunner) -> None:
    """Starts compiling. The step is last, so that the others compile while it is being traced."""
    train, example = resolved.config.train, read_batch(resolved.dataset, np.arange(1))
    if resolved.validation or train.sample_every:
        precompile_network(resolved.shapes.model, example, train.microbatch_size)
    state = devices.get_abstract_arrays(resolved.shapes, resolved.shardings)
    batch = devices.get_abstract_batch(example, train.batch_size, devices.create_mesh())
    key = derive_run_key(resolved.config.seed, "steps")
    compile_in_background(runner.lower(state, key, batch, build_lr_schedule(train)))


def _prepare_run_directory(run: RunDirectory, step: int, restored: Parts) -> None:
    if not restored:
        run.delete_contents()
    elif (
        may_lack_final_milestone(run.read_format_version())
        and step not in run.list_milestone_steps()
    ):
        run.save_milestone(step, restored)
    run.delete_weights_after(step)


def _read_resumable_record(
    config: Config, directory: RunDirectory, overwrite: bool
) -> Record | None:
    directory.require_run_or_empty()
    run = resolve_run_directory(directory.path)
    stored_record = run.read_record()
    if overwrite:
        inputs = (config.train.init_from, *map(get_source_path, config.data.sources))
        for name in filter(None, inputs):
            require(
                not is_within(name, directory.path),
                f"--overwrite would delete {name}, an input of this run. Use another --workdir.",
            )
        return None
    require(
        stored_record != {},
        f"{run.path} contains a saved model. To fine-tune it, use --train.init-from.",
    )
    return stored_record if run.has_checkpoint() else None
