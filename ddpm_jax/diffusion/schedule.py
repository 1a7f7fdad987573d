"""Noise schedules. Index t in 0..T−1 is the paper's t+1."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from ddpm_jax.diffusion.argument_checks import check_range
from ddpm_jax.diffusion.config import DiffusionConfig
from ddpm_jax.errors import UserError, require

MAX_TIMESTEPS = 100_000
MAX_FINAL_ALPHA_BAR = 0.01


@dataclass(frozen=True, eq=False)
class _ScheduleArrays:
    """Float32 arrays, each computed in float64."""

    betas: Array
    alphas: Array
    alpha_bars: Array
    one_minus_alpha_bars: Array
    """Stored, because 1 − ᾱ in float32 keeps only three digits at t = 0."""
    alpha_bars_prev: Array
    one_minus_alpha_bars_prev: Array

    @property
    def snr(self) -> Array:
        return self.alpha_bars / self.one_minus_alpha_bars

    @property
    def log_snr(self) -> Array:
        return jnp.log(self.alpha_bars) - jnp.log(self.one_minus_alpha_bars)

    def _map_arrays(self, function: Callable[[Array], Array]) -> "Coefficients":
        return Coefficients(
            *(function(getattr(self, array_field.name)) for array_field in fields(_ScheduleArrays))
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Coefficients(_ScheduleArrays):
    """β, α and ᾱ at a timestep, and ᾱ at the timestep that a reverse step from it reaches."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RespacedSchedule(_ScheduleArrays):
    """A schedule over a subsequence of the timesteps. Its β are those of the longer steps."""

    def at_step(self, i: ArrayLike) -> Coefficients:
        return self._map_arrays(lambda array: array[i])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Schedule(_ScheduleArrays):
    """The coefficients of all T timesteps. Schedules with equal β compare equal."""

    float64_betas: bytes = field(metadata={"static": True}, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.float64_betas == other.float64_betas

    def __hash__(self) -> int:
        return hash(self.float64_betas)

    @property
    def T(self) -> int:
        return len(self.exact_betas)

    @property
    def exact_betas(self) -> np.ndarray:
        return np.frombuffer(self.float64_betas)

    @property
    def exact_alpha_bars(self) -> np.ndarray:
        return np.cumprod(1 - self.exact_betas)

    def at(self, t: ArrayLike, x: Any) -> Coefficients:
        """Returns the coefficients at t, shaped to broadcast against the batch `x`.

        A fractional t is interpolated linearly. A t outside 0..T−1 raises, or gives NaN if traced.
        """
        check_range("t", t, self.T - 1)
        return self._interpolate_coefficients(jnp.asarray(t), x)

    @jax.jit
    def _interpolate_coefficients(self, t: Array, x: Any) -> Coefficients:
        t = t.reshape(t.shape + (1,) * (jnp.ndim(x) - t.ndim))
        below = jnp.floor(t).astype(jnp.int32)
        above = jnp.minimum(below + 1, self.T - 1)
        fraction = t.astype(jnp.float32) - below.astype(jnp.float32)
        fraction = jnp.where(self.contains_timestep(t), fraction, jnp.nan)
        return self._map_arrays(lambda a: (1 - fraction) * a[below] + fraction * a[above])

    def get_step_coefficients(self, t: ArrayLike, s: ArrayLike, x: Any) -> Coefficients:
        """Returns the coefficients of a single step from t down to s, shaped as in `at`."""
        at_t, at_s = self.at(t, x), self.at(s, x)
        betas = (at_t.one_minus_alpha_bars - at_s.one_minus_alpha_bars) / at_s.alpha_bars
        return replace(
            at_t,
            betas=jnp.maximum(betas, 0),
            alphas=at_t.alpha_bars / at_s.alpha_bars,
            alpha_bars_prev=at_s.alpha_bars,
            one_minus_alpha_bars_prev=at_s.one_minus_alpha_bars,
        )

    def contains_timestep(self, t: Array) -> Array:
        return (t >= 0) & (t.astype(jnp.float32) <= self.T - 1)

    def interpolate_alpha_bars(self, times: npt.ArrayLike) -> np.ndarray:
        """Returns ᾱ in float64, interpolated as in `at`. The clean data is at t = −1."""
        alpha_bars = np.append(1.0, self.exact_alpha_bars)
        return np.asarray(np.interp(np.asarray(times, float), np.arange(-1, self.T), alpha_bars))

    def timestep_to_sigma(self, times: npt.ArrayLike) -> np.ndarray:
        """Returns the noise level √((1−ᾱ)/ᾱ), in float64."""
        return np.asarray(np.sqrt(1 / self.interpolate_alpha_bars(times) - 1))

    def sigma_to_timestep(self, noise_levels: npt.ArrayLike) -> np.ndarray:
        """Inverts `timestep_to_sigma`, and clips the result to 0..T−1."""
        alpha_bars = 1 / (1 + np.square(noise_levels))
        return np.asarray(np.interp(-alpha_bars, -self.exact_alpha_bars, np.arange(self.T)))

    def respace(
        self, times: npt.ArrayLike, next_times: npt.ArrayLike | None = None
    ) -> RespacedSchedule:
        """Returns the schedule that steps from `times` to `next_times` (default: the next)."""
        next_times = get_next_timesteps(times) if next_times is None else next_times
        return RespacedSchedule(
            **_compute_arrays(
                self.interpolate_alpha_bars(times), self.interpolate_alpha_bars(next_times)
            )
        )


def get_next_timesteps(times: npt.ArrayLike) -> np.ndarray:
    """Returns the timestep that each step reaches. The last is the clean data, t = −1."""
    return np.concatenate([np.asarray(times)[1:], [-1]])


def schedule_from_betas(betas: npt.ArrayLike) -> Schedule:
    """Creates a noise schedule from explicit β.

    Args:
        betas: Shape (T,), each in (0, 1). They must reduce ᾱ_T to at most 0.01.

    Returns:
        A `Schedule` whose arrays have shape (T,).
    """
    schedule = build_unchecked_schedule(betas)
    final_alpha_bar = schedule.exact_alpha_bars[-1]
    require(
        final_alpha_bar <= MAX_FINAL_ALPHA_BAR,
        f"`betas` end at ᾱ_T = {final_alpha_bar:.3g}, so x_T keeps its signal and sampling cannot "
        f"start from pure noise. Increase β or T until ᾱ_T ≤ {MAX_FINAL_ALPHA_BAR}.",
    )
    return schedule


def build_unchecked_schedule(betas: npt.ArrayLike) -> Schedule:
    """Creates a schedule without the limit on ᾱ_T, for an already trained model."""
    return _build_schedule(np.asarray(betas, np.float64).reshape(-1).tobytes())


def linear_schedule(
    T: int = 1000, beta_start: float | None = None, beta_end: float | None = None
) -> Schedule:
    """Creates the paper's linear schedule, scaled so that ᾱ_T is similar for any T.

    Args:
        T: The number of timesteps.
        beta_start: The first β. Defaults to 1e-4 · 1000/T.
        beta_end: The last β. Defaults to 0.02 · 1000/T, which needs T > 20.

    Returns:
        A `Schedule` whose arrays have shape (T,).
    """
    check_timestep_count(T)
    require(
        beta_end is not None or T > 20,
        f"A linear schedule of T = {T} needs β ≥ 1 to reach pure noise: "
        "use more than 20 timesteps, or the cosine schedule.",
    )
    start = 1e-4 * (1000 / T) if beta_start is None else beta_start
    end = 0.02 * (1000 / T) if beta_end is None else beta_end
    return schedule_from_betas(np.linspace(start, end, T))


def cosine_schedule(T: int = 1000, s: float = 0.008) -> Schedule:
    """Creates the cosine schedule, ᾱ_t ∝ cos²((t/T + s)/(1 + s) · π/2) (Improved DDPM, eq. 17).

    Args:
        T: The number of timesteps.
        s: The offset that keeps β from vanishing near t = 0.

    Returns:
        A `Schedule` whose arrays have shape (T,), with β clipped to 0.999.
    """
    check_timestep_count(T)
    f = np.cos((np.arange(T + 1) / T + s) / (1 + s) * np.pi / 2) ** 2
    return schedule_from_betas(np.minimum(1 - f[1:] / f[:-1], 0.999))


def build_schedule_from_config(config: DiffusionConfig) -> Schedule:
    if config.betas is not None:
        return schedule_from_betas(config.betas)
    if config.schedule == "cosine":
        return cosine_schedule(config.timesteps)
    return linear_schedule(config.timesteps)


def describe_schedule(schedule: Schedule) -> DiffusionConfig:
    """Inverts `build_schedule_from_config`, using the schedule's name if it has one."""
    T, betas = schedule.T, schedule.exact_betas
    for config in (DiffusionConfig("linear", T), DiffusionConfig("cosine", T)):
        with contextlib.suppress(UserError):  # A linear schedule needs T > 20.
            if schedule == build_schedule_from_config(config):
                return config
    return DiffusionConfig(timesteps=T, betas=tuple(betas.tolist()))


def check_timestep_count(T: int) -> None:
    require(2 <= T <= MAX_TIMESTEPS, f"T is {T}: a schedule has 2 to {MAX_TIMESTEPS:,} timesteps.")


@functools.lru_cache(maxsize=64)
def _build_schedule(float64_betas: bytes) -> Schedule:
    betas = np.frombuffer(float64_betas)
    check_timestep_count(len(betas))
    require(
        np.all((betas > 0) & (betas < 1)),
        f"`betas` range from {betas.min():g} to {betas.max():g}, but each must lie in (0, 1).",
    )
    alpha_bars = np.cumprod(1 - betas)
    require(
        alpha_bars[-1] > np.finfo(np.float32).tiny,
        f"`betas` end at ᾱ_T = {alpha_bars[-1]:.3g}, which is 0 in float32. Use smaller β.",
    )
    return Schedule(
        **_compute_arrays(alpha_bars, np.append(1.0, alpha_bars[:-1])), float64_betas=float64_betas
    )


def _compute_arrays(alpha_bars: np.ndarray, alpha_bars_prev: np.ndarray) -> dict[str, Any]:
    alphas = alpha_bars / alpha_bars_prev
    arrays = {
        "betas": 1 - alphas,
        "alphas": alphas,
        "alpha_bars": alpha_bars,
        "one_minus_alpha_bars": 1 - alpha_bars,
        "alpha_bars_prev": alpha_bars_prev,
        "one_minus_alpha_bars_prev": 1 - alpha_bars_prev,
    }
    with jax.ensure_compile_time_eval():
        return {name: jax.device_put(array.astype(np.float32)) for name, array in arrays.items()}
