"""Scores of ensembles against their targets: CRPS, the spread–skill ratio and PSNR."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ddpm_jax.errors import require


class ChannelScores(NamedTuple):
    """Means over the known values of each channel, as arrays of shape (channels,)."""

    crps: np.ndarray
    variance: np.ndarray
    """The expected squared error of the ensemble mean, if the ensemble is calibrated."""
    squared_error: np.ndarray
    target_range: np.ndarray

    def summarize(self, peak: float | None = None) -> dict[str, float]:
        """Combines the channels. The ratios are formed first, because their units may differ."""
        varies = self.target_range > 0
        # A channel that is constant in training is reproduced exactly. Its ratios are 0 / 0.
        has_spread = varies | (self.variance > 0)
        has_peak = ~np.isnan(self.crps) if peak else varies
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.sqrt(self.variance / self.squared_error)
            relative_errors = self.squared_error / np.square(peak or self.target_range)
            return {
                "crps": float(np.nanmean(self.crps)),
                "spread_skill": float(ratios[has_spread].sum() / has_spread.sum()),
                "psnr": float(-10 * np.log10(relative_errors[has_peak].sum() / has_peak.sum())),
            }


def compute_ensemble_scores(
    ensembles: Any, targets: Any, peak: float | None = None
) -> dict[str, float]:
    """Scores K samples per condition against the true values. NaN in either is ignored.

    Args:
        ensembles: Samples of shape `[n, K, ..., channels]` with K ≥ 2, in the data's units.
        targets: The true values, of shape `[n, ..., channels]`.
        peak: The peak signal of PSNR, such as 255. None: the range of each channel of `targets`.

    Returns:
        "crps": the fair CRPS, E|x − y| − ½ E|x − x′| over distinct members, in the data's units.
        "spread_skill": √((K + 1) / K · variance / squared error of the mean), 1 if calibrated.
        "psnr": the PSNR of the ensemble mean, in dB.
    """
    require(
        np.shape(ensembles)[1:2] >= (2,),
        f"ensembles must have shape (n, K, ...) with K ≥ 2, got {np.shape(ensembles)}.",
    )
    return compute_channel_scores([(ensembles, targets)]).summarize(peak)


def compute_channel_scores(batches: Iterable[tuple[Any, Any]]) -> ChannelScores:
    """Accumulates batches of (ensembles, targets) in float64. A channel with no value is NaN."""
    sums: Any = 0
    count: Any = 0
    low, high = np.array(np.nan), np.array(np.nan)
    for ensembles, targets in batches:
        x, y = _flatten_values(np.asarray(ensembles, float), np.asarray(targets, float))
        terms = _compute_terms(x, y)
        is_known = ~np.isnan(terms[0])
        sums, count = sums + np.where(is_known, terms, 0).sum(1), count + is_known.sum(0)
        low, high = np.fmin(low, np.fmin.reduce(y)), np.fmax(high, np.fmax.reduce(y))
    require(np.any(count), "The targets have no known value: they or their ensembles are all NaN.")
    crps, variance, squared_error = sums / np.where(count > 0, count, np.nan)
    return ChannelScores(crps, variance, squared_error, np.where(count > 0, high - low, np.nan))


def _flatten_values(ensembles: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns arrays of shapes `[K, values, channels]` and `[values, channels]`."""
    require(
        ensembles.ndim >= 2 and (len(ensembles), *ensembles.shape[2:]) == targets.shape,
        f"ensembles must have shape (n, K, ...) for targets of shape (n, ...), got "
        f"{ensembles.shape} and {targets.shape}.",
    )
    size, channels = ensembles.shape[1], targets.shape[-1] if targets.ndim > 1 else 1
    return ensembles.swapaxes(0, 1).reshape(size, -1, channels), targets.reshape(-1, channels)


def _compute_terms(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the CRPS, the corrected variance and the squared error at each value."""
    K = len(x)
    errors = np.sort(x - y, axis=0)
    # In sorted order, Σ_{i<j} |x_i − x_j| = Σ_i (2i − K + 1) x_i.
    pair_distances = np.tensordot(2 * np.arange(K) - K + 1, errors, 1)
    degrees_of_freedom = max(K - 1, 1)  # The CRPS of one member is its absolute error.
    crps = abs(errors).mean(0) - pair_distances / (K * degrees_of_freedom)
    variance = (K + 1) / degrees_of_freedom * errors.var(0)
    return np.stack([crps, variance, errors.mean(0) ** 2])
