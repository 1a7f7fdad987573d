"""A diffusers model's weights: safetensors or pickle, any precision, sharded or not."""

import json
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, path_aware_map

from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.hub import HubId, download_files
from ddpm_jax.interop.torch_state_dict import read_state_dict
from ddpm_jax.runtime.paths import as_path

WEIGHTS_STEM = "diffusion_pytorch_model"
WEIGHTS_FILE = f"{WEIGHTS_STEM}.safetensors"
# Full precision before half, and safetensors before a pickle.
_FORMATS = [
    (variant, suffix) for variant in ("", ".fp16", ".bf16") for suffix in (".safetensors", ".bin")
]
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}

NameFunction = Callable[[Sequence[str]], str]
"""Maps a parameter's path to diffusers' name for it."""


def download_weights(hub_id: HubId, *subdirectories: str) -> None:
    """Downloads the weights in the preferred format that one of `subdirectories` has."""
    for variant, suffix in _FORMATS:
        shards = f"{WEIGHTS_STEM}{variant}-*{suffix}", f"{WEIGHTS_STEM}-*[0-9]{variant}{suffix}"
        files = [f"{WEIGHTS_STEM}{variant}{suffix}", _get_index_name(variant, suffix), *shards]
        patterns = [posixpath.join(parent, file) for parent in subdirectories for file in files]
        root = as_path(download_files(hub_id, [*patterns, "*config.json"]))
        if _find_weight_files([root / parent for parent in subdirectories]):
            return


def convert_weights_to_params(
    weights: dict[str, np.ndarray], shapes: Any, get_name: NameFunction, origin: object
) -> Any:
    """Returns float32 parameters of `shapes`. Raises unless `weights` match them one to one."""
    weights = {names.upgrade_legacy_name(name): weight for name, weight in weights.items()}

    def pop_weight(param_path: tuple[Any, ...], expected: Any) -> np.ndarray:
        name = get_name(param_path)
        require(name in weights, f"{origin} lacks {name}, which its config.json requires.")
        weight = names.transpose_weight_from_torch(weights.pop(name), name)
        require(
            weight.shape == expected.shape,
            f"{name} in {origin} does not fit its config.json: expected shape {expected.shape}, "
            f"got {weight.shape}.",
        )
        return weight.astype(np.float32, copy=False)

    params = path_aware_map(pop_weight, shapes)
    require(
        not weights,
        f"{origin} has weights that its config.json does not use: {format_list(weights)}.",
    )
    return params


def serialize_params(params: Any, get_name: NameFunction) -> bytes:
    """Returns the content of a safetensors file, with diffusers' names and layouts."""
    weights = {
        get_name(path): np.asarray(w, np.float32) for path, w in flatten_dict(params).items()
    }
    weights = {
        name: names.transpose_weight_to_torch(weight, name) for name, weight in weights.items()
    }
    return safetensors.numpy.save(weights, {"format": "pt"})


def read_weights(*directories: epath.Path) -> dict[str, np.ndarray]:
    """Reads the weights in the preferred format that one of `directories` has."""
    files = _find_weight_files(directories)
    require(files, f"{directories[-1]} has no {WEIGHTS_FILE} or .bin.")
    weights: dict[str, np.ndarray] = {}
    for file in files:
        require(file.exists(), f"{file} is missing.")
        read = read_state_dict if file.suffix == ".bin" else _read_safetensors
        try:
            weights |= read(file.read_bytes())
        except (safetensors.SafetensorError, UserError) as error:
            raise UserError(f"{file} cannot be read: {error}") from None
    return weights


def _read_safetensors(content: bytes) -> dict[str, np.ndarray]:
    weights = {}
    for name, tensor in safetensors.deserialize(content):
        require(tensor["dtype"] in _DTYPES, f"{name} has the unsupported dtype {tensor['dtype']}.")
        weights[name] = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(
            tensor["shape"]
        )
    return weights


def _find_weight_files(directories: Sequence[epath.Path]) -> list[epath.Path]:
    for variant, suffix in _FORMATS:
        for directory in directories:
            if (single_file := directory / f"{WEIGHTS_STEM}{variant}{suffix}").exists():
                return [single_file]
            if (index := directory / _get_index_name(variant, suffix)).exists():
                return [directory / name for name in _read_shard_names(index)]
    return []


def _get_index_name(variant: str, suffix: str) -> str:
    return f"{WEIGHTS_STEM}{suffix}.index{variant}.json"


def _read_shard_names(index: epath.Path) -> list[str]:
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{index} has no valid weight_map.") from None
    require(
        all(isinstance(name, str) and epath.Path(name).name == name for name in shards),
        f"{index} names files outside its directory.",
    )
    return shards
