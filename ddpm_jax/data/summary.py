"""Per-channel statistics of a data set's stored values, from one pass over it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.missing_mask import Imputer, MissingMask
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.transforms import Transform
from ddpm_jax.errors import UserError

PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))
MAX_VALUES_PER_BLOCK = 2**21
MAX_CHANCE_OVERLAP = 0.01
"""The expected count of positions that independent masks of all examples would share."""
MAX_REGRESSION_FEATURES = 256
"""Imputing a vector costs the cube of its length. Longer vectors are imputed with the mean."""
MIN_EIGENVALUE = 0.01


class ChannelStatistics(NamedTuple):
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    """After the transform, if any, as is `std`. NaN for a channel with no values."""
    std: np.ndarray
    quantized: set[tuple[int, int]]
    """The pixel ranges in which all values are exact 8-bit levels."""
    missing_fraction: float = 0.0

    @property
    def span(self) -> str:
        return f"{np.nanmin(self.low):g} to {np.nanmax(self.high):g}"

    def fits_range(self, value_range: tuple[float, float]) -> bool:
        tolerance = max(
            (value_range[1] - value_range[0]) / 500,
            min(0.004, (value_range[1] - value_range[0]) / 250),
        )
        return bool(
            value_range[0] - tolerance <= np.nanmin(self.low)
            and np.nanmax(self.high) <= value_range[1] + tolerance
        )


def summarize_values(dataset: Dataset, transform: Transform | None = None) -> ChannelStatistics:
    """Returns per-channel statistics of the values that are not NaN.

    Raises `UserError` for infinity, and for a value outside the domain of `transform`.
    """
    dtype = dataset.read(np.arange(1)).dtype
    if dtype == np.uint8 and len(dataset.shape) == 3 and not transform:
        return _summarize_uint8(dataset)
    # Subtracting a value of each channel avoids cancellation.
    low, high, shift = np.full((3, dataset.shape[-1]), np.nan)
    count, total, squares = np.zeros((3, dataset.shape[-1]))
    quantized, missing_count = set(PIXEL_RANGES), 0
    for rows, examples in dataset.iterate_stored_values():
        _require_valid_values(dataset, rows, examples, transform)
        for block in _iterate_blocks(examples):
            values = np.ascontiguousarray(block, np.float64)
            low = np.fmin(low, np.fmin.reduce(values, 1))
            high = np.fmax(high, np.fmax.reduce(values, 1))
            quantized = {bounds for bounds in quantized if _is_quantized(values, *bounds)}
            values = transform.apply(values) if transform else values
            np.copyto(shift, np.fmin.reduce(values, 1), where=np.isnan(shift))
            is_missing = np.isnan(values)
            values = np.where(is_missing, 0, values - shift[:, None])
            count += values.shape[1] - is_missing.sum(1)
            total, squares = total + values.sum(1), squares + np.square(values).sum(1)
            missing_count += int(is_missing.sum())
    divisor = np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / divisor - (total / divisor) ** 2, 0))
    mean, std = shift + total / divisor, np.where(low == high, 0, std)
    missing_fraction = missing_count / (missing_count + count.sum())
    return ChannelStatistics(dtype, low, high, mean, std, quantized, missing_fraction)


def find_constant_mask(dataset: Dataset) -> MissingMask | None:
    """Returns the positions that are missing in all examples, unless chance explains them."""
    is_always_missing, fractions = None, []
    for _, examples in dataset.iterate_stored_values():
        is_missing = np.isnan(examples)
        if is_always_missing is None:
            is_always_missing = is_missing.all(0)
        if is_always_missing.shape != examples.shape[1:]:
            return None
        is_always_missing &= is_missing.all(0)
        if not is_always_missing.any():
            return None
        fractions += is_missing.reshape(len(examples), -1).mean(1).tolist()
    assert is_always_missing is not None
    is_identical = max(fractions) == is_always_missing.mean()
    expected_count = is_always_missing.size * math.prod(fractions)
    is_constant = is_identical or expected_count < MAX_CHANCE_OVERLAP
    return MissingMask.from_array(is_always_missing) if is_constant else None


def fit_imputer(dataset: Dataset, units: Normalization) -> Imputer:
    """Returns the imputer of `dataset`. For vectors it estimates correlations pair by pair."""
    if len(dataset.shape) > 1 or dataset.shape[0] > MAX_REGRESSION_FEATURES:
        return Imputer()
    products, squares = np.zeros((2, *dataset.shape * 2))
    for _, examples in dataset.iterate_stored_values():
        x = np.nan_to_num(units.from_data(examples)).astype(np.float64)
        products += x.T @ x
        squares += np.square(x).T @ ~np.isnan(examples)
    correlation = products / np.sqrt(np.maximum(squares * squares.T, 1e-12))
    # Each pair has other rows, so the matrix may be indefinite. A negative eigenvalue shows the
    # size of the estimation error.
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    eigenvalues = np.maximum(eigenvalues, max(MIN_EIGENVALUE, -eigenvalues[0]))
    correlation = (eigenvectors * eigenvalues) @ eigenvectors.T
    return Imputer(tuple(map(tuple, correlation.round(5).tolist())))


def _require_valid_values(
    dataset: Dataset, rows: np.ndarray, examples: np.ndarray, transform: Transform | None
) -> None:
    problems = {"infinity. Replace it, with NaN if the value is missing.": np.isinf(examples)}
    if transform and transform.name == "log1p":
        message = f"a value of at most {-transform.scale:g}, where log1p is undefined. Use asinh."
        problems[message] = examples <= -transform.scale
    for problem, is_invalid in problems.items():
        if is_invalid.any():
            row = rows[is_invalid.reshape(len(rows), -1).any(1).argmax()]
            raise UserError(f"{dataset.get_name(row)} contains {problem}")


def _iterate_blocks(examples: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the values as `[channels, n]`, because NumPy reduces the last axis much faster."""
    values = examples.reshape(-1, examples.shape[-1])
    length = max(MAX_VALUES_PER_BLOCK // values.shape[1], 1)
    return (values[start : start + length].T for start in range(0, len(values), length))


def _summarize_uint8(dataset: Dataset) -> ChannelStatistics:
    """Computes the statistics of uint8 images from a histogram, which is faster."""
    levels, counts = np.arange(256), np.zeros((dataset.shape[-1], 256))
    for _, examples in dataset.iterate_stored_values():
        for block in _iterate_blocks(examples):
            counts += [np.bincount(values, minlength=256) for values in block]
    weights, present = counts / counts[0].sum(), counts > 0
    mean = weights @ levels
    std = np.sqrt((weights * (levels - mean[:, None]) ** 2).sum(1))
    low, high = present.argmax(1), 255 - present[:, ::-1].argmax(1)
    return ChannelStatistics(np.dtype(np.uint8), low, high, mean, std, {(0, 1), (0, 255)})


def _is_quantized(values: np.ndarray, black: float, white: float) -> bool:
    levels = (values - black) * (255 / (white - black))
    return bool(np.abs(levels - levels.round()).max() < 1e-3)
