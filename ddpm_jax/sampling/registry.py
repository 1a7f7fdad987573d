"""The sampler registry: builds a step rule from a sampler's name and options."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np

from ddpm_jax.diffusion.argument_checks import check_range
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require, require_choice, require_count
from ddpm_jax.sampling.ancestral import Ancestral, build_ancestral
from ddpm_jax.sampling.config import GridName, SamplerName
from ddpm_jax.sampling.ddim import build_ddim
from ddpm_jax.sampling.heun import build_heun, count_heun_timesteps
from ddpm_jax.sampling.multistep import build_dpm_solver, build_unipc
from ddpm_jax.sampling.sde import build_sde
from ddpm_jax.sampling.step_rule import StepRule
from ddpm_jax.sampling.time_grids import Grid, compute_focused_grid, time_grid


class _SamplerEntry(NamedTuple):
    build_rule: Callable[..., StepRule]
    default_grid: GridName
    default_steps: int | None


# benchmarks/samplers.py compares grids for the deterministic samplers. ddpm uses the grid that
# the DDIM paper chose for CIFAR-10.
SAMPLERS = {
    "ddpm": _SamplerEntry(build_ancestral, "quadratic", None),
    "sde": _SamplerEntry(build_sde, "log_snr", 25),
    "ddim": _SamplerEntry(build_ddim, "uniform", 50),
    "dpm++": _SamplerEntry(build_dpm_solver, "log_snr", 20),
    "unipc": _SamplerEntry(build_unipc, "log_snr", 20),
    "heun": _SamplerEntry(build_heun, "karras", 35),
}
# A posterior can be much narrower than the data, so its spread is set at low noise. The uniform
# grid skips those levels, and a first-order solver needs short steps.
STEERED_SAMPLERS = SAMPLERS | {"ddim": _SamplerEntry(build_ddim, "log_snr", 200)}


def resolve_sampler_options(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that are not None, plus the model's defaults if none is `sampler`."""
    explicit = {name: value for name, value in settings.items() if value is not None}
    if "sampler" in explicit or model.defaults is None:
        return {"sampler": "ddpm"} | explicit
    defaults: dict[str, Any] = {"sampler": model.defaults.sampler}
    if isinstance(explicit.get("grid", ""), str):
        defaults["steps"] = min(model.defaults.steps, _get_max_steps(model, explicit.get("start")))
    if model.weaker and model.defaults.autoguidance and "guidance" not in explicit:
        defaults["autoguidance"] = model.defaults.autoguidance
        if model.defaults.guidance_interval:
            defaults["guidance_interval"] = model.defaults.guidance_interval
    return defaults | explicit


def build_step_rule(
    model: Model,
    sampler: str | StepRule = "ddpm",
    steps: int | None = None,
    grid: Grid | None = None,
    start: float | None = None,
    is_steered: bool = False,
    **settings: Any,
) -> StepRule:
    """Builds the rule that evaluates the network `steps` times along `grid`, from t = `start`.

    `start` defaults to pure noise. `settings` are `clip`, `eta` for ddim, `order` for dpm++ and
    unipc, and `churn` for heun. `is_steered` selects the defaults for posterior sampling.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    if model.fixed_timesteps:
        options = {"grid": grid, "start": start, **settings}
        option_names = [name for name, value in options.items() if value is not None]
        return _build_fixed_rule(model, sampler, steps, option_names)
    if not isinstance(sampler, str):
        require(isinstance(sampler, StepRule), f"sampler is {sampler!r}, not a name or a StepRule.")
        require(
            steps in (None, len(sampler.times)) and grid is None and start is None and not settings,
            f"sampler is a StepRule with {len(sampler.times)} fixed steps from pure noise. "
            "Omit steps, grid, start and the solver's options.",
        )
        check_range("The sampler's t", sampler.times, model.schedule.T - 1)
        return sampler.replace(times=jnp.asarray(sampler.times))
    check_range("t", start, model.schedule.T - 1)
    require_choice("sampler", sampler, get_args(SamplerName))
    require(
        sampler != "tuned",
        "sampler is 'tuned', which must be fitted first. Pass sampler=tune_solver(model, key).",
    )
    entry = (STEERED_SAMPLERS if is_steered else SAMPLERS)[sampler]
    for name in settings:
        is_supported = name in inspect.signature(entry.build_rule).parameters
        require(is_supported, f"The {sampler} sampler has no setting {name}.")
    require(model.clip or not settings.get("clip"), "clip has no effect: model.clip is None.")
    defaults = model.defaults
    is_default = defaults and (sampler, steps) == (defaults.sampler, defaults.steps)
    if defaults and defaults.sigma_range and is_default and grid is None and start is None:
        grid = compute_focused_grid(model.schedule, defaults.steps, defaults.sigma_range)
    grid = entry.default_grid if grid is None else grid
    if steps is None and entry.default_steps and isinstance(grid, str):
        steps = min(entry.default_steps, _get_max_steps(model, start))
    if sampler == "heun" and steps is not None:
        require_count("steps", steps, 2 * _get_max_steps(model, start) - 1)
        settings["evaluation_count"], steps = steps, count_heun_timesteps(steps)
    return entry.build_rule(model, time_grid(model.schedule, steps, grid, start), **settings)


def _build_fixed_rule(
    model: Model, sampler: str | StepRule, steps: int | None, option_names: list[str]
) -> StepRule:
    """Returns the ancestral rule at `model.fixed_timesteps`, and rejects any other option."""
    rule = build_ancestral(
        model.replace(variance="small"), np.array(model.fixed_timesteps, np.int32)
    )
    if isinstance(sampler, Ancestral) and np.array_equal(sampler.times, rule.times):
        sampler = "ddpm"
    name = sampler if isinstance(sampler, str) else type(sampler).__name__
    if name != "ddpm":
        model.require_not_distilled(f"The sampler {name}")
    if steps not in (None, len(rule.times)):
        model.require_not_distilled(f"steps = {steps}")
    for option in option_names:
        model.require_not_distilled("Starting from an image" if option == "start" else option)
    return rule


def _get_max_steps(model: Model, start: float | None) -> int:
    check_range("t", start, model.schedule.T - 1)
    return model.schedule.T if start is None else int(start) + 1
