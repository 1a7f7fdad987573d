"""Compiles the train step for a device mesh: state sharding and multi-step dispatch."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_param_shapes, init_params
from ddpm_jax.errors import require
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.programs import jit_program
from ddpm_jax.training.optim.lr_schedules import WarmRestartSchedule
from ddpm_jax.training.optim.optimizers import LearningRate, OptimizerFactory
from ddpm_jax.training.step import Recipe, StepMetrics, TrainState
from ddpm_jax.tree_utils import count_params

MAX_REPLICATED_MEMORY_FRACTION = 1 / 8
"""Parameters that would exceed this fraction of a device's memory are sharded too."""
SMALL_STEP_THRESHOLD = 1e11
"""Parameters × pixels per device. Below it, dispatch is slower than an accelerator's step."""

Step = Callable[..., tuple[TrainState, StepMetrics]]


def infer_state_shapes(recipe: Recipe, model: Model, frozen_params: Any = None) -> TrainState:
    params = get_param_shapes(model) if model.params is None else model.params
    return jax.eval_shape(recipe.init, model.replace(params=params), frozen_params)


def infer_state_shardings(state: TrainState, mesh: Mesh, memory: int | None = None) -> TrainState:
    """Shards the optimizer state and the EMA, and the parameters if `memory` bytes are too few."""
    memory = memory or devices.get_memory_bytes()
    shardings = jax.tree.map(lambda leaf: devices.get_parameter_sharding(mesh, leaf.shape), state)
    replicated = jax.tree.map(lambda leaf: devices.get_replicated_sharding(mesh), state)
    param_count = count_params(state.model.params)
    shardings = shardings if devices.is_worth_sharding(mesh, param_count) else replicated
    shardings = replicated._replace(
        model=replicated.model
        if 4 * param_count <= MAX_REPLICATED_MEMORY_FRACTION * memory
        else shardings.model,
        ema=shardings.ema,
        optimizer=shardings.optimizer,
    )
    required_bytes = sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf, sharding in zip(*map(jax.tree.leaves, (state, shardings)), strict=True)
    )
    # CPU devices share the host's memory.
    required_bytes *= len(mesh.local_devices) if mesh.devices.flat[0].platform == "cpu" else 1
    require(
        required_bytes < memory,
        f"The parameters and the optimizer state need {required_bytes / 1e9:,.0f} GB, "
        f"but the device has {memory / 1e9:,.0f} GB. Reduce --model.widths or --model.blocks.",
    )
    return shardings


def jit_initializer(
    recipe: Recipe, shardings: TrainState, optimizer_factory: OptimizerFactory | None
) -> Any:
    """Jits `create_state(model, key, frozen_params)`. A model without parameters gets new ones."""
    create_recipe = _create_recipe_factory(recipe, shardings, optimizer_factory)

    def create_state(model: Model, key: Array, frozen_params: Any) -> TrainState:
        model = model.replace(params=init_params(model, key)) if model.params is None else model
        return create_recipe(0.0).init(model, frozen_params)

    return jit_program(create_state, lambda *_: shardings, out_shardings=shardings)


def jit_train_step(
    recipe: Recipe, shardings: TrainState, optimizer_factory: OptimizerFactory | None = None
) -> Any:
    """Jits `step(state, key, batch, lr_schedule)`, with the state donated and the batch sharded.

    With an `optimizer_factory`, the optimizer is `optimizer_factory(lr_schedule)`, so one program
    serves every schedule. Otherwise it is the recipe's, and `lr_schedule` is unused.
    """
    step = _create_step(recipe, shardings, optimizer_factory)
    return _jit_step(step, shardings, inline_calls=False)


class StepRunner:
    """Takes one step per batch, for up to `steps_per_call` batches in one dispatch."""

    def __init__(
        self,
        recipe: Recipe,
        shardings: TrainState,
        optimizer_factory: OptimizerFactory | None,
        steps_per_call: int,
        inline_calls: bool,
    ) -> None:
        """See `jit_train_step` (`optimizer_factory`) and `jit_program` (`inline_calls`)."""
        self.steps_per_call = steps_per_call
        step = _create_step(recipe, shardings, optimizer_factory)
        if steps_per_call == 1:
            self._program = _jit_step(step, shardings, inline_calls)
        else:
            self._program = _jit_step(_repeat_step(step), shardings, inline_calls, shardings.step)

    def lower(
        self, state: TrainState, key: Array, batch: Batch, lr_schedule: WarmRestartSchedule
    ) -> Any:
        return self._program.lower(*self._get_arguments(state, key, [batch], lr_schedule))

    def __call__(
        self, state: TrainState, key: Array, batches: list[Batch], lr_schedule: WarmRestartSchedule
    ) -> tuple[TrainState, StepMetrics]:
        """The metrics have a leading axis of `steps_per_call` if that is greater than 1."""
        arguments = devices.wait_on_cpu(self._get_arguments(state, key, batches, lr_schedule))
        return self._program(*arguments)

    def _get_arguments(
        self, state: TrainState, key: Array, batches: list[Batch], lr_schedule: WarmRestartSchedule
    ) -> tuple[Any, ...]:
        if self.steps_per_call == 1:
            return state, key, batches[0], lr_schedule
        # One program serves every count, so dispatch boundaries change no result.
        padded = (batches * self.steps_per_call)[: self.steps_per_call]
        return state, key, padded, lr_schedule, len(batches)


def choose_steps_per_call(model: Model, batch_size: int) -> int:
    work = count_params(model.params) * math.prod(model.spatial_shape) * batch_size
    is_small = work / jax.device_count() < SMALL_STEP_THRESHOLD
    return 10 if is_small and jax.default_backend() != "cpu" else 1


def _create_recipe_factory(
    recipe: Recipe, shardings: Any, optimizer_factory: OptimizerFactory | None
) -> Callable[[LearningRate], Recipe]:
    mesh = shardings.step.mesh
    # A replaced optimizer is dropped, so that its schedule is not in the trace cache's key.
    optimizer: Any = None if optimizer_factory else recipe.optimizer
    recipe = dataclasses.replace(recipe, optimizer=optimizer, mesh=mesh if mesh.size > 1 else None)
    return lambda lr_schedule: (
        dataclasses.replace(recipe, optimizer=optimizer_factory(lr_schedule))
        if optimizer_factory
        else recipe
    )


def _create_step(
    recipe: Recipe, shardings: TrainState, optimizer_factory: OptimizerFactory | None
) -> Step:
    create_recipe = _create_recipe_factory(recipe, shardings, optimizer_factory)

    def train_step(
        state: TrainState, key: Array, batch: Batch, lr_schedule: WarmRestartSchedule
    ) -> Any:
        return create_recipe(lr_schedule).step(state, key, batch)

    return train_step


def _repeat_step(step: Step) -> Step:
    def train_steps(
        state: TrainState,
        key: Array,
        batches: list[Batch],
        lr_schedule: WarmRestartSchedule,
        count: Array,
    ) -> Any:
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batches)
        # The metrics' structure depends on the loss. `jit` lets the loop reuse this trace.
        traced_step = jax.jit(step, inline=True)

        def take_step(i: Array, carry: tuple[TrainState, StepMetrics]) -> Any:
            batch = jax.tree.map(lambda x: x[i], stacked)
            state, metrics = traced_step(carry[0], key, batch, lr_schedule)
            return state, jax.tree.map(lambda old, new: old.at[i].set(new), carry[1], metrics)

        _, shapes = traced_step.eval_shape(state, key, batches[0], lr_schedule)
        empty = jax.tree.map(lambda leaf: jnp.zeros(len(batches), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, count, take_step, (state, empty))

    return train_steps


def _jit_step(step: Step, shardings: Any, inline_calls: bool, *other_shardings: Any) -> Any:
    replicated = shardings.step
    batch_sharding = devices.get_batch_sharding(replicated.mesh)
    return jit_program(
        step,
        # Only steps with a built-in loss are cached, and those have no extra metrics.
        lambda state, *_: (state, StepMetrics._make([0, 0, 0, 0, {}])),
        inline_calls,
        in_shardings=(shardings, replicated, batch_sharding, replicated, *other_shardings),
        out_shardings=(shardings, replicated),
        donate_argnums=0,
    )
