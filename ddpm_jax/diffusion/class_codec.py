"""`ClassCodec`: class maps as categories, with one code of ±1 values for each class."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpm_jax.diffusion.codec import Codec

MAX_ONE_HOT_CLASSES = 16
"""More channels of noise would not pass through the first layer of a narrow network."""


@dataclass(frozen=True)
class ClassCodec(Codec):
    """One-hot codes, or for many classes analog bits (Chen et al. 2023).

    A scaled class map has one channel, in which the classes are evenly spaced from −1 to 1. The
    mean of two classes is then a third one. The mean of two one-hot codes decodes to one of them.
    """

    class_count: int

    @property
    def codes(self) -> np.ndarray:
        """Shape `[class_count, channels]`."""
        indices = np.arange(self.class_count)[:, None]
        if self.class_count <= MAX_ONE_HOT_CLASSES:
            bits = indices == indices.T
        else:
            bits = indices >> np.arange((self.class_count - 1).bit_length()) & 1
        return np.where(bits, np.float32(1), np.float32(-1))

    def encode(self, x: Any) -> Any:
        """Returns the code of each class. A missing value is NaN in every channel."""
        xp = x.__array_namespace__()
        indices = (xp.nan_to_num(x[..., 0]).clip(-1, 1) + 1) / 2 * (self.class_count - 1)
        return xp.where(xp.isnan(x), x, xp.asarray(self.codes)[indices.round().astype(np.int32)])

    def decode(self, z: Any) -> Any:
        """Returns the class of the nearest code. All codes have the same norm."""
        xp = z.__array_namespace__()
        indices = (z @ self.codes.T).argmax(-1, keepdims=True)
        x = (indices * (2 / (self.class_count - 1)) - 1).astype(np.float32)
        return xp.where(xp.isnan(z).any(-1, keepdims=True), np.nan, x)

    def get_data_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*shape[:-1], 1)

    def get_encoded_shape(self, data_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*data_shape[:-1], self.codes.shape[1])
