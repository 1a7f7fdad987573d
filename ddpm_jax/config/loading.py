"""Parses configs from presets, TOML files and dotted names, and converts them back."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ddpm_jax.config.policy import POLICIES
from ddpm_jax.config.schema import Config, Provenance, flatten_config, require_trained_variance
from ddpm_jax.config.warmup import choose_warmup_steps
from ddpm_jax.errors import require, require_choice
from ddpm_jax.runtime.dataclass_parsing import parse_dataclass
from ddpm_jax.runtime.paths import PathLike, as_path, is_within, read_toml

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
METHOD_COMMANDS = {"distillation": "distill"}
"""For each table that a `TrainingMethod` adds to config.toml, the command that resumes its run."""
RUN_METADATA_KEYS = ("format_version", "passed", "dataset", *METHOD_COMMANDS)
"""The top-level keys of a run's config.toml that are not settings."""


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


def load_config(source: PathLike = "digits", **changes: Any) -> Config:
    """Loads a training config from a preset or a TOML file.

    Args:
        source: The name of a preset, or the path of a TOML file such as a run's config.toml.
        **changes: Overrides by section, such as `train={"steps": 100}`, or `seed=1`.

    Returns:
        A frozen `Config`. The settings in `changes` or in a user's file are explicit, as are those
        changed later with `dataclasses.replace`. `train` may derive the others from the dataset,
        the hardware and the step count.
    """
    settings, explicit_keys = _read_settings(source)
    changes = flatten_tables(changes)
    follows = settings.pop("follows", ())
    require(
        isinstance(follows, list | tuple) and all(name in ("length", "data") for name in follows),
        f'follows is {follows!r}, but must be a list of "length" and "data".',
    )
    config = parse_config(settings | changes, merge_explicit_keys(explicit_keys, changes), follows)
    if "loss" not in settings.get("passed", ()):  # A run with a custom loss stores no objective.
        require_trained_variance(config.loss.objective, config.diffusion.variance)
    return config


def merge_explicit_keys(file_keys: Iterable[str], override_keys: Iterable[str]) -> frozenset[str]:
    """Returns the union of the keys.

    If the overrides set `train.init_from`, the file's model and diffusion settings stop being
    explicit, so that the pretrained model replaces them as it replaces those of a preset.
    """
    override_keys = frozenset(override_keys)
    replaced = ("model", "diffusion") if "train.init_from" in override_keys else ()
    return override_keys | {name for name in file_keys if name.partition(".")[0] not in replaced}


def override_config(
    config: Config, settings: Mapping[str, Any], given: Iterable[str] | None = None
) -> Config:
    """Returns `config` with `settings`, by dotted name. `given` replaces its explicit keys."""
    explicit_keys = config.given if given is None else given
    return parse_config(flatten_config(config) | dict(settings), explicit_keys, config.follows)


def reset_settings(config: Config, names: tuple[str, ...]) -> Config:
    """Returns `config` with the settings in `names` at their schema defaults."""
    retained = {name: v for name, v in flatten_config(config).items() if name not in names}
    return parse_config(retained, config.given & retained.keys(), config.follows)


def config_to_tables(config: Config, exclude: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns nested TOML tables. None is omitted: it is the default of every optional field."""
    settings = flatten_config(config).items()
    return _unflatten_settings(
        {name: v for name, v in settings if v is not None and name not in exclude}
    )


def parse_config(
    settings: Mapping[str, Any], explicit_keys: Iterable[str] = (), follows: Iterable[str] = ()
) -> Config:
    """Returns a validated `Config` from values by dotted name. Run metadata is ignored."""
    settings = {k: v for k, v in settings.items() if k.partition(".")[0] not in RUN_METADATA_KEYS}
    for name in settings:
        _require_known_setting(name)
    explicit_keys = frozenset(explicit_keys)
    if "model.widths" in explicit_keys:
        adapted = _adapt_settings_to_widths(flatten_config(Config()) | settings)
        settings |= {name: value for name, value in adapted.items() if name not in explicit_keys}
    config = _order_warmup_and_decay(
        parse_dataclass(Config, _unflatten_settings(settings)), explicit_keys
    )
    provenance = Provenance(explicit_keys, frozenset(follows), flatten_config(config))
    return dataclasses.replace(config, provenance=provenance)


def _require_known_setting(name: str) -> None:
    suffix = "." + name.rpartition(".")[2]
    matches = [known for known in POLICIES if known.endswith(suffix) and name not in POLICIES]
    require(not matches, f"Unknown setting {name!r}: did you mean {' or '.join(matches)}?")
    require_choice("setting", name, POLICIES)


def _order_warmup_and_decay(config: Config, explicit_keys: frozenset[str]) -> Config:
    """Makes the decay end after the warmup, by moving whichever of the two is not explicit."""
    train = config.train
    if train.decay_steps is None or train.decay_steps > train.warmup_steps:
        return config
    require(
        len(explicit_keys & {"train.warmup_steps", "train.decay_steps"}) == 1,
        f"train.decay_steps is {train.decay_steps}, but must be greater than "
        f"train.warmup_steps, {train.warmup_steps}.",
    )
    if "train.decay_steps" in explicit_keys:
        train = dataclasses.replace(train, warmup_steps=choose_warmup_steps(train.decay_steps))
    else:
        train = dataclasses.replace(train, decay_steps=max(train.steps, train.warmup_steps + 1))
    return dataclasses.replace(config, train=train)


def _adapt_settings_to_widths(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns attention levels, a head width and a group count that are valid for the widths."""
    widths, head_width = settings["model.widths"], settings["model.head_width"]
    try:
        attention = [level for level in settings["model.attention"] if level < len(widths)]
        attention_widths = [widths[level] for level in (*attention, -1)]
        return {
            "model.attention": attention,
            "model.head_width": head_width and math.gcd(head_width, *attention_widths),
            "model.groups": math.gcd(settings["model.groups"], *widths),
        }
    except (TypeError, IndexError):  # Validation reports the invalid setting.
        return {}


def flatten_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Converts nested tables to values by dotted name."""
    settings: dict[str, Any] = {}
    for section, table in tables.items():
        if isinstance(table, Mapping):
            settings |= {f"{section}.{name.replace('-', '_')}": v for name, v in table.items()}
        else:
            settings[section] = table
    return settings


def _unflatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[key] = value
    return tables


def _read_settings(source: PathLike) -> tuple[dict[str, Any], set[str]]:
    """Returns the settings by dotted name, and the explicit keys: those of a user's file."""
    is_preset = source in list_presets()
    path = as_path(PRESET_DIRECTORY / f"{source}.toml" if is_preset else source)
    if not path.exists() or path.is_dir():
        require(path.suffix != ".toml", f"The config file {source} does not exist.")
        require_choice("preset", str(source), list_presets())
    settings = flatten_tables(read_toml(path))
    preset = settings.pop("preset", None)
    is_user_file = not (
        is_preset or "format_version" in settings or is_within(path, PRESET_DIRECTORY)
    )
    explicit_keys = set(settings) - {"follows"} if is_user_file else set()
    if preset is None:
        return settings, explicit_keys
    require_choice("preset", preset, list_presets())
    return _read_settings(preset)[0] | settings, explicit_keys
