"""A lazily read array of an HDF5, NetCDF or Zarr file: its decoding and its axis order."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from ddpm_jax.errors import format_list, require

MAX_VALUES_PER_TILE = 2**21
SAMPLE_DIMENSIONS = ("sample", "example", "batch", "image", "n", "index", "case", "simulation")
TIME_DIMENSIONS = ("time", "valid_time", "t", "date", "step", "lead_time", "month", "day")
MEMBER_DIMENSIONS = ("member", "member_id", "number", "realization", "ensemble")
CHANNEL_DIMENSIONS = ("channel", "c", "band", "variable", "component", "feature")
LEVEL_DIMENSIONS = ("level", "lev", "plev", "pressure_level")
SPATIAL_DIMENSIONS = (
    *("x", "y", "z", "lat", "lon", "latitude", "longitude", "rlat", "rlon"),
    *("height", "width", "depth", "south_north", "west_east"),
)

Tile = tuple[slice, ...]


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Tile], np.ndarray]
    """Maps one slice per axis to the values."""
    chunks: tuple[int, ...]
    """The shape of the unit of storage, which is decompressed whole."""
    dimensions: tuple[str, ...]
    """The name of each axis, or an empty string."""

    def read_all(self) -> np.ndarray:
        return self.read((slice(None),) * len(self.shape))


@dataclass(frozen=True)
class VariableRows:
    """A variable whose first `example_rank` axes are flattened, as a `LazyArray`."""

    variable: Variable
    example_rank: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape, rank = self.variable.shape, self.example_rank
        return math.prod(shape[:rank]), *shape[rank:]

    @property
    def dtype(self) -> np.dtype:
        return self.variable.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        example = (slice(None),) * (len(self.shape) - 1)
        if self.example_rank == 1:
            return self.variable.read((rows, *example))
        leading_shape = self.variable.shape[: self.example_rank]
        indices = (np.unravel_index(row, leading_shape) for row in range(self.shape[0])[rows])
        tiles = ((*(slice(int(i), int(i) + 1) for i in index), *example) for index in indices)
        return np.stack([self.variable.read(tile).reshape(self.shape[1:]) for tile in tiles])


def decode_variable(variable: Variable, attributes: Mapping[str, Any]) -> Variable:
    """Applies the CF conventions for packed and missing values. The result is native-endian."""
    stored_dtype = variable.dtype
    if stored_dtype.kind not in "buif":
        return variable
    scale = np.ravel(attributes.get("scale_factor", 1))[0].astype(float)
    offset = np.ravel(attributes.get("add_offset", 0))[0].astype(float)
    markers = [
        attributes[key]
        for key in ("_FillValue", "missing_value")
        if attributes.get(key) is not None
    ]
    missing_values = [value for marker in markers for value in np.ravel(marker)]
    if stored_dtype.kind == "f":  # A float64 marker such as 1e20 is not exact in float32.
        missing_values = [stored_dtype.type(value) for value in missing_values]
    is_packed = (scale, offset) != (1, 0)
    is_unsigned = stored_dtype.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()
    raw_dtype = np.dtype(f"u{stored_dtype.itemsize}" if is_unsigned else stored_dtype.name)
    dtype = np.result_type(raw_dtype, np.float32) if is_packed or missing_values else raw_dtype

    def read_decoded_tile(tile: Tile) -> np.ndarray:
        stored = variable.read(tile)
        values = stored.astype(raw_dtype, copy=False)
        values = (values * scale + offset if is_packed else values).astype(dtype)
        for value in missing_values:
            values[stored == value] = np.nan
        return values

    return replace(variable, dtype=dtype, read=read_decoded_tile)


def stack_variables(variables: Mapping[str, Variable]) -> Variable:
    """Returns `variables`, which must have the same axes, as the channels of a new last axis."""
    first, *others = variables.values()
    if not others:
        return first
    require(
        all((each.shape, each.dimensions) == (first.shape, first.dimensions) for each in others),
        "Variables that are read as channels must have the same shape and dimensions, got "
        f"{format_list(f'{name} {each.shape}' for name, each in variables.items())}.",
    )
    return Variable(
        (*first.shape, len(variables)),
        np.result_type(*(each.dtype for each in variables.values())),
        lambda tile: np.stack([each.read(tile[:-1]) for each in (first, *others)], -1),
        (*first.chunks, len(variables)),
        (*first.dimensions, "channel"),
    )


def move_examples_first(variable: Variable) -> VariableRows:
    """Returns `variable` by rows. Dimension names select the axes that index examples."""
    axes = find_example_axes(variable.dimensions)
    order = [*axes, *(axis for axis in range(len(variable.shape)) if axis not in axes)]

    def permute_axes(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axis] for axis in order)

    def read_transposed_tile(tile: Tile) -> np.ndarray:
        return variable.read(tuple(tile[axis] for axis in np.argsort(order))).transpose(order)

    shape, chunks, names = map(permute_axes, (variable.shape, variable.chunks, variable.dimensions))
    return VariableRows(
        Variable(shape, variable.dtype, read_transposed_tile, chunks, names), len(axes)
    )


def find_example_axes(dimensions: Sequence[str]) -> list[int]:
    """Returns the axes that index examples: the first, unless the names say otherwise."""
    sample_axes = _find_axes(dimensions, SAMPLE_DIMENSIONS)
    member_axes = _find_axes(dimensions, MEMBER_DIMENSIONS)
    time_axes = _find_axes(dimensions, TIME_DIMENSIONS)
    if len(_find_axes(dimensions, SPATIAL_DIMENSIONS)) >= 2:  # Each time step is a field.
        return sorted(sample_axes + member_axes + time_axes) or [0]
    return (sample_axes + member_axes)[:1] or [0]


def find_named_layout(rows: VariableRows) -> Any:
    """Returns the layout that the dimension names determine, or None."""
    names, shape = rows.variable.dimensions[rows.example_rank :], rows.shape[1:]
    channel_axes = (
        _find_axes(names, CHANNEL_DIMENSIONS)
        or _find_axes(names, LEVEL_DIMENSIONS)
        or [axis for axis, length in enumerate(shape) if length == 1][:1]
    )
    known_axes = _find_axes(names, (*SPATIAL_DIMENSIONS, *LEVEL_DIMENSIONS, *TIME_DIMENSIONS))
    spatial_rank = len(shape) - len(channel_axes)
    if len({*known_axes, *channel_axes}) < len(shape) or not 1 <= spatial_rank <= 3:
        return None
    spatial = ("L", "HW", "DHW")[spatial_rank - 1]
    layouts = {(): f"N{spatial}", (0,): f"NC{spatial}", (spatial_rank,): f"N{spatial}C"}
    return layouts.get(tuple(channel_axes))


def ensure_example_axis(variable: Variable) -> Variable:
    """Adds a first axis of length 1 if the dimension names are those of a single field."""
    names = variable.dimensions
    spatial_axes = _find_axes(names, SPATIAL_DIMENSIONS)
    other_axes = _find_axes(names, (*CHANNEL_DIMENSIONS, *LEVEL_DIMENSIONS))
    if len(spatial_axes) < 2 or len(spatial_axes + other_axes) < len(names):
        return variable
    return Variable(
        (1, *variable.shape),
        variable.dtype,
        lambda tile: variable.read(tile[1:])[None][tile[0]],
        (1, *variable.chunks),
        ("sample", *variable.dimensions),
    )


def _find_axes(dimensions: Sequence[str], candidates: Sequence[str]) -> list[int]:
    return [
        axis
        for axis, name in enumerate(map(str.lower, dimensions))
        if name in candidates or name.removesuffix("s") in candidates
    ]


def write_variable(variable: Variable, file: IO[bytes]) -> None:
    """Writes the raw values in C order. Each chunk is decompressed once, whatever its shape."""
    file.truncate(math.prod(variable.shape) * variable.dtype.itemsize)
    rows_per_mapping = max(1, MAX_VALUES_PER_TILE // math.prod(variable.shape[1:]))
    for tile in _iterate_tiles(variable.shape, variable.chunks):
        values = variable.read(tile)
        # A tile may touch pages of the whole file. Mapping it in parts bounds the resident memory.
        for start in range(0, len(values), rows_per_mapping):
            output = np.memmap(file.name, variable.dtype, "r+", shape=variable.shape)[tile]
            output[start : start + rows_per_mapping] = values[start : start + rows_per_mapping]


def _iterate_tiles(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Iterator[Tile]:
    """Yields blocks of whole chunks that cover `shape`, extended along the last axes first."""
    tile_shape = list(map(min, chunks, shape))
    for axis in reversed(range(len(shape))):
        factor = max(1, MAX_VALUES_PER_TILE // math.prod(tile_shape))
        tile_shape[axis] = min(shape[axis], tile_shape[axis] * factor)
    return itertools.product(
        *(
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(shape, tile_shape, strict=True)
        )
    )
