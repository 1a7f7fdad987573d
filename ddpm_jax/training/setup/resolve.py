"""Builds the dataset, model and recipe of a run, and does the I/O that `resolve_config` needs."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpm_jax.config.loading import override_config
from ddpm_jax.config.schema import Config
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.model_inputs import adapt_dataset_to_model, open_data_argument
from ddpm_jax.data.sources import find_median_short_side, open_dataset
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.validation_split import split_train_validation
from ddpm_jax.diffusion.class_codec import ClassCodec
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network
from ddpm_jax.errors import UserError
from ddpm_jax.runtime import devices
from ddpm_jax.storage.dataset_lookup import (
    find_training_data,
    get_stored_spec,
    list_dataset_locations,
    read_stored_config,
    reopen_data,
)
from ddpm_jax.storage.model_io import load
from ddpm_jax.storage.run_directory import Record, RunDirectory
from ddpm_jax.storage.run_replacement import resolve_run_directory
from ddpm_jax.training.optim.optimizers import OptimizerFactory
from ddpm_jax.training.setup import builders, codec_selection, compatibility, run_metadata
from ddpm_jax.training.setup.auto_defaults import (
    DatasetSize,
    Hardware,
    RunContext,
    needs_source_image_size,
    resolve_config,
)
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.fine_tuning import copy_parent_params
from ddpm_jax.training.setup.latent_dataset import (
    compute_latent_statistics,
    encode_class_maps,
    encode_dataset,
    normalize_latents,
)
from ddpm_jax.training.setup.network_checks import require_independent_examples
from ddpm_jax.training.setup.unused_settings import reject_unused_data_settings
from ddpm_jax.training.sharding import infer_state_shapes, infer_state_shardings
from ddpm_jax.training.step import Recipe, TrainState


class ResolvedRun(NamedTuple):
    config: Config
    """The result of `resolve_config`. `resolve_schedule` has not been applied yet."""
    dataset: Dataset
    validation: Dataset | None
    dataset_table: dict[str, Any]
    """The `[dataset]` table of the run's config.toml."""
    model: Model
    """A new built-in network has no parameters yet."""
    defaults: SamplerDefaults | None
    """The default sampler of a custom model."""
    recipe: Recipe
    optimizer_factory: OptimizerFactory | None
    """Builds the config's optimizer for a learning rate schedule. None for a custom one."""
    shapes: TrainState
    shardings: TrainState
    source_dataset: Dataset
    source_validation: Dataset | None
    """`dataset` and `validation` as they were before `encode_run_data`."""


class ProvisionalRun(NamedTuple):
    requested: Config
    """The user's config, with the resolved source of the autoencoder."""
    config: Config
    context: RunContext
    codec: Codec | None


def resolve_new_run(requested: Config, overrides: ComponentOverrides) -> ResolvedRun:
    """Resolves a run that starts at step 0."""
    if overrides.model and requested.train.init_from:
        initial = load(requested.train.init_from, like=overrides.model)
        overrides = replace(
            overrides, model=initial.bare.replace(defaults=overrides.model.defaults)
        )
    requested, config, context, codec = resolve_provisional_run(requested, overrides)
    spec = overrides.method.data_spec
    if overrides.data is None:
        dataset = open_dataset(config.data, spec)
    else:
        dataset = open_data_argument(overrides.data, overrides.model, spec)
    parent = context.parent
    codec = codec or codec_selection.select_class_codec(dataset, overrides.model or parent)
    config = resolve_config_for_dataset(requested, context, dataset, codec)
    reject_unused_data_settings(config, dataset)
    if overrides.model:
        model = compatibility.adapt_model_to_dataset(overrides.model, dataset)
    else:
        inherited = parent.classes if parent and dataset.classes else ()
        added = tuple(name for name in dataset.classes if name not in inherited)
        model = compatibility.build_model_for_dataset(config, dataset, inherited + added, codec)
        compatibility.require_several_classes(model)
        model = copy_parent_params(parent, model) if parent else model
    resolved = _build_resolved_run(config, overrides, model, dataset, allow_unknown_classes=False)
    if overrides.model:
        indices = np.arange(4) % len(resolved.dataset)
        require_independent_examples(model, resolved.dataset.conditioning(indices))
    return resolved


def resolve_resumed_run(
    requested: Config, overrides: ComponentOverrides, run: RunDirectory, record: Record
) -> ResolvedRun:
    """Resolves a run that resumes from `run`, whose config.toml is `record`."""
    run_metadata.require_custom_components(run, record, overrides)
    stored_run = resolve_run_directory(run.path)
    spec = stored_run.read_spec()
    codec = None if overrides.model else codec_selection.select_resumed_codec(requested, stored_run)
    requested = codec_selection.record_codec(requested, codec)
    stored_config = read_stored_config(run, record)
    context = RunContext(detect_hardware(), overrides, stored_config)
    config = resolve_config(requested, context)
    if config.train.init_from and not overrides.model:
        # The run's network has its parent's architecture, so the parent is not loaded.
        parent = spec.create_model_without_codec("auto").replace(codec=codec)
        config = resolve_config(requested, replace(context, parent=parent))
    config = codec_selection.record_codec(config, codec)
    codec_selection.check_codec_settings(config, codec)
    builders.check_config_without_data(config, overrides)
    data_spec = get_stored_spec(stored_run, record)
    if overrides.data is None:
        config, dataset = _open_resumed_data(config, run, record, data_spec)
    else:
        open_data = partial(open_data_argument, overrides.data, overrides.model)
        dataset = reopen_data(open_data, data_spec, record)
    reject_unused_data_settings(config, dataset)
    if overrides.model:
        model = compatibility.adapt_model_to_dataset(overrides.model, dataset)
        model = spec.apply_stored_fields(
            model, f"model= differs from the model stored in {run.path}", stored_run.path
        )
    else:
        classes = spec.classes or dataset.classes
        model = compatibility.build_model_for_dataset(config, dataset, classes, codec)
        if spec.units and not spec.units.pixels and model.clip is None:
            model = model.replace(units=spec.units)
        if spec.condition and model.condition:
            model = model.replace(condition=spec.condition)
    return _build_resolved_run(config, overrides, model, dataset, allow_unknown_classes=True)


def encode_run_data(resolved: ResolvedRun, overrides: ComponentOverrides) -> ResolvedRun:
    """Replaces a latent diffusion run's data by its latents. A new autoencoder gets statistics."""
    model, codec = resolved.model, resolved.model.codec
    if codec is None:
        return resolved
    if isinstance(codec, ClassCodec):
        return resolved._replace(
            dataset=encode_class_maps(resolved.dataset, codec),
            validation=resolved.validation and encode_class_maps(resolved.validation, codec),
        )
    # An imported model may have been trained on unnormalized latents.
    is_untrained = not (overrides.model or resolved.config.train.init_from)
    dataset = encode_dataset(resolved.dataset, codec)
    if isinstance(codec, LatentCodec) and not codec.is_normalized and is_untrained:
        codec = codec.with_normalization(*compute_latent_statistics(dataset))
        model, dataset = model.replace(codec=codec), normalize_latents(dataset, codec)
    validation = resolved.validation and replace(resolved.validation, flip=False)
    recipe = replace(resolved.recipe, flip=False)  # `dataset` has the mirror images.
    shapes = infer_state_shapes(recipe, model, overrides.method.frozen_params)
    return resolved._replace(
        dataset=dataset,
        validation=validation and encode_dataset(validation, codec),
        model=model,
        recipe=recipe,
        shapes=shapes,
        shardings=infer_state_shardings(shapes, devices.create_mesh()),
    )


def detect_hardware() -> Hardware:
    return Hardware(jax.default_backend() == "cpu", jax.device_count(), devices.get_memory_bytes())


def resolve_provisional_run(requested: Config, overrides: ComponentOverrides) -> ProvisionalRun:
    """Returns a new run's provisional config, validated before the slow decoding of its data."""
    parent, codec = None, overrides.model.codec if overrides.model else None
    if not overrides.model:
        parent = load(requested.train.init_from) if requested.train.init_from else None
        codec = codec_selection.select_new_codec(requested, parent)
        requested = codec_selection.record_codec(requested, codec)
    image_size = (
        find_median_short_side(requested.data) if needs_source_image_size(requested) else None
    )
    context = RunContext(detect_hardware(), overrides, parent=parent, source_image_size=image_size)
    config = resolve_config(requested, context)
    builders.check_config_without_data(config, overrides)
    codec_selection.check_codec_settings(config, codec)
    return ProvisionalRun(requested, config, context, codec)


def resolve_config_for_dataset(
    requested: Config, context: RunContext, dataset: Dataset, codec: Codec | None
) -> Config:
    shape = codec.get_encoded_shape(dataset.shape) if codec else dataset.shape
    size = DatasetSize(len(dataset), shape)
    return resolve_config(requested, replace(context, dataset_size=size))


def _build_resolved_run(
    config: Config,
    overrides: ComponentOverrides,
    model: Model,
    dataset: Dataset,
    allow_unknown_classes: bool,
) -> ResolvedRun:
    training, validation = split_train_validation(dataset, config.data)
    recipe = builders.build_recipe(config, model, overrides)
    # The loop's batches are already shuffled, so the step need not sort to shuffle its timesteps.
    recipe = replace(recipe, timesteps=replace(recipe.timesteps, shuffle=False), flip=dataset.flip)
    shapes = infer_state_shapes(recipe, model.bare, overrides.method.frozen_params)
    dataset_table = run_metadata.describe_training_data(dataset, training, validation)
    training = adapt_dataset_to_model(model, training, allow_unknown_classes)
    validation = validation and adapt_dataset_to_model(
        model, validation, allow_unknown_classes=True
    )
    return ResolvedRun(
        config,
        training,
        validation,
        dataset_table,
        model.bare,
        overrides.model.defaults if overrides.model else None,
        recipe,
        None
        if overrides.optimizer
        else builders.get_optimizer_factory(config.train, find_network(model)),
        shapes,
        infer_state_shardings(shapes, devices.create_mesh()),
        training,
        validation,
    )


def _open_resumed_data(
    config: Config, run: RunDirectory, record: Record, spec: DataSpec | None
) -> tuple[Config, Dataset]:
    """Opens the run's original data if it is found, or else the data that `config` names."""
    stored = read_stored_config(run, record).data
    unset = [name for name in ("bits", "channels") if getattr(config.data, name) is None]
    restored = override_config(
        config, {f"data.{n}": getattr(stored, n) for n in unset if f"data.{n}" not in config.given}
    )
    if DataSpec.from_config(restored.data) != DataSpec.from_config(stored):
        spec = None  # The user changed how the source is interpreted.
    is_stored = "data.source" not in config.given and restored.data == stored
    with contextlib.suppress(UserError):
        candidates = list_dataset_locations(run, record) if is_stored else [restored.data]
        found, dataset = find_training_data(run, record, spec, candidates)
        location = {
            f"data.{name}": getattr(found, name)
            for name in ("source", "condition", "vector", "split", "validation")
        }
        return override_config(restored, location), dataset
    return restored if spec else config, open_dataset(config.data, spec)
