"""The loss of multistep distillation by moment matching (Salimans et al. 2024, Algorithm 2).

The student's prediction x̃ is treated as a sample of x₀. If it is exact, E[x̃ | x_s] equals the
teacher's x̂₀ at any earlier time s. A critic learns that mean, and the student minimizes the error.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from ddpm_jax.diffusion.config import SigmaInterval
from ddpm_jax.diffusion.forward import compute_posterior
from ddpm_jax.diffusion.guidance import build_denoiser
from ddpm_jax.diffusion.losses import Examples
from ddpm_jax.diffusion.model import GuideParams, Model
from ddpm_jax.diffusion.rng import sample_normal_per_example, sample_uniform_per_example, split_keys
from ddpm_jax.diffusion.variational_bound import mean_per_example
from ddpm_jax.distillation.gan_loss import GanLoss
from ddpm_jax.training.objective import Objective, ObjectiveState

MAX_TIME_FRACTION = 0.9
"""The largest s, as a fraction of the interval from the student's next timestep to t."""
CRITIC_LR_MULTIPLIER = 3.0


@dataclass(frozen=True)
class MomentMatchingLoss(Objective):
    """Trains the critic and the discriminator with the student. Each example's t is in `times`.

    Its frozen parameters are the pair of the teacher's parameters and its guide parameters.
    """

    times: tuple[int, ...]
    guidance: float | None = None
    autoguidance: float | None = None
    adversary: GanLoss | None = None
    guidance_interval: SigmaInterval | None = None

    def init_params(self, model: Model) -> dict[str, Any]:
        return {
            "denoiser": model.params,
            "adversary": self.adversary and self.adversary.init_params(model),
        }

    def scale_updates(self, updates: Any) -> Any:
        return optax.tree.scale(CRITIC_LR_MULTIPLIER, updates)

    def __call__(self, model: Model, examples: Examples, state: ObjectiveState) -> Array:
        critic, (teacher_params, guide_params) = state
        conditioning = dict(model.conditioning)
        s_keys, noise_keys = split_keys(conditioning.pop("dropout_keys"), 2)  # Disables dropout.
        student, t = model.replace(conditioning=conditioning), examples.t
        teacher = build_denoiser(
            student.replace(params=teacher_params, weaker=GuideParams(guide_params)),
            self.guidance,
            self.autoguidance,
            guidance_interval=self.guidance_interval,
        )

        # In sampling, the input of the student's first step is pure noise.
        step_index = jnp.sum(jnp.array(self.times)[None] > t[:, None], axis=1)
        is_first = jnp.expand_dims(step_index == 0, range(1, examples.x_t.ndim))
        x_t = jnp.where(is_first, examples.noise, examples.x_t)
        # Clipped as in sampling, so that the student can overshoot to produce pure white.
        x = student.predict(x_t, t).clip_x0(model.clip).x0
        z = sample_normal_per_example(noise_keys, x.shape[1:])
        next_t = jnp.array((*self.times[1:], 0))[step_index]
        s = next_t + MAX_TIME_FRACTION * (t - next_t) * sample_uniform_per_example(s_keys)
        at_t = model.schedule.get_step_coefficients(t, s, x_t)
        q = compute_posterior(at_t, stop_gradient(x), x_t)
        x_s = q.mean + jnp.sqrt(q.variance) * z

        real = teacher(x_s, s).x0
        fake = student.replace(params=critic["denoiser"]).predict(x_s, s).x0
        errors = (fake - stop_gradient(x)) ** 2 + (fake - real) ** 2
        critic_loss = mean_per_example(errors / at_t.one_minus_alpha_bars_prev)
        # Each example's gradient is normalized as in Yin et al. (2024).
        matching_term = mean_per_example(x * stop_gradient(fake - real))
        surrogate_loss = matching_term / stop_gradient(mean_per_example(abs(x - real)) + 1e-3)
        if self.adversary:
            inputs = examples._replace(x_t=x_t)
            surrogate_loss += self.adversary.compute_loss(
                critic["adversary"], model.schedule, inputs, step_index, x, z
            )
        # Only the gradient of these terms is meaningful, so the value is the critic's loss.
        return critic_loss + (surrogate_loss - stop_gradient(surrogate_loss))
