"""Builds the record in a run's config.toml, and compares records to validate a resumed run."""

import os
from typing import Any

from ddpm_jax.config.loading import (
    METHOD_COMMANDS,
    config_to_tables,
    flatten_tables,
    override_config,
)
from ddpm_jax.config.policy import POLICIES, list_component_settings
from ddpm_jax.config.schema import Config, flatten_config
from ddpm_jax.data.dataset import Dataset, to_printable
from ddpm_jax.data.source_uri import to_absolute_source, to_toml_path
from ddpm_jax.diffusion.labels import sort_class_names
from ddpm_jax.errors import format_list, require
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import is_remote
from ddpm_jax.storage.dataset_lookup import (
    Changes,
    describe_dataset,
    find_dataset_changes,
    read_stored_config,
)
from ddpm_jax.storage.run_directory import Record, RunDirectory
from ddpm_jax.training.setup.builders import ComponentOverrides

_IMMUTABLE_METADATA = (
    "dataset.channels",
    "dataset.condition_shape",
    "passed model",
    "passed optimizer",
)
"""The entries besides settings that determine the shape or meaning of the stored state."""


def build_run_record(
    config: Config, overrides: ComponentOverrides, dataset_table: dict[str, Any], run: RunDirectory
) -> Record:
    """Returns the contents of config.toml, with absolute paths and without overridden settings."""
    sources = {
        name: getattr(config.data, name) for name in ("source", "condition", "vector", "tfds_dir")
    }
    sources["validation"] = config.data.validation_source
    paths = {f"data.{name}": to_absolute_source(path) for name, path in sources.items() if path}
    if config.train.init_from:
        paths["train.init_from"] = to_toml_path(config.train.init_from)
    overridden = list_component_settings(*overrides.names)
    tables = config_to_tables(override_config(config, paths), exclude=overridden)
    if not is_remote(run.path):  # Used to find data that was moved together with the run.
        dataset_table = dataset_table | {"run_folder": to_absolute_source(os.fspath(run.path))}
    tables |= overrides.method.tables
    return (
        ({"passed": overrides.names} if overrides.names else {})
        | tables
        | {"dataset": dataset_table}
    )


def describe_training_data(
    dataset: Dataset, training: Dataset, validation: Dataset | None
) -> dict[str, Any]:
    """Returns the record's `[dataset]` table. `training` excludes the held-out examples."""
    metadata = describe_dataset(dataset) | {
        "flip": dataset.flip,
        "set_aside": len(dataset) - len(training),
        "validation": compute_fingerprint([describe_dataset(validation)]) if validation else "",
        "reading": to_printable(dataset.reading),
    }
    return metadata | ({"spec": dataset.spec.to_table()} if dataset.spec else {})


def get_validation_start(
    record: Record | None, metadata: dict[str, Any], changes: set[str], step: int
) -> int:
    """Returns the step up to which validation losses were measured on other examples."""
    stored, fingerprint = (record or {}).get("dataset", {}), metadata["validation"]
    has_changed = any(name.startswith("dataset.") or name == "train.batch_size" for name in changes)
    has_changed |= fingerprint not in ("", stored.get("validation", fingerprint))
    return step if has_changed else min(stored.get("validation_start", 0), step)


def require_custom_components(
    run: RunDirectory, record: Record, overrides: ComponentOverrides
) -> None:
    """Raises if the run needs a component whose code is not stored and is not in `overrides`."""
    for table, command in METHOD_COMMANDS.items():
        require(
            table in overrides.method.tables or table not in record,
            f"{run.path} is a {table} run. Resume it with its original `{command}` command.",
        )
    for component in ("model", "optimizer"):
        require(
            component in overrides.names or component not in record.get("passed", ()),
            f"{run.path} was trained with a custom {component}, whose code is not stored.\n"
            f"Resume it in Python: ddpm.train(config, workdir, {component}=...).",
        )


def validate_resume(
    run: RunDirectory, stored: Record, new: Record, allow_changes: bool
) -> set[str]:
    """Raises if the resume policy forbids a change. Returns the names of the guarded changes."""
    changes = _find_changes(run, stored, new)
    has_immutable = any(_is_immutable(name, values) for name, values in changes.items())
    summary = format_list((f"{n} {a!s:.40} → {b!s:.40}" for n, (a, b) in changes.items()), 12)
    if any(name.startswith("dataset.") for name in changes):
        summary += f". The data is now read as: {new['dataset']['reading'] or 'passed in data='}"
    hint = "" if has_immutable else "--allow-changes to resume with the new values, "
    require(
        not changes or (allow_changes and not has_immutable),
        f"{run.path} was trained with different settings: {summary}.\n"
        f"Use the stored settings and data to resume, {hint}another --workdir, "
        "or --overwrite to restart.",
    )
    return set(changes)


def _find_changes(run: RunDirectory, stored: Record, new: Record) -> Changes:
    """Returns the differences that affect what the model learns."""
    before, after = _flatten_record(run, stored), _flatten_record(run, new)
    # A record omits the settings of a custom component, so those cannot be compared.
    ignored = set(list_component_settings(*{*stored.get("passed", ())} ^ {*new.get("passed", ())}))
    ignored |= {name for name, policy in POLICIES.items() if policy.on_resume == "mutable"}
    ignored.add("model.autoencoder")  # Its checksum is compared, so it may move.
    changes = {
        name: (before.get(name), after[name])
        for name in after
        if before.get(name) != after[name] and name not in ignored
    }
    return changes | find_dataset_changes(stored.get("dataset", {}), new["dataset"])


def _is_immutable(name: str, values: tuple[Any, Any]) -> bool:
    if name not in POLICIES:
        return name in _IMMUTABLE_METADATA or name.partition(".")[0] in METHOD_COMMANDS
    # Importance sampling of timesteps adds a loss history to the stored state.
    return POLICIES[name].on_resume == "immutable" or "importance" in values


def _flatten_record(run: RunDirectory, record: Record) -> dict[str, Any]:
    """Returns the settings and metadata to compare, by the names that error messages use."""
    config, dataset = read_stored_config(run, record), record.get("dataset", {})
    custom = record.get("passed", ())
    has_labels = config.model.conditional or "model" in custom
    return {
        **flatten_config(config),
        **{f"passed {name}": name in custom for name in ("model", "optimizer", "loss")},
        **flatten_tables({table: record.get(table, {}) for table in METHOD_COMMANDS}),
        "flip": dataset.get("flip", config.data.flip),
        "held-out examples": dataset.get("set_aside", 0),
        "dataset.classes": sort_class_names(dataset.get("classes", ())) if has_labels else None,
    }
