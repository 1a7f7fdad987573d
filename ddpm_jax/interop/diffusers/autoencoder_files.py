"""Reads and writes an `AutoencoderKL` in diffusers' format, without PyTorch."""

import json
import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pydantic
from etils import epath
from flax.traverse_util import flatten_dict

from ddpm_jax.diffusion.latent_codec import AutoencoderSpec, LatentCodec
from ddpm_jax.errors import UserError, require
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.diffusers.config_parsing import check_values, parse_settings, read_json
from ddpm_jax.interop.diffusers.weight_files import (
    WEIGHTS_FILE,
    convert_weights_to_params,
    download_weights,
    read_weights,
    serialize_params,
)
from ddpm_jax.interop.hub import HubId, download_files, parse_hub_id
from ddpm_jax.nn.autoencoder import AutoencoderConfig, AutoencoderKL
from ddpm_jax.nn.precision import resolve_dtype
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import as_path

BUNDLED_DIRECTORY = "autoencoder"
"""The subdirectory of a model's directory that may hold its autoencoder."""
_CONFIG_FILES = ("vae/config.json", "vqvae/config.json", "config.json")

_Count = pydantic.conint(ge=1, le=4096)
# The fields of `AutoencoderConfig`, each with its name, type and default in diffusers.
_SETTINGS: dict[str, tuple[str, Any, Any]] = {
    "widths": ("block_out_channels", tuple[int, ...], (64,)),
    "blocks": ("layers_per_block", int, 1),
    "groups": ("norm_num_groups", int, 32),
    "image_channels": ("in_channels", _Count, 3),
    "latent_channels": ("latent_channels", _Count, 4),
    "middle_attention": ("mid_block_add_attention", bool, True),
    "has_quant_conv": ("use_quant_conv", bool, True),
    "has_post_quant_conv": ("use_post_quant_conv", bool, True),
}
_IMPLEMENTED_VALUES: dict[str, list[Any]] = {
    "_class_name": ["AutoencoderKL"],
    "act_fn": ["silu", "swish"],
    "down_block_types": ["DownEncoderBlock2D"],
    "up_block_types": ["UpDecoderBlock2D"],
}


def load_autoencoder(source: str, dtype: str = "auto") -> LatentCodec:
    """Loads an `AutoencoderKL`, or the one in a pipeline's `vae` or `vqvae` subdirectory.

    Args:
        source: A local or `gs://` directory, or a Hub id: `user/name[@revision]`.
        dtype: The compute dtype. "float16" means float32, since these networks overflow it.

    Returns:
        A codec with unnormalized latents.
    """
    root = as_path(source)
    hub_id = None if root.exists() else parse_hub_id(source)
    require(
        hub_id or root.is_dir(),
        f"The autoencoder {source} is not a directory. Expected a diffusers directory or a "
        "Hugging Face id, such as stabilityai/sd-vae-ft-mse.",
    )
    root = _download_autoencoder(hub_id) if hub_id else root
    directory = _find_autoencoder(root, source)
    config = read_autoencoder_config(directory)
    image = np.zeros((1, *2 * [config.downsampling_factor], config.image_channels), np.float32)
    shapes = jax.eval_shape(AutoencoderKL(config).init, jax.random.key(0), image)["params"]
    params = convert_weights_to_params(
        read_weights(directory), shapes, names.get_module_name, directory
    )
    spec = AutoencoderSpec(
        source=hub_id.repository if hub_id else os.fspath(root),
        revision=root.name if hub_id else None,  # The Hub's cache names snapshots by commit.
        checksum=_compute_checksum(config, params),
        config=config,
    )
    return LatentCodec(spec, params, "float32" if dtype == "float16" else resolve_dtype(dtype))


def restore_autoencoder(
    spec: AutoencoderSpec, dtype: str, directory: epath.Path | None, source: str | None = None
) -> LatentCodec:
    """Loads the autoencoder of a stored model, and rejects any other.

    Args:
        spec: What the model stores.
        dtype: The compute dtype.
        directory: The model's directory. A copy of the autoencoder in it precedes `spec.source`.
        source: A location that precedes both.
    """
    bundled = directory / BUNDLED_DIRECTORY if directory else None
    if source in (None, spec.source):
        source = os.fspath(bundled) if bundled and bundled.exists() else format_source(spec)
        require(
            spec.revision or (source and as_path(source).exists()),
            f"The model's autoencoder, {source or bundled}, does not exist. "
            f"Restore it, or copy it to {bundled or 'the same path'}.",
        )
    codec = load_autoencoder(source, dtype)
    require_same_autoencoder(spec, codec.spec)
    return codec.with_normalization(spec.mean, spec.std)


def require_same_autoencoder(expected: AutoencoderSpec, actual: AutoencoderSpec) -> None:
    require(
        actual.checksum == expected.checksum,
        f"The autoencoder {format_source(actual)} has the checksum {actual.checksum}, but the "
        f"model was trained with {expected.checksum}.\nUse the original autoencoder"
        f"{expected.source and f', {format_source(expected)}'}.",
    )


def format_source(spec: AutoencoderSpec) -> str:
    return str(HubId(spec.source, spec.revision))


def read_autoencoder_config(directory: epath.Path) -> AutoencoderConfig:
    path = directory / "config.json"
    stored = read_json(path)
    check_values(path, stored, _IMPLEMENTED_VALUES)
    values = parse_settings(path, stored, {key: rest for key, *rest in _SETTINGS.values()})
    config = AutoencoderConfig(**{name: values[key] for name, (key, *_) in _SETTINGS.items()})
    try:
        _ = config.layer_config  # It validates the widths, blocks and groups.
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config


def serialize_autoencoder(codec: LatentCodec, **settings: Any) -> dict[str, bytes]:
    """Returns the files of a diffusers directory by name. `settings` are added to its config."""
    config = codec.spec.config
    stored = {
        "_class_name": "AutoencoderKL",
        **{key: getattr(config, name) for name, (key, *_) in _SETTINGS.items()},
        "out_channels": config.image_channels,
        "down_block_types": ["DownEncoderBlock2D"] * len(config.widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(config.widths),
        **settings,
    }
    return {
        "config.json": (json.dumps(stored, indent=2) + "\n").encode(),
        WEIGHTS_FILE: serialize_params(codec.params, names.get_module_name),
    }


def fold_normalization(codec: LatentCodec) -> LatentCodec:
    """Returns an equivalent codec whose 1×1 convolutions apply the latents' normalization."""
    channels = codec.spec.config.latent_channels
    mean, std = (np.broadcast_to(values, channels) for values in (codec.spec.mean, codec.spec.std))

    def get_layer(name: str, width: int) -> tuple[np.ndarray, np.ndarray]:
        layer = codec.params.get(name, {"kernel": np.eye(width), "bias": np.zeros(width)})
        return layer["kernel"], layer["bias"]

    kernel, bias = get_layer("quant_conv", 2 * channels)
    # The outputs are the posterior's mean and then its log-variance.
    scale, shift = np.append(1 / std, np.ones(channels)), np.append(-mean / std, -2 * np.log(std))
    layers = {"quant_conv": {"kernel": kernel * scale, "bias": bias * scale + shift}}
    kernel, bias = get_layer("post_quant_conv", channels)
    layers["post_quant_conv"] = {"kernel": std[:, None] * kernel, "bias": mean @ kernel + bias}
    params = codec.params | jax.tree.map(np.float32, layers)
    config = replace(codec.spec.config, has_quant_conv=True, has_post_quant_conv=True)
    spec = AutoencoderSpec("", None, _compute_checksum(config, params), config)
    return replace(codec, spec=spec, params=params)


def _compute_checksum(config: AutoencoderConfig, params: Any) -> str:
    """Runs store it, so it depends on diffusers' names and layouts, and not on ours."""
    weights = {names.get_module_name(path): w for path, w in flatten_dict(params).items()}
    arrays = (names.transpose_weight_to_torch(weights[name], name) for name in sorted(weights))
    return compute_fingerprint([config.groups, *arrays])


def _find_autoencoder(root: epath.Path, origin: object) -> epath.Path:
    for name in _CONFIG_FILES:
        if (root / name).exists():
            return (root / name).parent
    raise UserError(f"{origin} contains no autoencoder: expected {' or '.join(_CONFIG_FILES)}.")


def _download_autoencoder(hub_id: HubId) -> epath.Path:
    """Validates the config before it downloads the weights, and nothing else of a pipeline."""
    root = as_path(download_files(hub_id, _CONFIG_FILES))
    directory = _find_autoencoder(root, hub_id)
    read_autoencoder_config(directory)
    download_weights(
        hub_id._replace(revision=root.name), "" if directory == root else directory.name
    )
    return root
