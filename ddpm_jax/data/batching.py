"""Training batches. A batch depends only on the seed and the step, so resuming is exact."""

import collections
import functools
import itertools
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from ddpm_jax.data.dataset import Dataset, Rows
from ddpm_jax.errors import require

PREFETCH_BATCH_COUNT = 3
CROP_STREAM = 1
"""Separates the random bits of crops from those of the shuffle."""


@jax.tree_util.register_pytree_node_class
class Batch:
    """A pytree of training examples and their conditioning.

    Args:
        images: Shape `[batch, *shape]`: uint8 pixels, or floats on the model's scale.
        labels: Class indices of shape `[batch]`, or None. Stored as `conditioning["labels"]`.
        **conditioning: Other network inputs by keyword, each of shape `[batch, ...]`.
    """

    def __init__(self, images: Any, labels: Any = None, **conditioning: Any) -> None:
        self.images = images
        self.conditioning = conditioning | ({} if labels is None else {"labels": labels})

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.images, self.conditioning), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Batch":
        batch = cls(children[0])
        batch.conditioning = children[1]
        return batch


def read_batch(dataset: Dataset, rows: np.ndarray) -> Batch:
    examples = dataset.examples(rows)
    require(
        examples.shape == (len(rows), *dataset.shape),
        f"`Dataset.read` returned shape {examples.shape} for {len(rows)} rows, expected "
        f"{(len(rows), *dataset.shape)}.",
    )
    return Batch(examples, **dataset.conditioning(rows))


def get_batch_indices(size: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """Returns the example indices of `step`, from a sequence of independently shuffled epochs."""
    start = step * batch_size
    epochs = range(start // size, (start + batch_size - 1) // size + 1)
    return np.concatenate(
        [
            shuffle_indices(size, seed, epoch)[
                max(start - epoch * size, 0) : start + batch_size - epoch * size
            ]
            for epoch in epochs
        ]
    )


def read_training_batch(
    dataset: Dataset, batch_size: int, seed: int, step: int, local_rows: Rows = slice(None)
) -> Batch:
    """Returns `local_rows` of the batch of `step`. A crop depends on (seed, step, row) only."""
    rows = get_batch_indices(len(dataset), batch_size, seed, step)
    if dataset.read_random:
        bits = np.random.PCG64([seed, step, CROP_STREAM]).random_raw(
            (batch_size, len(dataset.shape) - 1)
        )
        dataset = dataset.with_crop_variates(bits[local_rows] / 2.0**64)
    return read_batch(dataset, rows[local_rows])


def iterate_device_batches(
    dataset: Dataset, batch_size: int, seed: int, first_step: int, sharding: NamedSharding
) -> Generator[Batch, None, None]:
    """Yields prefetched batches, sharded over devices. Each host reads only its local rows."""

    local_slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    local_rows = np.unique([np.arange(batch_size)[local_slice] for local_slice in local_slices])

    def put_on_devices(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(sharding, x, (batch_size, *x.shape[1:]))

    def load_batch(step: int) -> Any:
        batch = read_training_batch(dataset, batch_size, seed, step, local_rows)
        return jax.tree.map(put_on_devices, batch)

    with ThreadPoolExecutor(1) as loader:
        futures = (loader.submit(load_batch, step) for step in itertools.count(first_step))
        prefetched = collections.deque(itertools.islice(futures, PREFETCH_BATCH_COUNT))
        for future in futures:
            prefetched.append(future)
            yield prefetched.popleft().result()


@functools.lru_cache(maxsize=2)
def shuffle_indices(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy guarantees a bit generator's stream across versions, but not that of `permutation`.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size))
