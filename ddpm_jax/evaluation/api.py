"""`ddpm.evaluate`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require, require_count, require_seed
from ddpm_jax.evaluation.config import SAMPLES_PER_CONDITION
from ddpm_jax.evaluation.features import FeatureExtractor, load_feature_extractor
from ddpm_jax.evaluation.pipeline import FEATURE_METRICS, score_model, select_metrics
from ddpm_jax.evaluation.reference_data import open_reference_data
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.sampling.config import MAX_SAMPLES


def evaluate(
    model: Model,
    data: Any,
    metrics: str | Iterable[str] = (),
    features: str | Callable[[np.ndarray], Any] = "inception",
    num: int = 50_000,
    *,
    samples_per_condition: int = SAMPLES_PER_CONDITION,
    seed: int = 0,
    batch_size: int | None = None,
    bound_images: int | None = None,
    bound_steps: int | None = None,
    labels: Any = None,
    **sampler_options: Any,
) -> dict[str, float]:
    """Scores a model against real data, as `ddpm-jax evaluate` does.

    With several processes, call it on every process.

    Args:
        model: Any model, with a built-in or a custom network.
        data: The real examples in their original units: an array of shape `[n, *model.data_shape]`,
            a `Dataset` or a source name. They are scaled with the model's normalization. A paired
            model needs a `Dataset` with a condition, unless its condition is the downscaled image.
        metrics: Any of "fid", "is", "kid", "precision", "recall", "copies" and "bits", and for a
            conditional model "crps", "spread_skill" and "psnr". "crps" adds "spread_skill".
            Default: the last three for a paired model of non-image data, and else all the others
            that apply.
        features: "inception", "dinov2", "dinov2-SIZE", "pixels", or a function from a batch (uint8
            for images) to features of shape `[batch, d]`. To load a network only once, pass the
            result of `inception_features` or `dinov2_features`.
        num: The number of samples to generate, and the maximum number of ensembles.
        samples_per_condition: The size of each ensemble, for "crps", "spread_skill" and "psnr".
        seed: The random seed of the noise, and of the subsets of `data`.
        batch_size: Samples per batch, over all devices. It does not affect the samples.
        bound_images: The number of examples that "bits" averages over. None: all.
        bound_steps: Network evaluations per example for "bits". None: all T, which is exact.
        labels: One class, or one per sample. None: all classes equally often, or for a paired
            model the labels of the conditions.
        **sampler_options: As for `sample`: `sampler`, `steps`, `guidance` and others.

    Returns:
        The value of each metric, under its name in `metrics`. A latent model adds the scores of
        its autoencoder alone, under names such as "fid_reconstruction".
    """
    require(
        isinstance(model, Model),
        f"model must be a Model, got {type(model).__name__}. Load one with ddpm.load.",
    )
    require_count("num", num, MAX_SAMPLES)
    require_seed(seed)
    is_inception = features == "inception" or getattr(features, "has_logits", False)
    requested = [metrics] if isinstance(metrics, str) else metrics
    metrics = select_metrics(requested, model, is_inception)
    reference = open_reference_data(model, data)
    extractor = _get_feature_extractor(features, model) if metrics & FEATURE_METRICS else None
    key = jax.random.key(seed)
    plan = SamplingPlan(model, key, num, sampler_options, labels, batch_size=batch_size)
    results = score_model(
        plan, reference, metrics, extractor, seed, bound_images, bound_steps, samples_per_condition
    )
    return {name.removesuffix("_per_dim"): result["value"] for name, result in results.items()}


def _get_feature_extractor(
    features: str | Callable[[np.ndarray], Any], model: Model
) -> FeatureExtractor:
    if isinstance(features, FeatureExtractor):
        return features
    if callable(features):
        return FeatureExtractor(features, "custom", fingerprint=None)
    return load_feature_extractor(features, model.is_image_model)
