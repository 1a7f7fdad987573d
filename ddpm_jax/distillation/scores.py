"""Inexpensive scores, to compare a distilled student with its teacher."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ddpm_jax.data.dataset import Dataset, iterate_index_chunks
from ddpm_jax.data.sources import sample_random_subset
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.guidance import count_network_evaluations
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require
from ddpm_jax.evaluation.config import DINOV2_SIZES
from ddpm_jax.evaluation.features import PIXELS, FeatureExtractor, dinov2_features
from ddpm_jax.evaluation.metrics import kid, precision_and_recall
from ddpm_jax.evaluation.statistics import (
    MAX_FEATURES,
    compute_reference_statistics,
    compute_statistics,
    to_metric_inputs,
)
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.sampling.sample import get_sample_shape, split_sampler_options

FALLBACK_SAMPLER = SamplerDefaults("sde", 50)
MAX_REFERENCE_EXAMPLES = 2000


class Scores(NamedTuple):
    nfe: int
    kid: float
    precision: float
    recall: float


def load_comparison_features(name: str | None, model: Model) -> FeatureExtractor:
    """Returns inexpensive features. By default, images of at least 16×16 pixels get DINOv2."""
    shape = model.replace(shape=get_sample_shape(model)).data_shape
    default = "dinov2" if model.is_image_model and min(shape[:2]) >= 16 else "pixels"
    if size := DINOV2_SIZES.get(name or default):
        require(
            model.is_image_model, "dinov2 needs greyscale or RGB images. Use --features pixels."
        )
        return dinov2_features(112 if max(shape) <= 32 else 224, size)
    stride = math.ceil(math.prod(shape) / MAX_FEATURES)
    return replace(PIXELS, function=lambda examples: PIXELS(examples)[:, ::stride])


class ModelScorer:
    """Scores `num` samples of several models against the same examples, with the same noise."""

    def __init__(self, data: Dataset, features: FeatureExtractor, key: Array, num: int) -> None:
        self._data = sample_random_subset(data, MAX_REFERENCE_EXAMPLES, seed=0)
        self._features, self._key, self._num = features, key, num
        self._is_incomplete = data.get_units().has_missing_values and not data.get_units().pixels
        if self._is_incomplete:
            chunks = iterate_index_chunks(len(self._data), data.shape)
            batches = (np.nan_to_num(self._data.examples(rows)) for rows in chunks)
            self.real = compute_statistics(batches, features, len(self._data))
        else:
            self.real = compute_reference_statistics(self._data, features)

    def score_model(self, model: Model, **options: Any) -> Scores:
        """Scores the model's default sampler, with `options` as for `sample`."""
        model, data = model.replace(defaults=model.defaults or FALLBACK_SAMPLER), self._data
        labels = None if data.labels is None else np.resize(data.labels, self._num)
        plan = SamplingPlan(model, self._key, self._num, options, labels, data.condition)
        rule = plan.build_rule()
        batches = (to_metric_inputs(model, batch) for batch in plan.generate_batches(rule))
        generated = compute_statistics(
            self._mask_samples(batches) if self._is_incomplete else batches,
            self._features,
            self._num,
        )
        sigmas = model.schedule.timestep_to_sigma(np.asarray(rule.times))
        nfe = count_network_evaluations(sigmas, **split_sampler_options(model, options)[1])
        real = self.real
        return Scores(nfe, kid(generated, real).value, *precision_and_recall(generated, real))

    def _mask_samples(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Sets sample i to 0 where real example i is missing, so that the two are comparable."""
        start = 0
        for batch in batches:
            rows = (start + np.arange(len(batch))) % len(self._data)
            start += len(batch)
            yield np.where(np.isnan(self._data.examples(rows)), 0, batch)
