"""Opens the inputs of a trained model: conditions, examples to edit, and initial noise."""

import io
import os
from dataclasses import replace
from typing import Literal

import numpy as np

from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.model_inputs import get_data_spec
from ddpm_jax.data.paired import downscale_dataset, pair_examples, require_unambiguous_order
from ddpm_jax.data.source_uri import get_source_kind
from ddpm_jax.data.sources import log_unread_inputs, open_array, open_dataset, open_paired_source
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import ALL_SPLITS
from ddpm_jax.diffusion.condition import list_condition_specs
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import UserError, format_shape, require
from ddpm_jax.runtime.paths import as_path
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.sampling.sample import get_sample_shape
from ddpm_jax.sampling.tiling import has_spatial_condition
from ddpm_jax.storage.model_io import open_model_directory

OutputSize = Literal["input", "model"]


def read_data_spec(model_path: str, model: Model) -> DataSpec:
    """Returns the `DataSpec` of `model`, which was loaded from `model_path`."""
    return get_data_spec(model, open_model_directory(model_path).read_record())


def open_conditions(
    model_path: str,
    model: Model,
    source: str | None,
    vector: str | None = None,
    split: str = "train",
) -> Dataset | None:
    """Opens `--condition` at the model's size, with `--vector` as its own condition.

    For a super-resolution model, full-size images are downscaled first.
    """
    require_condition_options(model, source, vector)
    if model.condition is None or source is None:
        return None
    spec, shape = read_data_spec(model_path, model), model.condition.shape
    assert spec.condition
    dataset, data_shape = open_examples(source, shape, spec.condition, split), model.data_shape
    factor = data_shape[0] // shape[0] if is_image_shape(shape) else 1
    if factor > 1 and dataset.get_source_sizes()[0, 0] >= data_shape[0]:
        full_size_spec = replace(spec.condition, image_size=(data_shape[0], data_shape[1]))
        full_size = open_examples(source, (*data_shape[:2], shape[2]), full_size_spec, split)
        dataset = downscale_dataset(full_size, factor, source)
    return attach_vectors(dataset, vector, model, spec)


def open_inputs(
    model_path: str, model: Model, source: str, vector: str | None, output_size: OutputSize | None
) -> Dataset:
    """Opens every file of `--condition`, for one output each, and logs how sizes are treated.

    With `output_size` "input", the result's `get_original` gives each input at its own size.
    """
    require_condition_options(model, source, vector)
    spec = read_data_spec(model_path, model)
    assert model.condition and spec.condition
    split = ALL_SPLITS if get_source_kind(source) == "files" else "train"
    if not has_spatial_condition(model):
        require(output_size is None, "--output-size needs a spatial condition. Remove it.")
        return open_examples(source, model.condition.shape, spec.condition, split)
    if output_size == "model":
        inputs = open_conditions(model_path, model, source, vector, split)
        assert inputs
        return replace(inputs, read_original=None, source_sizes=None)
    inputs = open_dataset(DataConfig(source, split=split), spec.condition)
    log_unread_inputs(inputs)
    shape, data_size = model.condition.shape, model.data_shape[:-1]
    require(
        (len(inputs.shape), inputs.shape[-1]) == (len(shape), shape[-1]),
        f"{source} has examples of shape {inputs.shape}, but the model takes {shape} at any size.",
    )
    sizes = inputs.get_source_sizes()
    if output_size is None and not spec.patch_size and (sizes != shape[:-1]).any():
        if (sizes == data_size).all():
            log_message(
                f"The inputs have the size of the model's samples, {format_shape(data_size)}, so "
                "they are downscaled first. To upscale them, use --output-size input."
            )
            return open_inputs(model_path, model, source, vector, "model")
        log_message(
            f"The model was trained on whole inputs of {format_shape(shape[:-1])}, but runs at "
            "each input's own resolution. To resize them as in training, use --output-size model."
        )
    return attach_vectors(inputs, vector, model, spec)


def has_resized_inputs(conditions: Dataset, model: Model) -> bool:
    """Returns whether an image had neither the size of the condition nor that of the samples."""
    if not is_image_shape(conditions.shape):
        return False
    sizes = set(map(tuple, conditions.get_source_sizes().tolist()))
    return bool(sizes - {conditions.shape[:-1], model.data_shape[:-1]})


def require_condition_options(model: Model, source: str | None, vector: str | None) -> None:
    """Raises unless `--condition` and `--vector` are set exactly if the model takes them."""
    for name, value in {"condition": source, "vector": vector}.items():
        if (spec := list_condition_specs(model.condition).get(name)) is None:
            require(value is None, f"This model was trained with no {name}. Remove --{name}.")
        elif not spec.spatial_shape:
            require(
                value,
                f"This model needs --{name}: {spec.shape[0]} comma-separated number(s), or a "
                "source.",
            )
        else:
            require(value, f"This model needs --{name}: an image file or a source.")


def attach_vectors(inputs: Dataset, source: str | None, model: Model, spec: DataSpec) -> Dataset:
    """Returns `inputs` with one vector each. A single input or a single vector is repeated."""
    if source is None:
        return inputs
    assert model.condition and model.condition.vector and spec.condition
    shape, units = model.condition.vector.shape, model.condition.vector.units
    vector_spec = (spec.condition.condition or DataSpec()).complete(shape, units)
    if parse_numbers(source):
        vectors = open_examples(source, shape, vector_spec)
    else:
        vectors = _check_examples(open_paired_source(source, inputs, vector_spec), source, shape)
    count = max(len(inputs), len(vectors))
    require(
        {len(inputs), len(vectors)} <= {1, count},
        f"--vector has {len(vectors):,} rows, but --condition has {len(inputs):,} inputs. Pass one "
        "row, or one per input.",
    )
    if len(inputs) == len(vectors):
        if not vectors.names:
            require_unambiguous_order(inputs.names, "the rows of --vector")
        return pair_examples(inputs, vectors)
    if len(vectors) == 1:
        return replace(inputs, condition=vectors.subset(np.zeros(count, int)))
    names = [
        f"{name}#{row:0{len(str(count - 1))}}" for name in inputs.names for row in range(count)
    ]
    return replace(inputs.subset(np.zeros(count, int)), names=names, condition=vectors)


def parse_numbers(source: str) -> list[float] | None:
    """Returns the values of a literal such as "0.5,2", or None if `source` names data."""
    try:
        return None if os.path.exists(source) else [float(text) for text in source.split(",")]
    except ValueError:
        return None


def open_examples(
    source: str, shape: tuple[int, ...], spec: DataSpec, split: str = "train"
) -> Dataset:
    """Opens a source whose examples must have `shape`. A vector may be literal numbers."""
    if len(shape) == 1 and (numbers := parse_numbers(source)):
        require(
            len(numbers) == shape[0],
            f"{source} has {len(numbers)} number(s), but the model takes {shape[0]}.",
        )
        return open_array([numbers], spec)
    return _check_examples(open_dataset(DataConfig(source, split=split), spec), source, shape)


def _check_examples(dataset: Dataset, source: str, shape: tuple[int, ...]) -> Dataset:
    require(
        dataset.shape == shape,
        f"{source} has examples of shape {dataset.shape}, but the model takes {shape}.",
    )
    log_unread_inputs(dataset)
    return dataset


def read_npy_file(path: str) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(as_path(path).read_bytes()), allow_pickle=False)
    except ValueError as error:
        raise UserError(f"{path} is not a numeric .npy file: {error}") from None


def read_initial_noise(path: str, model: Model) -> np.ndarray:
    """Returns the x_T in an .npy file, as float32 of shape `[num, *model.shape]`."""
    x_T, shape = read_npy_file(path), get_sample_shape(model)
    x_T = x_T[None] if x_T.shape == shape else x_T
    require(
        x_T.shape[1:] == shape and x_T.dtype.kind == "f" and np.isfinite(x_T).all(),
        f"{path} has dtype {x_T.dtype} and shape {x_T.shape}, but each x_T must be finite floats "
        f"of shape {shape}.",
    )
    return x_T.astype(np.float32)
