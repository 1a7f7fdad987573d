"""Builds a `Model` around a built-in network."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.config import Target, Variance
from ddpm_jax.diffusion.model import Model, prepare_network_inputs
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.errors import UserError
from ddpm_jax.nn.config import DType, UNetConfig
from ddpm_jax.nn.network import Network, NetworkApply
from ddpm_jax.nn.precision import resolve_dtype
from ddpm_jax.nn.registry import get_network_class


def unet_model(
    key: Array | None,
    schedule: Schedule,
    shape: Sequence[Any],
    config: UNetConfig | None = None,
    *,
    prediction: Target = "epsilon",
    variance: Variance = "small",
    clip: tuple[float, float] | None = (-1.0, 1.0),
    classes: Sequence[str] = (),
    units: Normalization | None = None,
    condition: ConditionSpec | None = None,
    dtype: DType = "auto",
    remat: bool = False,
) -> Model:
    """Creates a model with a built-in network: the one that `config.architecture` names.

    Args:
        key: The PRNG key for initialisation. With None, `params` is None.
        schedule: The noise schedule.
        shape: The shape of one example: (height, width, channels), (length, channels),
            (depth, height, width, channels) or (features,).
        config: The architecture. Defaults to the paper's CIFAR-10 U-Net.
        prediction: The network's target: "epsilon", "x0", "v", "mean" or "flow".
        variance: The reverse process variance. A learned one doubles the output channels.
        clip: The range to which samplers clip x̂₀, or None.
        classes: The class names of a class-conditional model.
        units: The data's normalisation.
        condition: The specification of the conditioning image or vector, if any.
        dtype: The compute dtype, for mixed precision. Parameters are always float32.
        remat: Whether to use gradient checkpointing.

    Returns:
        A `Model` that takes batches of shape (batch, *shape).
    """
    config, shape = config or UNetConfig(), tuple(shape)
    module_class = get_network_class(config.architecture, shape)
    out_channels = shape[-1] * (2 if variance.startswith("learned") else 1)
    network = module_class(config, out_channels, len(classes), resolve_dtype(dtype), remat)
    if None not in shape:
        network.check_spatial_shape(shape[:-1])
    apply = NetworkApply(network)
    model = Model(
        schedule, None, apply, shape, prediction, variance, clip, tuple(classes), units, condition
    )
    return model if key is None else model.replace(params=init_params(model, key))


def find_network(model: Model) -> Network | None:
    """Returns the model's built-in network, or None if `model.apply` is custom."""
    return model.apply.network if isinstance(model.apply, NetworkApply) else None


def get_network(model: Model) -> Network:
    if network := find_network(model):
        return network
    raise UserError("This operation needs a built-in network, but `model.apply` is custom.")


@jax.jit
def init_params(model: Model, key: Array) -> Any:
    network = get_network(model)
    # No parameter depends on the spatial size, so the smallest one compiles fastest.
    shape = (1, *(network.downsampling_factor for _ in model.spatial_shape), model.shape[-1])
    null_inputs = model.condition.create_null_inputs() if model.condition else {}
    x, inputs = prepare_network_inputs(model, jnp.zeros(shape), null_inputs)
    return network.init(key, x, jnp.zeros(1), **inputs)["params"]


def get_param_shapes(model: Model) -> Any:
    return jax.eval_shape(lambda: init_params(model.replace(params=None), jax.random.key(0)))
