"""`export`: writes a model in one of the export formats."""

from collections.abc import Mapping
from typing import Any, get_args

from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import format_list, require, require_choice
from ddpm_jax.exporting.config import ExportFormat
from ddpm_jax.exporting.hub_directory import export_hub_directory
from ddpm_jax.exporting.provenance import build_provenance
from ddpm_jax.interop.diffusers import exporting as diffusers
from ddpm_jax.interop.stablehlo import serialize_sampler
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.paths import PathLike
from ddpm_jax.storage.model_io import StoredModel, load_stored_model


def export(
    model: Model | StoredModel | PathLike,
    path: PathLike,
    overwrite: bool = False,
    *,
    format: ExportFormat = "diffusers",
    scores: Mapping[str, Any] | None = None,
    repository: str | None = None,
    data_units: bool = False,
    **settings: Any,
) -> None:
    """Exports a model, to share it or to serve it.

    Args:
        model: A `Model`, or anything that `load` takes. Only a run directory gives the export its
            training settings and the `DataSpec`, with which commands read data for the model.
        path: A local or `gs://` path. For "stablehlo" it is a file. Otherwise it is a directory,
            which must be new, empty or an earlier export.
        overwrite: Whether to replace an earlier export at `path`.
        format: "diffusers" writes a pipeline, and names any setting that diffusers cannot express.
            "ddpm-jax" writes any model as a directory for the Hugging Face Hub, which `load`
            reads. "stablehlo" writes the entire sampler for `jax.export.deserialize`: it maps
            uint32 seeds [n], and any labels, condition and vector, to [n, *model.data_shape].
        scores: The result of `evaluate`, for the model card.
        repository: The Hub id, user/name, for the code in the model card.
        data_units: For "stablehlo": take conditions and return samples in the data's units.
            By default both are on the model's scale, as for `sample`.
        **settings: For "stablehlo": the sampler and guidance options of `sample`.
    """
    require_choice("format", format, get_args(ExportFormat))
    card_options = {"scores": scores, "repository": repository}
    program_options = {"data_units": data_units or None} | settings
    unused = card_options if format == "stablehlo" else program_options
    names = [name for name, value in unused.items() if value is not None]
    require(not names, f"{format_list(names)} has no effect on the format {format!r}. Omit it.")
    if isinstance(model, Model):
        model = StoredModel(model)
    elif not isinstance(model, StoredModel):
        atomic_io.require_no_input(path, [model])
        model = load_stored_model(model)

    if format == "stablehlo":
        with atomic_io.reserve_file(path, overwrite) as file:
            file.write(serialize_sampler(model.model, data_units, **settings))
    elif format == "ddpm-jax":
        provenance = build_provenance(model, scores, repository)
        export_hub_directory(model.model, path, overwrite, provenance)
    else:
        diffusers.export(model.model, path, overwrite, build_provenance(model, scores, repository))
