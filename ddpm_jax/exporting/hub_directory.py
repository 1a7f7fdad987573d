"""Exports a model in the ddpm-jax format: weights, defaults, a sample grid and a model card."""

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network
from ddpm_jax.exporting.sample_grid import render_sample_grid
from ddpm_jax.interop.model_card import SAMPLE_GRID, Provenance, render_model_card, write_model_card
from ddpm_jax.runtime.paths import PathLike
from ddpm_jax.storage.export_directory import encode_export, publish_export, reserve_export
from ddpm_jax.storage.model_io import serialize_params


def export_hub_directory(
    model: Model, path: PathLike, overwrite: bool, provenance: Provenance
) -> None:
    with reserve_export(path, overwrite) as directory:
        weights, guide_weights = serialize_params(model)
        record = dict(provenance.record)
        files = encode_export(model, weights, guide_weights, record, provenance.step)
        files[SAMPLE_GRID], caption = render_sample_grid(model)
        usage = _format_usage(model, provenance.repository)
        card = render_model_card(model, "ddpm-jax", usage, provenance, caption)
        publish_export(directory, files)
        write_model_card(directory, card)


def _format_usage(model: Model, repository: str) -> str:
    like = "" if find_network(model) else ", like=model"
    arguments, flags = ["model", "jax.random.key(0)", "4"], []
    lines = ["import jax", "import ddpm_jax as ddpm", ""]
    lines.append(f'model = ddpm.load("{repository}"{like})')
    if model.classes:
        arguments.append("labels=0")
    if model.condition:
        lines.append(f"condition = model.normalize_condition(values)  # {model.condition.shape}")
        arguments.append("condition=condition")
        flags.append("--condition SOURCE")
    if model.condition and (vector := model.condition.vector):
        lines.append(f"vector = model.normalize_vector(vector_values)  # {vector.shape}")
        arguments.append("vector=vector")
        flags.append("--vector SOURCE")
    lines.append(f"x = ddpm.sample({', '.join(arguments)})")
    lines.append(f"samples = model.to_data(x)  # {(4, *model.data_shape)}, in the data's units")
    python = "\n".join(["```python", *lines, "```"])
    if like:
        return f"The network is custom. `like` is a `ddpm.Model` with its code.\n\n{python}"
    return f"{python}\n\n```sh\n{' '.join(['ddpm-jax sample', repository, *flags])}\n```"
