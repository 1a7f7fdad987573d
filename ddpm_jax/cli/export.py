"""`ddpm-jax export`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from ddpm_jax.cli.options import ModelOptions, SamplerOptions
from ddpm_jax.cli.parsing import parse_arguments, reject_unused_options
from ddpm_jax.exporting.config import ExportFormat
from ddpm_jax.runtime.atomic_io import require_no_input, reserve_file
from ddpm_jax.runtime.jax_setup import start_jax

if TYPE_CHECKING:
    from ddpm_jax.storage.model_io import StoredModel

CARD_OPTIONS = ("scores", "repository")


@dataclass(frozen=True, kw_only=True)
class Options(SamplerOptions):
    """Exports a model, to share it or to serve it. The sampler options apply to stablehlo."""

    out: str
    """The output directory, or for stablehlo the output file."""
    format: ExportFormat = "diffusers"
    """diffusers: a pipeline. ddpm-jax: any model, for the Hugging Face Hub. stablehlo: the entire
    sampler, for jax.export.deserialize."""
    scores: str | None = None
    """A JSON file from `evaluate --out`, for the model card."""
    repository: str | None = None
    """The Hugging Face id, user/name, for the code in the model card. Nothing is uploaded."""
    data_units: bool = False
    """Make a stablehlo program take conditions and return samples in the data's units, such as 0
    to 255, instead of on the model's scale."""
    overwrite: bool = False
    """Replace an earlier export at OUT."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.scores]

    def load_stored_model(self) -> "StoredModel":
        from ddpm_jax.storage.model_io import load_stored_model

        start_jax(join_hosts=False)
        return load_stored_model(self.model, None, self.step, self.dtype, self.image_size)


def main(arguments: Sequence[str]) -> None:
    """Export a model for the Hugging Face Hub, for diffusers, or as StableHLO."""
    options: Options = parse_arguments("export", Options, arguments)
    if options.format == "stablehlo":
        _export_program(options)
    else:
        _export_directory(options)


def _export_directory(options: Options) -> None:
    reject_unused_options(options, ["dtype"], "on exported weights, which are float32")
    model_names = {entry.name for entry in fields(ModelOptions)}
    names = [entry.name for entry in fields(SamplerOptions) if entry.name not in model_names]
    reject_unused_options(options, [*names, "data_units"], "without --format stablehlo")
    require_no_input(options.out, options.list_input_paths())
    from ddpm_jax.exporting.api import export
    from ddpm_jax.exporting.provenance import read_scores

    scores = read_scores(options.scores) if options.scores else None
    export(
        options.load_stored_model(),
        options.out,
        options.overwrite,
        format=options.format,
        scores=scores,
        repository=options.repository,
    )
    print(f"Wrote {options.out}")


def _export_program(options: Options) -> None:
    reject_unused_options(options, CARD_OPTIONS, "on stablehlo, which has no model card")
    arguments = ["seed", "label"] + ["condition", "vector"] * (options.sampler != "tuned")
    reject_unused_options(options, arguments, "on stablehlo: it is an argument of the program")
    with reserve_file(options.out, options.overwrite, options.list_input_paths()) as file:
        from ddpm_jax.interop.stablehlo import format_signature, serialize_sampler

        model = options.load_stored_model().model
        options = options.apply_model_defaults(model)
        conditions = options.open_conditions(model) if options.sampler == "tuned" else None
        rule = options.build_rule(model, conditions)
        file.write(
            serialize_sampler(model, options.data_units, sampler=rule, **options.guidance_options)
        )
    units = "in the data's units" if options.data_units else "on the model's scale"
    print(f"Wrote {file.name}: {format_signature(model)}, {units}")
