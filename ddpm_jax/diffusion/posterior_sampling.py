"""Posterior sampling for inverse problems, by moment matching (Rozet et al. 2024).

x₀ given x_t is approximated by N(x̂₀, V), where V = (1−ᾱ_t)/√ᾱ_t · ∂x̂₀/∂x_t by Tweedie's formula.
If the log-likelihood has gradient g and Hessian −H at x̂₀, the posterior mean is x̂₀ + d, where
(V⁻¹ + H) d = g. This is exact for Gaussian data and a linear measurement with Gaussian noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Denoiser, Prediction
from ddpm_jax.errors import require

Steer = Callable[[Array], Array]
"""Maps a batch of x̂₀ to log-likelihoods of shape (batch,)."""
LinearMap = Callable[[Array], Array]

MAX_ITERATIONS = 64
"""Each conjugate-gradient iteration costs one backward pass through the network."""
TOLERANCE = 1e-4
"""The squared change of d, in posterior standard deviations, below which the solver stops."""
MAX_ASYMMETRY = 0.1
"""The cosine between successive residuals above which the solver stops. It is 0 for a symmetric
V, so a larger value shows that further iterations would fit the errors of the network."""
STEP_SIZES = (*(2.0**-i for i in range(10)), 0.0)


class _Update(NamedTuple):
    """A change d of x̂₀, together with V⁻¹ d, so that V is never inverted."""

    d: Array
    precision_d: Array


class _SolverState(NamedTuple):
    solution: _Update
    direction: _Update
    residual: Array
    previous_residual: Array
    previous_norm: Array
    is_active: Array


def add_likelihood_guidance(model: Model, denoiser: Denoiser, steer: Steer) -> Denoiser:
    require(callable(steer), f"steer must be a function of x̂₀, got {type(steer).__name__}.")
    steer = steer if isinstance(steer, Partial) else Partial(steer)
    return Partial(_apply_likelihood_guidance, denoiser, steer)


def _apply_likelihood_guidance(
    denoiser: Denoiser, steer: Steer, x_t: Array, t: ArrayLike
) -> Prediction:
    def predict_x0(x_t: Array) -> tuple[Array, Prediction]:
        prediction = denoiser(x_t, t)
        return prediction.x0, prediction

    x0, vjp_x_t, prediction = jax.vjp(predict_x0, x_t, has_aux=True)
    shape = jax.eval_shape(steer, x0).shape
    require(
        shape[:1] == x0.shape[:1] or shape == (),
        f"steer must return one log-likelihood per example, shape {x0.shape[:1]}, got {shape}.",
    )
    g, vjp_x0 = jax.vjp(jax.grad(lambda x0: jnp.sum(steer(x0))), x0)
    scale = prediction.at_t.one_minus_alpha_bars / jnp.sqrt(prediction.at_t.alpha_bars)
    update = _solve_update(lambda v: scale * vjp_x_t(v)[0], lambda v: -vjp_x0(v)[0], g)
    return prediction.with_x0(x0 + _search_step_size(steer, x0, update) * update.d)


def _solve_update(apply_V: LinearMap, apply_H: LinearMap, g: Array) -> _Update:
    """Solves (V⁻¹ + H) d = g for each example, by conjugate gradients preconditioned with V.

    It stops at a direction of negative curvature, which a trained network's V may have, as may
    the H of a likelihood that is not log-concave.
    """

    def run_iteration(state: _SolverState) -> _SolverState:
        solution, direction, residual, previous_residual, previous_norm, is_active = state
        preconditioned = _Update(apply_V(residual), residual)
        norm = _compute_dot_products(*preconditioned)
        direction = _add_scaled_update(preconditioned, norm / previous_norm, direction)
        H_d = apply_H(direction.d)
        prior_curvature, curvature = (
            _compute_dot_products(*direction),
            _compute_dot_products(direction.d, H_d),
        )
        step = _compute_dot_products(residual, direction.d) / (
            prior_curvature + jnp.maximum(curvature, 0)
        )
        asymmetry = (
            abs(_compute_dot_products(preconditioned.d, previous_residual))
            / (norm * previous_norm) ** 0.5
        )
        updated = _SolverState(
            _add_scaled_update(solution, step, direction),
            direction,
            residual - step * (direction.precision_d + H_d),
            residual,
            norm,
            (curvature > 0) & (step * norm > TOLERANCE) & (asymmetry < MAX_ASYMMETRY),
        )
        is_valid = is_active & (norm > 0) & (prior_curvature > 0)
        stopped = state._replace(is_active=is_valid)
        return jax.tree.map(lambda a, b: jnp.where(is_valid, a, b), updated, stopped)

    def run_iteration_if_active(state: _SolverState, _: None) -> tuple[_SolverState, None]:
        return jax.lax.cond(state.is_active.any(), run_iteration, lambda state: state, state), None

    zeros, ones = jnp.zeros_like(g), jnp.ones_like(_compute_dot_products(g, g))
    state = _SolverState(_Update(zeros, zeros), _Update(zeros, zeros), g, zeros, ones, ones > 0)
    # Unlike `while_loop`, `scan` can be differentiated in reverse mode.
    return jax.lax.scan(run_iteration_if_active, state, length=MAX_ITERATIONS)[0].solution


def _search_step_size(steer: Steer, x0: Array, update: _Update) -> Array:
    """Returns the multiple of d with the highest posterior density: 1 if `steer` is quadratic."""
    prior_curvature = _compute_dot_products(*update)

    def compute_log_posterior(size: Array) -> Array:
        log_likelihood = steer(x0 + size * update.d)
        if log_likelihood.ndim == 0:  # A sum over the batch gives all examples one step size.
            return log_likelihood - size**2 / 2 * prior_curvature.sum()
        log_likelihood = log_likelihood.reshape(len(x0), -1).sum(1).reshape(prior_curvature.shape)
        return log_likelihood - size**2 / 2 * prior_curvature

    sizes = jnp.array(STEP_SIZES, x0.dtype)
    return sizes[jnp.nanargmax(jax.lax.map(compute_log_posterior, sizes), 0)]


def _add_scaled_update(a: _Update, factor: Array, b: _Update) -> _Update:
    return _Update(a.d + factor * b.d, a.precision_d + factor * b.precision_d)


def _compute_dot_products(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, range(1, a.ndim), keepdims=True)
