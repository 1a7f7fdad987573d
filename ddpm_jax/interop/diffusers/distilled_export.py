"""Converts a distilled model to the timesteps of diffusers' "trailing" spacing."""

import numpy as np

from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_network
from ddpm_jax.diffusion.schedule import build_unchecked_schedule
from ddpm_jax.errors import require
from ddpm_jax.nn.layers import embed_timesteps

T = 1000
DISTILLED_STEPS_KEY = "_distilled_calls"
"""The scheduler config key that this package adds for a distilled model's step count."""


def make_trailing_defaults(step_count: int) -> SamplerDefaults:
    times = tuple(T - 1 - i * T // step_count for i in range(step_count))
    return SamplerDefaults("ddpm", step_count, times=times)


def convert_to_trailing_timesteps(student: Model) -> Model:
    """Returns an equivalent model whose noise levels are at the "trailing" timesteps.

    A new β schedule maps each new timestep to the old noise level. The first layer of the time
    embedding is linear, so a minimum-norm update gives each new timestep the old activations.
    """
    require(
        not student.learns_variance,
        "Cannot export a distilled model with learned variance, because diffusers would apply it.",
    )
    defaults = make_trailing_defaults(len(student.fixed_timesteps))
    old_times, new_times = np.array(student.fixed_timesteps), np.array(defaults.times)
    log_alpha_bars = np.log(student.schedule.interpolate_alpha_bars([*old_times, -1]))
    new_log_alpha_bars = np.interp(np.arange(-1, T), [-1, *new_times[::-1]], log_alpha_bars[::-1])

    config, layer = get_network(student).config, student.params["time_1"]
    old_embedding, new_embedding = (
        np.asarray(embed_timesteps(t, config), np.float64) for t in (old_times, new_times)
    )
    kernel = np.asarray(layer["kernel"], np.float64)
    new_kernel = np.float32(
        kernel + np.linalg.lstsq(new_embedding, (old_embedding - new_embedding) @ kernel)[0]
    )
    require(
        np.allclose(new_embedding @ new_kernel, old_embedding @ kernel, atol=1e-4),
        f"A network of width {config.widths[0]} is too narrow to convert to diffusers' timesteps.",
    )
    return student.replace(
        schedule=build_unchecked_schedule(-np.expm1(np.diff(new_log_alpha_bars))),
        params=student.params | {"time_1": layer | {"kernel": new_kernel}},
        variance="small",
        defaults=defaults,
    )
