"""Adam and Muon with gradient clipping, as optax transformations for any parameter pytree.

optax does the arithmetic. The state class is defined here, so checkpoints do not depend on optax's.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ddpm_jax.nn.network import Network
from ddpm_jax.training.optim.lr_schedules import WarmRestartSchedule
from ddpm_jax.tree_utils import flatten_with_names, unflatten_from_names

MUON_RMS = 0.2
"""The RMS of a Muon update. It is near Adam's, so both share a learning rate (Liu et al. 2025)."""

NamedArrays = dict[str, Array]
Directions = tuple[NamedArrays, NamedArrays, NamedArrays]
"""Each parameter's update at learning rate 1, and the new `mean` and `square`."""
LearningRate = float | Callable[[Any], Any] | WarmRestartSchedule
OptimizerFactory = Callable[[LearningRate], optax.GradientTransformation]


class OptimizerState(NamedTuple):
    updates: Array
    """The number of applied updates."""
    mean: NamedArrays
    """The first moment of each parameter's gradient."""
    square: NamedArrays
    """The second moment, for the parameters that Adam updates."""
    learning_rate: Array
    """The learning rate of the last update."""


def compute_global_norm(tree: Any) -> Array:
    """Equals `optax.tree.norm`, with one reduction per distinct shape instead of one per array.

    On a CPU, the compiled `cifar10` step then loads 2 s (about 20%) sooner. It runs no faster.
    """
    squares: dict[tuple[int, ...], Array] = {}
    for x in jax.tree.leaves(tree):
        squares[x.shape] = jnp.square(x) + squares.get(x.shape, 0)
    return jnp.sqrt(sum(x.sum() for x in squares.values()))


def adam(
    rate: LearningRate, momentum: float = 0.9, weight_decay: float = 0.0, grad_clip: float = 1.0
) -> optax.GradientTransformation:
    """Creates AdamW (Loshchilov and Hutter 2019) with gradient clipping.

    Args:
        rate: The learning rate, or a schedule that maps the step to it.
        momentum: β₁, the decay of the first moment.
        weight_decay: The decoupled weight decay of parameters with two or more axes.
        grad_clip: The maximum global gradient norm.

    Returns:
        An optax transformation.
    """

    def compute_directions(
        grads: NamedArrays, state: OptimizerState, params: NamedArrays, mesh: Mesh | None
    ) -> Directions:
        steps, mean, square = _compute_adam_directions(grads, state, b1=momentum)
        decayed = {name: steps[name] + weight_decay * w for name, w in params.items() if w.ndim > 1}
        return steps | decayed, mean, square

    return _create_optimizer(compute_directions, lambda name, weight: True, rate, grad_clip)


def muon(
    rate: LearningRate,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    grad_clip: float = 1.0,
    is_hidden_kernel: Callable[[str, Array], bool] = Network.is_hidden_kernel,
) -> optax.GradientTransformation:
    """Creates Muon (Jordan et al. 2024), which orthogonalizes the update of each hidden kernel.

    By default, a hidden kernel is a parameter with two or more axes, outputs last, whose path does
    not contain "bias", "embed", "conv_in" or "conv_out". Adam updates all other parameters.

    Args:
        rate: The learning rate, or a schedule that maps the step to it.
        momentum: The momentum of the hidden kernels.
        weight_decay: The decoupled weight decay of the hidden kernels.
        grad_clip: The maximum global gradient norm.
        is_hidden_kernel: Selects the hidden kernels, by path, such as "block/kernel", and value.

    Returns:
        An optax transformation.
    """

    def compute_directions(
        grads: NamedArrays, state: OptimizerState, params: NamedArrays, mesh: Mesh | None
    ) -> Directions:
        adam_grads = {name: grads[name] for name in state.square}
        steps, mean, square = _compute_adam_directions(adam_grads, state, nesterov=True)
        hidden = sorted(
            grads.keys() - adam_grads.keys(), key=lambda name: (grads[name].shape, name)
        )
        for _, group in itertools.groupby(hidden, lambda name: grads[name].shape):
            names = list(group)
            stacks = [jnp.stack([tree[name] for name in names]) for tree in (grads, state.mean)]
            update_kernel = partial(_orthogonalize_update, state.updates, momentum)
            new_steps, new_means = _map_over_devices(update_kernel, stacks, mesh)
            for i, name in enumerate(names):
                steps[name], mean[name] = new_steps[i] + weight_decay * params[name], new_means[i]
        return steps, mean, square

    return _create_optimizer(
        compute_directions, lambda name, w: not is_hidden_kernel(name, w), rate, grad_clip
    )


def _create_optimizer(
    compute_directions: Callable[
        [NamedArrays, OptimizerState, NamedArrays, Mesh | None], Directions
    ],
    uses_adam: Callable[[str, Array], bool],
    rate: LearningRate,
    grad_clip: float,
) -> optax.GradientTransformation:
    def init_state(params: Any) -> OptimizerState:
        weights = flatten_with_names(params)
        mean = {name: jnp.zeros_like(w) for name, w in weights.items()}
        square = {name: jnp.zeros_like(w) for name, w in weights.items() if uses_adam(name, w)}
        return OptimizerState(jnp.zeros((), jnp.int32), mean, square, jnp.zeros((), jnp.float32))

    def compute_updates(
        grads: Any,
        state: OptimizerState,
        params: Any = None,
        step: Array | None = None,
        mesh: Mesh | None = None,
        **_: Any,
    ) -> tuple[Any, OptimizerState]:
        """Evaluates the schedule at `step`, which includes skipped steps, if that is given."""
        factor = grad_clip / jnp.maximum(compute_global_norm(grads), grad_clip)
        clipped = optax.tree.scale(factor, grads)
        steps, mean, square = compute_directions(
            flatten_with_names(clipped), state, flatten_with_names(params), mesh
        )
        lr: Any = rate(state.updates if step is None else step) if callable(rate) else rate
        updates = unflatten_from_names(grads, {name: -lr * x for name, x in steps.items()})
        return updates, OptimizerState(state.updates + 1, mean, square, jnp.float32(lr))

    return optax.GradientTransformationExtraArgs(init_state, compute_updates)


def _compute_adam_directions(
    grads: NamedArrays, state: OptimizerState, **settings: Any
) -> tuple[Any, Any, Any]:
    mean = {name: state.mean[name] for name in grads}
    old_state = optax.ScaleByAdamState(state.updates, mean, state.square)
    new_state: Any
    steps, new_state = optax.scale_by_adam(**settings).update(grads, old_state)
    return steps, new_state.mu, new_state.nu


def _map_over_devices(function: Callable[..., Any], stacks: list[Array], mesh: Mesh | None) -> Any:
    """Returns `vmap(function)(*stacks)`, with each device computing one shard of the first axis.

    A stack that is shorter than the mesh is split within groups of consecutive devices, and each
    group computes all of it. Padding it to `mesh.size` would take memory in proportion to the mesh.
    """
    if mesh is None:
        return jax.vmap(function)(*stacks)
    length = len(stacks[0])
    shard_count = choose_shard_count(length, mesh.size)
    shard_length = math.ceil(length / shard_count)
    groups = np.arange(mesh.size).reshape(-1, shard_count).tolist()

    def compute_shard(*stacks: Array) -> Any:
        start = jax.lax.axis_index(mesh.axis_names) % shard_count * shard_length
        indices = start + jnp.arange(shard_length)
        shards = jax.vmap(function)(*(stack.take(indices, 0, mode="clip") for stack in stacks))
        gathered = jax.lax.all_gather(shards, mesh.axis_names, axis_index_groups=groups, tiled=True)
        return jax.tree.map(lambda stack: stack[:length], gathered)

    replicated = PartitionSpec()
    return jax.shard_map(
        compute_shard, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False
    )(*stacks)


def choose_shard_count(length: int, device_count: int) -> int:
    """Returns the divisor of `device_count` that gives the shortest shards of `length` kernels.

    It is below `2 * length`, so padding less than doubles the stack.
    """
    divisors = [count for count in range(1, 2 * length) if device_count % count == 0]
    return min(divisors, key=lambda count: math.ceil(length / count))


def _orthogonalize_update(
    count: Array, momentum: float, grad: Array, mean: Array
) -> tuple[Array, Array]:
    axes = optax.contrib.MuonDimensionNumbers(tuple(range(grad.ndim - 1)), grad.ndim - 1)
    transformation = optax.contrib.scale_by_muon(beta=momentum, weight_dimension_numbers=axes)
    old_state = transformation.init(grad)._replace(count=count, mu=mean)
    step, new_state = transformation.update(grad, old_state)
    max_dimension = max(math.prod(grad.shape[:-1]), grad.shape[-1])
    return MUON_RMS * math.sqrt(max_dimension) * step, new_state.mu
