"""How each setting behaves on resuming, fine-tuning and overriding a component.

A policy is declared as dataclass field metadata whose keys are the fields of `SettingPolicy`. The
metadata of a section of `Config` is the default for that section's fields.
"""

from dataclasses import dataclass, fields
from typing import Literal

from ddpm_jax.config.schema import Config, list_sections

Component = Literal["model", "data", "optimizer", "loss"]


@dataclass(frozen=True)
class SettingPolicy:
    on_resume: Literal["mutable", "guarded", "immutable"] = "guarded"
    """Whether a resumed run may change the value: always, only with --allow-changes, or never."""
    restore: Literal["always", "length", "data", "never"] = "data"
    """When a resumed run takes the stored value, unless the setting is explicit.

    "length": if `Config.follows` has "length" or "data". "data": if it has "data".
    """
    component: Component | None = None
    """The argument of `ddpm.train` that overrides the setting."""
    inherited: bool = False
    """Whether a fine-tuning run must use the value of its `train.init_from` model."""


def _read_policies() -> dict[str, SettingPolicy]:
    config = Config()
    return {"seed": SettingPolicy()} | {
        f"{section.name}.{field.name}": SettingPolicy(**{**section.metadata, **field.metadata})
        for section in list_sections()
        for field in fields(getattr(config, section.name))
    }


POLICIES = _read_policies()
"""The policy of every setting, by dotted name."""


def list_component_settings(*components: str) -> tuple[str, ...]:
    """Returns the dotted names of the settings that `components` override."""
    return tuple(name for name, policy in POLICIES.items() if policy.component in components)
