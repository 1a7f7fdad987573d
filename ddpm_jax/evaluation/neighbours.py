"""Nearest-neighbour search in the training data, to detect memorization."""

import math
from typing import Any, NamedTuple

import numpy as np

from ddpm_jax.data.dataset import Dataset, Reader, iterate_index_chunks
from ddpm_jax.data.sources import sample_random_subset
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.evaluation.statistics import create_metric_input_reader

THRESHOLD_COVERAGE = 0.99
MAX_QUERIES, MAX_QUERY_VALUES = 1000, 2**26


class MemorizationScore(NamedTuple):
    value: float
    """The fraction of samples whose distance to a training image is below `threshold`."""
    threshold: float
    """The 1% quantile of the RMS distances from held-out images to their nearest training
    images."""


def nearest_neighbours(samples: Any, dataset: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """Finds the `k` nearest images of each sample, by Euclidean distance between pixels.

    Args:
        samples: Images `[n, h, w, c]`, uint8 or in [-1, 1].
        dataset: A `Dataset` or an array `[m, h, w, c]`. It is read in chunks.
        k: The number of neighbours.

    Returns:
        Indices into `dataset` and RMS distances in 8-bit levels, both `[n, k]`, nearest first.
    """
    return _find_nearest_rows(
        to_uint8(samples), lambda indices: to_uint8(dataset[indices]), len(dataset), k
    )


def get_max_query_count(shape: tuple[int, ...]) -> int:
    """Returns the largest number of query examples that bounds the search's time and memory."""
    return min(max(MAX_QUERY_VALUES // math.prod(shape), 100), MAX_QUERIES)


def compute_memorization_score(
    samples: np.ndarray, training: Dataset, held_out: Dataset | None
) -> MemorizationScore:
    """Returns the fraction of `samples` that copy a training image. Novel samples score about 0.01.

    `samples` are scaled as by `create_metric_input_reader`. Without `held_out`, the threshold comes
    from leave-one-out distances. If training used horizontal flips, flipped copies count.
    """
    read = create_metric_input_reader(training)

    def compute_distances(x: np.ndarray, k: int = 1) -> np.ndarray:
        distances = _find_nearest_rows(x, read, len(training), k)[1][:, -1]
        if training.flip:
            distances = np.minimum(
                distances, _find_nearest_rows(x[:, :, ::-1], read, len(training), k)[1][:, -1]
            )
        return distances

    baseline = sample_random_subset(
        held_out or training, get_max_query_count(training.shape), seed=0
    )
    baseline_distances = compute_distances(
        create_metric_input_reader(baseline)(np.arange(len(baseline))), k=1 if held_out else 2
    )
    # A held-out image that is also a training image would make the threshold 0.
    if (is_distinct := baseline_distances > 1e-3).any():
        baseline_distances = baseline_distances[is_distinct]
    threshold = float(np.quantile(baseline_distances, 1 - THRESHOLD_COVERAGE))
    return MemorizationScore(float(np.mean(compute_distances(samples) < threshold)), threshold)


def _find_nearest_rows(
    queries: Any, read: Reader, size: int, k: int
) -> tuple[np.ndarray, np.ndarray]:
    x = _flatten_examples(queries)
    indices, squared_distances = np.empty((len(x), 0), int), np.empty((len(x), 0))
    for chunk in iterate_index_chunks(size, queries.shape[1:]):
        y = _flatten_examples(read(chunk))
        squared_distances = np.hstack(
            [squared_distances, (x**2).sum(1)[:, None] - 2 * x @ y.T + (y**2).sum(1)]
        )
        indices = np.hstack([indices, np.tile(chunk, (len(x), 1))])
        best = np.argsort(squared_distances, axis=1, kind="stable")[:, :k]
        indices, squared_distances = (
            np.take_along_axis(indices, best, 1),
            np.take_along_axis(squared_distances, best, 1),
        )
    return indices, np.sqrt(np.maximum(squared_distances, 0) / x.shape[1])


def _flatten_examples(examples: Any) -> np.ndarray:
    return np.asarray(examples, np.float64).reshape(len(examples), -1)
