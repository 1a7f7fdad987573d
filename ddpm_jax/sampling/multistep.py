"""DPM-Solver++ (Lu et al. 2022) and UniPC (Zhao et al. 2023).

Each step of both is a weighted sum of the state and the latest x̂₀. The weights depend only on the
time grid, so they are precomputed in float64. Below, λ = log(α/σ), h is the step size in λ, and
each x̂₀ is represented by the basis vector of its index in the sum.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import ClipRange, Prediction
from ddpm_jax.diffusion.schedule import get_next_timesteps
from ddpm_jax.errors import require
from ddpm_jax.sampling.step_rule import StepRule, static_field

MIN_THIRD_ORDER_STEPS = 15
"""With fewer steps, third-order updates overshoot."""

SolverState = tuple[Array, tuple[Array, ...]]
HigherOrderTerm = Callable[[float, np.ndarray, np.ndarray], np.ndarray]
"""Maps h, and the step ratios r and differences D of previous x̂₀, to the higher-order term."""


class Multistep(StepRule):
    corrector: Any
    """For each step, the weights of (x_t, the last corrected state, each x̂₀, newest first)."""
    predictor: Any
    """For each step, the weights of (the corrected x_t, each x̂₀, newest first)."""
    clip: ClipRange = static_field()

    def start(self, x_T: Array) -> tuple[Array, SolverState]:
        return x_T, (x_T, (0 * x_T,) * (self.predictor.shape[1] - 2))

    def step(
        self, i: Array, prediction: Prediction, memory: SolverState, keys: Array
    ) -> tuple[Array, SolverState]:
        x_last, previous_x0s = memory
        history = (prediction.clip_x0(self.clip).x0, *previous_x0s)
        x = compute_weighted_sum(self.corrector[i], (prediction.x_t, x_last, *history))
        return compute_weighted_sum(self.predictor[i], (x, *history)), (x, history[:-1])


def build_dpm_solver(
    model: Model, times: np.ndarray, order: int | None = None, clip: bool = False
) -> Multistep:
    """Builds multistep DPM-Solver++, with diffusers' lower orders in the first and last steps."""
    integrator = _ExponentialIntegrator(model, times, order)
    orders = np.minimum(integrator.order, np.arange(len(times)) + 1)
    if len(times) < MIN_THIRD_ORDER_STEPS:
        orders = np.minimum(orders, np.arange(len(times))[::-1] + 1)
    predictor = [integrator.compute_weights(i, k, _compute_dpm_term) for i, k in enumerate(orders)]
    bounds = model.clip if clip else None
    return Multistep(
        times, integrator.make_identity_corrector(), np.array(predictor, np.float32), bounds
    )


def build_unipc(
    model: Model, times: np.ndarray, order: int | None = None, clip: bool = False
) -> Multistep:
    """Builds UniPC with B(h) = e^h − 1. Each evaluation also corrects the previous step."""
    integrator = _ExponentialIntegrator(model, times, order)
    orders = [min(integrator.order, i + 1, len(times) - i) for i in range(len(times))]
    predictor = [
        integrator.compute_weights(i, k, _compute_unipc_term) for i, k in enumerate(orders)
    ]
    corrector = integrator.make_identity_corrector()
    for i, k in enumerate(orders[:-1]):
        corrector[i + 1] = np.append(
            0, integrator.compute_weights(i, k, _compute_unipc_term, is_corrector=True)
        )
    bounds = model.clip if clip else None
    return Multistep(times, corrector, np.array(predictor, np.float32), bounds)


def _compute_dpm_term(h: float, r: np.ndarray, D: np.ndarray) -> np.ndarray:
    phi = math.expm1(-h)
    if len(r) == 1:
        return np.asarray(-phi * D[0] / 2)
    # h x̂₀′ and h² x̂₀″, from the parabola through the last three x̂₀. diffusers takes half of
    # the second, which leaves its solver at second order.
    D2 = 2 * (D[0] - D[1]) / (r[0] - r[1])
    D1 = D[0] - r[0] * D2 / 2
    return np.asarray((phi / h + 1) * D1 - ((phi + h) / h**2 - 0.5) * D2)


def _compute_unipc_term(h: float, r: np.ndarray, D: np.ndarray) -> np.ndarray:
    B = phi = math.expm1(-h)
    b = []
    for k in range(1, len(r) + 1):
        phi = phi / -h - 1 / math.factorial(k)
        b.append(phi * math.factorial(k) / B)
    rho = np.linalg.solve(np.vander(r, increasing=True).T, b) if len(r) > 1 else np.array([0.5])
    return np.asarray(-B * rho @ D)


class _ExponentialIntegrator:
    """Computes the step weights for one time grid."""

    def __init__(self, model: Model, times: np.ndarray, order: int | None) -> None:
        self.order = order = (
            (2 if len(times) < MIN_THIRD_ORDER_STEPS else 3) if order is None else order
        )
        require(order in (1, 2, 3), f"order is {order}, but must be 1, 2 or 3.")
        alpha_bars = model.schedule.interpolate_alpha_bars(
            np.append(times[0], get_next_timesteps(times))
        )
        self.alpha, self.sigma = np.sqrt(alpha_bars), np.sqrt(1 - alpha_bars)
        self.lambdas = -np.log(model.schedule.timestep_to_sigma(times))
        self.basis = np.eye(order + 1)

    def make_identity_corrector(self) -> np.ndarray:
        weights = np.zeros((len(self.lambdas), len(self.basis) + 2), np.float32)
        weights[:, 0] = 1
        return weights

    def compute_weights(
        self, i: int, order: int, compute_term: HigherOrderTerm, is_corrector: bool = False
    ) -> np.ndarray:
        """Returns step i's weights. For a corrector, the history starts at the step's end."""
        x0 = self.basis[int(is_corrector)]
        decay = self.sigma[i + 1] / self.sigma[i]
        total = (self.alpha[i + 1] - decay * self.alpha[i]) * x0
        offsets = np.array([*range(-1, -order, -1), *([1] if is_corrector else [])])
        if offsets.size and i + 1 < len(self.lambdas):  # The final step has h = ∞.
            h = self.lambdas[i + 1] - self.lambdas[i]
            r = (self.lambdas[i + offsets] - self.lambdas[i]) / h
            D = (self.basis[int(is_corrector) - offsets] - x0) / r[:, None]
            total += self.alpha[i + 1] * compute_term(h, r, D)
        return np.append(decay, total)


def compute_weighted_sum(weights: Array, terms: tuple[Array, ...]) -> Array:
    return jnp.asarray(sum(weights[k] * term for k, term in enumerate(terms)))
