"""The tuned solver's step: the next state is a fitted sum of x_T and every previous x̂₀.

The sum is taken in the DCT basis, because frequencies are resolved at different timesteps and need
different weights. Along the channel axis, the DCT separates brightness from colour.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.fft import dctn, idctn

from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.errors import require
from ddpm_jax.sampling.step_rule import StepRule

BANDS_PER_OCTAVE = 4


class TunedSolver(StepRule):
    """The result of `tune_solver`. Row 0 of each array computes the first state from x_T."""

    weights: Any
    """Of shape (steps + 1, terms, bands)."""
    offsets: Any
    """Of shape (steps + 1, *data shape)."""

    def start(self, x_T: Array) -> tuple[Array, Array]:
        fitted_shape = self.offsets.shape[1:]
        require(
            x_T.shape[1:] == fitted_shape,
            f"The solver was tuned for shape {fitted_shape}, but x_T has shape {x_T.shape}.",
        )
        return self._compute_next_state(
            0, x_T, jnp.zeros((len(self.weights), *x_T.shape), x_T.dtype)
        )

    def step(
        self, i: Array, prediction: Prediction, memory: Array, keys: Array
    ) -> tuple[Array, Array]:
        return self._compute_next_state(i + 1, prediction.x0, memory)

    def _compute_next_state(self, row: Any, term: Array, terms: Array) -> tuple[Array, Array]:
        terms = terms.at[row].set(to_spectrum(term))
        weights = self.weights[row][:, get_band_indices(term.shape[1:])]
        total = sum(
            weight[None] * spectrum for weight, spectrum in zip(weights, terms, strict=True)
        )
        return from_spectrum(total + self.offsets[row][None]), terms


@jax.jit
def to_spectrum(x: Array) -> Array:
    return dctn(x, axes=range(1, x.ndim), norm="ortho")


@jax.jit
def from_spectrum(spectrum: Array) -> Array:
    return idctn(spectrum, axes=range(1, spectrum.ndim), norm="ortho")


def to_host_spectrum(x: np.ndarray) -> np.ndarray:
    return np.asarray(to_spectrum(x.astype(np.float32)))


def get_band_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Returns each DCT coefficient's band: 2 · its radial frequency bin, plus 1 for colour."""
    *frequencies, channel = np.indices(shape)
    radius = np.sqrt(sum(np.square(frequency) for frequency in frequencies))
    return np.asarray(2 * np.round(BANDS_PER_OCTAVE * np.log2(1 + radius)) + (channel > 0), int)
