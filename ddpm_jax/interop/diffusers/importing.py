"""Reads a diffusers `DDPMPipeline` or `LDMPipeline`, without PyTorch."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import pydantic
from etils import epath

from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import get_network, get_param_shapes, unet_model
from ddpm_jax.diffusion.schedule import (
    MAX_FINAL_ALPHA_BAR,
    Schedule,
    build_unchecked_schedule,
    check_timestep_count,
    cosine_schedule,
)
from ddpm_jax.errors import require
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder, read_autoencoder_config
from ddpm_jax.interop.diffusers.config_parsing import (
    CONFIG_FILES,
    LATENT_COMPONENT,
    parse_settings,
    read_json,
    read_pipeline_config,
)
from ddpm_jax.interop.diffusers.distilled_export import DISTILLED_STEPS_KEY, make_trailing_defaults
from ddpm_jax.interop.diffusers.weight_files import (
    convert_weights_to_params,
    download_weights,
    read_weights,
)
from ddpm_jax.interop.hub import HubId, download_files
from ddpm_jax.nn.config import DType, UNetConfig
from ddpm_jax.runtime.paths import as_path
from ddpm_jax.runtime.progress import log_message

ZERO_SNR_ALPHA_BAR = 2.0**-24
"""The ᾱ_T that replaces a terminal SNR of zero, as in diffusers' solvers."""


def load_pipeline(directory: epath.Path, dtype: DType) -> Model:
    unet, scheduler, is_latent = read_pipeline_config(directory, origin=directory)
    size, clip_range = unet["sample_size"], scheduler["clip_sample_range"]
    spatial_shape: Any = (size, size) if isinstance(size, int) else size or (None, None)
    variance = (scheduler["variance_type"] or "fixed_small").removesuffix("_log")
    class_count = unet["num_class_embeds"] or 0
    model = unet_model(
        None,
        _build_schedule(scheduler),
        (*spatial_shape, unet["in_channels"]),
        _build_unet_config(unet),
        prediction=_find_key(names.PREDICTION_TYPES, scheduler["prediction_type"]),
        variance=_find_key(names.VARIANCE_TYPES, variance),
        clip=(-clip_range, clip_range) if scheduler["clip_sample"] else None,
        classes=unet[names.CLASS_NAMES_KEY] or [str(label) for label in range(class_count)],
        dtype=dtype,
    )
    require(
        unet["out_channels"] == get_network(model).out_channels,
        f"out_channels is {unet['out_channels']}, but in_channels {unet['in_channels']} with "
        f"variance_type {variance!r} needs {get_network(model).out_channels}.",
    )
    if scheduler[DISTILLED_STEPS_KEY]:
        model = model.replace(defaults=make_trailing_defaults(scheduler[DISTILLED_STEPS_KEY]))
    elif scheduler[names.DEFAULT_SAMPLER_KEY]:
        model = model.replace(defaults=SamplerDefaults(*scheduler[names.DEFAULT_SAMPLER_KEY]))
    model = _load_weights(model, directory)
    return _attach_autoencoder(model, directory / LATENT_COMPONENT, dtype) if is_latent else model


def download_pipeline(hub_id: HubId) -> epath.Path:
    """Downloads and validates the configs, then downloads the weights in one format only."""
    directory = as_path(download_files(hub_id, CONFIG_FILES))
    if read_pipeline_config(directory, origin=hub_id).is_latent:
        read_autoencoder_config(directory / LATENT_COMPONENT)
        download_weights(hub_id, LATENT_COMPONENT)
    download_weights(hub_id, "unet", "")
    return directory


def _attach_autoencoder(model: Model, directory: epath.Path, dtype: DType) -> Model:
    codec = load_autoencoder(os.fspath(directory), dtype)
    path, channels = directory / "config.json", codec.spec.config.latent_channels
    require(
        channels == model.shape[-1],
        f"{path} sets latent_channels = {channels}, but the U-Net takes {model.shape[-1]}.",
    )
    schema = {"scaling_factor": (pydantic.PositiveFloat, 0.18215)}
    scaling_factor = parse_settings(path, read_json(path), schema)["scaling_factor"]
    # `LDMPipeline` ignores the config's shift_factor, latents_mean and latents_std.
    return model.replace(codec=codec.with_normalization(std=1 / scaling_factor))


def _find_key(table: Mapping[str, str], diffusers_name: str) -> Any:
    return next(key for key, value in table.items() if value == diffusers_name)


def _build_unet_config(unet: Mapping[str, Any]) -> UNetConfig:
    def list_attention_levels(block_types: list[str]) -> tuple[int, ...]:
        return tuple(level for level, name in enumerate(block_types) if name.startswith("Attn"))

    down, up = (
        list_attention_levels(unet["down_block_types"]),
        list_attention_levels(unet["up_block_types"][::-1]),
    )
    scale_shift, groups = unet["resnet_time_scale_shift"] == "scale_shift", unet["norm_num_groups"]
    # With scale_shift, diffusers omits the middle attention's norm by default.
    middle_groups = unet["attn_norm_num_groups"] or (None if scale_shift else groups)
    require(
        middle_groups in (groups, None) or not unet["add_attention"],
        f"attn_norm_num_groups is {middle_groups}, but only {groups} is implemented here.",
    )
    settings = {key: unet[diffusers_name] for key, diffusers_name in names.UNET_SETTINGS.items()}
    return UNetConfig(
        **settings,
        attention=down,
        up_attention=None if up == down else up,
        scale_shift=scale_shift,
        middle_norm=middle_groups is not None or not unet["add_attention"],
    )


def _build_schedule(scheduler: Mapping[str, Any]) -> Schedule:
    betas = _compute_betas(scheduler)
    require(np.all((betas > 0) & (betas <= 1)), "The scheduler's β must lie in (0, 1].")
    alpha_bars = np.cumprod(1 - betas)
    if scheduler["rescale_betas_zero_snr"]:  # Lin et al. 2024, algorithm 1
        signal = np.sqrt(alpha_bars)
        alpha_bars = ((signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2
    if alpha_bars[-1] == 0 and len(betas) > 1:
        alpha_bars[-1] = min(ZERO_SNR_ALPHA_BAR, alpha_bars[-2] / 2)
        betas = 1 - alpha_bars / np.append(1, alpha_bars[:-1])
    if alpha_bars[-1] > MAX_FINAL_ALPHA_BAR:
        log_message(
            f"Warning: this model's schedule ends at ᾱ_T = {alpha_bars[-1]:.3g}, which is not pure "
            "noise. As in diffusers, its samples will vary too little in brightness."
        )
    return build_unchecked_schedule(betas)


def _compute_betas(scheduler: Mapping[str, Any]) -> np.ndarray:
    T, start, end = (scheduler[name] for name in ("num_train_timesteps", "beta_start", "beta_end"))
    trained_betas = scheduler["trained_betas"]
    check_timestep_count(T if trained_betas is None else len(trained_betas))
    if trained_betas is not None:
        return np.array(trained_betas)
    require(
        0 < start < 1 and 0 < end <= 1,
        f"beta_start must be in (0, 1) and beta_end in (0, 1], got {start} and {end}.",
    )
    if scheduler["beta_schedule"] == "squaredcos_cap_v2":
        return cosine_schedule(T).exact_betas
    betas: dict[str, np.ndarray] = {
        "linear": np.linspace(start, end, T),
        "scaled_linear": np.linspace(start**0.5, end**0.5, T) ** 2,
        "sigmoid": start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, T))),
    }
    return betas[scheduler["beta_schedule"]]


def _load_weights(model: Model, directory: epath.Path) -> Model:
    weights = read_weights(directory / "unet", directory)
    table = weights.get(names.CLASS_EMBEDDING)
    if table is not None and table.ndim == 2 and len(table) == model.num_classes:
        # diffusers has no null-class embedding, so the mean class embedding is used.
        weights[names.CLASS_EMBEDDING] = np.vstack([table, table.astype(np.float32).mean(0)])

    get_name = partial(names.get_diffusers_name, config=get_network(model).config)
    params = convert_weights_to_params(weights, get_param_shapes(model), get_name, directory)
    return model.replace(params=jax.device_put(params))
