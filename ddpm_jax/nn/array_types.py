"""The shapes of the core's arrays. Within one call, axes of the same name have the same size."""

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Real, UInt32

Data = Float[Array, "batch *shape"]
"""A batch of examples on the model's scale, such as x₀, x_t or ε."""
Time = Real[ArrayLike, ""] | Real[ArrayLike, "#batch"]
"""A timestep in 0..T−1, for the whole batch or for each example."""
InputFeatures = Float[Array, "batch *spatial in_channels"]
Features = Float[Array, "batch *spatial channels"]
Embedding = Float[Array, "batch embedding_width"]
Heads = Float[Array, "batch tokens heads head_width"]
DropoutSeeds = UInt32[Array, " batch"]
