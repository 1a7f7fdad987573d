"""Converts a `TrainState` to and from checkpoint items, under library-independent keys."""

from typing import Any

import jax

from ddpm_jax.storage.array_serialization import deserialize_leaves, serialize_leaves
from ddpm_jax.storage.checkpoints import Parts
from ddpm_jax.training.objective import ObjectiveState
from ddpm_jax.training.optim.loss_scale import LossScale
from ddpm_jax.training.optim.optimizers import OptimizerState
from ddpm_jax.training.step import TrainState
from ddpm_jax.tree_utils import flatten_with_names, unflatten_from_names

OBJECTIVE_ITEM = "critic"
"""The stored key of the objective's parameters."""


def serialize_state(state: TrainState) -> Parts:
    """Returns a copy of `state` in host memory."""
    return {
        name: serialize_leaves(flatten_with_names(tree))
        for name, tree in _split_state(state).items()
    }


def restore_state(items: Parts, like: TrainState, origin: object) -> TrainState:
    """Restores a state with the structure and shapes of `like`, without frozen parameters."""
    # A resumed run may have switched to or from float16.
    scale = items.get("loss_scale") or serialize_leaves(flatten_with_names(LossScale.create()))
    items, trees = items | {"loss_scale": scale if like.loss_scale else {}}, {}
    for name, tree in _split_state(like).items():
        mismatch_message = f"The {name} of {origin} and of this run differ in shape"
        trees[name] = unflatten_from_names(
            tree,
            deserialize_leaves(items.get(name, {}), flatten_with_names(tree), mismatch_message),
        )
    return TrainState(
        model=like.model.replace(params=trees["params"]),
        ema=trees["ema"],
        optimizer=jax.tree.unflatten(
            jax.tree.structure(like.optimizer), jax.tree.leaves(trees["optimizer"])
        ),
        history=trees["history"],
        loss_scale=trees["loss_scale"],
        objective=ObjectiveState(trees[OBJECTIVE_ITEM]),
        **trees["counters"],
    )


def _split_state(state: TrainState) -> dict[str, Any]:
    """Returns each item's pytree. A custom optimizer's state is stored by leaf index."""
    is_built_in = isinstance(state.optimizer, OptimizerState)
    return {
        "params": state.model.params,
        "ema": state.ema,
        "counters": {"step": state.step, "skipped": state.skipped},
        "optimizer": state.optimizer if is_built_in else jax.tree.leaves(state.optimizer),
        "history": state.history,
        "loss_scale": state.loss_scale,
        OBJECTIVE_ITEM: state.objective.params,
    }
