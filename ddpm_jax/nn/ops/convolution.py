"""Convolutions of signals, images and volumes, channels last, multiplied in `dtype`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ddpm_jax.nn.ops import winograd
from ddpm_jax.nn.precision import get_matmul_precision


@partial(jax.jit, static_argnums=(2, 3, 4))  # So that equal layers are traced once.
def convolve(
    x: Array, kernel: Array, dtype: str, padding: tuple[int, int], stride: int = 1
) -> Array:
    """Convolves `x`, padding each spatial axis by (before, after). Keeps the dtype of `x`."""
    x_cast, kernel, precision = x.astype(dtype), kernel.astype(dtype), get_matmul_precision(dtype)
    spatial_rank = x.ndim - 2

    def convolve_directly(x: Array, kernel: Array) -> Array:
        axes = "DHW"[-spatial_rank:]
        return lax.conv_general_dilated(
            x,
            kernel,
            (stride,) * spatial_rank,
            (padding,) * spatial_rank,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            precision=precision,
        )

    def convolve_on_cpu(x: Array, kernel: Array) -> Array:
        # XLA also upcasts bfloat16 on a CPU.
        operands = x.astype(jnp.float32), kernel.astype(jnp.float32)
        convolve_float32 = winograd.convolve if spatial_rank == 2 else _convolve_slices
        return convolve_float32(*operands, pad=padding[0]).astype(dtype)

    if stride > 1 or spatial_rank == 1:
        return convolve_directly(x_cast, kernel).astype(x.dtype)
    y: Array = lax.platform_dependent(
        x_cast, kernel, cpu=convolve_on_cpu, default=convolve_directly
    )
    return y.astype(x.dtype)


def _convolve_slices(x: Array, kernel: Array, pad: int) -> Array:
    """Convolves a volume slice by slice, with each slice's neighbours as further channels.

    On a CPU, the gradient takes a fifth of the time of XLA's three-dimensional convolution.
    """
    batch, depth = x.shape[:2]
    x = jnp.pad(x, [(0, 0), (pad, pad), (0, 0), (0, 0), (0, 0)])
    slices = jnp.concatenate([x[:, i : i + depth] for i in range(len(kernel))], axis=-1)
    y = winograd.convolve(
        slices.reshape(batch * depth, *slices.shape[2:]), jnp.concatenate(kernel, axis=-2), pad=pad
    )
    return y.reshape(batch, depth, *y.shape[1:])
