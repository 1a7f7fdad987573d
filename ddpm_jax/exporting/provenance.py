"""Collects what a model card states about the training run, without any path."""

import json
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ddpm_jax.config.redaction import redact_record
from ddpm_jax.errors import UserError, require
from ddpm_jax.interop.hub import is_repository_id
from ddpm_jax.interop.model_card import PLACEHOLDER_REPOSITORY, Provenance, Scores
from ddpm_jax.runtime.paths import PathLike, as_path
from ddpm_jax.storage.model_io import StoredModel

_PUBLIC_DETAILS = ("features", "sampler", "note")
"""The text in `evaluate`'s results that a card shows. Other text may name the user's files."""


def build_provenance(
    stored: StoredModel, scores: Mapping[str, Any] | None, repository: str | None
) -> Provenance:
    """Returns the redacted record of `stored`, with its validation loss and `scores`."""
    require(
        repository is None or is_repository_id(repository),
        f"repository is {repository!r}, but must be a Hugging Face id: user/name.",
    )
    record = (stored.run and stored.run.read_record()) or {}
    source = record.get("data", {}).get("source", "")
    return Provenance(
        repository=repository or PLACEHOLDER_REPOSITORY,
        record=redact_record(record),
        step=stored.step,
        dataset_name=source if re.fullmatch(r"digits|tfds:\w[\w/:.]*", source) else None,
        is_fine_tuned="init_from" in record.get("train", {}),
        scores={**_get_validation_scores(stored), **_redact_scores(scores or {})},
    )


def read_scores(path: PathLike) -> dict[str, Any]:
    """Reads the JSON file that `ddpm-jax evaluate --out` writes."""
    try:
        scores = json.loads(as_path(path).read_bytes())
    except ValueError:
        scores = None
    if not isinstance(scores, dict):
        raise UserError(f"{path} is not a JSON object. Write it with `ddpm-jax evaluate --out`.")
    return scores


def _get_validation_scores(stored: StoredModel) -> Scores:
    rows = stored.run.read_metrics() if stored.run else []
    return {
        name: {"value": row[name]}
        for row in rows
        for name in ("validation_loss", "training_loss")
        if row["step"] == stored.step and row.get(name) is not None
    }


def _redact_scores(scores: Mapping[str, Any]) -> Scores:
    """Accepts the floats of `ddpm.evaluate`, and the detailed results of the command."""
    redacted = {}
    for metric, score in scores.items():
        result = score if isinstance(score, Mapping) else {"value": score}
        require(
            isinstance(result.get("value"), Real),
            f"The score {metric!r:.40} is {score!r:.80}, but must be a number or have a 'value'.",
        )
        redacted[metric] = {
            name: value for name, value in result.items() if _is_public_detail(name, value)
        }
    return redacted


def _is_public_detail(name: str, value: Any) -> bool:
    if isinstance(value, str):  # The sampler of saved samples is "saved in PATH".
        return name in _PUBLIC_DETAILS and not re.search(r"[/\\]|^saved in ", value)
    return isinstance(value, Real)
