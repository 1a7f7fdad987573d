"""Feature statistics of a set of examples, computed in one pass."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ddpm_jax.data.dataset import Dataset, Reader, iterate_index_chunks
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.errors import require
from ddpm_jax.evaluation.features import FeatureExtractor
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.storage.cache import get_or_compute_arrays

MAX_RETAINED_FEATURES = 50_000
MAX_FEATURES = 8192


class FeatureStatistics(NamedTuple):
    num: int
    mean: np.ndarray
    covariance: np.ndarray
    features: np.ndarray
    """The features of at most 50,000 evenly spaced examples, for KID, precision and recall."""
    logits: np.ndarray | None = None
    """The logits of the same examples, for IS."""


def feature_statistics(
    images: Any, features: Callable[[np.ndarray], Any], num: int | None = None
) -> FeatureStatistics:
    """Computes the statistics that `fid`, `kid` and the other metrics take.

    Args:
        images: An array `[n, h, w, c]`, a `Dataset`, or a batch iterator; uint8 or in [-1, 1].
        features: Maps a uint8 batch to features `[batch, d]`, or to `(features, logits)`.
        num: The total number of images, if `images` is an iterator.

    Returns:
        The count, mean `[d]`, covariance `[d, d]`, and the features and logits of at most 50,000
        evenly spaced images.
    """
    require(
        not isinstance(images, Dataset) or images.get_units().pixels,
        "This data set's values are not pixels. Use ddpm.evaluate with features='pixels'.",
    )
    batches = images
    if hasattr(images, "shape"):
        num, shape = len(images), images.shape[-3:]
        batches = (
            np.asarray(images[indices]) for indices in iterate_index_chunks(len(images), shape)
        )
    return compute_statistics(map(to_uint8, batches), features, num)


def compute_statistics(
    batches: Iterable[np.ndarray], features: Callable[[np.ndarray], Any], num: int | None
) -> FeatureStatistics:
    """Returns the statistics of `batches`, which are passed to `features` unchanged."""
    stride, count = math.ceil((num or 1) / MAX_RETAINED_FEATURES), 0
    origin: Any = None
    total: Any = 0
    products: Any = 0
    retained: list[list[np.ndarray]] = []
    for batch in batches:
        outputs = features(batch)
        outputs = [
            np.asarray(array) for array in (outputs if isinstance(outputs, tuple) else [outputs])
        ]
        vectors = outputs[0].astype(np.float64)
        require(
            vectors.ndim == 2 and vectors.shape[1] <= MAX_FEATURES,
            f"The features must have shape (n, d) with d ≤ {MAX_FEATURES}, got {vectors.shape}.",
        )
        # Shifting by the first batch's mean avoids cancellation in the covariance.
        origin = vectors.mean(0) if origin is None else origin
        vectors -= origin
        total += vectors.sum(0)
        products += vectors.T @ vectors
        retained.append([array[-count % stride :: stride].astype(np.float32) for array in outputs])
        count += len(vectors)
    require(count >= 2, f"Statistics need at least 2 images, got {count}.")
    covariance = (products - np.outer(total, total) / count) / (count - 1)
    return FeatureStatistics(
        count, origin + total / count, covariance, *map(np.concatenate, zip(*retained, strict=True))
    )


def compute_reference_statistics(dataset: Dataset, features: FeatureExtractor) -> FeatureStatistics:
    """Returns the statistics of `dataset`, cached by its contents, preprocessing and features."""

    def compute_arrays() -> dict[str, np.ndarray]:
        statistics = compute_statistics(iterate_metric_inputs(dataset), features, len(dataset))
        return {
            "mean": statistics.mean,
            "covariance": statistics.covariance,
            "features": statistics.features,
        }

    if features.fingerprint is None:
        return compute_statistics(iterate_metric_inputs(dataset), features, len(dataset))
    key = compute_fingerprint(
        [dataset.fingerprint, dataset.contents, dataset.units, features.fingerprint]
    )
    arrays: Any = get_or_compute_arrays("statistics", key, compute_arrays)
    return FeatureStatistics(len(dataset), **arrays)


def create_metric_input_reader(dataset: Dataset) -> Reader:
    """Returns a reader of uint8 pixels for pixel data, and of normalized values for other data."""
    units = dataset.get_units()
    if units.pixels:
        return dataset.__getitem__
    return lambda rows: _fill_constant_mask(units, dataset.examples(rows))


def to_metric_inputs(model: Model, samples: Any) -> np.ndarray:
    """Converts samples to the form in which `create_metric_input_reader` reads real examples."""
    x, units = np.asarray(model.decode(samples)), model.data_units
    if units.class_ids:
        x = units.from_data(units.to_data(x))
    return to_uint8(x) if units.pixels else _fill_constant_mask(units, x)


def _fill_constant_mask(units: Normalization, x: np.ndarray) -> np.ndarray:
    """Sets the values that every example lacks to 0, so that they add no distance."""
    if not units.has_missing_values:
        return x
    if (is_missing := units.get_missing_mask(x.shape)) is not None:
        x = np.where(is_missing, 0, x)
    require(
        not np.isnan(x).any(),
        "The examples have missing values at different positions, so distances between them are "
        "undefined. Use --metrics crps psnr, or complete reference data.",
    )
    return x


def iterate_metric_inputs(dataset: Dataset) -> Iterator[np.ndarray]:
    """Yields `dataset` in batches, with a progress bar."""
    read = create_metric_input_reader(dataset)
    with create_progress_bar(
        "Features", len(dataset), "image", show=distributed.is_main_process()
    ) as bar:
        for indices in iterate_index_chunks(len(dataset), dataset.shape):
            yield read(indices)
            bar.update(len(indices))
