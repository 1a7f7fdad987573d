"""Alternatives to the default train step: other compiler options, dtypes and plain operations."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ddpm_jax.nn.ops import winograd
from ddpm_jax.nn.ops.convolution import convolve
from ddpm_jax.runtime import programs
from ddpm_jax.training.optim import optimizers

CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION,WHILE,"
    "CONDITIONAL,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
}
_orthogonalize = optimizers._orthogonalize_update


@dataclass(frozen=True)
class Variant:
    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    dtype: str | None = None
    """None: the device's default."""
    optimizer: str = "adam"
    compiler_options: dict[str, Any] | None = None
    """They replace the default options."""
    patches: dict[str, Any] = field(default_factory=dict)
    """Replacements for attributes of `ddpm_jax`, by dotted name."""
    affects_sampler: bool = False

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, replacement in self.patches.items():
                stack.enter_context(mock.patch(f"ddpm_jax.{name}", replacement))
            if self.compiler_options is not None:
                options = self.compiler_options
                stack.enter_context(
                    mock.patch.object(programs, "get_compiler_options", lambda *_: options)
                )
            if self.patches:  # A cached trace would hide the patch, or outlive it.
                jax.clear_caches()
                stack.callback(jax.clear_caches)
            yield


def orthogonalize_in_bfloat16(count: Array, momentum: float, grad: Array, mean: Array) -> Any:
    update, _ = _orthogonalize(count, momentum, *optax.tree.cast((grad, mean), jnp.bfloat16))
    return update.astype(jnp.float32), momentum * mean + (1 - momentum) * grad


def compute_cudnn_attention(query: Array, key: Array, value: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def upsample_then_convolve(x: Array, kernel: Array, dtype: str) -> Array:
    return convolve(x.repeat(2, 1).repeat(2, 2), kernel, dtype, (1, 1))


def convolve_directly(x: Array, kernel: Array, pad: int) -> Array:
    padding = [(pad, pad)] * 2
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, winograd.LAYOUT)


def apply_threefry_dropout(x: Array, rate: float, seeds: Array | None) -> Array:
    if seeds is None:
        return x
    keep = jax.vmap(lambda seed: jax.random.bernoulli(jax.random.key(seed), 1 - rate, x.shape[1:]))
    return jnp.where(keep(seeds), x / (1 - rate), 0)


CPU, GPU = ("cpu",), ("gpu",)
VARIANTS = {
    "default": Variant(affects_sampler=True),
    "float32": Variant(("gpu", "tpu"), dtype="float32", affects_sampler=True),
    "cuda_graphs": Variant(GPU, compiler_options=CUDA_GRAPHS, affects_sampler=True),
    "concurrent_cuda_graphs": Variant(
        GPU, compiler_options=CUDA_GRAPHS | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    ),
    "cudnn_attention": Variant(
        GPU, patches={"nn.layers.compute_attention": compute_cudnn_attention}, affects_sampler=True
    ),
    "muon": Variant(optimizer="muon"),
    "muon_bfloat16": Variant(
        ("gpu", "tpu"),
        optimizer="muon",
        patches={"training.optim.optimizers._orthogonalize_update": orthogonalize_in_bfloat16},
    ),
    "xla_default_options": Variant(CPU, compiler_options={}, affects_sampler=True),
    "plain_convolution": Variant(
        CPU, compiler_options={}, patches={"nn.ops.winograd.convolve": convolve_directly}
    ),
    "plain_upsampling": Variant(
        ("gpu", "tpu"), patches={"nn.layers.upsample_convolve": upsample_then_convolve}
    ),
    "plain_dropout": Variant(patches={"nn.ops.group_norm.apply_dropout": apply_threefry_dropout}),
    "plain_global_norm": Variant(
        patches={
            f"training.{name}.compute_global_norm": optax.tree.norm
            for name in ("step", "optim.optimizers")
        }
    ),
}
