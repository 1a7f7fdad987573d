"""`TrainingMethod`: how a run with an `Objective` differs from ordinary training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ddpm_jax.data.spec import DataSpec

if TYPE_CHECKING:
    from ddpm_jax.training.callbacks.validation import Validator


@dataclass(frozen=True)
class TrainingMethod:
    """The defaults are those of `train`."""

    frozen_params: Any = None
    """The objective's read-only parameters. No checkpoint stores them."""
    recipe_changes: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Recipe` that override those from the config."""
    data_spec: DataSpec | None = None
    """How a new run interprets its data. None: it is inferred."""
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Tables for config.toml, named in `METHOD_COMMANDS`. A run resumes only with equal values."""
    validator_class: "type[Validator] | None" = None
    """None: `Validator`, which computes L_simple."""
    saves_guide_weights: bool = True
