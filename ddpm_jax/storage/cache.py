"""Caches arrays that are expensive to compute."""

from collections.abc import Callable

import numpy as np
import safetensors.numpy

from ddpm_jax.runtime import cache, distributed

Arrays = dict[str, np.ndarray]


def get_or_compute_arrays(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the cached arrays. `compute` may be collective, so one miss runs it on all hosts."""
    content = cache.read_entry(kind, key, key, ".arrays")
    if all(distributed.all_gather_int(content is not None)) and content:
        return safetensors.numpy.load(content)
    arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
    cache.write_entry(kind, key, key, ".arrays", safetensors.numpy.save(arrays))
    return arrays
