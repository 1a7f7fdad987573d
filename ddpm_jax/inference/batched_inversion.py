"""Inverts a data set in batches."""

from typing import Any

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.inference.batched_sampling import choose_batch_size
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.inversion import invert


def invert_dataset(
    model: Model, dataset: Dataset, conditioning: dict[str, Any], **sampler_options: Any
) -> np.ndarray:
    """Returns the x_T of every example. Each array in `conditioning` has one row per example."""
    num, batches = len(dataset), []
    batch_size = choose_batch_size(model, num)
    with create_progress_bar("Inverting", num, "image") as bar:
        for indices in np.split(np.arange(num), range(batch_size, num, batch_size)):
            rows: Any = {
                k: v[indices] if isinstance(v, np.ndarray) else v for k, v in conditioning.items()
            }
            x_0 = model.encode(as_float(dataset.examples(indices)))
            batches.append(np.asarray(invert(model, x_0, **rows, **sampler_options)))
            bar.update(len(indices))
    return np.concatenate(batches)
