"""Dynamic loss scaling (Micikevicius et al. 2018), without which float16 gradients underflow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

INITIAL_FACTOR, MAX_FACTOR = 2.0**12, 2.0**24
GROWTH_INTERVAL = 200


class LossScale(NamedTuple):
    factor: Array
    finite_steps: Array
    """The number of finite steps since `factor` last changed."""

    @classmethod
    def create(cls) -> "LossScale":
        return cls(jnp.float32(INITIAL_FACTOR), jnp.int32(0))

    def adjust_factor(self, is_finite: Array) -> "LossScale":
        """Halves `factor` on overflow, and doubles it after `GROWTH_INTERVAL` finite steps."""
        should_grow = is_finite & (self.finite_steps + 1 >= GROWTH_INTERVAL)
        factor = self.factor * jnp.where(should_grow, 2, jnp.where(is_finite, 1, 0.5))
        steps = jnp.where(is_finite & ~should_grow, self.finite_steps + 1, 0)
        return LossScale(jnp.clip(factor, 1, MAX_FACTOR), steps)
