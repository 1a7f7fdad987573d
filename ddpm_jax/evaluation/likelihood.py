"""The variational bound over a data set."""

import jax
import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.diffusion.variational_bound import Bound, variational_bound
from ddpm_jax.errors import require
from ddpm_jax.inference.batched_sampling import choose_batch_size
from ddpm_jax.runtime import devices, distributed
from ddpm_jax.runtime.progress import create_progress_bar


def compute_mean_bound(
    model: Model,
    key: jax.Array,
    dataset: Dataset,
    steps: int | None = None,
    batch_size: int | None = None,
) -> Bound:
    """Returns the mean bound over `dataset`, as a `Bound` of batch size 1. It uses all devices.

    A class-conditional model gets no label, so that the result bounds p(x) and not p(x | class).
    """
    require(
        model.pixel_range and dataset.units and dataset.units.pixels,
        "Bits/dim needs pixels: the bound's decoder has 256 levels, but this data is continuous.",
    )
    require(
        model.codec is None,
        "Bits/dim has no meaning for latents or class codes: the bound is not on pixels.",
    )
    num = len(dataset)
    batch_size = choose_batch_size(model, num, batch_size)
    model = devices.replicate_arrays(model)
    sums = [np.float64(0)] * len(Bound._fields)
    with create_progress_bar("Bound", num, "image", show=distributed.is_main_process()) as bar:
        for indices, count in devices.iterate_padded_batches(0, num, batch_size):
            conditioning = dataset.condition.read_as_condition(indices) if dataset.condition else {}
            x_0, conditioning = devices.shard_batch((as_float(dataset[indices]), conditioning))
            bound = variational_bound(model, key, x_0, steps, first=int(indices[0]), **conditioning)
            bound = devices.gather_to_host(bound)
            sums = [
                total + term[:count].sum(0, float) for total, term in zip(sums, bound, strict=True)
            ]
            bar.update(count)
    return Bound._make(np.asarray(total / num)[None] for total in sums)
