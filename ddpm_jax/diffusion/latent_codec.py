"""`LatentCodec`: a pretrained `AutoencoderKL` with normalized latents, in bounded memory."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.pixels import as_float, is_image_shape
from ddpm_jax.diffusion.tile_layout import space_tiles
from ddpm_jax.errors import require
from ddpm_jax.nn.autoencoder import AutoencoderConfig, AutoencoderKL

TILE_SIZE = 64
"""The side of a tile in latent pixels: 512 image pixels for Stable Diffusion's autoencoder."""
CPU_BATCH_PIXELS, ACCELERATOR_BATCH_PIXELS = 2**14, 2**20
MAX_DEVICE_BATCH_SIZE = 64

Direction = Literal["encode", "decode"]


@dataclass(frozen=True)
class AutoencoderSpec:
    """Identifies an autoencoder's weights, and holds a model's normalization of its latents."""

    source: str
    """A Hub repository or an absolute path. Empty if the model's own directory has the weights."""
    revision: str | None
    """The Hub repository's commit hash."""
    checksum: str
    """A hash of `config` and the float32 weights. It does not depend on the file format."""
    config: AutoencoderConfig
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """The model diffuses (latent − mean) / std. Both are shared or per channel."""


@dataclass(frozen=True)
class LatentCodec(Codec):
    """Encodes an image as the normalized mean of the autoencoder's posterior.

    Outside `jit`, it runs fixed-size batches on all local devices, so a result does not depend on
    the other examples. A latent larger than `tile_size` is processed in blended tiles.
    """

    spec: AutoencoderSpec
    params: Any = field(repr=False, compare=False)
    """Host arrays. `spec.checksum` represents them in comparisons."""
    dtype: str = "float32"
    tile_size: int = TILE_SIZE

    @property
    def is_normalized(self) -> bool:
        return (self.spec.mean, self.spec.std) != ((0.0,), (1.0,))

    def encode(self, x: Any) -> Any:
        self.get_encoded_shape(x.shape[1:])
        return self.normalize(self._apply_network("encode", as_float(x), x.shape[1:]))

    def decode(self, z: Any) -> Any:
        mean, std = self._get_statistics()
        return self._apply_network("decode", mean + std * z, self.get_data_shape(z.shape[1:]))

    def normalize(self, latents: Any) -> Any:
        mean, std = self._get_statistics()
        return (latents - mean) / std

    def with_normalization(self, mean: Any = 0.0, std: Any = 1.0) -> "LatentCodec":
        """Returns a copy with these statistics. By default, its latents are unnormalized."""
        mean, std = (tuple(np.ravel(values).tolist()) for values in (mean, std))
        return replace(self, spec=replace(self.spec, mean=mean, std=std))

    def get_data_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        config = self.spec.config
        sizes = (size and size * config.downsampling_factor for size in shape[:-1])
        return (*sizes, config.image_channels)

    def get_encoded_shape(self, data_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        config, factor = self.spec.config, self.spec.config.downsampling_factor
        require(
            is_image_shape(data_shape) and data_shape[-1] == config.image_channels,
            f"The autoencoder takes images of shape (height, width, {config.image_channels}), but "
            f"got {tuple(data_shape)}.\nFor images, set --data.channels {config.image_channels}.",
        )
        height, width, _ = data_shape
        require(
            height % factor == 0 and width % factor == 0,
            f"The image size is {height}×{width}, but the autoencoder needs multiples of {factor}, "
            f"such as {max(height // factor, 1) * factor}×{max(width // factor, 1) * factor}.",
        )
        return height // factor, width // factor, config.latent_channels

    def get_batch_size(self, data_shape: tuple[int, ...]) -> int:
        """Returns the number of images that the local devices process in one call."""
        is_cpu = jax.default_backend() == "cpu"
        max_pixels = CPU_BATCH_PIXELS if is_cpu else ACCELERATOR_BATCH_PIXELS
        size = min(max(max_pixels // math.prod(data_shape[:-1]), 1), MAX_DEVICE_BATCH_SIZE)
        return size * jax.local_device_count()

    def _get_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = (np.array(v, np.float32) for v in (self.spec.mean, self.spec.std))
        return mean.reshape(1, 1, 1, -1), std.reshape(1, 1, 1, -1)

    def _apply_network(self, direction: Direction, x: Any, data_shape: tuple[int, ...]) -> Any:
        """Applies the network to a batch, and returns the array type of `x`."""
        network = AutoencoderKL(self.spec.config, self.dtype)
        apply = functools.partial(_apply_tiled_network, network, direction, self.tile_size)
        if isinstance(x, jax.core.Tracer):  # The batch size may be symbolic.
            return lax.map(lambda example: apply(self.params, example[None])[0], x)
        params = _replicate_params(self.with_normalization())
        if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            shards = [
                self._apply_network(direction, np.asarray(s.data), data_shape)
                for s in x.addressable_shards
            ]
            devices = [shard.device for shard in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(
                (len(x), *shards[0].shape[1:]), x.sharding, jax.device_put(shards, devices)
            )
        inputs, batch_size = np.asarray(x, np.float32), self.get_batch_size(data_shape)
        shape = self.get_encoded_shape(data_shape) if direction == "encode" else data_shape
        outputs = np.empty((len(x), *shape), np.float32)
        for start in range(0, len(x), batch_size):
            rows = np.minimum(start + np.arange(batch_size), len(x) - 1)
            batch = jax.device_put(inputs[rows], _get_local_sharding("batch"))
            outputs[rows] = apply(params, batch)
        return jnp.asarray(outputs) if isinstance(x, Array) else outputs


def _get_local_sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), ("batch",)), PartitionSpec(*axes))


@functools.lru_cache(maxsize=1)
def _replicate_params(codec: LatentCodec) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.device_put(codec.params, _get_local_sharding())


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_tiled_network(
    network: AutoencoderKL, direction: Direction, tile_size: int, params: Any, x: Array
) -> Array:
    """Applies the encoder or the decoder to one tile at a time, and blends the overlaps."""
    apply: Callable[[Array], Any] = functools.partial(
        network.apply, {"params": params}, method=direction
    )
    factor = network.config.downsampling_factor
    input_scale, output_scale = (factor, 1) if direction == "encode" else (1, factor)
    sizes = [size // input_scale for size in x.shape[1:3]]
    tile_shape = [min(size, tile_size) for size in sizes]
    if tile_shape == sizes:
        return jnp.asarray(apply(x))

    # The weights fall linearly to a tile's borders, where zero padding makes it least accurate.
    ramps = [np.bartlett(size * output_scale + 2)[1:-1].astype(np.float32) for size in tile_shape]
    window = np.outer(*ramps)[None, :, :, None]

    def add_tile(totals: tuple[Array, Array], corner: Array) -> tuple[Any, None]:
        input_shape = (len(x), *(size * input_scale for size in tile_shape), x.shape[-1])
        tile = apply(lax.dynamic_slice(x, (0, *(corner * input_scale), 0), input_shape))
        start = (0, *(corner * output_scale), 0)
        return tuple(
            lax.dynamic_update_slice(
                total, lax.dynamic_slice(total, start, term.shape) + term, start
            )
            for total, term in zip(totals, (window * tile, window), strict=True)
        ), None

    corners = np.array(list(itertools.product(*map(space_tiles, sizes, tile_shape))))
    height, width = (size * output_scale for size in sizes)
    config = network.config
    channels = config.latent_channels if direction == "encode" else config.image_channels
    zeros = jnp.zeros((len(x), height, width, channels)), jnp.zeros((1, height, width, 1))
    (weighted_sum, weight_sum), _ = lax.scan(add_tile, zeros, jnp.asarray(corners))
    return weighted_sum / weight_sum
