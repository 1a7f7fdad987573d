"""Invertible functions that compress heavy tails before the data is standardized."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

TransformName = Literal["log1p", "asinh"]

MAX_EXPONENT = 60.0
"""Keeps the inverse of an undertrained model's sample finite in float32."""
_INVERSE_NAMES = {"log1p": "expm1", "asinh": "sinh"}


@dataclass(frozen=True)
class Transform:
    """y = f(value / scale), which is linear below `scale` and logarithmic above it."""

    name: TransformName
    scale: float = 1.0
    is_non_negative: bool = False
    """Whether the training data has no negative value. The inverse is then clipped at 0."""

    def apply(self, values: Any) -> Any:
        values = values.astype(np.float64) if isinstance(values, np.ndarray) else values
        return getattr(values.__array_namespace__(), self.name)(values / self.scale)

    def invert(self, y: Any) -> Any:
        y = y.clip(0 if self.is_non_negative else -MAX_EXPONENT, MAX_EXPONENT)
        return self.scale * getattr(y.__array_namespace__(), _INVERSE_NAMES[self.name])(y)
