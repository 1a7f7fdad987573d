"""`DataSpec`: how a source is interpreted."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ddpm_jax.data.config import DataConfig, FileType, Layout
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.transforms import TransformName
from ddpm_jax.errors import require

_UNSTORED_FIELDS = ("image_size", "channels", "units", "target_shape")
DEFAULT_LAYOUTS: dict[int, Layout] = {1: "ND", 2: "NLC", 3: "NHWC", 4: "NDHWC"}
"""The channels-last layout, by the rank of one example."""


@dataclass(frozen=True)
class DataSpec:
    """The settings that convert a source's contents to examples.

    A partial spec holds the user's settings. Opening the training split infers the rest, and the
    run stores the result. A complete spec is applied unchanged to every other split and source.
    """

    image_size: tuple[int, int] | None = None
    channels: int | None = None
    layout: Layout | None = None
    folded_shape: tuple[int, ...] | None = None
    range: tuple[float, float] | None = None
    """The user's `data.range`. `units.range` is the effective range."""
    bits: int | None = None
    file_type: FileType | None = None
    columns: tuple[str, ...] | None = None
    reads_boolean_columns: bool = True
    label_column: str | None = None
    validation_splits: tuple[str, ...] = ("validation",)
    """The splits that `data.validation = "auto"` may use, in order of preference."""
    is_paired: bool = False
    """Whether a second source is paired with this one. Palette images may then be class maps."""
    dtype: str | None = None
    """The stored dtype of the training split."""
    units: Normalization | None = None
    condition: "DataSpec | None" = None
    patch_size: int | tuple[int, ...] | None = None
    """The size of random crops. Examples are then read at their own size, with no `image_size`."""
    transform: TransformName | None = None
    condition_transform: TransformName | None = None
    transform_scale: float = 1.0
    reads_label_files: bool = False
    """Whether labels or splits came from a Kaggle-style label file, such as train.csv."""
    target_shape: tuple[int, ...] | None = None
    """In the partial spec of a condition: the shape of the examples that it accompanies."""

    @classmethod
    def from_config(cls, config: DataConfig) -> "DataSpec":
        is_cropped = config.crop == "random"
        require(
            config.image_size or not is_cropped,
            "data.crop is random, but data.image_size is not set. Set --data.image-size to the "
            "patch size.",
        )
        return cls(
            image_size=None if is_cropped else config.size,
            patch_size=config.image_size if is_cropped else None,
            transform=config.transform,
            condition_transform=config.condition_transform,
            transform_scale=config.transform_scale,
            channels=config.channels,
            layout=config.layout,
            folded_shape=config.shape,
            range=config.range,
            bits=config.bits,
            file_type=config.file_type,
            columns=config.columns,
            label_column=config.label_column,
            is_paired=bool(config.condition) and not config.downscale,
        )

    @property
    def is_complete(self) -> bool:
        return self.units is not None

    @property
    def spatial_rank(self) -> int | None:
        """The number of spatial axes that the examples must have, if it is known."""
        if self.target_shape:
            return len(self.target_shape) - 1
        if self.layout:
            return 0 if self.layout == "ND" else len(self.layout.replace("C", "")) - 1
        size = self.image_size or self.patch_size
        return len(size) if isinstance(size, tuple) else None

    def get_condition_spec(self, shape: tuple[int, ...]) -> "DataSpec":
        """Returns the spec of a condition for examples of `shape`.

        It has their size and, for signals, their layout, but not their channels or range.
        """
        spec = self.condition or DataSpec(
            image_size=(shape[0], shape[1]) if len(shape) == 3 else None,
            layout=self.layout if len(shape) == 2 else None,
            is_paired=True,
            transform=self.condition_transform,
            transform_scale=self.transform_scale,
            target_shape=shape,
        )
        if self.patch_size and (spec.target_shape or spec.layout != "ND"):
            return replace(spec, image_size=None, patch_size=self.patch_size)
        return spec

    def complete(self, shape: tuple[Any, ...], units: Normalization) -> "DataSpec":
        """Returns the spec that yields examples of `shape`, scaled by `units`."""
        require(None not in shape, "The model has no fixed image size. Set --image-size.")
        is_image, size = len(shape) == 3, self.patch_size
        return replace(
            self,
            image_size=(shape[0], shape[1]) if is_image and not size else None,
            patch_size=(size,) * (len(shape) - 1) if isinstance(size, int) else size,
            channels=shape[-1] if shape else None,
            layout=self.layout or (None if is_image else DEFAULT_LAYOUTS.get(len(shape))),
            units=units,
            target_shape=None,
        )

    def to_table(self) -> dict[str, Any]:
        """Returns the fields for a run's `config.toml`. Its `model.json` has the others."""
        table = asdict(self) | {"condition": self.condition and self.condition.to_table()}
        return {k: v for k, v in table.items() if v is not None and k not in _UNSTORED_FIELDS}
