"""Samples each example's timestep t and the weight of its loss."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.config import TimestepSampling
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.errors import require, require_choice
from ddpm_jax.training.step_rng import StepRandomness

HISTORY_LENGTH = 10
UNIFORM_PROBABILITY = 0.001


class LossHistory(NamedTuple):
    """For each t, a running mean of about the last 10 squared losses, and their count."""

    mean_square: Array
    seen: Array

    @classmethod
    def create(cls, T: int) -> "LossHistory":
        return cls(jnp.zeros(T, jnp.float32), jnp.zeros(T, jnp.float32))

    def compute_probabilities(self) -> Array:
        """Returns p_t ∝ √E[L_t²] (Improved DDPM, eq. 18), or 1/T until every t has a history."""
        T, rms = len(self.seen), jnp.sqrt(self.mean_square)
        importance = (1 - UNIFORM_PROBABILITY) * rms / rms.sum() + UNIFORM_PROBABILITY / T
        return jnp.where((self.seen.min() >= HISTORY_LENGTH) & (rms.sum() > 0), importance, 1 / T)

    def add_losses(self, squares: Array, counts: Array) -> "LossHistory":
        """Returns the history after a batch, given its squared loss sums and counts per t."""
        seen = jnp.maximum(jnp.minimum(self.seen + counts, HISTORY_LENGTH), counts)
        change = (squares - counts * self.mean_square) / jnp.maximum(seen, 1)
        return LossHistory(self.mean_square + change, seen)


@dataclass(frozen=True)
class Timesteps:
    """The distribution of the training timestep t."""

    kind: TimestepSampling = "uniform"
    """I.i.d. uniform, stratified across the batch, or importance-sampled by recent losses.

    "logit_normal" is stratified, with ln σ ~ N(0, 1). That is the logit of rectified flow's time
    (Esser et al. 2024).
    """
    low_noise_share: float = 0.0
    """The fraction of t sampled in proportion to log(1 + SNR), without importance weights.

    At high noise that equals ᾱ_t, which turns the loss on v into L_simple without spending examples
    on small weights. At low noise it is larger, since the last steps are the slowest to learn.
    """
    shuffle: bool = True
    """Whether to permute the strata. It may be False only if batches are already shuffled."""
    among: tuple[int, ...] = ()
    """If not empty, the only timesteps that are sampled."""
    probabilities: Any = field(default=None, repr=False)
    """The probability of each t, of shape (T,), up to a factor. The losses are not reweighted."""

    def __post_init__(self) -> None:
        require_choice("kind of timesteps", self.kind, get_args(TimestepSampling))
        if self.probabilities is None:
            return
        p = np.asarray(self.probabilities, np.float64)
        require(
            p.ndim == 1 and np.all(p >= 0) and 0 < p.sum() < np.inf,
            f"probabilities must be non-negative, of shape (T,) and not all 0, got {p!s:.60}.",
        )
        require(
            self.kind in ("uniform", "stratified") and not (self.low_noise_share or self.among),
            "probabilities needs the kind uniform or stratified, and no low_noise_share or among.",
        )
        object.__setattr__(self, "probabilities", tuple((p / p.sum()).tolist()))  # Hashable

    def init_history(self, schedule: Schedule) -> LossHistory | None:
        return LossHistory.create(schedule.T) if self.kind == "importance" else None

    def sample_timesteps(
        self, rng: StepRandomness, schedule: Schedule, history: LossHistory | None
    ) -> tuple[Array, Array]:
        """Returns each example's t and weight. With a `history`, 1/(T p_t) removes the bias."""
        is_stratified = self.kind in ("stratified", "logit_normal")
        u, T = rng.stratify_t(self.shuffle) if is_stratified else rng.t, schedule.T
        if history is not None:
            p = history.compute_probabilities()
            t = _invert_cdf(p, u)
            return t, 1 / (T * p[t])
        return self._compute_quantiles(schedule, u), jnp.ones_like(u)

    def _compute_quantiles(self, schedule: Schedule, u: Array) -> Array:
        T, count = schedule.T, len(self.among)
        if self.among:
            return jnp.array(self.among)[_invert_cdf(jnp.full(count, 1 / count), u)]
        if self.probabilities is not None:
            size = len(self.probabilities)
            require(size == T, f"probabilities has {size} values, but the schedule has T = {T}.")
            # Rounding in the cumulative sum must not reach trailing timesteps of probability 0.
            return _invert_cdf(jnp.array(np.trim_zeros(self.probabilities, "b")), u)
        if self.kind == "logit_normal":  # Each t takes the σ that are nearest to its own.
            log_sigmas = -schedule.log_snr / 2
            return jnp.searchsorted(
                jax.scipy.special.ndtr((log_sigmas[1:] + log_sigmas[:-1]) / 2), u
            )
        if share := self.low_noise_share:
            signal = jnp.log1p(schedule.snr)
            return _invert_cdf(share * signal / signal.sum() + (1 - share) / T, u)
        return jnp.minimum((u * T).astype(jnp.int32), T - 1)


def accumulate_losses_by_timestep(
    t: Array, losses: Array, T: int, axis_name: str | None
) -> tuple[Array, Array]:
    """Returns the arguments of `LossHistory.add_losses`, summed over the global batch."""
    sums = jax.ops.segment_sum(losses**2, t, T), jax.ops.segment_sum(jnp.ones_like(losses), t, T)
    return sums if axis_name is None else jax.lax.psum(sums, axis_name)


def _invert_cdf(p: Array, u: Array) -> Array:
    return jnp.minimum(jnp.searchsorted(jnp.cumsum(p), u, side="right"), len(p) - 1)
