"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp

from ddpm_jax.nn.array_types import Heads
from ddpm_jax.nn.precision import get_matmul_precision


@jax.jit  # So that equal layers are traced once.
def compute_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    """Computes softmax(q kᵀ / √head_width) v, with the softmax in float32.

    `jax.nn.dot_product_attention` runs float32 as TF32, and rejects float16 except on a GPU.
    """
    precision = get_matmul_precision(query.dtype)
    logits = jnp.einsum(
        "nqhc,nkhc->nhqk", query, key, precision=precision, preferred_element_type=jnp.float32
    )
    weights = jax.nn.softmax(logits * query.shape[-1] ** -0.5).astype(query.dtype)
    return jnp.einsum("nhqk,nkhc->nqhc", weights, value, precision=precision)
