"""Rejects explicit settings that would have no effect."""

from collections.abc import Iterable

from ddpm_jax.config.schema import Config, flatten_config
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.splits import ALL_SPLITS
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import require
from ddpm_jax.nn.registry import NETWORKS

Rule = tuple[str, object, str]
"""A setting's dotted name, whether it is used, and the reason to report if it is not."""


def reject_unused_model_settings(config: Config, model: Model) -> None:
    loss, architecture = config.loss, config.model.architecture
    has_betas = config.diffusion.betas is not None and not config.train.init_from
    _reject_unused_settings(
        config,
        [
            ("loss.low_noise_share", model.prediction == "v", "it requires v-prediction"),
            (
                "loss.low_noise_share",
                loss.objective == "simple",
                "it requires the simple objective",
            ),
            (
                "loss.low_noise_share",
                loss.timesteps in ("uniform", "stratified"),
                f"loss.timesteps is {loss.timesteps}",
            ),
            ("loss.label_dropout", model.classes or model.condition, "the model is unconditional"),
            ("train.augment_start", config.model.augment, "model.augment is 0"),
            *(
                (f"model.{name}", False, f"model.architecture is {architecture}")
                for name in NETWORKS[architecture].rejected_settings
            ),
            ("diffusion.schedule", not has_betas, "diffusion.betas overrides it"),
        ],
    )
    if has_betas and config.diffusion.timesteps != model.schedule.T:
        _reject_unused_settings(
            config, [("diffusion.timesteps", False, "diffusion.betas overrides it")]
        )


def reject_unused_data_settings(config: Config, dataset: Dataset) -> None:
    data, rank = config.data, len(dataset.shape)
    is_tfds = any((name or "").startswith("tfds:") for name in data.sources)
    _reject_unused_settings(
        config,
        [
            ("data.split", dataset.split or data.split == ALL_SPLITS, "the source has no splits"),
            ("data.tfds_dir", is_tfds, "the source is not tfds:NAME"),
            ("data.bits", dataset.units and dataset.units.pixels, "the values are not pixels"),
            ("data.label_column", dataset.classes or not data.label_column, "no such column"),
            (
                "model.head_width",
                config.model.attention_widths and rank > 1,
                "there is no attention",
            ),
        ],
    )


def _reject_unused_settings(config: Config, rules: Iterable[Rule]) -> None:
    """Default values are accepted, so that a config file may list every setting."""
    values, defaults = flatten_config(config), flatten_config(Config())
    for name, is_used, reason in rules:
        require(
            is_used or name not in config.given or values[name] == defaults[name],
            f"{name} has no effect: {reason}. Remove it (it is set to {values[name]!r}).",
        )
