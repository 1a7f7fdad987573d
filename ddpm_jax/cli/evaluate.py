"""`ddpm-jax evaluate`."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tyro.conf import Positional

from ddpm_jax.cli.options import STEP_RULE_OPTIONS
from ddpm_jax.cli.parsing import parse_arguments, reject_unused_options
from ddpm_jax.cli.reference_data import ReferenceOptions
from ddpm_jax.cli.sample import GenerationOptions
from ddpm_jax.data.config import DataConfig
from ddpm_jax.errors import format_list, require
from ddpm_jax.evaluation.config import SAMPLES_PER_CONDITION, FeaturesName, Metric
from ddpm_jax.runtime import atomic_io, distributed
from ddpm_jax.runtime.jax_setup import start_jax
from ddpm_jax.runtime.paths import as_path, detect_directory_type

if TYPE_CHECKING:
    from ddpm_jax.diffusion.model import Model
    from ddpm_jax.evaluation.features import FeatureExtractor
    from ddpm_jax.evaluation.pipeline import Results

SAMPLING_OPTIONS = (
    *("num", "sampler", "steps", "label", "condition", "vector"),
    *("guidance", "autoguidance", "guidance_interval"),
    *STEP_RULE_OPTIONS,
)


@dataclass(frozen=True, kw_only=True)
class Options(ReferenceOptions, GenerationOptions):
    """Scores a model, or saved samples, against real data.

    The defaults follow the paper, except that a model with a default sampler uses that sampler.
    """

    model: Positional[str]
    """A run directory, diffusers directory or Hugging Face id; or saved samples (arrays or
    images)."""
    num: int = 50_000
    """The number of samples to generate, and the maximum number of ensembles."""
    samples_per_condition: int = SAMPLES_PER_CONDITION
    """The size of the ensemble for each held-out pair, for crps, spread_skill and psnr."""
    metrics: tuple[Metric, ...] = ()
    """bits (NLL) needs a model, and is (Inception score) needs Inception. crps, spread_skill and
    psnr need a conditional model. Default: those three for a paired model of non-image data, and
    else all the others that apply."""
    features: FeaturesName = "inception"
    """The feature extractor: DINOv2 for images unlike ImageNet's, pixels for non-image data.
    dinov2 means dinov2-small; published distances use dinov2-large."""
    inception_weights: str | None = None
    """A local copy of pt_inception-2015-12-05-6726825d.pth. None: download it once."""
    inception_sha256: str | None = None
    """The checksum of --inception-weights, if it is not the standard file."""
    bound_images: int | None = None
    """The number of random test images that bits/dim averages over. None: all."""
    bound_steps: int | None = None
    """Network evaluations (NFE) per image to estimate bits/dim. None: all T, which is exact."""
    out: str | None = None
    """The output JSON file."""
    overwrite: bool = False
    """Replace OUT if it exists."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.inception_weights]


def main(arguments: Sequence[str]) -> None:
    """Compute bits/dim, FID, IS, KID, precision, recall, memorization, CRPS and PSNR."""
    options: Options = parse_arguments("evaluate", Options, arguments)
    start_jax(options.cluster)
    with contextlib.ExitStack() as stack:
        with distributed.propagate_errors():
            file = None
            if options.out and distributed.is_main_process():
                reservation = atomic_io.reserve_file(
                    options.out, options.overwrite, options.list_input_paths()
                )
                file = stack.enter_context(reservation)
            model = None if _is_sample_set(options.model) else options.load_model()
        results = _score_model(options, model) if model else _score_saved_samples(options)
        if distributed.is_main_process():
            print(_format_results(results))
        if file:
            text = json.dumps(results, indent=2, ensure_ascii=False) + "\n"
            file.write(text.encode(errors="backslashreplace"))


def _is_sample_set(name: str) -> bool:
    path = as_path(name)
    return detect_directory_type(path) == "other" and (
        path.exists() or path.suffix in (".npz", ".npy")
    )


def _score_model(options: Options, model: "Model") -> "Results":
    from ddpm_jax.evaluation.pipeline import score_model

    metrics = _select_metrics(options, model)
    features = _load_features(options, metrics, model.is_image_model)
    reference = options.load_reference_data(model)
    labels = options.get_labels(model, options.num)
    conditions = options.open_conditions(model) if options.condition else None
    plan = options.plan_sampling(model, None if options.label is None else labels, conditions)
    sizes = options.bound_images, options.bound_steps, options.samples_per_condition
    return score_model(plan, reference, metrics, features, options.seed, *sizes)


def _score_saved_samples(options: Options) -> "Results":
    from ddpm_jax.evaluation.pipeline import SampleStream, score_samples
    from ddpm_jax.evaluation.reference_data import open_saved_samples
    from ddpm_jax.evaluation.statistics import iterate_metric_inputs

    model_options = [*SAMPLING_OPTIONS, "seed", "step", "dtype", "image_size"]
    reject_unused_options(options, model_options, "on saved samples")
    data = options.data
    require(data.source, "Saved samples need reference data. Pass --data.source.")
    metrics = _select_metrics(options, None)
    config = DataConfig(data.source, tfds_dir=data.tfds_dir, layout=data.layout)
    saved, reference = open_saved_samples(options.model, config)
    is_image_data = reference.dataset.get_units().pixels and saved.shape[-1] in (1, 3)
    features = _load_features(options, metrics, is_image_data)
    samples = SampleStream(len(saved), f"saved in {options.model}", iterate_metric_inputs(saved))
    return score_samples(samples, reference, metrics, features)


def _select_metrics(options: Options, model: "Model | None") -> set[str]:
    from ddpm_jax.evaluation.pipeline import ENSEMBLE_METRICS, select_metrics

    metrics = select_metrics(options.metrics, model, is_inception=options.features == "inception")
    if "bits" not in metrics:
        reject_unused_options(options, ["bound_images", "bound_steps"], "without the metric bits")
    if not metrics & ENSEMBLE_METRICS:
        reject_unused_options(options, ["samples_per_condition"], "without --metrics crps or psnr")
    if metrics == {"bits"}:
        reject_unused_options(
            options, SAMPLING_OPTIONS, "on the metric bits, which uses no samples"
        )
    return metrics


def _load_features(
    options: Options, metrics: set[str], is_image_data: bool
) -> "FeatureExtractor | None":
    from ddpm_jax.evaluation.features import load_feature_extractor
    from ddpm_jax.evaluation.pipeline import FEATURE_METRICS

    needs_features = metrics & FEATURE_METRICS
    if not needs_features or options.features != "inception":
        reject_unused_options(
            options, ["inception_weights", "inception_sha256"], "without Inception"
        )
    if not needs_features:
        return None
    return load_feature_extractor(
        options.features, is_image_data, options.inception_weights, options.inception_sha256
    )


def _format_results(results: "Results") -> str:
    def format_value(value: object) -> str:
        if isinstance(value, list):
            return format_list(map(format_value, value), 12)
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines, width = [], max(12, *map(len, results)) + 1
    for metric, result in results.items():
        details = "; ".join(
            f"{name} {format_value(v)}" for name, v in result.items() if name != "value"
        )
        # A CRPS is in the data's units, which may be very small.
        value = format(result["value"], ".4g" if metric.startswith("crps") else ".4f")
        lines.append(f"{metric:<{width}}{value:>10}   {details}")
    return "\n".join(lines)
