"""`StepRule`: the interface between a sampler and the reverse loop."""

from typing import Any

from flax import struct
from jax import Array

from ddpm_jax.diffusion.prediction import Prediction


class StepRule(struct.PyTreeNode):
    """A sampler: its timesteps, and an update from the network's prediction to the next state.

    A subclass is a frozen dataclass and a pytree, so its fields are arrays. It defines `step`, and
    also `start` if it carries solver state (`memory`) between steps.
    """

    times: Any
    """The t of each network evaluation, in order."""

    def start(self, x_T: Array) -> tuple[Array, Any]:
        """Initializes the solver.

        Args:
            x_T: The initial noise, of shape (batch, ...).

        Returns:
            The first x, of the shape of `x_T`, and the solver state: any pytree of fixed shapes.
        """
        return x_T, None

    def step(self, i: Array, prediction: Prediction, memory: Any, keys: Array) -> tuple[Array, Any]:
        """Takes one step.

        Args:
            i: The scalar index into `times`.
            prediction: The unclipped prediction at `times[i]`, with arrays of shape (batch, ...).
            memory: The solver state from `start` or from the previous step.
            keys: A new PRNG key for each example, of shape (batch,).

        Returns:
            The next x, of shape (batch, ...), and the next solver state. The last x is the sample.
        """
        raise NotImplementedError


def static_field() -> Any:
    """Declares a dataclass field that is not a pytree leaf."""
    return struct.field(pytree_node=False)
