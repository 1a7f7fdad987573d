"""Maps parameter names and axis order to diffusers' `UNet2DModel` and `AutoencoderKL`."""

import re
from collections.abc import Sequence

import numpy as np

from ddpm_jax.nn.config import UNetConfig

PREDICTION_TYPES = {"epsilon": "epsilon", "x0": "sample", "v": "v_prediction"}
VARIANCE_TYPES = {"small": "fixed_small", "large": "fixed_large", "learned_range": "learned_range"}
UNET_SETTINGS = {
    "widths": "block_out_channels",
    "blocks": "layers_per_block",
    "middle_attention": "add_attention",
    "head_width": "attention_head_dim",
    "groups": "norm_num_groups",
    "norm_eps": "norm_eps",
    "dropout": "dropout",
    "cos_first": "flip_sin_to_cos",
    "frequency_shift": "freq_shift",
    "centred_downsampling": "downsample_padding",
}
CLASS_NAMES_KEY = "_class_names"
"""The U-Net config key that this package adds. diffusers ignores keys with a leading underscore."""
DEFAULT_SAMPLER_KEY = "_default_sampler"
"""The scheduler config key that this package adds: the default sampler's name and step count."""
CLASS_EMBEDDING = "class_embedding.weight"

_MODULES = {
    r"label": "class_embedding",
    r"time_(\d)": "time_embedding.linear_{0}",
    r"conv_(in|out)": "conv_{0}",
    r"norm_out": "conv_norm_out",
    r"down_(\d+)_(\d+)": "down_blocks.{0}.resnets.{1}",
    r"down_(\d+)_(\d+)_attention": "down_blocks.{0}.attentions.{1}",
    r"downsample_(\d+)": "down_blocks.{0}.downsamplers.0.conv",
    r"middle_(\d)": "mid_block.resnets.{0}",
    r"middle_0_attention": "mid_block.attentions.0",
    r"up_(\d+)_(\d+)": "up_blocks.{0}.resnets.{1}",
    r"up_(\d+)_(\d+)_attention": "up_blocks.{0}.attentions.{1}",
    r"upsample_(\d+)": "up_blocks.{0}.upsamplers.0.conv",
}
_LAYERS = {
    "time": "time_emb_proj",
    "shortcut": "conv_shortcut",
    "norm": "group_norm",
    "query": "to_q",
    "key": "to_k",
    "value": "to_v",
    "out": "to_out.0",
}
_POINTWISE_WEIGHTS = ("conv_shortcut.weight", "quant_conv.weight")
"""diffusers' 1×1 convolutions, which are dense layers here."""
_LEGACY_LAYERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def get_diffusers_name(path: Sequence[str], config: UNetConfig) -> str:
    """Returns diffusers' name for the Flax parameter at `path`."""
    module, *layers = path
    for pattern, template in _MODULES.items():
        if match := re.fullmatch(pattern, module):
            fields = list(match.groups())
            if module.startswith("up"):  # diffusers indexes these from the lowest resolution.
                fields[0] = len(config.widths) - 1 - int(fields[0])
            return get_module_name([template.format(*fields), *layers])
    raise KeyError(module)


def get_module_name(path: Sequence[str]) -> str:
    """Returns diffusers' name for a parameter of a network whose modules have diffusers' names."""
    *layers, leaf = path
    parts = [_LAYERS.get(name, name) for name in layers]
    return ".".join([*parts, "bias" if leaf == "bias" else "weight"])


def upgrade_legacy_name(name: str) -> str:
    """Converts an attention layer's name from before diffusers 0.18 to the current name."""
    return ".".join(_LEGACY_LAYERS.get(part, part) for part in name.split("."))


def transpose_weight_from_torch(weight: np.ndarray, name: str) -> np.ndarray:
    if name == CLASS_EMBEDDING:
        return weight
    if name.endswith(_POINTWISE_WEIGHTS) and weight.shape[2:] == (1, 1):
        weight = weight[:, :, 0, 0]
    return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T


def transpose_weight_to_torch(weight: np.ndarray, name: str) -> np.ndarray:
    if name == CLASS_EMBEDDING:
        return weight
    if name.endswith(_POINTWISE_WEIGHTS):
        weight = weight[None, None]
    return np.ascontiguousarray(weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T)
