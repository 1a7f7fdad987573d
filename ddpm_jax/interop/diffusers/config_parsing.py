"""Reads the JSON configs of a diffusers pipeline, and rejects by name what is not implemented."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic
from etils import epath

from ddpm_jax.errors import UserError, require
from ddpm_jax.interop.diffusers import name_mapping as names
from ddpm_jax.interop.diffusers.distilled_export import DISTILLED_STEPS_KEY
from ddpm_jax.sampling.config import SamplerName

INDEX_FILE = "model_index.json"
LATENT_PIPELINE, LATENT_COMPONENT = "LDMPipeline", "vqvae"
CONFIG_FILES = (
    *(INDEX_FILE, "unet/config.json", "config.json", f"{LATENT_COMPONENT}/config.json"),
    *("scheduler/scheduler_config.json", "scheduler_config.json"),
)

Settings = dict[str, Any]

# The pipelines, each with the class to which it converts any scheduler.
_PIPELINES = {
    "DDPMPipeline": None,
    "RePaintPipeline": None,
    "DDIMPipeline": "DDIMScheduler",
    "PNDMPipeline": "PNDMScheduler",
    LATENT_PIPELINE: None,
}


class _Scheduler(NamedTuple):
    """How a class differs from others. A config also keeps the keys of its earlier classes."""

    ignored: tuple[str, ...] = ()
    """Keys that the class does not read."""
    defaults: Mapping[str, Any] = {}


_CLIPPING = ("clip_sample", "clip_sample_range")
_RESCALING = "rescale_betas_zero_snr"
_LATENT_BETAS = {"beta_start": 0.00085, "beta_end": 0.012}
# The classes whose β define a DDPM's forward process.
SCHEDULERS = {
    "DDPMScheduler": _Scheduler(),
    "DDPMParallelScheduler": _Scheduler(),
    "DDIMScheduler": _Scheduler(),
    "DDIMParallelScheduler": _Scheduler(),
    "RePaintScheduler": _Scheduler(("clip_sample_range", _RESCALING, "prediction_type")),
    "HeunDiscreteScheduler": _Scheduler((_RESCALING,), _LATENT_BETAS | {"clip_sample": False}),
    "EulerDiscreteScheduler": _Scheduler(_CLIPPING),
    "EulerAncestralDiscreteScheduler": _Scheduler(_CLIPPING),
    "DPMSolverMultistepScheduler": _Scheduler(_CLIPPING),
    "UniPCMultistepScheduler": _Scheduler(_CLIPPING),
    "PNDMScheduler": _Scheduler((*_CLIPPING, _RESCALING)),
    "LMSDiscreteScheduler": _Scheduler((*_CLIPPING, _RESCALING)),
    "DPMSolverSinglestepScheduler": _Scheduler((*_CLIPPING, _RESCALING)),
    "DEISMultistepScheduler": _Scheduler((*_CLIPPING, _RESCALING)),
    "SASolverScheduler": _Scheduler((*_CLIPPING, _RESCALING)),
    "KDPM2DiscreteScheduler": _Scheduler((*_CLIPPING, _RESCALING), _LATENT_BETAS),
    "KDPM2AncestralDiscreteScheduler": _Scheduler((*_CLIPPING, _RESCALING), _LATENT_BETAS),
    "DPMSolverSDEScheduler": _Scheduler((*_CLIPPING, _RESCALING), _LATENT_BETAS),
}

_Size = pydantic.PositiveInt
# Settings that we read, each with its type and the default that diffusers gives it.
_UNET_SETTINGS: dict[str, Any] = {
    "sample_size": (_Size | tuple[_Size, _Size] | None, None),
    "in_channels": (_Size, 3),
    "out_channels": (_Size, 3),
    "freq_shift": (float, 0),
    "flip_sin_to_cos": (bool, True),
    "down_block_types": (list[str], ["DownBlock2D", *["AttnDownBlock2D"] * 3]),
    "up_block_types": (list[str], [*["AttnUpBlock2D"] * 3, "UpBlock2D"]),
    "block_out_channels": (tuple[int, ...], (224, 448, 672, 896)),
    "layers_per_block": (int, 2),
    "downsample_padding": (bool, True),
    "dropout": (float, 0.0),
    "attention_head_dim": (int | None, 8),
    "norm_num_groups": (int, 32),
    "attn_norm_num_groups": (int | None, None),
    "norm_eps": (float, 1e-5),
    "resnet_time_scale_shift": (str, "default"),
    "add_attention": (bool, True),
    "num_class_embeds": (pydantic.conint(ge=1, le=10**6) | None, None),
    "num_train_timesteps": (Any, None),  # Read only by the learned time embedding.
    names.CLASS_NAMES_KEY: (list[str] | None, None),
}
_SCHEDULER_SETTINGS: dict[str, Any] = {
    "num_train_timesteps": (int, 1000),
    "beta_start": (float, 1e-4),
    "beta_end": (float, 0.02),
    "beta_schedule": (str, "linear"),
    "trained_betas": (list[float] | None, None),
    "rescale_betas_zero_snr": (bool, False),
    "variance_type": (str | None, None),
    "clip_sample": (bool, True),
    "clip_sample_range": (pydantic.PositiveFloat, 1.0),
    "prediction_type": (str, "epsilon"),
    names.DEFAULT_SAMPLER_KEY: (tuple[SamplerName, _Size] | None, None),
    DISTILLED_STEPS_KEY: (Literal[1, 2, 4, 8] | None, None),
}
# Settings of which we implement only some values.
_UNET_VALUES: dict[str, list[Any]] = {
    "_class_name": ["UNet2DModel"],
    "center_input_sample": [False],
    "time_embedding_type": ["positional"],
    "time_embedding_dim": [None],
    "mid_block_type": ["UNetMidBlock2D"],
    "mid_block_scale_factor": [1],
    "downsample_padding": [0, 1],
    "downsample_type": ["conv"],
    "upsample_type": ["conv"],
    "act_fn": ["silu", "swish"],
    "resnet_time_scale_shift": ["default", "scale_shift"],
    "class_embed_type": [None],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D"],
}
# A scheduler's other settings choose its solver and time grid, which are sampler options here.
_SCHEDULER_VALUES: dict[str, list[Any]] = {
    "_class_name": list(SCHEDULERS),
    "beta_schedule": ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"],
    "variance_type": [*names.VARIANCE_TYPES.values(), "fixed_small_log", None],
    "prediction_type": [*names.PREDICTION_TYPES.values()],
    "thresholding": [False],
    "predict_epsilon": [True],
    "use_flow_sigmas": [False],
}


class PipelineConfig(NamedTuple):
    """The supported settings, each with the value that diffusers would use."""

    unet: Settings
    scheduler: Settings
    is_latent: bool


def read_pipeline_config(directory: epath.Path, origin: object) -> PipelineConfig:
    """Reads and validates the configs. `origin`, a path or Hub id, is used in error messages."""
    scheduler_class, is_latent = _check_index(directory / INDEX_FILE, origin)
    return PipelineConfig(
        _read_unet(_find_config(directory, "unet", "config.json", origin)),
        _read_scheduler(
            _find_config(directory, "scheduler", "scheduler_config.json", origin), scheduler_class
        ),
        is_latent,
    )


def _check_index(path: epath.Path, origin: object) -> tuple[str | None, bool]:
    """Returns the class that overrides the scheduler's own, and whether the pipeline is latent."""
    index = read_json(path) if path.exists() else {}
    pipeline = str(index.get("_class_name", "DDPMPipeline"))
    components = {
        name: value
        for name, value in index.items()
        if isinstance(value, list) and any(value) and not name.startswith("_")
    }
    is_latent = pipeline == LATENT_PIPELINE
    implemented = {"unet": _UNET_VALUES["_class_name"], "scheduler": list(SCHEDULERS)}
    implemented |= {LATENT_COMPONENT: ["AutoencoderKL"]} if is_latent else {}
    require(
        not is_latent or LATENT_COMPONENT in components,
        f"{origin} is a pipeline of class {pipeline}, but has no {LATENT_COMPONENT}.",
    )
    extras = ", ".join(sorted(components.keys() - implemented.keys()))
    require(
        pipeline in _PIPELINES and not extras,
        f"{origin} is a pipeline of class {pipeline}{extras and f' with {extras}'}, which is not "
        f"implemented.\nImplemented: {', '.join(_PIPELINES)}, with no other components.",
    )
    for name, classes in implemented.items():
        require(
            name not in components or components[name] in [["diffusers", c] for c in classes],
            f"{path} sets {name} = {components.get(name)!r:.80}, which is not implemented. "
            f"Implemented: diffusers' {', '.join(classes)}.",
        )
    return _PIPELINES[pipeline] or components.get("scheduler", [None])[-1], is_latent


def _read_unet(path: epath.Path) -> Settings:
    config = read_json(path)
    check_values(path, config, _UNET_VALUES)
    known = (*_UNET_SETTINGS, *_UNET_VALUES)
    unknown = [name for name in config if name not in known and not name.startswith("_")]
    require(not unknown, f"{path} sets {', '.join(unknown)}, which is not implemented.")
    return parse_settings(path, config, _UNET_SETTINGS)


def _read_scheduler(path: epath.Path, class_name: str | None) -> Settings:
    config = read_json(path)
    class_name = class_name or config.get("_class_name", "DDPMScheduler")
    # This class has no clip_sample, but its thresholding with a maximum of 1 clips to ±1.
    clips_by_thresholding = (
        class_name == "DPMSolverMultistepScheduler"
        and config.get("sample_max_value", 1) == 1
        and bool(config.pop("thresholding", False))
    )
    check_values(path, config, _SCHEDULER_VALUES)
    ignored, defaults = SCHEDULERS[class_name]
    settings = parse_settings(path, {**defaults, **config}, _SCHEDULER_SETTINGS)
    for name in ignored:
        default = _SCHEDULER_SETTINGS[name][1]
        # Clipping is the sampler's choice, but the other keys describe the training.
        require(
            name in _CLIPPING or settings[name] == default,
            f"{path} sets {name} = {settings[name]!r}, which {class_name} ignores. If the model "
            "was trained with it, save the pipeline with a DDPMScheduler; otherwise remove it.",
        )
        settings[name] = clips_by_thresholding if name == "clip_sample" else default
    # diffusers ignores timestep_type for other prediction types.
    require(
        config.get("timestep_type") != "continuous"
        or settings["prediction_type"] != "v_prediction",
        f"{path} sets timestep_type = 'continuous', so the network takes log(σ) / 4 instead of t, "
        "which is not implemented. Implemented: 'discrete'.",
    )
    return settings


def _find_config(directory: epath.Path, component: str, name: str, origin: object) -> epath.Path:
    for path in (directory / component / name, directory / name):
        if path.exists():
            return path
    raise UserError(
        f"{origin} has no {name}. To write one, save the pipeline with `save_pretrained`."
    )


def read_json(path: epath.Path) -> Settings:
    require(path.exists(), f"{path} is missing.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.") from None


def check_values(path: epath.Path, config: Settings, allowed: Mapping[str, list[Any]]) -> None:
    for name in (name for name in allowed if name in config):
        is_per_block = name.endswith("block_types") and isinstance(config[name], list)
        values = config[name] if is_per_block else [config[name]]
        require(
            all(value in allowed[name] for value in values),
            f"{path} sets {name} = {config[name]!r:.80}, which is not implemented. "
            f"Implemented: {', '.join(map(repr, allowed[name]))}.",
        )


def parse_settings(path: epath.Path, config: Settings, schema: Mapping[str, Any]) -> Settings:
    settings = {}
    for name, (annotation, default) in schema.items():
        try:
            settings[name] = pydantic.TypeAdapter(annotation).validate_python(
                config.get(name, default)
            )
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise UserError(
                f"{path} sets {name} = {json.dumps(config[name]):.80}. {reason}."
            ) from None
    return settings
