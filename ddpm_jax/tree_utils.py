"""Conversions between pytrees and flat dicts of named leaves."""

import math
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from ddpm_jax.errors import require


def flatten_with_names(tree: Any) -> dict[str, Any]:
    """Returns the leaves in tree order, keyed by path, such as "down_0_0/conv1/kernel"."""
    leaves = jax.tree.leaves_with_path(tree)
    leaves_by_name = {
        keystr(path, simple=True, separator="/") or "value": leaf for path, leaf in leaves
    }
    require(
        len(leaves_by_name) == len(leaves),
        "Two parameters have the same path. Remove '/' from the keys of `params`.",
    )
    return leaves_by_name


def unflatten_from_names(tree: Any, leaves_by_name: dict[str, Any]) -> Any:
    """Returns `tree` with each leaf replaced by its entry in `leaves_by_name`."""
    return jax.tree.unflatten(
        jax.tree.structure(tree), [leaves_by_name[name] for name in flatten_with_names(tree)]
    )


def count_params(params: Any) -> int:
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(params))
