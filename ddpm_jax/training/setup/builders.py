"""Builds the model, the optimizer, the loss and the `Recipe` from a `Config`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

import jax
import optax
from jax import Array

from ddpm_jax.config.policy import Component, list_component_settings
from ddpm_jax.config.schema import Config, TrainConfig, require_trained_variance
from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion import losses
from ddpm_jax.diffusion.config import LossConfig
from ddpm_jax.diffusion.losses import Loss
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network, unet_model
from ddpm_jax.diffusion.schedule import build_schedule_from_config, build_unchecked_schedule
from ddpm_jax.errors import require
from ddpm_jax.nn.network import Network
from ddpm_jax.nn.registry import NETWORKS
from ddpm_jax.training.callbacks.base import Callback
from ddpm_jax.training.method import TrainingMethod
from ddpm_jax.training.objective import Objective
from ddpm_jax.training.optim import optimizers
from ddpm_jax.training.optim.lr_schedules import WarmRestartSchedule, build_warmup_decay_schedule
from ddpm_jax.training.optim.optimizers import OptimizerFactory
from ddpm_jax.training.setup.unused_settings import reject_unused_model_settings
from ddpm_jax.training.step import Recipe, StepMetrics, TrainState
from ddpm_jax.training.timestep_sampling import Timesteps


@dataclass(frozen=True)
class ComponentOverrides:
    """The user's custom components. Each overrides all config settings for that component."""

    model: Model | None = None
    data: Any = None
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | Objective | None = None
    method: TrainingMethod = field(default_factory=TrainingMethod)
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("model", isinstance(self.model, Model), "a ddpm.Model"),
            ("loss", callable(self.loss), "a function"),
            ("optimizer", hasattr(self.optimizer, "update"), "an optax transformation"),
        ):
            value = getattr(self, name)
            require(
                value is None or is_valid,
                f"`{name}` must be {expected}, got {type(value).__name__}.",
            )
        require(
            isinstance(self.callbacks, Sequence)
            and all(isinstance(callback, Callback) for callback in self.callbacks),
            f"`callbacks` must be a list of ddpm.Callback instances, got {self.callbacks!r:.100}.",
        )

    @property
    def names(self) -> list[str]:
        return [name for name in get_args(Component) if getattr(self, name) is not None]

    @property
    def settings(self) -> tuple[str, ...]:
        """The dotted names of the overridden settings."""
        return list_component_settings(*self.names)


def init_state(config: Config, model: Model) -> TrainState:
    """Calls `Recipe.init` on the recipe that `config` describes.

    Args:
        config: The settings, from `load_config`.
        model: The model with its initial parameters.

    Returns:
        The initial state for `train_step`.
    """
    return build_recipe(config, model).init(model)


def train_step(
    config: Config, state: TrainState, key: Array, batch: Batch, axis_name: str | None = None
) -> tuple[TrainState, StepMetrics]:
    """Calls `Recipe.step` on the recipe that `config` describes.

    Args:
        config: The settings, from `load_config`.
        state: The state from `init_state` or from the previous step.
        key: The PRNG key, the same at every step.
        batch: Examples of shape `[batch, *model.shape]`, with their conditioning.
        axis_name: The name of the mapped axis, under `pmap`.

    Returns:
        The new state and the step's scalar metrics.
    """
    return build_recipe(config, state.model).step(state, key, batch, axis_name)


def build_recipe(
    config: Config, model: Model, overrides: ComponentOverrides = ComponentOverrides()
) -> Recipe:
    reject_unused_model_settings(config, model)
    if overrides.loss is None:
        require_trained_variance(config.loss.objective, model.variance)
    is_simple_v_loss = model.prediction == "v" and config.loss.objective == "simple"
    network = find_network(model)
    is_augment_chosen = overrides.model or "model.augment" in config.given
    custom_augment = config.model.augment if is_augment_chosen else 0
    recipe = Recipe(
        optimizer=overrides.optimizer or build_optimizer(config.train, network),
        loss=overrides.loss or build_loss(config.loss),
        timesteps=Timesteps(
            config.loss.timesteps, config.loss.low_noise_share if is_simple_v_loss else 0
        ),
        ema_decay=config.train.ema_decay,
        label_dropout=config.loss.label_dropout,
        flip=config.data.flip,
        augment=network.config.augment if network else custom_augment,
        augment_start=config.train.augment_start,
        accumulate=config.train.accumulate,
        scales_loss=(network or config.model).dtype == "float16",
    )
    return replace(recipe, **overrides.method.recipe_changes)


def build_optimizer(
    config: TrainConfig, network: Network | None = None
) -> optax.GradientTransformation:
    return get_optimizer_factory(config, network)(build_lr_schedule(config))


def get_optimizer_factory(config: TrainConfig, network: Network | None) -> OptimizerFactory:
    """`network` selects the parameters that Muon updates. None: the default rule does."""
    momentum = {} if config.momentum is None else {"momentum": config.momentum}
    muon = partial(optimizers.muon, is_hidden_kernel=(network or Network).is_hidden_kernel)
    build: Any = muon if config.optimizer == "muon" else optimizers.adam
    return partial(build, **momentum, weight_decay=config.weight_decay, grad_clip=config.grad_clip)


def build_lr_schedule(config: TrainConfig) -> WarmRestartSchedule:
    return build_warmup_decay_schedule(
        config.lr, config.warmup_steps, config.decay_steps, config.extensions
    )


def build_loss(config: LossConfig) -> Loss:
    if config.objective == "bound":
        return losses.bound_loss
    loss = losses.hybrid_loss if config.objective == "hybrid" else losses.squared_error
    return partial(loss, min_snr=config.min_snr)


def build_uninitialized_model(
    config: Config, shape: tuple[int, ...], classes: tuple[str, ...] = (), **data_fields: Any
) -> Model:
    """Returns the model that `config` describes, with `params=None`."""
    # A fine-tuned model inherits its β without validation.
    betas = config.diffusion.betas if config.train.init_from else None
    return unet_model(
        None,
        build_unchecked_schedule(betas) if betas else build_schedule_from_config(config.diffusion),
        shape,
        config.model.unet,
        prediction=config.diffusion.prediction,
        variance=config.diffusion.variance,
        classes=classes if config.model.conditional else (),
        dtype=config.model.dtype,
        remat=config.train.remat,
        **data_fields,
    )


def check_config_without_data(
    config: Config, overrides: ComponentOverrides = ComponentOverrides()
) -> None:
    """Runs every check that needs no data, since decoding the data can be slow."""
    if overrides.model is None:
        unknown_size: Any = (None,) * NETWORKS[config.model.architecture].spatial_ranks[0]
        build_uninitialized_model(config, (*(config.data.size or unknown_size), 1))
        if overrides.loss is None:
            require_trained_variance(config.loss.objective, config.diffusion.variance)
    batch_size, divisor = config.train.batch_size, jax.device_count() * config.train.accumulate
    require(
        batch_size % divisor == 0,
        f"train.batch_size is {batch_size}, which {jax.device_count()} device(s) × "
        f"train.accumulate {config.train.accumulate} do not divide. "
        f"Use {math.ceil(batch_size / divisor) * divisor}.",
    )
