"""Scores a model or a sample set against reference data, for `evaluate` and its command."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from ddpm_jax.data.dataset import Dataset, iterate_index_chunks
from ddpm_jax.data.sources import sample_random_subset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.errors import require, require_choice, require_count
from ddpm_jax.evaluation import metrics as formulas
from ddpm_jax.evaluation import neighbours
from ddpm_jax.evaluation.config import (
    MAX_SAMPLES_PER_CONDITION,
    SAMPLES_PER_CONDITION,
    EnsembleMetric,
    FeatureMetric,
    Metric,
)
from ddpm_jax.evaluation.ensembles import ChannelScores, compute_channel_scores
from ddpm_jax.evaluation.features import FeatureExtractor
from ddpm_jax.evaluation.held_out_ensembles import (
    iterate_ensembles,
    plan_target_ensembles,
    read_values,
    require_ensemble_model,
)
from ddpm_jax.evaluation.likelihood import compute_mean_bound
from ddpm_jax.evaluation.reference_data import ReferenceData
from ddpm_jax.evaluation.statistics import (
    FeatureStatistics,
    compute_reference_statistics,
    compute_statistics,
    to_metric_inputs,
)
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.progress import create_progress_bar

FEATURE_METRICS = frozenset(get_args(FeatureMetric))
ENSEMBLE_METRICS = frozenset(get_args(EnsembleMetric))

Results = dict[str, dict[str, Any]]
"""For each metric, its `value` and how it was measured."""


class SampleStream(NamedTuple):
    num: int
    sampler: str
    """A description, for the results."""
    batches: Iterator[np.ndarray]


def select_metrics(requested: Iterable[str], model: Model | None, is_inception: bool) -> set[str]:
    """Returns the `requested` metrics after checking them, or else the defaults for `model`."""
    metrics = set(requested)
    for metric in metrics:
        require_choice("metric", metric, get_args(Metric))
    metrics = metrics or _select_default_metrics(model, is_inception)
    if model and "bits" in metrics:
        model.require_not_distilled("The bound (the metric bits)")
    require(
        "bits" not in metrics or _has_bound(model),
        "The metric bits needs a model of pixels, with no autoencoder. Remove it from metrics.",
    )
    require(is_inception or "is" not in metrics, "The metric 'is' needs --features inception.")
    for metric in sorted(metrics & ENSEMBLE_METRICS):
        require_ensemble_model(model, f"The metric {metric}")
    return metrics | ({"spread_skill"} if "crps" in metrics else set())


def _select_default_metrics(model: Model | None, is_inception: bool) -> set[str]:
    metrics = {*FEATURE_METRICS, "copies"} - (set() if is_inception else {"is"})
    if model and model.condition and not (model.is_image_model or model.data_units.class_ids):
        # Inception, the default, takes only images.
        return {*ENSEMBLE_METRICS, *(() if is_inception else metrics)}
    return metrics | ({"bits"} if _has_bound(model) else set())


def _has_bound(model: Model | None) -> bool:
    return bool(model and model.pixel_range and not (model.fixed_timesteps or model.codec))


def score_model(
    plan: SamplingPlan,
    reference: ReferenceData,
    metrics: set[str],
    features: FeatureExtractor | None,
    seed: int,
    bound_images: int | None = None,
    bound_steps: int | None = None,
    samples_per_condition: int = SAMPLES_PER_CONDITION,
) -> Results:
    """Scores `plan.model`. `seed` selects the test examples for the bound and the conditions."""
    # The sampler and the features are checked before the bound, which may take hours.
    needs_samples = metrics - ENSEMBLE_METRICS - {"bits"}
    samples = _create_sample_stream(plan, reference, seed) if needs_samples else None
    real = compute_reference_statistics(reference.dataset, features) if features else None
    results: Results = {}
    if metrics & ENSEMBLE_METRICS:
        results |= _score_ensembles(plan, reference, metrics, seed, samples_per_condition)
    if "bits" in metrics:
        results["bits_per_dim"] = _score_bound(plan, reference, seed, bound_images, bound_steps)
    if samples:
        results |= score_samples(samples, reference, metrics, features, real)
    if plan.model.codec and not plan.model.data_units.class_ids:  # Class codes are lossless.
        reconstruction = _score_reconstruction(plan, reference, metrics, features, real, seed)
        results |= {f"{name}_reconstruction": result for name, result in reconstruction.items()}
    return results


def score_samples(
    samples: SampleStream,
    reference: ReferenceData,
    metrics: set[str],
    features: FeatureExtractor | None,
    real: FeatureStatistics | None = None,
) -> Results:
    """Computes all `metrics` but bits, in one pass. `real` defaults to the reference statistics."""
    _require_enough_samples(samples.num)
    config, dataset = reference.config, reference.dataset
    context = {"samples": samples.num, "sampler": samples.sampler}
    subsample = _Subsample(samples.num, neighbours.get_max_query_count(dataset.shape))
    results, batches = {}, map(subsample.add_batch, samples.batches)
    if features:
        real = real or compute_reference_statistics(dataset, features)
        generated = compute_statistics(batches, features, samples.num)
        for metric, result in _compare_statistics(generated, real, metrics).items():
            results[metric] = result | context | {"features": features.name}
            if metric != "is":
                results[metric] |= {"real_images": real.num, "data": config.source}
            if caveat := features.format_caveat(metric):
                results[metric]["note"] = caveat
    if "copies" in metrics:
        for _ in batches:
            continue
        training, held_out = reference.split_held_out()
        if held_out and dataset.units:
            held_out = held_out.with_normalization(dataset.units)
        queries = np.concatenate(subsample.batches)
        counts = {"samples": len(queries), "held_out_images": len(held_out or ())}
        score = neighbours.compute_memorization_score(queries, training, held_out)
        results["copies"] = score._asdict() | context | counts
    return results


def _require_enough_samples(num: int) -> None:
    require(num >= 2, f"The metrics need at least 2 samples, got {num}.")


def _create_sample_stream(plan: SamplingPlan, reference: ReferenceData, seed: int) -> SampleStream:
    """Unless `plan` sets them, classes cycle, and conditions come from held-out pairs."""
    _require_enough_samples(plan.num)
    model, labels = plan.model, None
    if model.condition and plan.conditions is None:
        test = reference.sample_test_set(model, plan.num, seed)
        plan = replace(plan, conditions=test.condition)
        labels = None if test.labels is None else np.resize(test.labels, plan.num)
    if plan.labels is None and model.classes and "labels" not in model.conditioning:
        cycled = np.arange(plan.num) % model.num_classes
        plan = replace(plan, labels=cycled if labels is None else labels)
    rule = plan.build_rule()
    batches = (to_metric_inputs(model, batch) for batch in plan.generate_batches(rule))
    return SampleStream(plan.num, plan.describe_sampler(rule), batches)


def _score_ensembles(
    plan: SamplingPlan, reference: ReferenceData, metrics: set[str], seed: int, size: int
) -> Results:
    require_count("samples_per_condition", size, MAX_SAMPLES_PER_CONDITION)
    require(
        size >= 2 or metrics & ENSEMBLE_METRICS == {"psnr"},
        f"crps and spread_skill need samples_per_condition of at least 2, got {size}.",
    )
    test = reference.sample_test_set(plan.model, plan.num, seed)
    plan = plan_target_ensembles(plan, test)
    rule = plan.build_rule()
    scores = compute_channel_scores(iterate_ensembles(plan, rule, test, size))
    context = {"conditions": len(test), "samples_per_condition": size}
    details = {"sampler": plan.describe_sampler(rule), "data": reference.describe_test_set(test)}
    results = _summarize_scores(plan.model, scores, metrics)
    return {name: result | context | details for name, result in results.items()}


def _summarize_scores(model: Model, scores: ChannelScores, metrics: set[str]) -> Results:
    black, white = model.pixel_range or (0, 0)
    summary = scores.summarize(peak=white - black or None)
    results: Results = {name: {"value": v} for name, v in summary.items() if name in metrics}
    if "crps" in results and len(scores.crps) > 1 and not model.pixel_range:
        results["crps"]["channels"] = scores.crps.tolist()
    return results


def _score_reconstruction(
    plan: SamplingPlan,
    reference: ReferenceData,
    metrics: set[str],
    features: FeatureExtractor | None,
    real: FeatureStatistics | None,
    seed: int,
) -> Results:
    """Scores encoded and decoded real examples, which show the limit that the codec sets."""
    model = plan.model
    results: Results = {}
    if features:
        subset = sample_random_subset(reference.dataset, plan.num, seed)
        batches = (to_metric_inputs(model, z) for _, z in _iterate_latents(model, subset))
        samples = SampleStream(len(subset), "none: encoded and decoded real examples", batches)
        results |= score_samples(samples, reference, metrics & FEATURE_METRICS, features, real)
    if point_metrics := metrics & {"crps", "psnr"}:
        test = reference.sample_test_set(model, plan.num, seed)
        scores = compute_channel_scores(
            (np.asarray(model.to_data(z))[:, None], read_values(model, test, rows))
            for rows, z in _iterate_latents(model, test)
        )
        context = {"images": len(test), "data": reference.describe_test_set(test)}
        summary = _summarize_scores(model, scores, point_metrics)
        results |= {name: result | context for name, result in summary.items()}
    return results


def _iterate_latents(model: Model, dataset: Dataset) -> Iterator[tuple[np.ndarray, Any]]:
    with create_progress_bar(
        "Reconstructing", len(dataset), "image", show=distributed.is_main_process()
    ) as bar:
        for rows in iterate_index_chunks(len(dataset), dataset.shape):
            yield rows, model.encode(as_float(dataset.examples(rows)))
            bar.update(len(rows))


def _score_bound(
    plan: SamplingPlan,
    reference: ReferenceData,
    seed: int,
    max_images: int | None,
    steps: int | None,
) -> dict[str, Any]:
    test = reference.sample_test_set(plan.model, max_images, seed)
    rounding = "" if reference.dataset.is_8_bit else ", rounded to 8 bits"
    bound = compute_mean_bound(plan.model, plan.key, test, steps, plan.batch_size)
    return {
        "value": float(bound.total[0]),
        "prior": float(bound.prior[0]),
        "rate": float(bound.terms.sum()),
        "decoder": float(bound.decoder[0]),
        "images": len(test),
        "calls": steps or plan.model.schedule.T,
        "data": reference.describe_test_set(test, rounding),
    }


def _compare_statistics(
    generated: FeatureStatistics, real: FeatureStatistics, metrics: set[str]
) -> Results:
    results: Results = {}
    if "fid" in metrics:
        results["fid"] = {"value": formulas.fid(generated, real)}
    if "is" in metrics:
        results["is"] = formulas.inception_score(generated)._asdict()
    if "kid" in metrics:
        results["kid"] = formulas.kid(generated, real)._asdict()
    if metrics & {"precision", "recall"}:
        precision, recall = formulas.precision_and_recall(generated, real)
        results |= {"precision": {"value": precision}, "recall": {"value": recall}}
    return {metric: result for metric, result in results.items() if metric in metrics}


class _Subsample:
    """Retains at most `max_count` of `num` samples, at random because they may be sorted."""

    def __init__(self, num: int, max_count: int) -> None:
        self._mask, self._offset = np.random.default_rng(0).permutation(num) < max_count, 0
        self.batches: list[np.ndarray] = []

    def add_batch(self, batch: np.ndarray) -> np.ndarray:
        """Retains the selected samples of `batch`, and returns it unchanged."""
        self.batches.append(np.asarray(batch)[self._mask[self._offset : self._offset + len(batch)]])
        self._offset += len(batch)
        return batch
