"""Infers whether a data set's values are pixels, class IDs or measurements, and their scale."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ddpm_jax.data.class_maps import find_class_ids, is_class_map, require_known_ids
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.summary import (
    PIXEL_RANGES,
    ChannelStatistics,
    find_constant_mask,
    fit_imputer,
    summarize_values,
)
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.transforms import Transform
from ddpm_jax.errors import format_list, require

SENSOR_BITS = (8, 10, 12, 14, 16)
MIN_SPAN = 0.25
"""The fraction of a pixel range that each channel of unquantized floats must span."""
MIN_STD = {"image": 0.1, "unknown": 0.3}
"""The minimum std of pixels on the model's scale, by whether dtype or channels suggest an image."""

Range = tuple[float, float]


def detect_class_maps(spec: DataSpec, read_sample: Callable[[], Iterable[np.ndarray]]) -> bool:
    """Returns whether the examples are class maps. Reads a sample only if `spec` is undecided."""
    if spec.units:
        return bool(spec.units.class_ids)
    return not (spec.range or spec.bits or spec.transform) and is_class_map(read_sample())


def interpret_values(dataset: Dataset, spec: DataSpec, is_categorical: bool) -> Dataset:
    """Returns `dataset` with the units of a complete `spec`, or else with inferred ones."""
    transform = spec.transform and Transform(spec.transform, spec.transform_scale)
    transform = spec.units.transform if spec.units else transform
    summary = summarize_values(dataset, transform)
    _require_usable_channels(summary, spec)
    if spec.units and spec.units.class_ids:
        require_known_ids(dataset, spec.units.class_ids)
        units = spec.units
    elif spec.units:
        units = _apply_units(spec.units, summary, spec)
    elif is_categorical and (ids := find_class_ids(dataset)):
        units = Normalization.from_pixel_range(ids[0], ids[-1], ids)
    else:
        units = _infer_units(summary, dataset.shape, spec, transform)
    if summary.missing_fraction and not spec.units:
        units = replace(units, has_missing_values=True)
        if not spec.target_shape:
            mask, imputer = find_constant_mask(dataset), fit_imputer(dataset, units)
            units = replace(units, missing_mask=mask, imputer=imputer)
    is_quantized = spec.bits == 8 or units.range in summary.quantized
    is_8_bit = units.pixels and is_quantized and not summary.missing_fraction
    if units.class_ids:
        is_8_bit, description = False, f"class IDs {format_list(units.class_ids, 8)}"
    elif units.range:
        description = f"{'8-bit ' * is_8_bit}pixels from {units.range[0]:g} to {units.range[1]:g}"
    else:
        scaling = f"{transform.name}, then scaled" if transform else "scaled"
        description = f"values from {summary.span}, {scaling} by channel"
    if summary.missing_fraction:
        description += f", {100 * summary.missing_fraction:.3g}% missing"
        description += " (with a constant mask)" if units.missing_mask else ""
    dataset = dataset.with_spec(dtype=summary.dtype.name)
    return replace(dataset, units=units, is_8_bit=is_8_bit, reading=dataset.reading + description)


def _require_usable_channels(summary: ChannelStatistics, spec: DataSpec) -> None:
    is_empty = np.isnan(summary.mean)
    require(not is_empty.all(), "All of its values are missing (NaN).")
    if spec.units:
        require(
            spec.units.has_missing_values or not summary.missing_fraction,
            "The data contains NaN, but the model's training data had no missing values. Fill "
            "them in, or remove those examples.",
        )
    else:
        require(
            not is_empty.any(),
            f"Channel or column {is_empty.argmax()} is missing (NaN) in every example. Remove it.",
        )


def _infer_units(
    summary: ChannelStatistics, shape: tuple[int, ...], spec: DataSpec, transform: Transform | None
) -> Normalization:
    may_be_pixels = not (transform or summary.missing_fraction)
    value_range = spec.range or (_find_pixel_range(summary) if may_be_pixels else None)
    if (
        value_range
        and not math.isinf(value_range[0])
        and (spec.range or _are_pixels(summary, value_range, shape, spec))
    ):
        require(
            summary.fits_range(value_range),
            f"data.range is {value_range[0]:g} to {value_range[1]:g}, but the values range from "
            f"{summary.span}.",
        )
        return Normalization.from_pixel_range(*value_range)
    if transform:  # Reanalyses store rounding errors of either sign in place of 0.
        is_non_negative = summary.low.min() >= -1e-6 * summary.high.max()
        transform = replace(transform, is_non_negative=bool(is_non_negative))
    mean, std = tuple(summary.mean.tolist()), tuple(summary.std.tolist())
    units = Normalization(mean, std, transform=transform)
    low, high = units.from_data(summary.low).min(), units.from_data(summary.high).max()
    return replace(units, extent=(float(low), float(high)))


def _find_pixel_range(summary: ChannelStatistics) -> Range | None:
    """Returns the conventional (black, white) range that contains the values, or None."""
    if summary.dtype == np.uint8:
        return (0, 1) if summary.high.max() == 1 else (0, 255)
    if summary.dtype == np.uint16 and summary.high.max() > 1:
        return 0, next(2**bits - 1 for bits in SENSOR_BITS if summary.high.max() < 2**bits)
    return next(filter(summary.fits_range, PIXEL_RANGES), None)


def _are_pixels(
    summary: ChannelStatistics, value_range: Range, shape: tuple[int, ...], spec: DataSpec
) -> bool:
    """Returns whether the values are plausible pixels that are well scaled by `value_range`."""
    if len(shape) != 3 or not (summary.dtype in (np.uint8, np.uint16) or shape[-1] in (1, 3, 4)):
        return False
    if spec.channels not in (None, shape[-1]):  # Only pixels can be converted.
        return True
    width = value_range[1] - value_range[0]
    spans, std = (summary.high - summary.low) / width, 2 * summary.std.max() / width
    is_unsigned = summary.dtype in (np.uint8, np.uint16)
    is_quantized = value_range in summary.quantized and spans.max() >= 8 / 255
    if not (is_unsigned or is_quantized or (shape[-1] != 4 and spans.min() >= MIN_SPAN)):
        return False
    is_image = is_unsigned or shape[-1] == 3 or (is_quantized and value_range[1] == 1)
    return bool(spec.bits or std == 0 or std >= MIN_STD["image" if is_image else "unknown"])


def _apply_units(units: Normalization, summary: ChannelStatistics, spec: DataSpec) -> Normalization:
    """Returns `units`, or those of another pixel encoding, such as 8 bits in place of 12."""
    if units.range and _has_other_encoding(summary, units.range, spec):
        value_range = _find_pixel_range(summary)
        units = Normalization.from_pixel_range(*value_range) if value_range else units
    mean = units.standardize(summary.mean)
    rms = np.nan_to_num(np.hypot(mean, units.standardize(summary.mean + summary.std) - mean))
    hint = f"Its values range from {summary.span}. Convert them to the training data's units."
    units.require_plausible(rms, "The data", hint)
    return units


def _has_other_encoding(summary: ChannelStatistics, value_range: Range, spec: DataSpec) -> bool:
    white, fits = value_range[1], summary.fits_range(value_range)
    is_same_type = summary.dtype.name == spec.dtype
    if is_same_type and spec.range:
        return False
    if summary.dtype == np.uint8:
        is_binary = (summary.low.min(), summary.high.max()) == (0, 1)
        return white > 255 or not fits or (is_binary and spec.dtype is not None)
    if summary.dtype == np.uint16:
        return not is_same_type and white <= 255 and not fits
    if white > 1:
        return summary.fits_range((-1, 1))
    return bool(summary.high.max() > 16 or (value_range[0] == 0 and summary.low.min() < -MIN_SPAN))
