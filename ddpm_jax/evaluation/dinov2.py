"""DINOv2 (Oquab et al. 2023), as a function of Meta's weights under their published names."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array

from ddpm_jax.evaluation.config import Dinov2Size
from ddpm_jax.interop.hub import HubId, download_files
from ddpm_jax.nn.precision import HIGHEST

WEIGHTS_FILE = "model.safetensors"
PATCH_SIZE, HEAD_WIDTH, NORM_EPS = 14, 64, 1e-6
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)

Weights = dict[str, Any]


def load_dinov2_weights(size: Dinov2Size) -> Weights:
    directory = download_files(HubId(f"facebook/dinov2-{size}"), [WEIGHTS_FILE])
    return safetensors.numpy.load_file(directory / WEIGHTS_FILE)


@partial(jax.jit, static_argnames="side")
def compute_dinov2_features(weights: Weights, images: Array, side: int) -> Array:
    """Returns the class token of uint8 images, resized without cropping (Stein et al. 2023)."""
    x = images.astype(jnp.float32) / 255
    x = jax.image.resize(x, (len(x), side, side, x.shape[-1]), "cubic").clip(0, 1)
    return compute_class_token(weights, (x - MEAN) / STD)


def compute_class_token(weights: Weights, x: Array) -> Array:
    """Returns transformers' `pooler_output` for normalized square NHWC images."""

    def apply_linear(name: str, x: Array) -> Array:
        product = jnp.matmul(x, weights[f"{name}.weight"].T, precision=HIGHEST)
        return jnp.asarray(product + weights[f"{name}.bias"])

    def apply_layer_norm(name: str, x: Array) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + NORM_EPS)
        return jnp.asarray(x * weights[f"{name}.weight"] + weights[f"{name}.bias"])

    def apply_attention(name: str, x: Array) -> Array:
        q, k, v = (
            apply_linear(f"{name}.attention.{part}", x).reshape(*x.shape[:2], -1, HEAD_WIDTH)
            for part in ("query", "key", "value")
        )
        scores = jnp.einsum("nqhc,nkhc->nhqk", q, k, precision=HIGHEST) * HEAD_WIDTH**-0.5
        mixed = jnp.einsum("nhqk,nkhc->nqhc", jax.nn.softmax(scores), v, precision=HIGHEST)
        return apply_linear(f"{name}.output.dense", mixed.reshape(x.shape))

    def apply_mlp(name: str, x: Array) -> Array:
        if f"{name}.weights_in.weight" in weights:  # The giant model uses SwiGLU.
            gate, value = jnp.split(apply_linear(f"{name}.weights_in", x), 2, axis=-1)
            return apply_linear(f"{name}.weights_out", jax.nn.silu(gate) * value)
        return apply_linear(
            f"{name}.fc2", jax.nn.gelu(apply_linear(f"{name}.fc1", x), approximate=False)
        )

    x = _embed_patches(weights, x)
    for i in range(sum(name.endswith("norm1.weight") for name in weights)):
        layer = f"encoder.layer.{i}"
        h = apply_attention(f"{layer}.attention", apply_layer_norm(f"{layer}.norm1", x))
        x += weights[f"{layer}.layer_scale1.lambda1"] * h
        h = apply_mlp(f"{layer}.mlp", apply_layer_norm(f"{layer}.norm2", x))
        x += weights[f"{layer}.layer_scale2.lambda1"] * h
    return apply_layer_norm("layernorm", x[:, 0])


def _embed_patches(weights: Weights, x: Array) -> Array:
    n, grid_size = len(x), x.shape[1] // PATCH_SIZE
    patches = x.reshape(n, grid_size, PATCH_SIZE, grid_size, PATCH_SIZE, 3)
    name = "embeddings.patch_embeddings.projection"
    tokens = jnp.einsum("niyjxc,ocyx->nijo", patches, weights[f"{name}.weight"], precision=HIGHEST)

    class_position, grid = jnp.split(weights["embeddings.position_embeddings"], [1], axis=1)
    pretrained_size = round(grid.shape[1] ** 0.5)
    resize, grid = (
        _build_bicubic_matrix(pretrained_size, grid_size),
        grid.reshape(pretrained_size, pretrained_size, -1),
    )
    tokens += jnp.einsum("iy,jx,yxo->ijo", resize, resize, grid, precision=HIGHEST)
    tokens = tokens.reshape(n, grid_size**2, -1) + weights[f"{name}.bias"]
    return jnp.concatenate(
        [(weights["embeddings.cls_token"] + class_position).repeat(n, 0), tokens], 1
    )


def _build_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's bicubic resize as a matrix. Its kernel has a = −0.75; JAX's has −0.5."""
    centres = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d, a = abs(taps - centres[:, None]), -0.75
    kernel = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    sources = np.eye(input_size)[taps.clip(0, input_size - 1).astype(int)]
    return np.asarray((kernel[..., None] * sources).sum(1), np.float32)
