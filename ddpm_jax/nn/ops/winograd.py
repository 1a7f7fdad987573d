"""Winograd's convolution (Lavin and Gray 2016) in float32, for a CPU.

Multiplications limit a CPU, and this needs as few as 25% of them. Each m×m tile of the
output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for the kernel g and the tile's input patch d.
With direct convolutions, a train step of the default CPU network takes 3.5 times as long (AVX2).
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ddpm_jax.nn.ops.bilinear_primitive import Function, define_bilinear

LAYOUT = ("NHWC", "HWIO", "NHWC")
# These have less rounding error than the usual 0, ±1, ±2.
INTERPOLATION_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
# The cost of transforming one image value or kernel value, in multiplications.
IMAGE_COST, KERNEL_COST = 20, 40
TYPICAL_BATCH_SIZE = 16  # For an exported program, whose batch size is symbolic.
MIN_CHANNELS = 8  # With fewer, the matmuls are too narrow to be efficient.


def _convolve(x: Array, kernel: Array, pad: int) -> Array:
    """Convolves NHWC `x`, padded by `pad` on all sides, with a square HWIO `kernel`."""
    size, _, fan_in, fan_out = kernel.shape
    output_shape = [side + 2 * pad - size + 1 for side in x.shape[1:3]]
    n = x.shape[0]
    typical_n = TYPICAL_BATCH_SIZE if jax.export.is_symbolic_dim(n) else n
    m, cost = _choose_tile_size(typical_n, output_shape, kernel.shape)
    direct_cost = typical_n * math.prod(output_shape) * size**2 * (fan_in + 4) * (fan_out + 4)
    if cost > direct_cost or fan_in < MIN_CHANNELS:
        return lax.conv_general_dilated(x, kernel, (1, 1), [(pad, pad)] * 2, None, None, LAYOUT)
    A, G, B = _build_transforms(m, size)
    patches = _transform_tiles(B, x, pad, m, output_shape)
    kernels = jnp.dot(np.kron(G, G), kernel.reshape(size**2, -1))
    products = (patches @ kernels.reshape(-1, fan_in, fan_out)).reshape(len(patches), -1)
    rows = math.ceil(output_shape[0] / m)
    tiles = (np.kron(A, A) @ products).reshape(m, m, n, rows, -1, fan_out)
    y = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(n, rows * m, -1, fan_out)
    return jnp.asarray(y[:, : output_shape[0], : output_shape[1]])


def _compute_kernel_gradient(x: Array, dy: Array, pad: int) -> Array:
    output_shape = dy.shape[1:3]
    size = x.shape[1] + 2 * pad - output_shape[0] + 1
    shape = (size, size, x.shape[-1], dy.shape[-1])
    m, _ = _choose_tile_size(len(x), output_shape, shape)
    A, G, B = _build_transforms(m, size)
    patches = _transform_tiles(B, x, pad, m, output_shape)
    dproducts = _transform_tiles(A.T, dy, 0, m, output_shape)
    dkernels = (patches.mT @ dproducts).reshape(len(patches), -1)
    return jnp.dot(np.kron(G, G).T, dkernels).reshape(shape)


def _compute_image_gradient(dy: Array, kernel: Array, pad: int) -> Array:
    return convolve(dy, kernel[::-1, ::-1].swapaxes(2, 3), pad=len(kernel) - 1 - pad)


# Every gradient is a convolution too. Autodiff would scatter, which is slow.
convolve: Function = define_bilinear(
    _convolve,
    lambda x, kernel, pad: (x[0], *(n + 2 * pad - kernel[0] + 1 for n in x[1:3]), kernel[3]),
    left_gradient=_compute_image_gradient,
    right_gradient=lambda dy, x, pad: compute_kernel_gradient(x, dy, pad=pad),
    is_left_batched=True,
)
compute_kernel_gradient: Function = define_bilinear(
    _compute_kernel_gradient,
    lambda x, dy, pad: (*[x[1] + 2 * pad - dy[1] + 1] * 2, x[3], dy[3]),
    left_gradient=lambda kernel, dy, pad: _compute_image_gradient(dy, kernel, pad),
    right_gradient=lambda kernel, x, pad: convolve(x, kernel, pad=pad),
)


def _choose_tile_size(
    batch_size: int, output_shape: Sequence[int], kernel_shape: Sequence[int]
) -> tuple[int, int]:
    """Returns the cheapest tile size m, and its cost in multiplications."""
    size, _, fan_in, fan_out = kernel_shape

    def estimate_cost(m: int) -> int:
        tiles = batch_size * math.prod(math.ceil(side / m) for side in output_shape)
        per_tile = fan_in * fan_out + IMAGE_COST * (fan_in + fan_out)
        return (m + size - 1) ** 2 * (tiles * per_tile + KERNEL_COST * fan_in * fan_out)

    m = min((2, 3, 4), key=estimate_cost)
    return m, estimate_cost(m)


def _transform_tiles(
    M: np.ndarray, x: Array, pad: int, m: int, output_shape: Sequence[int]
) -> Array:
    """Returns M d Mᵀ for each output tile's patch d, of shape (patch index, tile, channel)."""
    span = M.shape[1]
    padding = [
        (pad, math.ceil(out / m) * m + span - m - pad - side)
        for out, side in zip(output_shape, x.shape[1:3], strict=True)
    ]
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    for axis, new_axis in ((1, 0), (3, 1)):
        # The barrier stops XLA from recomputing its input once for each term.
        x = lax.optimization_barrier(x)
        stop = x.shape[axis] - span + 1
        terms = [lax.slice_in_dim(x, i, stop + i, m, axis) for i in range(span)]
        x = jnp.stack([_sum_weighted_terms(row, terms) for row in M], new_axis)
    return lax.optimization_barrier(x.reshape(len(M) ** 2, -1, x.shape[-1]))


def _sum_weighted_terms(weights: np.ndarray, terms: list[Array]) -> Array:
    products = [lax.mul(w, term) for w, term in zip(weights, terms, strict=True) if abs(w) > 1e-6]
    return functools.reduce(lax.add, products)


def _build_transforms(m: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Aᵀ, G and Bᵀ by Toom–Cook, with ∞ as the last interpolation point."""
    span = m + size - 1

    def build_vandermonde(terms: int) -> np.ndarray:
        return np.vstack(
            [np.vander(INTERPOLATION_POINTS[: span - 1], terms, True), np.eye(terms)[-1]]
        )

    A, G, B = (
        build_vandermonde(m).T,
        build_vandermonde(size),
        np.linalg.inv(build_vandermonde(span)).T,
    )
    return A.astype(np.float32), G.astype(np.float32), B.astype(np.float32)
