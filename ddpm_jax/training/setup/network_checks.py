"""Checks that a custom network is stateless and processes each example independently."""

import sys
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np

from ddpm_jax.diffusion.model import Conditioning, Model
from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.tree_utils import flatten_with_names

_STATE_ERRORS = (
    flax.errors.InvalidRngError,
    flax.errors.ModifyScopeVariableError,
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeVariableNotFoundError,
    flax.errors.TraceContextError,
)
_HINT = "Use layer norm or group norm instead of batch norm, and `dropout_keys` for dropout."


def require_trainable_params(params: Any) -> None:
    """Raises if `params` has non-trainable state, which the optimizer would update as weights."""
    leaves = flatten_with_names(params)
    require(leaves, "model.params is empty, so there is nothing to train.")
    state_names = [name for name, leaf in leaves.items() if not _is_float(leaf)]
    if hasattr(params, "keys") and "params" in params:  # Linen's collections
        state_names += [name for name in params if name != "params"]
    if nnx := sys.modules.get("flax.nnx"):  # Importing it is slow, and needless if unused.
        nodes = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Variable))
        variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        state_names += sorted(
            {type(node).__name__ for node in variables if not isinstance(node, nnx.Param)}
        )
    require(
        not state_names,
        f"model.params contains non-trainable state: {format_list(state_names)}.\n{_HINT}",
    )


def require_independent_examples(model: Model, conditioning: Conditioning) -> None:
    """Raises if the output for one example of a batch of 4 depends on the other three."""
    require_trainable_params(model.params)
    rng = np.random.default_rng(0)
    # Perturb the weights, since a zero-initialized output layer would hide the dependence.
    params = jax.tree.map(lambda w: w + np.float32(rng.normal(0, 0.05, np.shape(w))), model.params)
    x_t: Any = rng.standard_normal((4, *model.shape), np.float32)
    x_t_changed: Any = np.concatenate([x_t[:1], 2 * x_t[1:] + 1])
    model = model.replace(params=params).bind(**conditioning)
    keys = jax.random.split(jax.random.key(0), 4)
    try:
        first, second = (np.asarray(model(x, 1, dropout_keys=keys))[0] for x in (x_t, x_t_changed))
    except _STATE_ERRORS as error:
        reason = str(error).partition(" (https")[0].splitlines()[0]
        raise UserError(f"The network needs state besides its weights: {reason}\n{_HINT}") from None
    require(
        not np.abs(first - second).max() > 1e-3 * np.abs(first).max(),
        f"The network's output for one example depends on the rest of its batch.\n{_HINT}",
    )


def _is_float(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else type(leaf)
    return bool(jax.dtypes.issubdtype(dtype, jnp.floating))
