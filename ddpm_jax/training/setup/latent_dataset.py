"""Encodes a data set once, into the disk cache, for latent diffusion."""

import math
from dataclasses import replace
from functools import partial
from typing import IO, Any

import jax
import numpy as np

from ddpm_jax.data.dataset import Dataset, Reader, iterate_index_chunks
from ddpm_jax.data.decode_cache import IN_MEMORY_BYTES, copy_with_cache, create_mmap_opener
from ddpm_jax.diffusion.class_codec import ClassCodec
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.diffusion.pixels import as_float, is_image_shape
from ddpm_jax.errors import require
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import create_progress_bar

MIN_SHARD_SIZE, MAX_SHARD_COUNT = 16, 64
"""Each shard is a cache entry and an open file. An interrupted pass repeats only one shard."""
MAX_STATISTICS_EXAMPLES = 4096
MIN_STD = 1e-6


def encode_dataset(dataset: Dataset, codec: Codec) -> Dataset:
    """Returns the latents of `dataset`, with its labels and its unencoded condition.

    With `dataset.flip`, the latents of the mirror images follow, because an autoencoder is not
    equivariant: a flipped latent is not the latent of the flipped image.
    """
    shape = codec.get_encoded_shape(dataset.shape)
    readers = [
        _encode_cached_shards(dataset, codec.with_normalization(), is_mirrored)
        if isinstance(codec, LatentCodec)
        else partial(_encode_rows, dataset, codec, is_mirrored)  # It has no checksum for a key.
        for is_mirrored in ([False, True] if dataset.flip else [False])
    ]
    rows = np.tile(np.arange(len(dataset)), len(readers))
    latents = Dataset(
        len(rows),
        shape,
        _concatenate_readers(readers, len(dataset), shape),
        compute_fingerprint([dataset.fingerprint, "latents", dataset.flip]),
        labels=None if dataset.labels is None else np.asarray(dataset.labels)[rows],
        classes=dataset.classes,
        condition=dataset.condition and _mirror_condition(dataset.condition, rows),
    )
    return normalize_latents(latents, codec) if isinstance(codec, LatentCodec) else latents


def encode_class_maps(dataset: Dataset, codec: ClassCodec) -> Dataset:
    """Returns a data set that encodes on each read. Codes commute with crops and flips."""

    def read_codes(rows: np.ndarray, variates: np.ndarray | None = None) -> np.ndarray:
        source = dataset if variates is None else dataset.with_crop_variates(variates)
        return np.asarray(codec.encode(np.asarray(as_float(source.examples(rows)))))

    return replace(
        dataset,
        shape=codec.get_encoded_shape(dataset.shape),
        read=read_codes,
        read_random=dataset.read_random and read_codes,
        read_original=None,
        units=None,
    )


def normalize_latents(latents: Dataset, codec: LatentCodec) -> Dataset:
    return replace(latents, read=lambda rows: codec.normalize(latents.read(rows)))


def compute_latent_statistics(latents: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns each channel's mean and standard deviation, over evenly spaced examples."""
    count = min(len(latents), MAX_STATISTICS_EXAMPLES)
    rows = np.linspace(0, len(latents) - 1, count).astype(int)
    moments = np.zeros((2, latents.shape[-1]))
    for chunk in iterate_index_chunks(count, latents.shape):
        values = latents.read(rows[chunk]).astype(np.float64)
        moments += np.array([values.mean((1, 2)).sum(0), (values**2).mean((1, 2)).sum(0)]) / count
    mean, mean_square = moments
    return mean, np.sqrt(np.maximum(mean_square - mean**2, MIN_STD**2))


def _encode_rows(dataset: Dataset, codec: Codec, is_mirrored: bool, rows: np.ndarray) -> np.ndarray:
    images = as_float(dataset.examples(rows))
    latents = np.asarray(codec.encode(images[:, :, ::-1] if is_mirrored else images), np.float32)
    require(
        np.isfinite(latents).all(),
        f"The autoencoder returned NaN or infinity for an example in rows {rows[0]} to {rows[-1]}.",
    )
    return latents


def _encode_cached_shards(dataset: Dataset, codec: LatentCodec, is_mirrored: bool) -> Reader:
    shape, batch_size = codec.get_encoded_shape(dataset.shape), codec.get_batch_size(dataset.shape)
    # It does not depend on the devices, so that any job finds the shards of another.
    shard_size = max(2 ** math.ceil(math.log2(len(dataset) / MAX_SHARD_COUNT)), MIN_SHARD_SIZE)
    starts = range(0, len(dataset), shard_size)
    version = compute_fingerprint([dataset.contents, dataset.units, dataset.is_8_bit])
    title = "Encoding mirror images" if is_mirrored else "Encoding"
    bar: Any = None

    def write_shard(rows: np.ndarray, file: IO[bytes]) -> None:
        nonlocal bar
        if bar is None:  # A cached data set shows no progress.
            cached_count = sum(len(open_shard()) for open_shard in shards.values())
            bar = create_progress_bar(
                title, len(dataset), "image", cached_count, show=distributed.is_main_process()
            )
        for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
            file.write(_encode_rows(dataset, codec, is_mirrored, batch).tobytes())
            bar.update(len(batch))

    shards: dict[int, Any] = {}
    # Hosts start at different shards, so those that share a cache also share the work.
    for start in np.roll(starts, len(starts) * jax.process_index() // jax.process_count()).tolist():
        rows = np.arange(start, min(start + shard_size, len(dataset)))
        settings = [codec.spec.checksum, codec.dtype, codec.tile_size, is_mirrored]
        key = compute_fingerprint([dataset.fingerprint, shape, *settings, rows])
        byte_count = len(rows) * math.prod(shape) * np.float32().itemsize
        file = copy_with_cache(partial(write_shard, rows), byte_count, (key, version))
        shards[start] = create_mmap_opener(file, (len(rows), *shape), np.dtype(np.float32))
    if bar is not None:
        bar.close()
    if len(dataset) * math.prod(shape) * np.float32().itemsize <= IN_MEMORY_BYTES:
        return np.concatenate([shards[start]() for start in starts]).__getitem__
    readers = [lambda rows, start=start: shards[start]()[rows] for start in starts]
    return _concatenate_readers(readers, shard_size, shape)


def _concatenate_readers(readers: list[Any], part_size: int, shape: tuple[int, ...]) -> Reader:
    def read_latents(rows: np.ndarray) -> np.ndarray:
        parts, offsets = np.divmod(rows, part_size)
        latents = np.empty((len(rows), *shape), np.float32)
        for part in np.unique(parts):
            latents[parts == part] = readers[part](offsets[parts == part])
        return latents

    return read_latents


def _mirror_condition(condition: Dataset, rows: np.ndarray) -> Dataset:
    """Returns `condition` at `rows`. An image is flipped in the rows past the original ones."""
    repeated = condition.subset(rows)
    if len(rows) == len(condition) or not is_image_shape(condition.shape):
        return repeated

    def read_mirrored_rows(indices: np.ndarray) -> np.ndarray:
        images = repeated.read(indices)
        is_mirrored = (indices >= len(condition))[:, None, None, None]
        return np.where(is_mirrored, images[:, :, ::-1], images)

    return replace(repeated, read=read_mirrored_rows)
