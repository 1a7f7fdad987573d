"""Writes a `DDPMPipeline`, or an `LDMPipeline` for a latent model, that diffusers loads."""

import json
from functools import partial
from typing import Any

from etils import epath

from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_network
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import require
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.diffusers.autoencoder_files import fold_normalization, serialize_autoencoder
from ddpm_jax.interop.diffusers.config_parsing import INDEX_FILE, LATENT_COMPONENT, LATENT_PIPELINE
from ddpm_jax.interop.diffusers.distilled_export import convert_to_trailing_timesteps
from ddpm_jax.interop.diffusers.scheduler_export import build_scheduler_config
from ddpm_jax.interop.diffusers.weight_files import WEIGHTS_FILE, serialize_params
from ddpm_jax.interop.model_card import Provenance, render_model_card, write_model_card
from ddpm_jax.nn.network import AUGMENT_WEIGHT
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.paths import PathLike, as_path, list_visible_entries
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.sampling.registry import resolve_sampler_options

_SCHEDULER_CLASSES = ("DDPMScheduler", "DDIMScheduler", "DPMSolverMultistepScheduler")


def export(
    model: Model, path: PathLike, overwrite: bool = False, provenance: Provenance | None = None
) -> None:
    """Exports a U-Net model as a diffusers pipeline, with a model card.

    Args:
        model: A model of images with shape `(height, width, channels)`. If diffusers cannot express
            one of its settings, the `UserError` names it.
        path: A local or `gs://` directory. It must be new, empty or an earlier export.
        overwrite: Whether to replace an earlier export at `path`.
        provenance: The model's training data, settings and scores, for the card.
    """
    _require_expressible_model(model)
    converted = convert_to_trailing_timesteps(model) if model.fixed_timesteps else model
    scheduler = build_scheduler_config(converted)
    index = _build_index(scheduler["_class_name"], is_latent=bool(model.codec))
    files = {
        INDEX_FILE: _format_json(index),
        "scheduler/scheduler_config.json": _format_json(scheduler),
        "unet/config.json": _format_json(_build_unet_config(converted)),
    }
    if isinstance(model.codec, LatentCodec):
        # `LDMPipeline` has one scaling factor for all channels, and no shift.
        stored = serialize_autoencoder(
            fold_normalization(model.codec), scaling_factor=1.0, sample_size=model.data_shape[0]
        )
        files |= {f"{LATENT_COMPONENT}/{name}": content for name, content in stored.items()}
    params = {name: value for name, value in converted.params.items() if name != AUGMENT_WEIGHT}
    get_name = partial(names.get_diffusers_name, config=get_network(model).config)
    usage = _format_usage(model, index["_class_name"], (provenance or Provenance()).repository)
    card = render_model_card(model, "diffusers", usage, provenance)
    _write_pipeline(as_path(path), overwrite, files, serialize_params(params, get_name), card)
    if model.defaults:
        log_message(
            f"The exported model {'requires' if model.fixed_timesteps else 'is meant for'} "
            f"num_inference_steps={model.defaults.steps}."
        )
    if resolve_sampler_options(model, {}).get("autoguidance", 1) != 1:
        log_message(
            "The export omits autoguidance, so its samples in diffusers will have lower quality."
        )


def _require_expressible_model(model: Model) -> None:
    network, units, (low, high) = get_network(model), model.units, model.clip or (-1.0, 1.0)
    config, factor = network.config, network.downsampling_factor
    sizes, shape = [size for size in model.spatial_shape if size], f"the shape {model.shape}"
    for is_supported, description, fix in [
        (is_image_shape(model.shape), f"examples of shape {model.shape}", ""),
        (
            config.architecture == "unet",
            f"model.architecture = {config.architecture!r}",
            "Train a U-Net with --model.architecture unet",
        ),
        (
            model.prediction in names.PREDICTION_TYPES,
            f"prediction = {model.prediction!r}",
            "Train with --diffusion.prediction v",
        ),
        (
            not any(size % factor for size in sizes),
            f"{shape}, whose sides are not multiples of the U-Net's downsampling factor {factor}",
            "Train with another --data.image-size",
        ),
        (not (units and units.transform), "data.transform", ""),
        (units is None or units.pixels, "data that is not pixels", ""),
        (not (units and units.class_ids), "a class map", ""),
        (not (units and units.has_missing_values), "missing values", ""),
        (model.condition is None, "a conditioning image or vector", ""),
        (model.codec is None or isinstance(model.codec, LatentCodec), "a custom codec", ""),
        (
            model.codec is None or len(set(sizes)) < 2,
            f"latents of {shape}, which is not square",
            "",
        ),
        (model.variance in names.VARIANCE_TYPES, f"variance = {model.variance!r}", ""),
        (config.middle_norm or config.scale_shift, "middle_norm = False without scale_shift", ""),
        (low == -high, f"the asymmetric clipping range {model.clip}", ""),
    ]:
        require(
            is_supported,
            f"A diffusers pipeline cannot express {description}.\n"
            f"{f'{fix}, or use' if fix else 'Use'} --format ddpm-jax or --format stablehlo.",
        )


def _write_pipeline(
    directory: epath.Path, overwrite: bool, files: dict[str, bytes], weights: bytes, card: str
) -> None:
    weights_file = directory / "unet" / WEIGHTS_FILE
    require(not directory.exists() or directory.is_dir(), f"{directory} is not a directory.")
    with atomic_io.acquire_sibling_lock(directory):
        if not _is_previous_export(directory):
            atomic_io.require_owned_files(list_visible_entries(directory), lambda entry: False)
            atomic_io.write_atomically(directory / INDEX_FILE, files[INDEX_FILE])
        require(
            overwrite or not weights_file.exists(),
            f"{directory} already contains a pipeline. Use --overwrite to replace it.",
        )
        with atomic_io.replace_file_atomically(weights_file) as temporary:
            temporary.write_bytes(weights)
            weights_file.unlink(missing_ok=True)  # Never pair old weights with a new config.
            for name in ("config.json", WEIGHTS_FILE):
                (directory / LATENT_COMPONENT / name).unlink(missing_ok=True)
            for name, content in files.items():
                atomic_io.write_atomically(directory / name, content)
        write_model_card(directory, card)


def _build_index(scheduler_class: str, is_latent: bool) -> dict[str, Any]:
    return {
        "_class_name": LATENT_PIPELINE if is_latent else "DDPMPipeline",
        "scheduler": ["diffusers", scheduler_class],
        "unet": ["diffusers", "UNet2DModel"],
        **({LATENT_COMPONENT: ["diffusers", "AutoencoderKL"]} if is_latent else {}),
    }


def _is_previous_export(directory: epath.Path) -> bool:
    """Returns whether `export` wrote the index. diffusers adds its version to those it writes."""
    indices = [_build_index(name, flag) for name in _SCHEDULER_CLASSES for flag in (False, True)]
    try:
        return json.loads((directory / INDEX_FILE).read_bytes()) in indices
    except (FileNotFoundError, ValueError):
        return False


def _format_json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _format_usage(model: Model, pipeline_class: str, repository: str) -> str:
    steps = model.defaults.steps if model.defaults else model.schedule.T
    lines = [f"from diffusers import {pipeline_class}", ""]
    lines += [f'pipeline = {pipeline_class}.from_pretrained("{repository}")']
    if model.classes:  # The pipelines take no labels.
        lines = ["import functools", "", "import torch", *lines]
        lines += [
            "labels = torch.tensor([0, 1, 0, 1])  # Class indices, one for each image.",
            "pipeline.unet.forward = functools.partial(pipeline.unet.forward, class_labels=labels)",
        ]
    lines += [f"images = pipeline(batch_size=4, num_inference_steps={steps}).images"]
    return "\n".join(["```python", *lines, "```"])


def _build_unet_config(model: Model) -> dict[str, Any]:
    unet = get_network(model)
    config, (height, width, channels) = unet.config, model.shape
    levels = range(len(config.widths))
    classes = {"num_class_embeds": model.num_classes + 1, names.CLASS_NAMES_KEY: model.classes}
    return {
        "_class_name": "UNet2DModel",
        **{key: getattr(config, field) for field, key in names.UNET_SETTINGS.items()},
        "downsample_padding": int(config.centred_downsampling),
        "attn_norm_num_groups": config.groups if config.middle_norm else None,
        "sample_size": height if height == width else [height, width],
        "in_channels": channels,
        "out_channels": unet.out_channels,
        "resnet_time_scale_shift": "scale_shift" if config.scale_shift else "default",
        "down_block_types": ["Attn" * (i in config.attention) + "DownBlock2D" for i in levels],
        "up_block_types": [
            "Attn" * (i in config.decoder_attention) + "UpBlock2D" for i in levels[::-1]
        ],
        **(classes if model.classes else {}),
    }
