"""The regression for one step of the tuned solver, in float64 on the host.

`target` and each of `terms` is a batch of DCT spectra.
"""

from typing import NamedTuple

import numpy as np

from ddpm_jax.sampling.tuned.solver import get_band_indices

RIDGE = 1e-10
BAND_WIDTH = 1.2
"""The smoothing width in radial bins. The lowest bins have only one or two coefficients each."""


class StepFit(NamedTuple):
    weights: np.ndarray
    """Of shape (terms, bands)."""
    offset: np.ndarray
    fitted: np.ndarray


def fit_step(terms: list[np.ndarray], target: np.ndarray) -> StepFit:
    """Minimises the mean per-example RMS error, by least squares with one reweighting.

    Unweighted least squares would be dominated by the few trajectories with high curvature.
    """
    unweighted = _fit_least_squares(terms, target, np.ones(len(target)))
    errors = compute_rms(unweighted.fitted - target)
    return _fit_least_squares(terms, target, 1 / (errors + 0.1 * errors.mean() + 1e-12))


def compute_rms(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.square(x).reshape(len(x), -1).mean(1)))


def _fit_least_squares(
    terms: list[np.ndarray], target: np.ndarray, sample_weights: np.ndarray
) -> StepFit:
    bands = get_band_indices(target.shape[1:])
    means = np.stack([np.average(column, 0, sample_weights) for column in (*terms, target)])

    def compute_gram(band: int) -> np.ndarray:
        in_band = bands == band
        columns = np.stack([column[:, in_band] for column in (*terms, target)])
        columns = (columns - means[:, None, in_band]) * np.sqrt(sample_weights)[None, :, None]
        return np.tensordot(columns, columns, ((1, 2), (1, 2)))

    weights = _solve_normal_equations(
        np.stack([compute_gram(band) for band in range(bands.max() + 1)])
    )
    offset = means[-1] - np.sum(weights[:, bands] * means[:-1], 0)
    fitted = sum((row[bands] * term for row, term in zip(weights, terms, strict=True)), offset)
    return StepFit(weights, offset, fitted)


def _solve_normal_equations(grams: np.ndarray) -> np.ndarray:
    """Returns each band's weights that predict its Gram matrix's last column from the others."""
    radial_bin, colour = np.divmod(np.arange(len(grams)), 2)
    smoothing = np.exp(-(((radial_bin[:, None] - radial_bin) / BAND_WIDTH) ** 2) / 2)
    grams = np.tensordot(smoothing * (colour[:, None] == colour), grams, 1)
    normal = grams[:, :-1, :-1]
    normal = normal + np.eye(normal.shape[1]) * (RIDGE * normal + 1e-20)
    return np.linalg.solve(normal, grams[:, :-1, -1:])[..., 0].T
