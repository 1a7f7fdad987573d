"""Selects the preset for a data source, and adapts a preset to other data or another model."""

from ddpm_jax.config.loading import override_config
from ddpm_jax.config.policy import POLICIES
from ddpm_jax.config.schema import Config, flatten_config
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.source_uri import get_source_kind
from ddpm_jax.errors import require


def select_preset(data: DataConfig) -> str:
    """Returns `photos`, which resizes, for image files, and `small_images` for other user data."""
    kind = get_source_kind(data.source or "digits")
    if kind != "files":
        return "digits" if kind == "digits" else "small_images"
    from ddpm_jax.data.sources import contains_images  # --help must not import JAX.

    return "photos" if contains_images(data) else "small_images"


def clear_preset_shape(config: Config, data: DataConfig | None, has_new_parent: bool) -> Config:
    """Unsets the image size and channel count where they describe the preset's dataset only.

    `data` is the source that replaces the config's, if any. Image files are still resized.
    `has_new_parent` says that another `train.init_from` model supplies the image size.
    """
    if data and config.data.source and select_preset(data) != "photos":
        config = override_config(config, {"data.image_size": None, "data.channels": None})
    return override_config(config, {"data.image_size": None}) if has_new_parent else config


def reject_inherited_overrides(base: Config, config: Config) -> None:
    """Raises if a fine-tuning `config` changes a setting of `base` that the parent determines."""
    if config.train.init_from:
        base_values = flatten_config(base)
        for name, value in flatten_config(config).items():
            require(
                not POLICIES[name].inherited or value == base_values[name],
                f"{name} cannot be set to {value}: a fine-tuned model inherits it from "
                f"{config.train.init_from}. Remove the setting.",
            )
