"""Reads the learning rate of any optax optimizer, for the log."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array


def get_learning_rate(optimizer: optax.GradientTransformation, state: Any) -> Array:
    """Returns the learning rate of the update that produced `state`, or NaN if it is unknown.

    It is known if `state` has a `learning_rate`, as with the built-in optimizers and
    `optax.inject_hyperparams`, or if `optimizer` is a chain with exactly one schedule.
    """
    for _, value in optax.tree.get_all_with_path(state, "learning_rate"):
        if isinstance(value, Array) and not value.shape:
            return jnp.float32(value)

    def is_schedule_state(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    states = list(filter(is_schedule_state, jax.tree.leaves(state, is_schedule_state)))
    schedules = _find_schedules(optimizer.update) if len(states) == 1 else []
    return jnp.float32(schedules[0](states[0].count - 1) if len(schedules) == 1 else jnp.nan)


def _find_schedules(value: Any) -> list[Any]:
    """Returns the schedules that optax's closures in `value` hold. optax has no API for this."""
    if isinstance(value, tuple | list):
        return [schedule for item in value for schedule in _find_schedules(item)]
    if not inspect.isfunction(value) or not value.__module__.startswith("optax."):
        return []
    variables = inspect.getclosurevars(value).nonlocals
    if value.__qualname__.startswith("scale_by_learning_rate."):
        return [variables["learning_rate"]] if "learning_rate" in variables else []
    return _find_schedules(list(variables.values()))
