"""Nearest-neighbour upsampling by 2 and a 3×3 convolution, as one transposed convolution.

Each of the four pixels that one input pixel becomes sees only a 2×2 patch of the input, so the
taps that read the same pixel are summed first. That gives a 4×4 kernel of stride 2, with 4/9 of
the FLOPs: 7% fewer in the `cifar10` network. It has not been timed against the plain form on an
accelerator. A CPU gains nothing from it, and runs the plain form.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ddpm_jax.nn.ops.bilinear_primitive import define_bilinear
from ddpm_jax.nn.ops.convolution import convolve
from ddpm_jax.nn.precision import HIGHEST

# Which of the three taps along an axis are summed for each of the four, in mirrored order.
_TAP_SUMS = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], np.float32)


def upsample_convolve(x: Array, kernel: Array, dtype: str) -> Array:
    def convolve_upsampled(x: Array, kernel: Array) -> Array:
        for axis in range(1, x.ndim - 1):
            x = x.repeat(2, axis)
        return convolve(x, kernel, dtype, padding=(1, 1))

    def convolve_transposed(x: Array, kernel: Array) -> Array:
        merged = jnp.einsum("ak,bl,klco->aboc", _TAP_SUMS, _TAP_SUMS, kernel, precision=HIGHEST)
        return _convolve_transposed(x.astype(dtype), merged.astype(dtype)).astype(x.dtype)

    if x.ndim != 4:
        return convolve_upsampled(x, kernel)
    y: Array = lax.platform_dependent(
        x, kernel, cpu=convolve_upsampled, default=convolve_transposed
    )
    return y


def _convolve_strided(y: Array, kernel: Array) -> Array:
    return convolve(y, kernel, y.dtype.name, padding=(1, 1), stride=2)


def _transpose_strided_convolution(x: Array, kernel: Array) -> Array:
    n, height, width, _ = x.shape
    y = jax.ShapeDtypeStruct((n, 2 * height, 2 * width, kernel.shape[2]), x.dtype)
    return jnp.asarray(jax.linear_transpose(lambda y: _convolve_strided(y, kernel), y)(x)[0])


def _compute_kernel_gradient(dy: Array, x: Array) -> Array:
    kernel = jax.ShapeDtypeStruct((4, 4, dy.shape[-1], x.shape[-1]), x.dtype)
    return jnp.asarray(jax.linear_transpose(partial(_convolve_strided, dy), kernel)(x)[0])


# Autodiff would give the kernel's gradient a form for which cuDNN has no routine.
_convolve_transposed = define_bilinear(
    _transpose_strided_convolution,
    lambda x, kernel: (x[0], 2 * x[1], 2 * x[2], kernel[2]),
    left_gradient=_convolve_strided,
    right_gradient=_compute_kernel_gradient,
)
