"""Loads and saves a `Model`."""

from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from ddpm_jax.diffusion.model import GuideParams, Model
from ddpm_jax.diffusion.model_factory import find_network, get_param_shapes
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import UserError, require, require_count
from ddpm_jax.interop.diffusers.importing import download_pipeline, load_pipeline
from ddpm_jax.interop.hub import parse_hub_id
from ddpm_jax.nn.config import DType
from ddpm_jax.runtime.paths import PathLike, as_path, detect_directory_type
from ddpm_jax.storage.array_serialization import deserialize_leaves, serialize_leaves
from ddpm_jax.storage.export_directory import ExportDirectory, download_export
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.storage.run_directory import RunDirectory, Step, Weights
from ddpm_jax.storage.run_replacement import (
    begin_replacement,
    finish_replacement,
    resolve_run_directory,
)
from ddpm_jax.tree_utils import flatten_with_names, unflatten_from_names

_SOURCE_HINT = (
    "Expected a run, an export, a diffusers directory or a Hugging Face id: user/name[@revision]."
)


class StoredModel(NamedTuple):
    model: Model
    run: RunDirectory | None = None
    """The run or the export that it was loaded from."""
    step: int = 0


def load(
    source: PathLike,
    *,
    like: Model | None = None,
    step: Step = None,
    dtype: DType = "auto",
    image_size: int | None = None,
) -> Model:
    """Loads a model from a run directory, an export, a diffusers pipeline or the Hugging Face Hub.

    Args:
        source: A local or `gs://` directory, or a Hub id: `user/name`, or `user/name@revision` for
            a branch, tag or commit hash.
        like: The model that was trained. Required for a run with a custom network, because a run
            stores no code.
        step: The step of a run's EMA weights, "best" for the lowest validation loss, or None for
            the latest.
        dtype: The compute dtype of a built-in network. Must be "auto" if `like` is set.
        image_size: The height and width of samples. Required to sample from a pipeline that has no
            `sample_size`.

    Returns:
        The model, with its parameters on the default device. With `image_size`, its `data_shape` is
        `(image_size, image_size, channels)`.
    """
    return load_stored_model(source, like, step, dtype, image_size).model


def load_stored_model(
    source: PathLike,
    like: Model | None = None,
    step: Step = None,
    dtype: DType = "auto",
    image_size: int | None = None,
) -> StoredModel:
    """Like `load`, but also returns the directory and the step of the weights."""
    path, run = as_path(source), open_model_directory(source, with_weights=True)
    require(
        like is None or dtype == "auto",
        f"`dtype` has no effect when `like` is set: expected 'auto', got {dtype!r}.",
    )
    if isinstance(run, ExportDirectory) or detect_directory_type(path) == "run":
        stored = _load_run(run, like, step, dtype)
    else:
        require(step is None, f"`step` must be None, because {source} is not a run. Got {step!r}.")
        require(like is None, f"`like` must be None, because {source} is not a run.")
        require(not path.exists() or path.is_dir(), f"{source} is a file. {_SOURCE_HINT}")
        require(
            not path.exists() or detect_directory_type(path) == "pipeline",
            f"{source} contains no model. {_SOURCE_HINT}",
        )
        directory = path if path.exists() else _download_hub_pipeline(str(source))
        stored = StoredModel(load_pipeline(directory, dtype))
    if image_size is None:
        return stored
    return stored._replace(model=_set_image_size(stored.model, image_size))


def open_model_directory(source: PathLike, with_weights: bool = False) -> RunDirectory:
    """Returns the run or the export that `source` names. A diffusers pipeline has no record.

    An export on the Hub is downloaded first, with its weights only if `with_weights` is set.
    """
    if detect_directory_type(source) == "export":
        return ExportDirectory(source)
    hub_id = parse_hub_id(str(source))
    return (hub_id and download_export(hub_id, with_weights)) or resolve_run_directory(source)


def save(model: Model, path: PathLike, overwrite: bool = False) -> None:
    """Saves a model's parameters and `model.json` in a directory that `load` reads.

    Args:
        model: The model to save. A custom network's code is not saved, so such a model can be
            loaded only in Python, with `load(path, like=model)`.
        path: A local or `gs://` directory. It must be new, empty or a saved model.
        overwrite: Whether to replace a saved model at `path`. A training run is never replaced.
    """
    run, (weights, guide_weights) = RunDirectory(path), serialize_params(model)
    run.require_run_or_empty()
    with run.acquire_lock():
        old_run = resolve_run_directory(path)
        require(
            not old_run.read_record(), f"{run.path} is a training run. Save to another directory."
        )
        has_weights = old_run.contains_weights()
        require(overwrite or not has_weights, f"{run.path} contains a model. Pass overwrite=True.")
        new_run = begin_replacement(run) if has_weights else run
        new_run.write_metadata(ModelSpec.from_model(model), {})
        if guide_weights:
            new_run.save_guide_weights(0, guide_weights)
        new_run.save_checkpoint(0, {"ema": weights})
        if has_weights:
            finish_replacement(run)


def serialize_params(model: Model) -> tuple[Weights, Weights | None]:
    """Returns the parameters and the guide parameters by name, with floats as float32."""

    def serialize_tree(params: Any, name: str) -> Weights:
        weights = serialize_leaves(flatten_with_names(params))
        require(weights, f"`{name}` is empty, so there is nothing to save.")
        if shapes is not None:
            deserialize_leaves(weights, shapes, f"`{name}` does not fit the network")
        return {  # safetensors ignores strides, so each array must be contiguous.
            key: np.asarray(x, np.float32 if x.dtype.kind in "fV" else None, order="C")
            for key, x in weights.items()
        }

    shapes = flatten_with_names(get_param_shapes(model)) if find_network(model) else None
    guide_weights = (
        serialize_tree(model.weaker.params, "model.weaker.params") if model.weaker else None
    )
    return serialize_tree(model.params, "model.params"), guide_weights


def attach_guide_params(model: Model, run: RunDirectory, step: int) -> Model:
    """Returns `model` with the run's autoguidance parameters for `step`, in host memory."""
    stored = run.read_guide_weights(step)
    if stored is None:
        return model
    weights = deserialize_leaves(
        stored, flatten_with_names(model.params), f"{run.weaker} does not fit the run"
    )
    return model.replace(weaker=GuideParams(unflatten_from_names(model.params, weights)))


def read_metrics(path: PathLike) -> list[dict[str, Any]]:
    """Reads a run's `metrics.jsonl`.

    Args:
        path: The run directory.

    Returns:
        One dict for each logged step, in order, with keys such as `step`, `loss` and `lr`.
    """
    run = resolve_run_directory(path)
    require(run.read_record(), f"{path} is not a training run.")
    return run.read_metrics()


def _load_run(run: RunDirectory, like: Model | None, step: Step, dtype: DType) -> StoredModel:
    spec = run.read_spec()
    if like is None:
        require(
            spec.unet,
            f"{run.path} contains the weights of a custom network, but not its code.\n"
            "Load it in Python, with the Model that was trained: ddpm.load(path, like=model).",
        )
        model, error_prefix = (
            spec.create_built_in_model(dtype, run.path),
            f"{run.spec} does not fit the run's weights",
        )
    else:
        require(isinstance(like, Model), f"`like` must be a ddpm.Model, got {type(like).__name__}.")
        error_prefix = f"`like` does not fit {run.path}"
        model = spec.apply_stored_fields(like, error_prefix, run.path)
    shapes = (
        get_param_shapes(model) if model.params is None and find_network(model) else model.params
    )
    step, stored = run.read_weights(step)
    weights = deserialize_leaves(stored, flatten_with_names(shapes), error_prefix)
    model = model.replace(params=jax.device_put(unflatten_from_names(shapes, weights)))
    return StoredModel(attach_guide_params(model, run, step), run, step)


def _set_image_size(model: Model, image_size: int) -> Model:
    require_count("image_size", image_size, 2**14)
    require(
        is_image_shape(model.shape) and model.condition is None,
        f"`image_size` has no effect on a model of shape {model.shape}. It requires an image "
        "model without a conditioning image.",
    )
    shape = (image_size, image_size, model.data_shape[-1])
    shape = model.codec.get_encoded_shape(shape) if model.codec else shape
    if network := find_network(model):
        network.check_spatial_shape(shape[:-1])
    return model.replace(shape=shape)


def _download_hub_pipeline(name: str) -> epath.Path:
    if hub_id := parse_hub_id(name):
        return download_pipeline(hub_id)
    raise UserError(f"{name} does not exist. {_SOURCE_HINT}")
