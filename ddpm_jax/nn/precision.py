"""The compute dtype and precision of convolutions and matmuls."""

from typing import get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ddpm_jax.errors import require_choice
from ddpm_jax.nn.config import DType

HIGHEST = jax.lax.Precision.HIGHEST


def resolve_dtype(dtype: str) -> str:
    """Resolves "auto": bfloat16 on a TPU or an Ampere or later GPU, float32 elsewhere."""
    require_choice("dtype", dtype, get_args(DType))
    if dtype != "auto":
        return dtype
    has_bfloat16 = jax.local_devices()[0].platform == "tpu" or get_gpu_generation() >= 8
    return "bfloat16" if has_bfloat16 else "float32"


def get_gpu_generation() -> int:
    """Returns the major CUDA compute capability, or 0 without an NVIDIA GPU.

    Generation 7 (V100, T4) accelerates float16 but not bfloat16.
    """
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def get_matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Returns HIGHEST for float32, which would run as TF32 on a GPU and bfloat16 on a TPU."""
    return HIGHEST if jnp.dtype(dtype) == jnp.float32 else None
