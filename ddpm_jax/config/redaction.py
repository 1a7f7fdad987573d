"""Removes paths from the record of a run, so that it can be published."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

from ddpm_jax.config.schema import list_sections

_PUBLIC_METADATA: dict[str, tuple[str, ...]] = {
    "dataset": ("images", "set_aside", "spec"),
    "distillation": ("calls", "guidance", "autoguidance"),
}


def redact_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the known entries of a run's `config.toml` that cannot contain a path.

    Every free-text setting is removed, so a new one is private by default. The exception is
    `data.condition = "downscale:N"`, which is needed to read data for the model.
    """
    names = dict(_PUBLIC_METADATA)
    for section in list_sections():
        section_type: Any = section.type
        names[section.name] = tuple(
            entry.name for entry in fields(section_type) if not _is_free_text(entry.type)
        )
    public = {
        section: {name: table[name] for name in names[section] if name in table}
        for section, table in record.items()
        if section in names and isinstance(table, dict)
    }
    if "data" in public and str(record["data"].get("condition")).startswith("downscale:"):
        public["data"]["condition"] = record["data"]["condition"]
    return {name: record[name] for name in ("seed", "passed") if name in record} | public


def _is_free_text(annotation: Any) -> bool:
    return annotation is str or any(map(_is_free_text, get_args(annotation)))
