"""FID, IS, KID, precision and recall, with the conventions of torch-fidelity."""

from typing import NamedTuple

import numpy as np

from ddpm_jax.errors import UserError
from ddpm_jax.evaluation.statistics import FeatureStatistics

SEED = 2020
MAX_PRECISION_RECALL_SAMPLES = 10_000


class MeanAndStd(NamedTuple):
    value: float
    std: float
    """The standard deviation over the splits or subsets that `value` averages."""


def fid(a: FeatureStatistics, b: FeatureStatistics) -> float:
    """Computes ‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½) (Heusel et al. 2017).

    The trace of the root comes from a symmetric matrix with the eigenvalues of Σ_a Σ_b, so it is
    real even with few samples.

    Args:
        a: The `feature_statistics` of one set.
        b: Those of the other set, on the same features.

    Returns:
        The FID. Lower is better.
    """
    eigenvalues, vectors = np.linalg.eigh(a.covariance)
    root = vectors * np.sqrt(np.maximum(eigenvalues, 0))
    trace_of_root = np.sqrt(np.maximum(np.linalg.eigvalsh(root.T @ b.covariance @ root), 0)).sum()
    covariance_term = np.trace(a.covariance) + np.trace(b.covariance) - 2 * trace_of_root
    return max(float(np.sum((a.mean - b.mean) ** 2) + covariance_term), 0.0)


def inception_score(samples: FeatureStatistics, splits: int = 10) -> MeanAndStd:
    """Computes the Inception score, exp E KL(p(y | x) ‖ p(y)) (Salimans et al. 2016).

    Args:
        samples: `feature_statistics` with logits `[n, classes]`.
        splits: The number of disjoint subsets to average over.

    Returns:
        The mean `value` and the `std` over the splits. Higher is better.
    """
    if samples.logits is None:
        raise UserError("The Inception score needs a feature function that also returns logits.")
    n = len(samples.logits)
    logits = samples.logits[np.random.RandomState(SEED).permutation(n)]
    splits, scores = min(splits, n), []
    for i in range(splits):
        log_p = logits[i * n // splits : (i + 1) * n // splits].astype(np.float64)
        log_p -= np.logaddexp.reduce(log_p, axis=1, keepdims=True)
        log_marginal = np.logaddexp.reduce(log_p, axis=0) - np.log(len(log_p))
        scores.append(np.exp(np.sum(np.exp(log_p) * (log_p - log_marginal), axis=1).mean()))
    return _compute_mean_and_std(scores)


def kid(
    a: FeatureStatistics, b: FeatureStatistics, subsets: int = 100, subset_size: int = 1000
) -> MeanAndStd:
    """Computes the KID: the unbiased MMD² with kernel (x·y/d + 1)³ (Bińkowski et al. 2018).

    Args:
        a: The `feature_statistics` of one set.
        b: Those of the other set, on the same features.
        subsets: The number of random subsets to average over.
        subset_size: The maximum number of examples in a subset.

    Returns:
        The mean `value` and the `std` over the subsets. Lower is better.
    """
    rng, m = np.random.RandomState(SEED), min(subset_size, len(a.features), len(b.features))

    def sample_subset(features: np.ndarray) -> np.ndarray:
        return features[rng.choice(len(features), m, replace=False)].astype(np.float64)

    def compute_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        base = x @ y.T / x.shape[1] + 1
        return np.asarray(base * base * base)

    def compute_squared_mmd(x: np.ndarray, y: np.ndarray) -> float:
        within = compute_kernel(x, x) + compute_kernel(y, y)
        return float(
            (within.sum() - np.trace(within)) / (m * (m - 1)) - 2 * compute_kernel(x, y).mean()
        )

    return _compute_mean_and_std(
        [
            compute_squared_mmd(sample_subset(a.features), sample_subset(b.features))
            for _ in range(subsets)
        ]
    )


def precision_and_recall(
    samples: FeatureStatistics, real: FeatureStatistics, k: int = 3
) -> tuple[float, float]:
    """Computes k-nearest-neighbour precision and recall (Kynkäänniemi et al. 2019).

    A set covers a point that lies within some member's distance to its k-th nearest neighbour.
    Both sets are subsampled to the same size, at most 10,000.

    Args:
        samples: The `feature_statistics` of the generated examples.
        real: Those of the real examples.
        k: The neighbour that defines each member's radius.

    Returns:
        Precision, the fraction of `samples` that `real` covers, and recall, the converse.
    """
    from sklearn.metrics import pairwise_distances_chunked as distances

    m = min(MAX_PRECISION_RECALL_SAMPLES, len(samples.features), len(real.features))
    k = min(k, m - 1)
    rng = np.random.RandomState(SEED)
    x, y = (
        statistics.features[rng.permutation(len(statistics.features))[:m]]
        for statistics in (samples, real)
    )

    def compute_coverage(points: np.ndarray, members: np.ndarray) -> float:
        radii = np.concatenate([np.partition(d, k)[:, k] for d in distances(members)])
        return float(
            np.concatenate([(d <= radii).any(1) for d in distances(points, members)]).mean()
        )

    return compute_coverage(x, y), compute_coverage(y, x)


def _compute_mean_and_std(values: list[float]) -> MeanAndStd:
    return MeanAndStd(float(np.mean(values)), float(np.std(values)))
