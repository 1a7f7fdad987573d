"""Time grids: the decreasing timesteps at which a sampler evaluates the network."""

from typing import get_args

import numpy as np
import numpy.typing as npt

from ddpm_jax.diffusion.config import SigmaInterval
from ddpm_jax.diffusion.schedule import Schedule
from ddpm_jax.errors import require, require_choice, require_count
from ddpm_jax.sampling.config import GridName

Grid = GridName | npt.ArrayLike

# The noise level at which the paper's schedule ends. Beyond it x_t is pure noise, and an
# error in ε is amplified in x̂₀: 20,000 times at the cosine schedule's last step.
MAX_SIGMA = 165.0
KARRAS_RHO = 7


def time_grid(
    schedule: Schedule, steps: int | None, grid: Grid = "uniform", start: float | None = None
) -> np.ndarray:
    """Computes the timesteps of a sampler.

    Args:
        schedule: The noise schedule.
        steps: The number of timesteps. None selects all of them.
        grid: "uniform", "quadratic", "log_snr", "karras", or an array, which is validated and
            returned with any fractional values.
        start: The first timestep. Defaults to that of pure noise.

    Returns:
        Strictly decreasing timesteps of shape (steps,). In a named grid, only `start` can be
        fractional.
    """
    if not isinstance(grid, str):
        times = _validate_grid(schedule, np.asarray(grid), steps)
        require(
            start is None or np.isclose(times[0], start),
            f"grid starts at {times[0]}, but must start at the input's t = {start}.",
        )
        return times
    require_choice("grid", grid, get_args(GridName))
    times = _compute_integer_times(schedule, steps, grid, None if start is None else int(start))
    if start is None or start == times[0]:
        return times
    return np.array([start, *times[1:]], np.float32)


def compute_focused_grid(schedule: Schedule, steps: int, sigma_range: SigmaInterval) -> np.ndarray:
    """Returns the timestep of pure noise, then `steps` − 1 that span `sigma_range` in log σ."""
    start = int(time_grid(schedule, steps)[0])
    times = schedule.sigma_to_timestep(np.geomspace(*sigma_range[::-1], steps - 1))
    return round_to_distinct_timesteps(np.append(start, times), start)


def _compute_integer_times(
    schedule: Schedule, steps: int | None, grid: str, start: int | None
) -> np.ndarray:
    max_steps = schedule.T if start is None else start + 1
    steps = max_steps if steps is None else steps
    require_count("steps", steps, max_steps)
    if start is None:
        start = max(int(schedule.sigma_to_timestep(MAX_SIGMA)), steps - 1)

    u = np.linspace(1, 0, steps, endpoint=False)
    low, high = schedule.timestep_to_sigma([0, start])
    if grid == "uniform":
        times = u * (start + 1) - 1
    elif grid == "quadratic":
        times = u**2 * start
    elif grid == "log_snr":
        times = schedule.sigma_to_timestep(low * (high / low) ** u)
    else:  # Karras et al. 2022, eq. 5
        low, high = low ** (1 / KARRAS_RHO), high ** (1 / KARRAS_RHO)
        times = schedule.sigma_to_timestep((low + u * (high - low)) ** KARRAS_RHO)

    return round_to_distinct_timesteps(times, start)


def round_to_distinct_timesteps(times: np.ndarray, start: int) -> np.ndarray:
    """Rounds decreasing `times` to integers in 0..start, separating any that coincide."""
    remaining_steps = np.arange(len(times))[::-1]
    slack = np.clip(np.round(times) - remaining_steps, 0, start + 1 - len(times))
    return np.asarray(np.minimum.accumulate(slack) + remaining_steps, np.int32)


def _validate_grid(schedule: Schedule, times: np.ndarray, steps: int | None) -> np.ndarray:
    times = times.astype(np.int32 if times.dtype.kind in "iu" else np.float32)
    require(
        times.ndim == 1 and times.size and np.all(np.diff(times) < 0),
        f"grid must be a list of strictly decreasing timesteps, got {times.tolist()!s:.80}.",
    )
    require(
        times[-1] >= 0 and times[0] <= schedule.T - 1,
        f"grid ranges from {times[0]} to {times[-1]}, outside 0..{schedule.T - 1}.",
    )
    require(steps in (None, len(times)), f"steps is {steps}, but grid has {len(times)} timesteps.")
    return times
