"""Estimates the cost of a run by compiling its train step without executing it."""

from typing import Any

import jax
import numpy as np
import tomli_w

from ddpm_jax.config.loading import config_to_tables
from ddpm_jax.config.schema import Config
from ddpm_jax.data.batching import Batch
from ddpm_jax.data.source_uri import get_source_path
from ddpm_jax.data.sources import open_dataset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_network
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.errors import format_shape
from ddpm_jax.runtime import devices
from ddpm_jax.training.setup import auto_defaults, builders, compatibility
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.codec_selection import select_class_codec
from ddpm_jax.training.setup.resolve import resolve_config_for_dataset, resolve_provisional_run
from ddpm_jax.training.sharding import infer_state_shapes, infer_state_shardings, jit_train_step
from ddpm_jax.tree_utils import count_params

PLACEHOLDER_CLASSES = tuple("0123456789")


def format_dry_run(requested: Config) -> str:
    """Returns the resolved config as TOML, with costs as comments. Loads data only if needed."""
    requested, config, context, codec = resolve_provisional_run(requested, ComponentOverrides())
    if config.data.size and not _needs_data(config):
        shape = (*config.data.size, config.data.channels or 3)
        shape = codec.get_encoded_shape(shape) if codec else shape
        model = builders.build_uninitialized_model(config, shape, PLACEHOLDER_CLASSES)
        model = model.replace(codec=codec, clip=None) if codec else model
    else:
        dataset = open_dataset(config.data)
        codec = codec or select_class_codec(dataset, context.parent)
        config = resolve_config_for_dataset(requested, context, dataset, codec)
        model = compatibility.build_model_for_dataset(config, dataset, dataset.classes, codec)

    config = auto_defaults.resolve_schedule(config, context.overrides)
    recipe, batch_size = builders.build_recipe(config, model), config.train.batch_size
    state = infer_state_shapes(recipe, model)
    shardings = infer_state_shardings(state, devices.create_mesh())
    network = get_network(model)
    step = jit_train_step(recipe, shardings, builders.get_optimizer_factory(config.train, network))
    arguments = (
        jax.random.key(0),
        _get_abstract_batch(model, batch_size),
        builders.build_lr_schedule(config.train),
    )
    memory = step.lower(state, *arguments).compile().memory_analysis()
    gigaflops = _count_forward_flops(state.model) / 1e9
    peak_gigabytes = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9
    costs = {
        "Parameters": f"{count_params(state.ema):,}",
        "Devices": f"{devices.describe_devices()}, {network.dtype}",
        "FLOPs": f"{gigaflops:.3g} G per image forward, "
        f"about {3 * batch_size * gigaflops:,.0f} G per step",
        "Memory per device": f"{peak_gigabytes:.2f} GB",
    }
    if config.model.autoencoder:
        latent_shape, image_shape = (format_shape(s) for s in (model.shape, model.data_shape))
        costs["Latents"] = f"{latent_shape} for {image_shape}. The costs exclude the autoencoder."
    text = tomli_w.dumps(config_to_tables(config))
    return text + "".join(f"\n# {name}: {cost}" for name, cost in costs.items())


def _needs_data(config: Config) -> bool:
    """Returns whether shapes or settings depend on the data. A dry run skips TFDS downloads."""
    if config.data.condition or config.data.vector or config.data.crop == "random":
        return True
    return "data" in config.follows and get_source_path(config.data.source) is not None


def _get_abstract_batch(model: Model, batch_size: int) -> Batch:
    dtype = np.uint8 if model.clip else np.float32
    conditioning = {
        name: jax.ShapeDtypeStruct((batch_size, *spec.shape), spec.dtype)
        for name, spec in model.conditioning_specs.items()
    }
    return Batch(jax.ShapeDtypeStruct((batch_size, *model.shape), dtype), **conditioning)


def _count_forward_flops(model: Model) -> float:
    """Returns XLA's FLOP count for the forward pass of one example on the current device."""
    forward = jax.jit(lambda model, x: model(as_float(x.images), 0, **x.conditioning))
    lowered = forward.lower(model, _get_abstract_batch(model, 1))
    cost: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    return float(cost["flops"])
