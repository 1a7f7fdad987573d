"""The interface of a loss that has parameters of its own."""

import abc
from typing import Any, NamedTuple

from jax import Array

from ddpm_jax.diffusion.losses import Examples
from ddpm_jax.diffusion.model import Model


class ObjectiveState(NamedTuple):
    """The parameters of an `Objective`. Both fields are None for a plain loss function."""

    params: Any = None
    """Optimized jointly with the model's parameters, and stored in checkpoints."""
    frozen_params: Any = None
    """Read-only, and not stored."""


class Objective(abc.ABC):
    """A loss with auxiliary parameters, whose structure only the objective knows."""

    @abc.abstractmethod
    def init_params(self, model: Model) -> Any:
        """Returns the initial `ObjectiveState.params` for the initial `model`."""

    @abc.abstractmethod
    def scale_updates(self, updates: Any) -> Any:
        """Returns the optimizer's `updates` to `ObjectiveState.params`, rescaled."""

    @abc.abstractmethod
    def __call__(self, model: Model, examples: Examples, state: ObjectiveState) -> Array:
        """Returns the loss of each example, of shape `[batch]`."""
