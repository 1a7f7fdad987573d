"""Reads the example and the mask of an editing command, from image files or arrays."""

import numpy as np

from ddpm_jax.data.masks import read_mask
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import as_float, is_image_shape
from ddpm_jax.errors import UserError, require
from ddpm_jax.inference.input_files import open_examples, read_npy_file
from ddpm_jax.runtime.paths import as_path


def read_example(file: str, model: Model, spec: DataSpec) -> np.ndarray:
    """Returns one example of `model.data_shape` in the data's units, with NaN where unknown."""
    require(as_path(file).exists() and not as_path(file).is_dir(), f"{file} is not a file.")
    units = model.data_units
    if not _is_array_file(file):
        scaled = as_float(open_examples(file, model.data_shape, spec).examples([0]))
        return np.asarray(units.to_data(scaled)[0])
    values = _read_array(file, [model.data_shape], spec)
    values = values.astype(np.result_type(values, np.float32))
    require(not np.isinf(values).any(), f"{file} has infinite values. Use NaN for unknown values.")
    if (known := units.from_data(values[None])[0][~np.isnan(values)]).size:
        rms = np.sqrt(np.mean(np.square(known, dtype=float)))
        units.require_plausible(rms, file, "Save its values in the training data's units.")
    return values


def read_inpainting_mask(
    file: str | None, example_file: str, values: np.ndarray, spec: DataSpec
) -> np.ndarray:
    """Returns booleans like `values`, true where the mask `file` is set or `values` is NaN."""
    is_unknown = np.isnan(values)
    if file and _is_array_file(file):
        mask = _read_array(file, [values.shape, (*values.shape[:-1], 1)], spec)
        require(
            np.isin(mask, (0, 1)).all() or np.isin(mask, (0, 255)).all(),
            f"The mask {file} has values from {mask.min()} to {mask.max()}. Use 1 to inpaint and "
            "0 to keep.",
        )
        is_unknown |= mask != 0
    elif file:
        require(
            is_image_shape(values.shape) and not _is_array_file(example_file),
            f"{example_file} is an array, so its mask must be an .npy, got {file}.",
        )
        is_unknown |= read_mask(file, example_file, (values.shape[0], values.shape[1]))
    require(
        is_unknown.any(),
        f"There is nothing to inpaint in {example_file}. Pass a mask that is 1 where values are "
        "unknown, or set them to NaN.",
    )
    return is_unknown


def _is_array_file(file: str) -> bool:
    return file.lower().endswith(".npy")


def _read_array(file: str, shapes: list[tuple[int, ...]], spec: DataSpec) -> np.ndarray:
    """Returns an array of one of `shapes`. The file may add or omit axes of length 1, and may
    have its channels first if the training data did."""
    array = read_npy_file(file)
    require(array.dtype.kind in "buif", f"{file} must be numeric, got dtype {array.dtype}.")
    squeezed = array.squeeze()
    for shape in shapes:
        sizes = tuple(size for size in shape if size != 1)
        if (spec.layout or "").startswith("NC") and squeezed.shape == (shape[-1], *sizes[:-1]):
            return np.moveaxis(squeezed, 0, -1).reshape(shape)
        if squeezed.shape == sizes:
            return squeezed.reshape(shape)
    raise UserError(f"{file} has shape {array.shape}, but must be one example of {shapes[0]}.")
