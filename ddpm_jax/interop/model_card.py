"""The README.md of an export, which the Hugging Face Hub shows as its model card.

Users' text, such as class names, appears in code spans only, and never in the YAML header.
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli_w
from etils import epath

from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network
from ddpm_jax.diffusion.normalization import Normalization, get_default_units
from ddpm_jax.runtime.atomic_io import write_atomically
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.tree_utils import count_params

MODEL_CARD, SAMPLE_GRID = "README.md", "samples.png"
PLACEHOLDER_REPOSITORY = "USER/NAME"
MAX_LISTED_VALUES = 100

Scores = Mapping[str, Mapping[str, Any]]
"""For each metric, its "value" and any details, such as the number of samples."""


@dataclass(frozen=True)
class Provenance:
    """What a card states besides the model's definition. None of it contains a path."""

    repository: str = PLACEHOLDER_REPOSITORY
    """The Hub id in the code examples."""
    record: Mapping[str, Any] = field(default_factory=dict)
    """The training settings, from `redact_record`."""
    step: int = 0
    """The training step of the weights, or 0 if it is unknown."""
    dataset_name: str | None = None
    """The name of a public data set: digits or tfds:NAME."""
    is_fine_tuned: bool = False
    scores: Scores = field(default_factory=dict)


def render_model_card(
    model: Model,
    library: str,
    usage: str,
    provenance: Provenance | None = None,
    grid_caption: str | None = None,
) -> str:
    """Returns the card as Markdown with a YAML header.

    Args:
        model: The exported model.
        library: The name of the library that loads the export.
        usage: Markdown that shows how to load and sample it.
        provenance: The model's training data, settings and scores.
        grid_caption: Markdown that describes samples.png, or None if the export has no grid.
    """
    provenance = provenance or Provenance()
    name = provenance.repository.partition("/")[2]
    is_named = provenance.repository != PLACEHOLDER_REPOSITORY
    tables = {name: table for name, table in provenance.record.items() if name != "dataset"}
    sections = {
        "Samples": grid_caption and f"![Samples]({SAMPLE_GRID})\n\n{grid_caption}",
        "Usage": usage.strip(),
        "Data": _format_bullets(_describe_data(model, provenance)),
        "Model": _format_bullets(_describe_model(model, provenance)),
        "Scores": _format_scores(provenance.scores),
        "Training settings": tables and f"```toml\n{tomli_w.dumps(tables)}```",
    }
    blocks = [
        _format_header(model, library),
        f"# {format_code(name) if is_named else 'Diffusion model'}",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    return "\n\n".join(blocks) + "\n"


def write_model_card(directory: epath.Path, text: str) -> None:
    """Writes the card, unless the directory has one that the user wrote or edited."""
    path = directory / MODEL_CARD
    if path.exists() and not _is_unedited(path.read_bytes()):
        log_message(f"{path} was edited, so it is not replaced. Delete it to get a new model card.")
    else:
        write_atomically(path, _append_signature(text.encode()))


def format_code(value: object) -> str:
    """Returns a Markdown code span, in which no character of `value` is markup."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if text and fence == "`" else f"{fence} {text} {fence}"


def _append_signature(content: bytes) -> bytes:
    return content + f"\n<!-- ddpm_jax {zlib.crc32(content):08x} -->\n".encode()


def _is_unedited(content: bytes) -> bool:
    return content == _append_signature(content.rpartition(b"\n<!-- ddpm_jax ")[0])


def _format_header(model: Model, library: str) -> str:
    lines = [f"library_name: {library}"]
    if model.is_image_model and not model.condition:
        lines.append("pipeline_tag: unconditional-image-generation")
    elif model.is_image_model and model.condition and model.condition.units.pixels:
        lines.append("pipeline_tag: image-to-image")
    tags = ["diffusion", "ddpm-jax"] + ["latent-diffusion"] * isinstance(model.codec, LatentCodec)
    return "\n".join(["---", *lines, f"tags: [{', '.join(tags)}]", "---"])


def _describe_data(model: Model, provenance: Provenance) -> dict[str, Any]:
    dataset, condition = provenance.record.get("dataset", {}), model.condition
    vector = condition and condition.vector
    return {
        "Data set": provenance.dataset_name and format_code(provenance.dataset_name),
        "Number of examples": _format_count(dataset.get("images")),
        "Held out for validation": _format_count(dataset.get("set_aside")),
        "Example": _describe_array(model.data_shape, model.units or get_default_units(model.shape)),
        "Columns": _format_values(map(format_code, dataset.get("spec", {}).get("columns", ()))),
        "Classes": _format_values(map(format_code, model.classes)),
        "Condition": condition and _describe_array(condition.shape, condition.units),
        "Vector": vector and _describe_array(vector.shape, vector.units),
    }


def _describe_array(shape: tuple[Any, ...], units: Normalization) -> str:
    if units.class_ids:
        values = f"a class map with the IDs {_format_values(map(str, units.class_ids))}"
    elif units.range:
        values = "pixels from {:g} to {:g}".format(*units.range)
    else:
        values = "real values"
    return f"shape {shape}, {values}" + ", with missing values" * units.has_missing_values


def _describe_model(model: Model, provenance: Provenance) -> dict[str, Any]:
    network = type(module).__name__ if (module := find_network(model)) else "custom"
    return {
        "Network": f"{network}, {count_params(model.params):,} parameters",
        "Latent shape": model.codec and model.shape,
        "Autoencoder": _describe_autoencoder(model),
        "Diffusion": f"{model.schedule.T:,} timesteps, {model.prediction} prediction",
        "Default sampler in ddpm_jax": model.defaults and format_code(model.defaults),
        "Distilled": model.fixed_timesteps and "yes, so it supports no other sampler",
        "Fine-tuned": provenance.is_fine_tuned and "yes",
        "Training steps": _format_count(provenance.step),
    }


def _describe_autoencoder(model: Model) -> str | None:
    """Names one from the Hub. The source of any other is a local path."""
    spec = model.codec.spec if isinstance(model.codec, LatentCodec) else None
    return format_code(f"{spec.source}@{spec.revision}") if spec and spec.revision else None


def _format_scores(scores: Scores) -> str:
    def format_detail(name: str, value: Any) -> str:
        return format_code(
            f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}"
        )

    rows = [
        [
            format_code(metric),
            f"{result['value']:.4g}" if math.isfinite(result["value"]) else "undefined",
            ", ".join(format_detail(*item) for item in result.items() if item[0] != "value"),
        ]
        for metric, result in scores.items()
    ]
    table = [["Metric", "Value", "Details"], ["---"] * 3, *rows]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in table]
    return "\n".join(lines) if rows else "No scores were recorded."


def _format_bullets(facts: Mapping[str, Any]) -> str:
    return "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value)


def _format_count(count: object) -> str | None:
    return f"{count:,}" if isinstance(count, int) and count else None


def _format_values(values: Iterable[str]) -> str:
    """Unlike `format_list`, it never truncates a value, which would leave a code span open."""
    listed = list(values)
    omitted_count = len(listed) - MAX_LISTED_VALUES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(listed[:MAX_LISTED_VALUES]) + suffix
