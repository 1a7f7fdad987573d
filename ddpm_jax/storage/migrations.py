"""Converts what is read from a run of format 1 or 2 to the current format. No file is rewritten.

`model.json` needs no conversion: the defaults of its newer fields are the old behaviour.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ddpm_jax.data.splits import ALL_SPLITS
from ddpm_jax.storage.checkpoints import Parts

_MOMENT_NAMES = {"mu": "mean", "nu": "square"}


def upgrade_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the content of a `config.toml` of format `version` in the current format."""
    if "dataset" in record:  # A saved model has no settings.
        for upgrade in (_add_format_1_data_settings, _add_format_2_data_spec)[version - 1 :]:
            record = upgrade(record)
    return record


def upgrade_checkpoint(parts: Parts, read_metrics: Callable[[], list[dict[str, Any]]]) -> Parts:
    """Returns a training checkpoint in the current format.

    The keys identify format 1, because a resumed run has old checkpoints and a new `config.toml`.
    """
    if not any("-" in name and "/" not in name for name in parts.get("optimizer", ())):
        return parts
    return parts | {
        "optimizer": _rename_format_1_optimizer_state(parts["optimizer"]),
        "losses": _estimate_format_1_losses(read_metrics(), int(parts["counters"]["step"])),
    }


def may_lack_final_milestone(version: int) -> bool:
    """Returns True for format 1, which did not mark or keep the weights at which a run finished."""
    return version == 1


def _add_format_1_data_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 quantized all data to 8 bits, and treated a fourth channel as alpha."""
    implied = {"bits": 8, "channels": record["dataset"].get("channels")}
    return record | {"data": implied | record.get("data", {})}


def _add_format_2_data_spec(record: dict[str, Any]) -> dict[str, Any]:
    """Adds the `DataSpec` that formats 1 and 2 implied."""
    data = record.get("data", {})
    spec = {
        name: data[name] for name in ("layout", "range", "bits", "label_column") if name in data
    }
    spec |= {"folded_shape": data["shape"]} if "shape" in data else {}
    rules = {"reads_boolean_columns": False, "validation_splits": ["validation", "test"]}
    spec |= rules | ({"condition": rules} if "condition" in record["dataset"] else {})
    # They read splits whose names they did not recognize as one.
    metadata = {"spec": spec, "fallback_splits": [ALL_SPLITS]}
    return record | {"dataset": record["dataset"] | metadata}


def _rename_format_1_optimizer_state(stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Format 1 named the optimizer's arrays by optax's paths, such as 1-0-mu-conv_in-bias."""
    state = {"learning_rate": np.zeros((), np.float32)}
    for name, array in stored.items():
        if moment := re.search(r"-0-(mu|nu)-(.+)", name):
            state[f"{_MOMENT_NAMES[moment[1]]}/{moment[2].replace('-', '/')}"] = array
        elif name.endswith("-count"):  # Muon has two counts, which are equal.
            state["updates"] = array
    return state


def _estimate_format_1_losses(metrics: list[dict[str, Any]], step: int) -> dict[str, np.ndarray]:
    """Format 1 stored no loss window, so the last logged loss fills it."""
    losses = [row["loss"] for row in metrics if row["step"] <= step and row["loss"] is not None]
    if not losses:
        return {}
    return {"first": np.array(max(losses[0], 1.0)), "recent": np.full(min(step, 50), losses[-1])}
