"""Generates a `SampleSet` into a figure, an array file or a directory. All hosts must take part."""

import contextlib
import itertools
import math

import numpy as np

from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import to_uint8
from ddpm_jax.errors import require
from ddpm_jax.figures.grid import MIN_TILE_SIZE
from ddpm_jax.figures.samples import samples_figure
from ddpm_jax.inference.sample_set import SampleSet
from ddpm_jax.runtime import atomic_io, distributed
from ddpm_jax.runtime.paths import as_path
from ddpm_jax.storage.png import encode_png
from ddpm_jax.storage.sample_files import encode_sample
from ddpm_jax.storage.sample_writer import SampleLayout, reserve_samples

MAX_GRID_PIXELS = 2**26


def write_sample_set(
    samples: SampleSet, out: str, overwrite: bool, inputs: atomic_io.Inputs
) -> str | None:
    """Writes an .npy, an .npz or a directory, and resumes an interrupted call with the same set.

    Args:
        samples: The set to generate.
        out: The output path. Its suffix selects the format.
        overwrite: Whether to replace an earlier output.
        inputs: Paths that must never be replaced.

    Returns:
        The path that was written, or None on all hosts but the first.
    """
    model, suffix = samples.decoded_model, as_path(out).suffix.lower()
    with contextlib.ExitStack() as stack:
        with distributed.propagate_errors():
            require(
                samples.has_one_size or suffix not in (".npy", ".npz"),
                f"The inputs differ in size, so their outputs do not fit in {out}. Set --out to a "
                "directory, or use --output-size model.",
            )
            dtype = choose_output_dtype(model, suffix)
            layout = SampleLayout(samples.batch_shape, dtype, samples.get_shape, samples.get_name)
            reservation = reserve_samples(out, layout, samples.create_manifest(), overwrite, inputs)
            writer = stack.enter_context(reservation) if distributed.is_main_process() else None
        completed = distributed.all_gather_int(writer.completed_count if writer else 0)[0]
        for batch in samples.generate_batches(completed):
            if writer:
                writer.add_batch(completed, [convert_sample(model, x, dtype) for x in batch])
            completed += len(batch)
        return writer.finish_output(samples.labels, model.classes) if writer else None


def render_sample_set(samples: SampleSet) -> bytes:
    """Returns a PNG: a grid with one row per ensemble or class, or a single input's own output."""
    model = samples.decoded_model
    size = np.array(model.spatial_shape, int) if samples.sizes is None else samples.sizes.max(0)
    is_single_output = len(samples) == 1 and samples.sizes is not None and model.is_image_model
    pixels = max(*size, MIN_TILE_SIZE) ** 2 if len(size) == 2 else math.prod(samples.get_shape(0))
    require(
        is_single_output or len(samples) * pixels <= MAX_GRID_PIXELS,
        f"{len(samples):,} samples are too large for one grid. Set --out to an .npz or a "
        "directory.",
    )
    require(
        samples.has_one_size or model.is_image_model,
        "The inputs differ in size, so their outputs do not fit in one figure. Set --out to a "
        "directory.",
    )
    generated = list(itertools.chain.from_iterable(samples.generate_batches()))
    if is_single_output and (dtype := choose_output_dtype(model, "")).kind == "u":
        return encode_sample(convert_sample(model, generated[0], dtype), "sample")
    white = np.ones((len(generated), *size, model.shape[-1]), np.float32)
    for cell, x in zip(white, generated, strict=True):
        cell[*map(slice, x.shape)] = x
    rows = None if model.condition else samples.labels
    if samples.ensemble_size:
        rows = np.arange(len(samples)) // samples.ensemble_size
    return encode_png(samples_figure(model, white, rows))


def choose_output_dtype(model: Model, suffix: str) -> np.dtype:
    """Returns floats for .npy files, and else the integers that keep class IDs and bit depth.

    A conditional model's directory has .npy files if a PNG cannot hold its data.
    """
    units = model.data_units
    if suffix == ".npy" or (suffix != ".npz" and model.condition and not model.is_image_model):
        return units.dtype
    require(
        units.range and (suffix == ".npz" or model.is_image_model),
        "This model's samples are not images, so an .npz or PNG files would quantize them. Set "
        "--out to an .npy.",
    )
    black, white = units.range or (0, 0)
    if not units.class_ids and (suffix == ".npz" or white - black <= 255):
        return np.dtype(np.uint8)
    return np.min_scalar_type(round(white)) if 0 <= black < white < 2**16 else units.dtype


def convert_sample(model: Model, x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a decoded sample as 8-bit pixels, or in the data's units for any other `dtype`."""
    if dtype == np.uint8 and not model.data_units.class_ids:
        return np.asarray(to_uint8(x))
    values = np.asarray(model.to_data(x[None]))[0]
    return (values if dtype.kind == "f" else np.nan_to_num(values).round()).astype(dtype)
