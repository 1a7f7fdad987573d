"""The reference trajectories of a fit, computed in batches and stored on the host."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.guidance import build_denoiser
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.prediction import Denoiser
from ddpm_jax.errors import require
from ddpm_jax.sampling.loop import Progress, run_reverse_process
from ddpm_jax.sampling.multistep import build_unipc
from ddpm_jax.sampling.sample import get_sample_shape, sample_initial_noise


class Trajectories(NamedTuple):
    lambdas: np.ndarray
    x_T: np.ndarray
    x_t: np.ndarray
    """Of shape (lambdas, batch, ...)."""
    x_0: np.ndarray

    def interpolate_state(self, lambda_: float) -> np.ndarray:
        """Returns x_t at `lambda_`, by cubic interpolation of the four nearest states."""
        nearest = np.argsort(abs(self.lambdas - lambda_))[:4]
        weights = np.linalg.pinv(np.vander(self.lambdas[nearest] - lambda_))[-1]
        return np.tensordot(weights, self.x_t[nearest], 1)


class ReferenceSolver:
    def __init__(
        self,
        model: Model,
        guidance: dict[str, Any],
        key: Array,
        batch_size: int,
        progress: Progress | None,
    ) -> None:
        self.model, self.guidance, self.batch_size = model, guidance, batch_size
        self.progress = progress or (lambda evaluation_count: None)
        # Differs from the keys that `sample` derives, so no sample shares noise with the fit.
        self.key = jax.random.fold_in(key, 2**32 - 1)

    def to_timesteps(self, lambdas: Any) -> np.ndarray:
        return self.model.schedule.sigma_to_timestep(np.exp(-lambdas)).astype(np.float32)

    def solve(self, lambdas: np.ndarray, count: int) -> Trajectories:
        x_T, keys = sample_initial_noise(self.key, np.arange(count), get_sample_shape(self.model))
        rule, frame_steps = (
            build_unipc(self.model, self.to_timesteps(lambdas)),
            np.arange(len(lambdas)),
        )
        x_t, x_0 = np.empty((len(lambdas), *x_T.shape), np.float32), np.empty_like(x_T)
        for indices, denoiser in self._iterate_batches(count):
            x_0[indices], frames = run_reverse_process(
                denoiser, rule, keys[indices], x_T[indices], frame_steps
            )
            x_t[:, indices] = frames.x_t
            self.progress(len(indices) * len(lambdas))
        require(
            np.isfinite(x_0).all(),
            "The model's samples are not finite, so no solver can be fitted.",
        )
        return Trajectories(lambdas, np.asarray(x_T), x_t, x_0)

    def predict(self, x_t: np.ndarray, lambda_: float) -> np.ndarray:
        x_0 = np.empty_like(x_t)
        for indices, denoiser in self._iterate_batches(len(x_t)):
            x_0[indices] = denoiser(jnp.asarray(x_t[indices]), self.to_timesteps(lambda_)).x0
            self.progress(len(indices))
        return x_0

    def _iterate_batches(self, count: int) -> Iterator[tuple[np.ndarray, Denoiser]]:
        """Yields each batch's indices and denoiser. Shuffles conditioning, which may be sorted."""

        def shuffle_and_tile(values: Any) -> Any:
            order = np.random.default_rng(0).permutation(len(np.atleast_1d(values)))
            return np.atleast_1d(values)[np.resize(order, count)]

        conditioning = jax.tree.map(shuffle_and_tile, self.model.conditioning)
        for indices in np.split(np.arange(count), range(self.batch_size, count, self.batch_size)):
            model = self.model.bind(**jax.tree.map(itemgetter(indices), conditioning))
            yield indices, build_denoiser(model, **self.guidance)
