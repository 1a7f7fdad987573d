"""The settings that locate and interpret a dataset."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from ddpm_jax.diffusion.transforms import TransformName
from ddpm_jax.errors import require

MAX_SIDE = 4096

Layout = Literal["NHWC", "NCHW", "NHW", "NDHWC", "NCDHW", "NDHW", "NLC", "NCL", "NL", "ND"]
FileType = Literal["image", "npy", "nifti", "table", "tar", "variables"]


@dataclass(frozen=True)
class DataConfig:
    """The training data."""

    source: str | None = None
    """digits, tfds:NAME, a directory, or a file: .zip, .tar, .npy, .npz, .h5, .nc, .zarr, .nii,
    .parquet, .csv. SOURCE:NAME selects an array or columns."""
    condition: str | None = None
    """Paired images or vectors, matched by file name or row. downscale:N: super-resolution.
    SOURCE:left or SOURCE:right: that half of side-by-side images."""
    vector: str | None = None
    """A vector beside an image condition: an array, FILE.csv:A,B or FILE.parquet:COLUMN."""
    split: str = "train"
    """The split to read, if the source has several. all: every file, ignoring split names."""
    tfds_dir: str | None = None
    """The TFDS data directory. None: $TFDS_DATA_DIR, or else ~/tensorflow_datasets."""
    image_size: int | tuple[int, int] | None = None
    """Resize and center-crop to this resolution: one size, or height and width. None: no resize."""
    crop: Literal["center", "random"] = "center"
    """random: train on random patches of image-size at the data's own resolution."""
    channels: int | None = None
    """Convert to grayscale (1) or RGB (3); a fourth channel is alpha. None: RGB for image files."""
    layout: Layout | None = None
    """Axis order of an array. DHW: a volume. L: signal or time series length. ND: tabular rows.
    None: inferred."""
    shape: tuple[int, ...] | None = None
    """Reshape flat rows to this shape, in storage order, such as 3 32 32 for CIFAR."""
    range: tuple[float, float] | None = None
    """Pixel value range, black then white. None: inferred. -inf inf: the values are not pixels."""
    transform: TransformName | None = None
    """Compress heavy tails, as in rainfall: log1p, or asinh for signed values."""
    condition_transform: TransformName | None = None
    """The same for data.condition."""
    transform_scale: float = 1.0
    """Both transforms apply to value / scale: they are linear below it and logarithmic above it."""
    # Not restored on resuming, since the source may now hold data that is not pixels.
    bits: Literal[8] | None = field(default=None, metadata={"restore": "never"})
    """Quantize pixels to 8 bits. None: keep their bit depth."""
    file_type: FileType | None = None
    """The file type to read, if a directory has several. None: the dominant type."""
    columns: tuple[str, ...] | None = None
    """The table columns to read. None: the image column, or else all numeric columns."""
    label_column: str | None = None
    """The metadata or Parquet column with class labels. None: a name such as label or class."""
    flip: bool = field(default=False, metadata={"restore": "always"})
    """Random horizontal flips. The model learns them, so half of its samples are mirrored."""
    validation: str = field(default="none", metadata={"restore": "length", "component": None})
    """Validation data: a source, none, or auto (the validation split, or else a held-out part)."""

    def __post_init__(self) -> None:
        require(
            all(1 <= size <= MAX_SIDE for size in self.size or ()),
            f"data.image_size is {self.image_size}, but must be from 1 to {MAX_SIDE}.",
        )
        require(
            self.channels is None or self.channels >= 1,
            f"data.channels is {self.channels}, but must be at least 1.",
        )
        require(min(self.shape or [1]) >= 1, f"data.shape is {self.shape}, but must be positive.")
        low, high = self.range or (0, 1)
        require(
            low < high and math.isinf(low) == math.isinf(high),
            f"data.range is {self.range}, but must be increasing and finite, or -inf inf.",
        )
        require(
            self.downscale or not (self.condition or "").startswith("downscale:"),
            f"data.condition is {self.condition}, but N in downscale:N must be from 2 to 9999.",
        )
        require(
            self.condition or not self.vector,
            f"data.vector is {self.vector}, but data.condition is not set. Pass a vector alone as "
            "--data.condition.",
        )
        require(
            0 < self.transform_scale < math.inf,
            f"data.transform_scale is {self.transform_scale}, but must be positive.",
        )
        require(
            self.transform or self.condition_transform or self.transform_scale == 1,
            "data.transform_scale has no effect without data.transform. Set that, or remove it.",
        )
        require(
            not (self.transform and self.range and math.isfinite(low)),
            f"data.range is {self.range}, which declares pixels, but data.transform is "
            f"{self.transform}. Remove one.",
        )
        require(
            not (self.condition_transform and self.downscale),
            "data.condition_transform has no effect: downscale:N uses data.transform. Remove it.",
        )

    @property
    def validation_source(self) -> str | None:
        return None if self.validation.lower() in ("none", "auto") else self.validation

    @property
    def sources(self) -> tuple[str | None, ...]:
        return self.source, self.condition, self.vector, self.validation_source

    @property
    def size(self) -> tuple[int, int] | None:
        """`image_size` as (height, width)."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def downscale(self) -> int | None:
        """The factor N, if `condition` is downscale:N."""
        match = re.fullmatch(r"downscale:([0-9]{1,4})", self.condition or "")
        return int(match[1]) if match and int(match[1]) >= 2 else None
