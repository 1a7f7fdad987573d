"""Infers the layout of an array's axes, such as NHWC or NCHW."""

import math
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ddpm_jax.data.config import Layout
from ddpm_jax.data.lazy_arrays import LazyArray, read_rows
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.errors import UserError, require

_LAYOUT_HINT = "Set --data.layout"
MIN_VOLUME_SIDE = 16
"""From this length, the shortest of three axes is as likely to be depth as channels."""


def adapt_spec_to_vectors(array_shape: tuple[int, ...], spec: DataSpec) -> DataSpec:
    """Returns the spec of feature vectors for a condition of one or two axes, or else `spec`."""
    if not spec.target_shape or len(array_shape) > 2:
        return spec
    if spec.layout == "NL" and array_shape[1:] == spec.target_shape[:1]:
        return spec
    return replace(spec, layout="ND", image_size=None, patch_size=None, target_shape=None)


def find_layout(array: LazyArray, spec: DataSpec) -> tuple[Any, tuple[int, ...] | None]:
    """Returns the layout, and the shape that flat rows are reshaped to first, if any."""
    require(array.dtype.kind in "buif", f"its dtype must be numeric, got {array.dtype}.")
    require(
        math.prod(array.shape) and len(array.shape) >= (1 if spec.layout == "ND" else 2),
        f"it must be non-empty with shape (examples, …), got {array.shape}.",
    )
    folded_shape = spec.folded_shape
    if spec.is_complete and len(array.shape) == 4:  # Only the training source may have been flat.
        folded_shape = None
    if folded_shape:
        require(
            math.prod(folded_shape) == math.prod(array.shape[1:]),
            f"the rows of its shape {array.shape} cannot be reshaped to data.shape {folded_shape}.",
        )
    shape = (array.shape[0], *(folded_shape or array.shape[1:] or (1,)))
    layout = _match_layout(shape, spec) if spec.is_complete else spec.layout
    if spec.target_shape and layout and len(layout) != len(shape):
        layout = None  # A condition may have a channel axis although the data has none.
    layout = layout or _infer_layout(shape, array.dtype, spec.spatial_rank)
    require(
        len(layout) == len(shape),
        f"data.layout is {layout}, but its shape {shape} has {len(shape)} axes.",
    )
    if folded_shape and not spec.layout and len(shape) == 4:
        rows = read_rows(array, np.arange(min(shape[0], 64)))
        _require_channel_order(rows, folded_shape, layout)
    return layout, folded_shape


def move_channels_last(array: np.ndarray, layout: str, shape: tuple[int, ...] | None) -> np.ndarray:
    array = array.reshape(len(array), *shape) if shape else array
    if "C" in layout:
        return np.moveaxis(array, layout.index("C"), -1)
    return array if layout == "ND" and array.ndim > 1 else array[..., None]


def _match_layout(shape: tuple[int, ...], spec: DataSpec) -> str | None:
    """Returns the training data's layout, or another of its kind that has its channel count."""
    for layout in (spec.layout, *get_args(Layout)):
        if layout and len(layout) == len(shape):
            channels = shape[layout.index("C")] if "C" in layout else 1
            has_rank = DataSpec(layout=layout).spatial_rank == spec.spatial_rank
            if has_rank and (layout == "ND" or channels == spec.channels):
                return layout
    return None


def _infer_layout(shape: tuple[int, ...], dtype: np.dtype, spatial_rank: int | None) -> str:
    require(len(shape) <= 5, f"it must have from 2 to 5 axes, got shape {shape}.")
    if len(shape) == 2:
        square_shapes = [
            (c, s, s) for c in (3, 1) if c * (s := math.isqrt(shape[1] // c)) ** 2 == shape[1]
        ]
        if square_shapes and dtype == np.uint8 and square_shapes[0][1] >= 8:
            raise UserError(
                f"its shape {shape} suggests flattened images. Set their shape, such as "
                f"--data.shape {' '.join(map(str, square_shapes[0]))}, or --data.layout ND for "
                "feature vectors."
            )
        return "ND"
    if len(shape) == 3 and spatial_rank != 1:
        require(
            not _may_be_signals(shape, is_image_expected=spatial_rank == 2),
            f"its shape {shape} is unusual for greyscale images. {_LAYOUT_HINT}: NLC or NCL for "
            "time series, or NHW. A single RGB image needs a batch axis.",
        )
        return "NHW"
    if len(shape) == 4 and spatial_rank != 2:
        is_large = min(shape[1:]) >= MIN_VOLUME_SIDE
        if spatial_rank == 3 or (is_large and len(set(shape[1:])) == 1):
            return "NDHW"
        require(
            not is_large,
            f"its shape {shape} is ambiguous. {_LAYOUT_HINT}: NDHW for volumes, or NHWC or NCHW "
            "for images with many channels.",
        )
    return _infer_channel_axis(shape)


def _may_be_signals(shape: tuple[int, ...], is_image_expected: bool) -> bool:
    """Returns whether one of the two axes of an example is more likely to be channels."""
    short, long = sorted(shape[1:])
    if shape[2] == 3 or (short <= 4 and long >= 16):
        return True
    min_aspect_ratio = 2 if short < 8 else 4 if short <= 16 else 8
    return not is_image_expected and long >= min_aspect_ratio * short


def _infer_channel_axis(shape: tuple[int, ...]) -> str:
    """Returns the layout of an array whose channels are its second or its last axis."""
    _, first, *middle, last = shape
    axes = {0: "L", 1: "HW", 2: "DHW"}[len(middle)]
    for is_channels_first, is_channels_last in (
        (first in (1, 3), last in (1, 3)),
        ({*middle} == {last}, {*middle} == {first}),
        (first < min([*middle, last]), last < min([*middle, first])),
    ):
        if is_channels_first != is_channels_last:
            return f"NC{axes}" if is_channels_first else f"N{axes}C"
    volumes = ", or NDHW for volumes" * (axes == "HW")
    raise UserError(
        f"its shape {shape} is ambiguous. {_LAYOUT_HINT}: N{axes}C or NC{axes}{volumes}."
    )


def _require_channel_order(rows: np.ndarray, shape: tuple[int, ...], layout: str) -> None:
    """Rejects `shape` if the other channel order gives images of much lower total variation."""

    def compute_total_variation(layout: str, shape: tuple[int, ...]) -> float:
        images = move_channels_last(rows.astype(float), layout, shape)
        return float(sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (1, 2)))

    is_channels_last = layout == "NHWC"
    other_shape = (shape[2], *shape[:2]) if is_channels_last else (*shape[1:], shape[0])
    require(
        compute_total_variation(layout, shape)
        <= 1.3 * compute_total_variation("NCHW" if is_channels_last else "NHWC", other_shape),
        f"its rows appear scrambled when reshaped to {shape}. Use --data.shape "
        f"{' '.join(map(str, other_shape))}, or confirm with --data.layout {layout}.",
    )
