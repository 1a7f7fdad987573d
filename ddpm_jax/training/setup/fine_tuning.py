"""Fine-tuning: initialising a run from a pretrained model, optionally with new inputs."""

import dataclasses

import jax
import jax.numpy as jnp

from ddpm_jax.config.loading import flatten_tables, override_config
from ddpm_jax.config.schema import Config, flatten_config
from ddpm_jax.diffusion.condition import list_condition_specs
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_network, get_param_shapes
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.diffusion.schedule import describe_schedule
from ddpm_jax.errors import format_list, require


def inherit_config(config: Config, parent: Model) -> Config:
    """Returns `config` with the network and diffusion settings of `parent`, except dropout."""
    network = dataclasses.asdict(get_network(parent).config) | {"dropout": config.model.dropout}
    process = dataclasses.replace(
        describe_schedule(parent.schedule), prediction=parent.prediction, variance=parent.variance
    )
    inherited = flatten_tables({"model": network, "diffusion": dataclasses.asdict(process)})
    current = flatten_config(config)
    for name in config.given & inherited.keys():
        require(
            current[name] == inherited[name],
            f"{name} cannot be set: a fine-tuned model takes it from {config.train.init_from}.",
        )
    inherited["model.conditional"] = bool(parent.classes) or config.model.conditional
    if parent.learns_variance and config.loss.objective == "simple":
        inherited["loss.objective"] = "hybrid"
    if parent.is_image_model and "data.channels" not in config.given:
        inherited["data.channels"] = parent.data_shape[2]
    if is_image_shape(parent.shape) and parent.shape[0] and not config.data.image_size:
        inherited["data.image_size"] = parent.data_shape[:2]
    return override_config(config, inherited, config.given - {"model.head_width"})


def copy_parent_params(parent: Model, child: Model) -> Model:
    """Returns `child` with parameters that give the outputs of `parent` for any new input."""
    require(
        len(child.shape) == len(parent.shape) and child.shape[-1] == parent.shape[-1],
        f"The train.init_from model takes examples of shape {parent.shape}, but the data's are "
        f"{child.shape}. The rank and the channel count must match.",
    )
    if parent.condition and child.condition and not parent.condition.is_one_hot:
        child = child.replace(condition=dataclasses.replace(child.condition, is_one_hot=False))
    old_inputs, new_inputs = map(_describe_inputs, (parent, child))
    require(
        new_inputs[: len(old_inputs)] == old_inputs,
        f"The train.init_from model takes {format_list(old_inputs)}, but the data has "
        f"{format_list(new_inputs) or 'no condition'}. Set --data.condition to match.",
    )
    params = get_network(child).expand_input_params(parent.params, get_param_shapes(child))
    return child.replace(params=params)


def _describe_inputs(model: Model) -> list[str]:
    """Describes the inputs besides x_t, in the order in which fine-tuning can append them."""
    inputs = []
    for spec in list_condition_specs(model.condition).values():
        channels = jax.eval_shape(spec.expand_channels, jnp.zeros(spec.shape[-1:])).shape[-1]
        kind = "a condition" if spec.spatial_shape else "a vector"
        inputs.append(f"{kind} of {channels} channels")
    return inputs + ["missing values"] * bool(model.units and model.units.has_missing_values)
