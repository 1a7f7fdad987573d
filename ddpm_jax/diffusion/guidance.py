"""Guidance, as wrappers of the denoiser: the function from (x_t, t) to a `Prediction`.

A denoiser is a pytree, so new parameters or labels do not recompile a sampler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from ddpm_jax.diffusion.argument_checks import is_concrete
from ddpm_jax.diffusion.condition import drop_inputs, list_condition_specs
from ddpm_jax.diffusion.config import SigmaInterval
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.posterior_sampling import Steer, add_likelihood_guidance
from ddpm_jax.diffusion.prediction import Denoiser, Prediction
from ddpm_jax.errors import UserError, require
from ddpm_jax.nn.array_types import Data, Time

BACK_PROJECTION_ITERATIONS = 4


def build_denoiser(
    model: Model,
    guidance: ArrayLike | None = None,
    autoguidance: ArrayLike | None = None,
    steer: Steer | None = None,
    guidance_interval: SigmaInterval | None = None,
) -> Denoiser:
    """Returns `model.predict`, wrapped in each requested kind of guidance.

    `guidance` and `autoguidance` apply only where σ is in `guidance_interval`, if that is given.
    """
    interval = _check_interval(guidance_interval, guidance is not None or autoguidance is not None)
    denoiser: Denoiser = Partial(type(model).predict, model.bare)
    for name, value in {"guidance": guidance, "autoguidance": autoguidance, "steer": steer}.items():
        if value is not None:
            model.require_not_distilled(name)
    require(
        guidance is None or model.conditioning_specs.keys() & model.conditioning.keys(),
        "guidance needs labels or a condition. Pass one of them, or omit guidance.",
    )
    if is_guidance_active("guidance", guidance):
        denoiser = Partial(_apply_classifier_free_guidance, model.bare, guidance, interval)
    if is_guidance_active("autoguidance", autoguidance):
        if model.weaker is None:
            raise UserError(
                "autoguidance needs guide weights from earlier in training, but model.weaker is "
                "None. Omit autoguidance, or load a training run that saved them."
            )
        guide_denoiser = build_denoiser(
            model.replace(params=jax.device_put(model.weaker.params)),
            guidance,
            guidance_interval=None if guidance is None else interval,
        )
        denoiser = Partial(_apply_autoguidance, denoiser, guide_denoiser, autoguidance, interval)
    spec = model.condition if "condition" in model.conditioning else None
    # The condition must be a linear function of x₀.
    if spec and spec.is_downscaled and spec.units.is_affine and not model.codec:
        denoiser = Partial(_apply_back_projection, denoiser, model.conditioning["condition"])
    return denoiser if steer is None else add_likelihood_guidance(model, denoiser, steer)


def is_guidance_active(name: str, weight: Any) -> bool:
    """Returns False for a guidance weight of None or 1, which needs no second evaluation."""
    if weight is None or not is_concrete(weight):
        return weight is not None
    require(np.isfinite(weight).all(), f"{name} is {weight}, but must be finite.")
    return bool(np.any(weight != 1))


def count_evaluations_per_step(guidance: float | None, autoguidance: float | None) -> int:
    """Returns the network evaluations per sampler step. Each kind of guidance doubles them."""
    weights = {"guidance": guidance, "autoguidance": autoguidance}
    return int(2 ** sum(is_guidance_active(name, weight) for name, weight in weights.items()))


def count_network_evaluations(
    sigmas: np.ndarray,
    guidance: float | None = None,
    autoguidance: float | None = None,
    guidance_interval: SigmaInterval | None = None,
) -> int:
    """Returns the network evaluations (NFE) of a sampler whose noise levels are `sigmas`."""
    is_guided = _is_in_interval(sigmas, guidance_interval or (0, np.inf))
    return int(np.where(is_guided, count_evaluations_per_step(guidance, autoguidance), 1).sum())


def _check_interval(interval: Any, has_weight: bool) -> Any:
    if interval is None:
        return None
    require(has_weight, "guidance_interval has no effect without guidance or autoguidance.")
    if all(map(is_concrete, jax.tree.leaves(interval))):
        require(
            np.shape(interval) == (2,) and 0 <= interval[0] < interval[1],
            f"guidance_interval is {interval}, but must be noise levels σ with 0 ≤ low < high.",
        )
        return float(interval[0]), float(interval[1])
    return interval


def _is_in_interval(sigma: Any, interval: SigmaInterval) -> Any:
    return (interval[0] <= sigma) & (sigma <= interval[1])


def _apply_classifier_free_guidance(
    model: Model, w: ArrayLike, interval: SigmaInterval | None, x_t: Data, t: Time
) -> Prediction:
    """Returns (1−w) · unconditional + w · conditional (Ho and Salimans 2022).

    The unconditional prediction drops the labels if there are any, and otherwise the condition.
    """
    if "labels" in model.conditioning:
        unconditional = model.bind(labels=model.num_classes)
    else:
        specs = list_condition_specs(model.condition)
        null = drop_inputs(specs, model.conditioning, jnp.ones(len(x_t), bool))
        unconditional = model.replace(conditioning=null)
    return _extrapolate_prediction(
        model.predict(x_t, t), partial(unconditional.predict, x_t, t), w, interval
    )


def _apply_autoguidance(
    denoiser: Denoiser,
    guide_denoiser: Denoiser,
    w: ArrayLike,
    interval: SigmaInterval | None,
    x_t: Data,
    t: Time,
) -> Prediction:
    """Extrapolates from a less trained model, whose errors are larger (Karras et al. 2024)."""
    return _extrapolate_prediction(denoiser(x_t, t), partial(guide_denoiser, x_t, t), w, interval)


def _extrapolate_prediction(
    prediction: Prediction,
    predict_baseline: Callable[[], Prediction],
    w: ArrayLike,
    interval: SigmaInterval | None,
) -> Prediction:
    """Guides within `interval`, and skips the baseline outside it (Kynkäänniemi et al. 2024)."""
    if interval is None:
        return prediction.extrapolate_from(predict_baseline(), w)
    is_guided = _is_in_interval(prediction.at_t.snr**-0.5, interval)
    if isinstance(is_guided, jax.core.Tracer):
        baseline = jax.lax.cond(is_guided.any(), predict_baseline, lambda: prediction)
    else:  # `lax.cond` would compile the network again.
        baseline = predict_baseline() if is_guided.any() else prediction
    return prediction.extrapolate_from(baseline, jnp.where(is_guided, w, 1))


def _apply_back_projection(
    denoiser: Denoiser, low_resolution: Array, x_t: Data, t: Time
) -> Prediction:
    """Corrects x̂₀ so that it downscales to `low_resolution`, as x₀ does (Wang et al. 2023).

    A network learns slowly to copy colours exactly. With this it only has to predict the details.
    """
    prediction = denoiser(x_t, t)
    x0 = prediction.x0
    for _ in range(BACK_PROJECTION_ITERATIONS):
        residual = low_resolution - jax.image.resize(
            x0, (len(x0), *low_resolution.shape[1:]), "cubic"
        )
        x0 += jax.image.resize(residual, x0.shape, "cubic")
    return prediction.with_x0(x0)
