"""The 2015 Inception-v3 graph that FID is defined on, with batch norm folded into each bias.

Layers are named as in the standard weights file.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.nn.precision import HIGHEST

INPUT_SIZE = 299
NUM_CLASSES = 1008
KERNEL_1X1, KERNEL_3X3 = (1, 1), (3, 3)


class Inception(nn.Module):
    """Maps uint8 NHWC images of any size to features and logits. IS omits the final bias."""

    @nn.compact
    def __call__(self, images: Array) -> tuple[Array, Array]:
        x = (_resize_bilinear(images.astype(jnp.float32)) - 128) / 128
        x = jnp.broadcast_to(x, (*x.shape[:3], 3))
        x = self.apply_conv(x, "Conv2d_1a_3x3", 32, KERNEL_3X3, 2, "VALID")
        x = self.apply_conv(x, "Conv2d_2a_3x3", 32, KERNEL_3X3, 1, "VALID")
        x = _apply_max_pool(self.apply_conv(x, "Conv2d_2b_3x3", 64, KERNEL_3X3))
        x = self.apply_conv(x, "Conv2d_3b_1x1", 80, KERNEL_1X1)
        x = _apply_max_pool(self.apply_conv(x, "Conv2d_4a_3x3", 192, KERNEL_3X3, 1, "VALID"))
        for name, pool_width in {"Mixed_5b": 32, "Mixed_5c": 64, "Mixed_5d": 64}.items():
            x = self.apply_block_35(x, name, pool_width)
        x = self.apply_reduction_35(x, "Mixed_6a")
        for name, width in {
            "Mixed_6b": 128,
            "Mixed_6c": 160,
            "Mixed_6d": 160,
            "Mixed_6e": 192,
        }.items():
            x = self.apply_block_17(x, name, width)
        x = self.apply_reduction_17(x, "Mixed_7a")
        x = self.apply_block_8(x, "Mixed_7b", _apply_average_pool(x))
        x = self.apply_block_8(x, "Mixed_7c", nn.max_pool(x, KERNEL_3X3, padding="SAME"))
        features = x.mean((1, 2))
        return features, nn.Dense(NUM_CLASSES, use_bias=False, precision=HIGHEST, name="fc")(
            features
        )

    def apply_conv(
        self,
        x: Array,
        name: str,
        width: int,
        size: tuple[int, int],
        stride: int = 1,
        padding: str = "SAME",
    ) -> Array:
        return nn.relu(nn.Conv(width, size, stride, padding, precision=HIGHEST, name=name)(x))

    def apply_convs(self, x: Array, name: str, *layers: tuple[int, tuple[int, int]]) -> Array:
        for index, (width, size) in enumerate(layers, 1):
            x = self.apply_conv(x, f"{name}_{index}", width, size)
        return x

    def apply_block_35(self, x: Array, name: str, pool_width: int) -> Array:
        return _concatenate_branches(
            self.apply_conv(x, f"{name}.branch1x1", 64, KERNEL_1X1),
            self.apply_convs(x, f"{name}.branch5x5", (48, KERNEL_1X1), (64, (5, 5))),
            self.apply_convs(
                x, f"{name}.branch3x3dbl", (64, KERNEL_1X1), (96, KERNEL_3X3), (96, KERNEL_3X3)
            ),
            self.apply_conv(_apply_average_pool(x), f"{name}.branch_pool", pool_width, KERNEL_1X1),
        )

    def apply_reduction_35(self, x: Array, name: str) -> Array:
        deep = self.apply_convs(x, f"{name}.branch3x3dbl", (64, KERNEL_1X1), (96, KERNEL_3X3))
        return _concatenate_branches(
            self.apply_conv(x, f"{name}.branch3x3", 384, KERNEL_3X3, 2, "VALID"),
            self.apply_conv(deep, f"{name}.branch3x3dbl_3", 96, KERNEL_3X3, 2, "VALID"),
            _apply_max_pool(x),
        )

    def apply_block_17(self, x: Array, name: str, width: int) -> Array:
        point, row, column = (width, KERNEL_1X1), (width, (1, 7)), (width, (7, 1))
        return _concatenate_branches(
            self.apply_conv(x, f"{name}.branch1x1", 192, KERNEL_1X1),
            self.apply_convs(x, f"{name}.branch7x7", point, row, (192, (7, 1))),
            self.apply_convs(x, f"{name}.branch7x7dbl", point, column, row, column, (192, (1, 7))),
            self.apply_conv(_apply_average_pool(x), f"{name}.branch_pool", 192, KERNEL_1X1),
        )

    def apply_reduction_17(self, x: Array, name: str) -> Array:
        shallow = self.apply_convs(x, f"{name}.branch3x3", (192, KERNEL_1X1))
        deep = self.apply_convs(
            x, f"{name}.branch7x7x3", (192, KERNEL_1X1), (192, (1, 7)), (192, (7, 1))
        )
        return _concatenate_branches(
            self.apply_conv(shallow, f"{name}.branch3x3_2", 320, KERNEL_3X3, 2, "VALID"),
            self.apply_conv(deep, f"{name}.branch7x7x3_4", 192, KERNEL_3X3, 2, "VALID"),
            _apply_max_pool(x),
        )

    def apply_block_8(self, x: Array, name: str, pooled: Array) -> Array:
        shallow = self.apply_convs(x, f"{name}.branch3x3", (384, KERNEL_1X1))
        deep = self.apply_convs(x, f"{name}.branch3x3dbl", (448, KERNEL_1X1), (384, KERNEL_3X3))
        return _concatenate_branches(
            self.apply_conv(x, f"{name}.branch1x1", 320, KERNEL_1X1),
            self.apply_conv(shallow, f"{name}.branch3x3_2a", 384, (1, 3)),
            self.apply_conv(shallow, f"{name}.branch3x3_2b", 384, (3, 1)),
            self.apply_conv(deep, f"{name}.branch3x3dbl_3a", 384, (1, 3)),
            self.apply_conv(deep, f"{name}.branch3x3dbl_3b", 384, (3, 1)),
            self.apply_conv(pooled, f"{name}.branch_pool", 192, KERNEL_1X1),
        )


def _resize_bilinear(x: Array) -> Array:
    """Resizes as TensorFlow 1 does: pixel i samples i × size/299, without a half-pixel offset."""

    def build_matrix(size: int) -> np.ndarray:
        positions = np.minimum(np.arange(INPUT_SIZE) * size / INPUT_SIZE, size - 1)
        return np.float32(np.maximum(1 - abs(positions[:, None] - np.arange(size)), 0))  # type: ignore[return-value]

    return jnp.einsum("ih,jw,nhwc->nijc", *map(build_matrix, x.shape[1:3]), x, precision=HIGHEST)


def _apply_average_pool(x: Array) -> Array:
    return jnp.asarray(nn.avg_pool(x, KERNEL_3X3, padding="SAME", count_include_pad=False))


def _apply_max_pool(x: Array) -> Array:
    return jnp.asarray(nn.max_pool(x, KERNEL_3X3, (2, 2)))


def _concatenate_branches(*branches: Array) -> Array:
    return jnp.concatenate(branches, axis=-1)
