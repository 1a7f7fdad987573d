"""An adversarial loss for image students, after DMD2 (Yin et al. 2024).

The teacher's means carry little texture. So a discriminator also compares the output of each of the
student's steps with real images at the same noise level.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from ddpm_jax.diffusion.forward import compute_posterior
from ddpm_jax.diffusion.losses import Examples
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.diffusion.variational_bound import mean_per_example
from ddpm_jax.distillation.discriminator import Discriminator

GENERATOR_WEIGHT = 0.03
"""The weight of the generator loss relative to the moment matching loss."""


@dataclass(frozen=True)
class GanLoss:
    times: tuple[int, ...]
    """The timesteps at which the student is evaluated."""

    def init_params(self, model: Model) -> Any:
        x, step_index = jnp.zeros((1, *model.shape)), jnp.zeros(1, int)
        return Discriminator(len(self.times)).init(jax.random.key(0), x, step_index)["params"]

    def compute_loss(
        self,
        params: Any,
        schedule: Schedule,
        examples: Examples,
        step_index: Array,
        x0: Array,
        z: Array,
    ) -> Array:
        """Returns discriminator + generator loss, for the prediction `x0` and step noise `z`."""
        step = schedule.respace(np.array(self.times)).at_step(step_index[:, None, None, None])
        q = compute_posterior(step, x0, examples.x_t)
        generated = q.mean + jnp.sqrt(q.variance) * z
        signal, noise = jnp.sqrt(step.alpha_bars_prev), jnp.sqrt(step.one_minus_alpha_bars_prev)
        real = signal * examples.x_0 + noise * examples.noise

        def compute_bce(params: Any, x: Array, is_real: bool) -> Any:
            scales: Any = Discriminator(len(self.times)).apply({"params": params}, x, step_index)
            return sum(
                mean_per_example(jax.nn.softplus(-logits if is_real else logits))
                for logits in scales
            )

        discriminator_loss = compute_bce(params, real, True) + compute_bce(
            params, stop_gradient(generated), False
        )
        generator_loss = compute_bce(stop_gradient(params), generated, True)
        return jnp.asarray(discriminator_loss + GENERATOR_WEIGHT * generator_loss)
