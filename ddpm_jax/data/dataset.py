"""`Dataset`, the common interface of all data sources."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from ddpm_jax.data.patches import PatchGrid
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.labels import normalize_unicode, sort_class_names
from ddpm_jax.diffusion.normalization import BYTES, Normalization
from ddpm_jax.diffusion.pixels import as_float, to_uint8
from ddpm_jax.errors import require
from ddpm_jax.runtime.fingerprints import compute_fingerprint

MAX_VALUES_PER_CHUNK = 2**24

Reader = Callable[[np.ndarray], np.ndarray]
RowReader = Callable[[int], np.ndarray]
Rows = slice | np.ndarray | list[int]


@dataclass(frozen=True)
class Dataset:
    """An indexable collection of examples of one shape, channels last.

    `dataset[rows]` returns pixels as uint8, and other data as float32. `dataset.values(rows)`
    returns full precision, in the data's units. Both have shape `[len(rows), *shape]`.

    Args:
        size: The number of examples.
        shape: The shape of one example.
        read: Maps row indices of shape `[n]` to examples of shape `[n, *shape]`.
        fingerprint: A string that changes with the examples, their order and their preprocessing.
        labels: Class indices of shape `[size]`, or None.
        classes: The class names, in label order.
    """

    size: int
    shape: tuple[int, ...]
    read: Reader = field(repr=False)
    fingerprint: str
    labels: np.ndarray | None = field(default=None, repr=False)
    classes: tuple[str, ...] = field(default=(), repr=False)
    units: Normalization | None = field(default=None, repr=False)
    """The normalization. None: `read` returns uint8 pixels or floats on the model's scale."""
    condition: "Dataset | None" = field(default=None, repr=False)
    """The conditioning input of each example, in the same order."""
    split: str | None = None
    """The name of its split. None: the full source."""
    splits: tuple[str, ...] = field(default=(), repr=False)
    flip: bool = False
    """Whether training applies random horizontal flips."""
    is_8_bit: bool = field(default=False, repr=False)
    """Whether the model's input is the uint8 `dataset[rows]`, rather than full precision."""
    is_downscaled: bool = field(default=False, repr=False)
    """Whether this is a condition that was made by downscaling the examples."""
    contents: str = field(default="", repr=False)
    """A digest of what `fingerprint` omits, such as the bytes of a directory's files."""
    names: Sequence[str] = field(default=(), repr=False)
    """Each example's file name, if it has one."""
    source_sizes: np.ndarray | None = field(default=None, repr=False)
    """Each image's height and width before resizing. None: `shape[:-1]`."""
    spec: DataSpec | None = field(default=None, repr=False)
    """How the source was interpreted. None for a user-constructed data set."""
    reading: str = ""
    """A description of the format, for the start-up log."""
    unread: tuple[str, ...] = field(default=(), repr=False)
    """Describes the source's files and columns that may be data, but were not read."""
    common_directory: str = field(default="", repr=False)
    """The directories that all `names` omit."""
    read_original: RowReader | None = field(default=None, repr=False)
    """Returns one row at its source size, in the units of `read`. None: `read` does."""
    read_random: Callable[..., np.ndarray] | None = field(default=None, repr=False)
    """For patches: `read`, at the offsets that uniform variates `[n, axes]` select in each cell."""
    patch_grid: PatchGrid | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: Rows) -> np.ndarray:
        values = self._read(rows)
        if self.units and self.units.class_ids:
            return np.asarray(to_uint8(np.nan_to_num(self.units.from_data(values), nan=-1)))
        if self.units and self.units.range:
            return quantize_to_uint8(values, self.units.range)
        return values if values.dtype == np.uint8 else values.astype(np.float32)

    def values(self, rows: Rows) -> np.ndarray:
        """Reads examples at full precision, in the data's units.

        Args:
            rows: A slice, or indices of shape `[n]`.

        Returns:
            An array of shape `[n, *shape]`: float32, or float64 if the stored dtype needs it.
        """
        values = self._read(rows)
        return values.astype(np.result_type(values, np.float32))

    def examples(self, rows: Rows) -> np.ndarray:
        """Returns the train step's input: uint8 pixels, or floats on the model's scale."""
        if self.units is None or self.is_8_bit:
            return self[rows]
        return np.asarray(self.units.from_data(self._read(rows)))

    def get_original(self, row: int) -> np.ndarray:
        """Returns one example as stored, neither resized nor cropped. It may be read-only."""
        return self.read_original(row) if self.read_original else self._read([row])[0]

    def get_name(self, row: int) -> str:
        """Returns how an error message refers to `row`."""
        return self.names[row] if self.names else f"Row {row}"

    def iterate_stored_values(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields rows and their values, in chunks. Examples that will be cropped are whole."""
        if self.read_original and self.spec and self.spec.patch_size:
            return ((np.array([row]), self.get_original(row)[None]) for row in range(self.size))
        chunks = iterate_index_chunks(self.size, (8, *self.shape))
        return ((rows, self.read(rows)) for rows in chunks)

    def with_crop_variates(self, variates: np.ndarray) -> "Dataset":
        """Returns a copy that reads `len(variates)` rows at a time, as random patches."""
        if self.read_random is None:
            return self
        condition = self.condition and self.condition.with_crop_variates(variates)
        return replace(self, read=partial(self.read_random, variates=variates), condition=condition)

    def conditioning(self, rows: Rows) -> dict[str, Any]:
        """Returns the labels and the condition of `rows`, keyed by the network's keywords."""
        conditioning = {} if self.labels is None else {"labels": np.asarray(self.labels)[rows]}
        return conditioning | (self.condition.read_as_condition(rows) if self.condition else {})

    def read_as_condition(self, rows: Rows) -> dict[str, Any]:
        """Returns `rows` as the network's `condition`, and their own condition as its `vector`."""
        parts = {"condition": self, "vector": self.condition}
        return {name: as_float(part.examples(rows)) for name, part in parts.items() if part}

    def with_normalization(self, units: Normalization) -> "Dataset":
        """Returns a copy normalized by `units`, or itself if both are pixels of any range."""
        if self.units is None or all(u.pixels and not u.class_ids for u in (units, self.units)):
            return self
        return replace(self, units=units, is_8_bit=False)

    def get_units(self) -> Normalization:
        return self.units or (BYTES if self[:1].dtype == np.uint8 else Normalization())

    def with_spec(self, **inferred: Any) -> "Dataset":
        """Returns a copy whose `spec` has the `inferred` fields."""
        return replace(self, spec=replace(self.spec or DataSpec(), **inferred))

    def has_same_examples(self, other: "Dataset") -> bool:
        return (self.fingerprint, self.contents) == (other.fingerprint, other.contents)

    def get_source_sizes(self) -> np.ndarray:
        sizes = self.shape[:-1] if self.source_sizes is None else self.source_sizes
        return np.broadcast_to(sizes, (self.size, np.shape(sizes)[-1]))

    def with_labels(self, names: npt.ArrayLike) -> "Dataset":
        """Returns a copy labelled by one class name per example. Numeric names sort by value."""
        require(
            np.shape(names) == (self.size,),
            f"`labels` must have shape ({self.size},), one per example, got {np.shape(names)}.",
        )
        unique_names, inverse = np.unique(names, return_inverse=True)
        texts = [normalize_unicode(to_printable(name)) for name in unique_names]
        labels = {name: label for label, name in enumerate(sort_class_names(texts))}
        indices = np.array([labels[text] for text in texts], np.int32)[inverse]
        return replace(self, labels=indices, classes=tuple(labels))

    def subset(self, rows: np.ndarray) -> "Dataset":
        read_original, read_random = self.read_original, self.read_random
        return replace(
            self,
            size=len(rows),
            read_original=read_original and (lambda index: read_original(int(rows[index]))),
            read=lambda indices: self.read(rows[indices]),
            read_random=read_random and (lambda i, variates: read_random(rows[i], variates)),
            patch_grid=self.patch_grid and self.patch_grid.subset(rows),
            fingerprint=compute_fingerprint([self.fingerprint, rows]),
            labels=None if self.labels is None else self.labels[rows],
            condition=self.condition.subset(rows) if self.condition else None,
            source_sizes=None if self.source_sizes is None else self.get_source_sizes()[rows],
            names=[self.names[row] for row in rows] if self.names else (),
        )

    def _read(self, rows: Rows) -> np.ndarray:
        indices = np.arange(*rows.indices(self.size)) if isinstance(rows, slice) else rows
        return np.asarray(self.read(np.asarray(indices)))


def quantize_to_uint8(values: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """Quantizes `values` to uint8. `value_range` holds the black and white levels."""
    if values.dtype == np.uint8 and value_range == BYTES.range:
        return values
    black, white = value_range
    levels = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.nan_to_num(levels, copy=False).round().clip(0, 255).astype(np.uint8)


def iterate_index_chunks(size: int, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yields the indices below `size`, in chunks whose examples of `shape` fit in memory."""
    length = max(1, min(1024, MAX_VALUES_PER_CHUNK // math.prod(shape)))
    return (np.arange(start, min(start + length, size)) for start in range(0, size, length))


def to_printable(name: Any) -> str:
    """Returns `name` as valid Unicode, with escapes for bytes that are not UTF-8."""
    raw = name if isinstance(name, bytes) else str(name).encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")
