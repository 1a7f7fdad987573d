"""The device mesh, shardings, and transfers between hosts and devices."""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MIN_SHARDED_SIZE = 2**10
MIN_SHARDED_PARAMS_ON_CPU = 2 * 10**6


def create_mesh() -> Mesh:
    """Returns a mesh with the axes ("hosts", "local"). The devices of each row are on one host."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    row_size = math.gcd(*collections.Counter(device.process_index for device in devices).values())
    return Mesh(np.array(devices).reshape(-1, row_size), ("hosts", "local"))


def describe_devices() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def select_backend_size(sizes: dict[str, int]) -> int:
    """Returns `sizes["cpu"]` on a CPU, and otherwise `sizes["accelerator"]`."""
    return sizes["cpu" if jax.default_backend() == "cpu" else "accelerator"]


def get_memory_bytes() -> int:
    """Returns the memory of one device, or of the host on a CPU."""
    stats = jax.local_devices()[0].memory_stats()
    return int(stats["bytes_limit"] if stats else psutil.virtual_memory().total)


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def is_worth_sharding(mesh: Mesh, parameter_count: int) -> bool:
    """Returns False for a small model on a CPU, where collectives can deadlock in XLA.

    CPU devices also share their memory and threads, so sharding gains little there.
    """
    return mesh.devices.flat[0].platform != "cpu" or parameter_count >= MIN_SHARDED_PARAMS_ON_CPU


def get_parameter_sharding(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Shards the longest divisible axis within each host, so one host can save the full array."""
    name = mesh.axis_names[-1]
    axes = [axis for axis, length in enumerate(shape) if length % mesh.shape[name] == 0]
    if not axes or math.prod(shape) < MIN_SHARDED_SIZE or mesh.shape[name] == 1:
        return get_replicated_sharding(mesh)
    longest = max(reversed(axes), key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * longest, name))


def put_on_devices(tree: Any, shardings: Any) -> Any:
    """Transfers arrays that every host has in full. `shardings` may be a prefix of `tree`."""

    def put_leaf(sharding: NamedSharding, x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding == sharding:
            return x
        if sharding.is_fully_addressable:
            return jax.device_put(x, sharding)
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(put_leaf(sharding, jax.random.key_data(x)))
        return jax.make_array_from_callback(np.shape(x), sharding, to_host(x).__getitem__)

    return _map_sharded_leaves(put_leaf, tree, shardings)


def replicate_arrays(tree: Any) -> Any:
    """Returns `tree` with a full copy of each array on every device."""
    return put_on_devices(tree, get_replicated_sharding(create_mesh()))


def shard_batch(tree: Any) -> Any:
    """Returns `tree` with the first axis of each array sharded over all devices."""
    return put_on_devices(tree, get_batch_sharding(create_mesh()))


def get_abstract_arrays(tree: Any, shardings: Any) -> Any:
    """Returns the `ShapeDtypeStruct`s of `put_on_devices(tree, shardings)`, for `lower`."""

    def create_struct(sharding: NamedSharding, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return _map_sharded_leaves(create_struct, tree, shardings)


def get_abstract_batch(examples: Any, batch_size: int, mesh: Mesh) -> Any:
    """Returns the `ShapeDtypeStruct`s of a sharded batch of `batch_size` such examples."""
    batch = jax.tree.map(lambda x: np.broadcast_to(x[:1], (batch_size, *x.shape[1:])), examples)
    return get_abstract_arrays(batch, get_batch_sharding(mesh))


def wait_on_cpu(tree: Any) -> Any:
    """On a CPU, blocks until `tree` is ready, so that the next program runs on this thread.

    A program with pending inputs runs on a worker thread, as do all later ones. glibc retains no
    large freed blocks for that thread, and the resulting page faults take 25% of the time.
    """
    return jax.block_until_ready(tree) if jax.default_backend() == "cpu" else tree


def to_host(x: Any) -> np.ndarray:
    """Returns a NumPy copy of an array that this host has in full. It runs no collective."""
    if not isinstance(x, jax.Array):
        return np.array(x)
    result = np.empty(x.shape, x.dtype)
    for shard in {str(shard.index): shard for shard in x.addressable_shards}.values():
        result[shard.index] = shard.data
    return result


def gather_to_host(tree: Any) -> Any:
    """Returns the full arrays as NumPy arrays on every host. All hosts must call it."""
    return jax.device_get(_get_replicate_function(create_mesh())(tree))


def iterate_padded_batches(
    start: int, stop: int, batch_size: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields the indices of each batch of `start..stop−1`, and their count before padding.

    Every batch repeats its last index up to one length, which is a multiple of the device count.
    """
    padded_size = math.ceil(batch_size / jax.device_count()) * jax.device_count()
    for first in range(start, stop, batch_size):
        count = min(batch_size, stop - first)
        yield first + np.minimum(np.arange(padded_size, dtype=np.int32), count - 1), count


def _map_sharded_leaves(function: Callable[..., Any], tree: Any, shardings: Any) -> Any:
    """Maps `function(sharding, leaf)` over `tree`. `shardings` may be a prefix of `tree`."""
    return jax.tree.map(
        lambda sharding, subtree: jax.tree.map(partial(function, sharding), subtree),
        shardings,
        tree,
    )


@functools.cache
def _get_replicate_function(mesh: Mesh) -> Any:
    return jax.jit(lambda tree: tree, out_shardings=get_replicated_sharding(mesh))
