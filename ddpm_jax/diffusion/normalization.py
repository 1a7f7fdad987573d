"""The map between the data's units and the model's scale."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ddpm_jax.diffusion.missing_mask import Imputer, MissingMask
from ddpm_jax.diffusion.transforms import Transform
from ddpm_jax.errors import UserError

MAX_FLOAT32_OFFSET = 1000
"""In standard deviations. Beyond it, float32 rounding exceeds 1e-4 standard deviations."""
MAX_EXTRAPOLATION = 4
"""Scaled values are rejected if their RMS exceeds this multiple of the largest in training."""
DEFAULT_EXTENT = (-5.0, 5.0)


@dataclass(frozen=True)
class Normalization:
    """value = offset + scale · x, where offset and scale are shared or per channel.

    With a `transform`, the left-hand side is the transformed value. A scale of 0 marks a channel
    that was constant in training. Its x is always 0.
    """

    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    pixels: bool = False
    """Whether the data is pixels, bounded by x = −1 (black) and x = 1 (white)."""
    extent: tuple[float, float] | None = None
    """The smallest and largest x in the training data, if it is not pixels."""
    class_ids: tuple[int, ...] = ()
    """The IDs of a class map, in ascending order. Their x are evenly spaced from −1 to 1."""
    has_missing_values: bool = False
    """Whether the training data has missing values. They are NaN on the model's scale."""
    missing_mask: MissingMask | None = None
    transform: Transform | None = None
    imputer: Imputer | None = None
    """Estimates missing values before noise is added. With None, as in runs of format 4, they are
    0, and the network gets the mean of the neighbouring x_t in their place."""

    @classmethod
    def from_pixel_range(
        cls, black: float, white: float, class_ids: tuple[int, ...] = ()
    ) -> "Normalization":
        return cls(((white + black) / 2,), ((white - black) / 2,), True, class_ids=class_ids)

    @property
    def range(self) -> tuple[float, float] | None:
        """The values of black and white."""
        centre, half_width = self.offset[0], self.scale[0]
        return (centre - half_width, centre + half_width) if self.pixels else None

    @property
    def scaled_range(self) -> tuple[float, float]:
        """The range of x in the training data."""
        return (-1.0, 1.0) if self.pixels else self.extent or DEFAULT_EXTENT

    @property
    def dtype(self) -> np.dtype:
        """The float dtype with enough precision for values in these units."""
        offset, scale = np.abs(self.offset), np.array(self.scale)
        needs_float64 = (offset > MAX_FLOAT32_OFFSET * scale) & (scale > 0)
        return np.dtype(np.float64 if needs_float64.any() else np.float32)

    @property
    def is_affine(self) -> bool:
        """Whether a weighted mean of x, such as a downscaled image, is that of the values."""
        return not (self.transform or self.has_missing_values)

    def get_missing_mask(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns the stored mask, if `shape` has the spatial size of the training examples."""
        mask = self.missing_mask
        return mask.to_array() if mask and shape[-len(mask.shape) : -1] == mask.shape[:-1] else None

    def impute_values(self, x: jax.Array, is_missing: jax.Array) -> jax.Array:
        """Returns the batch `x` with the values that the model diffuses at missing positions."""
        if self.imputer is None:
            return jnp.where(is_missing, 0, x)
        return self.imputer.impute_values(x, is_missing)

    def to_data(self, x: Any) -> Any:
        xp = x.__array_namespace__()
        if (is_missing := self.get_missing_mask(x.shape)) is not None:
            x = xp.where(np.broadcast_to(is_missing, x.shape), np.nan, x)
        x = x.clip(-1, 1) if self.pixels else x
        if self.class_ids:
            positions = (xp.nan_to_num(x) + 1) / 2 * (len(self.class_ids) - 1)
            ids = xp.asarray(self.class_ids, dtype=np.float32)[positions.round().astype(np.int32)]
            return xp.where(xp.isnan(x), np.nan, ids)
        dtype = np.dtype(np.float32) if isinstance(x, jax.core.Tracer) else self.dtype
        x = np.asarray(x) if dtype == np.float64 else x  # JAX arrays are float32.
        values = _broadcast_channels(self.offset, x) + _broadcast_channels(self.scale, x) * x
        return (self.transform.invert(values) if self.transform else values).astype(dtype)

    def from_data(self, values: Any) -> Any:
        values = values if isinstance(values, jax.Array) else fill_masked_values(values)
        if self.class_ids:
            ids, levels = np.array(self.class_ids), np.linspace(-1, 1, len(self.class_ids))
            return values.__array_namespace__().interp(values, ids, levels).astype(np.float32)
        return self.standardize(self.transform.apply(values) if self.transform else values)

    def standardize(self, values: Any) -> Any:
        """Returns the x of values to which `transform` has already been applied."""
        scale = _broadcast_channels(self.scale, values)
        x = (values - _broadcast_channels(self.offset, values)) / np.where(scale > 0, scale, np.inf)
        return x.astype(np.float32)

    def require_plausible(self, rms: np.ndarray, name: str, hint: str) -> None:
        """Rejects scaled values far outside the training data, given each channel's `rms`."""
        low, high = self.scaled_range
        is_unscaled = (self.offset, self.scale, self.pixels, self.extent) == ((0,), (1,), 0, None)
        if not is_unscaled and np.max(rms) > MAX_EXTRAPOLATION * max(-low, high, 1):
            raise UserError(
                f"{name} is far outside the model's range: its RMS on the model's scale is "
                f"{np.max(rms):.3g}, and the training data spans {low:.3g} to {high:.3g}. {hint}"
            )


BYTES = Normalization.from_pixel_range(0, 255)


def get_default_units(shape: tuple[Any, ...]) -> Normalization:
    """Returns 8-bit pixel scaling for an image `shape`, and the identity otherwise."""
    return BYTES if len(shape) == 3 else Normalization()


def fill_masked_values(values: Any) -> np.ndarray:
    """Returns `values` as an array, in which the masked entries of a masked array are NaN."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return np.asarray(values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan))


def _broadcast_channels(channels: tuple[float, ...], x: Any) -> np.ndarray:
    return np.reshape(channels, (1,) * (x.ndim - 1) + (-1,))
