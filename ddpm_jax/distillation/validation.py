"""Validates a student by its samples, because its L_simple rises as they become sharper."""

import jax
import numpy as np

from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.evaluation.sliced_wasserstein import compute_patch_distance
from ddpm_jax.training.callbacks.validation import Validator
from ddpm_jax.training.inference import generate_samples


class PatchDistanceValidator(Validator):
    """Scores one set of samples by its sliced Wasserstein distance to each split."""

    warns_of_overfitting = False

    def _score_splits(self, model: Model) -> dict[str, float]:
        splits = {
            name: jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
            for name, batches in self._batches.items()
        }
        key, conditioning = jax.random.key(0), splits["validation_loss"].conditioning
        count, batch_size = self._indices.size, self._indices.shape[1]
        samples = generate_samples(model, key, count, batch_size, conditioning)
        return {name: _compute_distance(real, samples) for name, real in splits.items()}


def _compute_distance(real: Batch, samples: np.ndarray) -> float:
    x = np.asarray(as_float(real.images))
    return compute_patch_distance(np.where(np.isnan(x), 0, samples), np.nan_to_num(x))
