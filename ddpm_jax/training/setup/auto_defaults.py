"""Resolves a config: pure functions that derive the settings that the user did not set.

`Config.follows` says which settings are derived. An explicit setting is never overridden, and a
resumed run keeps its stored values. `resolve_config` derives all that the model and the train step
depend on. `resolve_schedule` derives the rest, which may need the compiled step to be timed first.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ddpm_jax.config.loading import override_config
from ddpm_jax.config.policy import POLICIES
from ddpm_jax.config.schema import Config, TrainConfig, flatten_config
from ddpm_jax.config.warmup import choose_warmup_steps
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.nn.registry import size_network
from ddpm_jax.nn.sizing import count_unet_levels
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.fine_tuning import inherit_config

MAX_CPU_IMAGE_SIZE, MAX_ACCELERATOR_IMAGE_SIZE = 32, 128
MAX_LATENT_IMAGE_SIZE = 256
CPU_MINUTES = 15.0
MAX_EPOCHS, MIN_STEPS = 1000, 2000
MAX_UNAUGMENTED_EPOCHS = 40
BYTES_PER_PIXEL = 75_000
"""Accelerator memory per pixel of a microbatch, including a safety margin."""
REGULARIZATION_BY_SIZE = {1000: (0.1, 0.15), 5000: (0.1, 0.05), 20_000: (0.1, 0.0)}
"""The dropout rate and the augmentation probability, by maximum example count."""


class Hardware(NamedTuple):
    is_cpu: bool
    device_count: int
    memory_bytes: int
    """Per device."""


class DatasetSize(NamedTuple):
    example_count: int
    example_shape: tuple[int, ...]


@dataclass(frozen=True)
class RunContext:
    """All that `resolve_config` depends on, besides the config."""

    hardware: Hardware
    overrides: ComponentOverrides = field(default_factory=ComponentOverrides)
    stored_config: Config | None = None
    """The config of the run that is resumed. None for a new run."""
    parent: Model | None = None
    """The model whose architecture and noise schedule a fine-tuning run inherits."""
    source_image_size: int | None = None
    """The median shorter side of the source's image files."""
    dataset_size: DatasetSize | None = None
    """None until the data is loaded. The result is then provisional, for early validation."""


def resolve_config(config: Config, context: RunContext) -> Config:
    """Returns `config` with its derived settings, for a new run, a resumed run or a dry run."""
    if context.overrides.model:  # A custom network needs an `augment` input, so that is opt-in.
        config = _apply_defaults(config, {"model.augment": 0.0})
    if context.stored_config:
        config = _restore_stored_settings(config, context.stored_config)
    if context.parent:
        config = inherit_config(config, context.parent)
    if context.stored_config or "data" not in config.follows:
        return config
    if needs_source_image_size(config):
        config = _derive_image_size(config, context)
    config = _derive_network_and_batch(config, config.data.size or (32, 32), context)
    if size := context.dataset_size:
        config = _derive_network_and_batch(config, size.example_shape[:-1], context)
        config = _derive_regularization_and_length(config, size, context)
    return config


def resolve_schedule(
    config: Config,
    overrides: ComponentOverrides,
    stored_config: Config | None = None,
    budget_steps: int | None = None,
) -> Config:
    """Returns a result of `resolve_config` with the settings that depend on the step count.

    `budget_steps` is the measured number of steps that fit in `train.minutes`.
    """
    if budget_steps:
        config = _apply_time_budget(config, budget_steps)
    if stored_config:
        return _add_warm_restart(config, stored_config)
    return _scale_schedule_to_steps(config, overrides)


def needs_source_image_size(config: Config) -> bool:
    """Returns whether `data.image_size` is derived from the source's image files."""
    is_derived = "data" in config.follows and "data.image_size" not in config.given
    resizes = config.data.image_size and config.data.source
    return bool(is_derived and resizes and not config.train.init_from)


def needs_timing(config: Config, stored: Config | None) -> bool:
    """Returns whether to time the step: for a new time budget, or to estimate a run's duration."""
    if stored:
        return config.train.minutes not in (None, stored.train.minutes)
    return bool(config.train.minutes) or "data" in config.follows


def _apply_time_budget(config: Config, steps: int) -> Config:
    """Sets `train.steps` to `steps`. Only explicit minutes can raise a non-explicit step count."""
    is_capped = "train.steps" in config.given or "train.minutes" not in config.given
    max_steps = config.train.steps if is_capped else 2**30
    return override_config(config, {"train.steps": min(steps, max_steps)})


def _scale_schedule_to_steps(config: Config, overrides: ComponentOverrides) -> Config:
    """Derives the learning rate schedule and the callback intervals of a new run."""
    if "length" not in config.follows:
        return config
    train, settings = config.train, _derive_intervals(config.train)
    decay_end = train.decay_steps if "train.decay_steps" in config.given else None
    warmup_steps = train.warmup_steps
    if "train.warmup_steps" not in config.given:
        warmup_steps = choose_warmup_steps(min(decay_end or train.steps, train.steps))
    settings["train.warmup_steps"] = warmup_steps
    settings["train.decay_steps"] = max(train.steps, warmup_steps + 1)
    if "data" in config.follows and not (overrides.model or overrides.optimizer):
        settings["train.lr"] = _derive_learning_rate(config)
    return _apply_defaults(config, settings)


def _add_warm_restart(config: Config, stored: Config) -> Config:
    """Rescales the intervals of an extended run, and adds a warm restart if it passes its decay."""
    train, stored_steps = config.train, stored.train.steps
    if train.steps <= stored_steps:
        return config
    values, stored_defaults = flatten_config(config), _derive_intervals(stored.train)
    settings = {}
    if config.follows or train.milestone_every == stored_defaults["train.milestone_every"]:
        intervals = _derive_intervals(train).items()
        settings = {name: v for name, v in intervals if values[name] == stored_defaults[name]}
    if train.decay_steps:
        decay_end = max([train.decay_steps, *(last for _, last in train.extensions)])
        has_explicit_end = "train.decay_steps" in config.given and stored_steps < decay_end
        if train.steps > decay_end and not has_explicit_end:
            restart = max(decay_end, stored_steps), train.steps
            settings["train.extensions"] = (*train.extensions, restart)
    return _apply_defaults(config, settings)


def choose_muon_learning_rate(widths: tuple[int, ...], steps: int) -> float:
    """Returns a peak learning rate that is lower for a wider network and for a longer run."""
    learning_rate = 8e-3 * math.sqrt(64 / max(*widths, 64)) * min(2000 / steps, 1) ** (1 / 3)
    return float(f"{learning_rate:.2g}")


def _apply_defaults(config: Config, settings: dict[str, Any]) -> Config:
    """Returns `config` with those of `settings` that are not explicit in it."""
    return override_config(
        config, {name: value for name, value in settings.items() if name not in config.given}
    )


def _restore_stored_settings(config: Config, stored: Config) -> Config:
    """Takes the stored value of each derived setting, according to `SettingPolicy.restore`."""
    active = {"always", *config.follows, *(["length"] if config.follows else [])}
    names = {name for name, policy in POLICIES.items() if policy.restore in active}
    if config.data.channels is None:  # The source may now hold another kind of data.
        names.discard("data.channels")
    if stored.train.minutes or (config.follows and stored.train.steps > config.train.steps):
        names.add("train.steps")
    if "train.decay_steps" in config.given and config.train.decay_steps != stored.train.decay_steps:
        names.remove("train.extensions")
    stored_values = flatten_config(stored)
    config = _apply_defaults(config, {name: stored_values[name] for name in names})
    if config.train.minutes is None or config.train.minutes != stored.train.minutes:
        return config
    if "train.steps" in config.given and "train.minutes" not in config.given:
        return override_config(config, {"train.minutes": None})  # The steps replace the budget.
    return override_config(config, {"train.steps": stored.train.steps})


def _derive_image_size(config: Config, context: RunContext) -> Config:
    """Uses the source's image size, limited by the hardware, so that images are not upscaled."""
    max_size = MAX_CPU_IMAGE_SIZE if context.hardware.is_cpu else MAX_ACCELERATOR_IMAGE_SIZE
    max_size = MAX_LATENT_IMAGE_SIZE if config.model.autoencoder else max_size
    size = min(context.source_image_size or max_size, max_size)
    multiple = 2 ** (count_unet_levels(size) - 1)
    return _apply_defaults(config, {"data.image_size": max(size // multiple, 1) * multiple})


def _derive_network_and_batch(
    config: Config, spatial_shape: tuple[int, ...], context: RunContext
) -> Config:
    settings = _derive_batch(config, math.prod(spatial_shape), context.hardware)
    if spatial_shape and not (context.overrides.model or config.train.init_from):
        network = size_network(config.model.architecture, spatial_shape, context.hardware.is_cpu)
        settings |= {f"model.{name}": value for name, value in network.items()}
    return _apply_defaults(config, settings)


def _derive_regularization_and_length(
    config: Config, size: DatasetSize, context: RunContext
) -> Config:
    """Limits memorization of a small dataset by dropout, augmentation and an epoch limit."""
    settings: dict[str, Any] = {}
    if not context.overrides.model:
        rates = (v for limit, v in REGULARIZATION_BY_SIZE.items() if size.example_count <= limit)
        settings["model.dropout"], augment_probability = next(rates, (0.0, 0.0))
        if is_image_shape(size.example_shape) and not config.train.init_from:
            settings["model.augment"] = augment_probability
            # Delaying augmentation in a longer run increases copying, so only a short one does.
            steps, batch_size = config.train.steps, config.train.batch_size
            is_short = steps * batch_size <= MAX_UNAUGMENTED_EPOCHS * size.example_count
            if is_short and "train.steps" in config.given and "model.augment" not in config.given:
                settings["train.augment_start"] = steps if augment_probability else 0
    if not config.given & {"train.steps", "train.minutes"}:
        max_steps = max(MAX_EPOCHS * size.example_count // config.train.batch_size, MIN_STEPS)
        settings["train.steps"] = min(config.train.steps, max_steps)
        settings["train.minutes"] = CPU_MINUTES if context.hardware.is_cpu else None
    if config.train.init_from:
        settings["train.weight_decay"] = 0.0
    return _apply_defaults(config, settings)


def _derive_batch(config: Config, pixel_count: int, hardware: Hardware) -> dict[str, Any]:
    is_cpu, device_count, memory_bytes = hardware
    size = min(max((2**15 if is_cpu else 2**19) // pixel_count, 8), 32 if is_cpu else 128)
    size = 256 if pixel_count == 1 else 2 ** int(math.log2(size))
    size = config.train.batch_size if "train.batch_size" in config.given else size
    max_microbatch_size = device_count * max(memory_bytes // (BYTES_PER_PIXEL * pixel_count), 1)
    accumulate = config.train.accumulate
    if not is_cpu and "train.accumulate" not in config.given:
        accumulate = 1
        while size > accumulate * max_microbatch_size and not size % (
            2 * accumulate * device_count
        ):
            accumulate *= 2
    divisor = device_count * accumulate
    return {"train.batch_size": math.ceil(size / divisor) * divisor, "train.accumulate": accumulate}


def _derive_learning_rate(config: Config) -> float:
    """Returns Muon's learning rate, divided by 4 for Adam and by 20 for fine-tuning."""
    learning_rate = choose_muon_learning_rate(config.model.widths, config.train.steps)
    learning_rate /= 4 if config.train.optimizer == "adam" else 1
    return learning_rate / 20 if config.train.init_from else learning_rate


def _derive_intervals(train: TrainConfig) -> dict[str, Any]:
    """Returns the callback intervals. Previews are sparse, since one costs at least five steps."""
    steps = train.steps
    return {
        "train.log_every": 100 if steps > 10_000 else min(math.ceil(steps / 10), 20),
        "train.sample_every": min(max(steps // 20, 500), math.ceil(steps / 2)),
        "train.milestone_every": math.ceil(steps / (4 if steps >= 2000 else 2)),
    }
