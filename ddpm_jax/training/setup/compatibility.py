"""Builds or adapts a model to match a dataset's shape, classes and normalization."""

from dataclasses import replace

from ddpm_jax.config.schema import Config
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.training.setup.builders import build_uninitialized_model
from ddpm_jax.training.setup.codec_selection import attach_codec

MAX_UNSCALED_MEAN, UNSCALED_STD_RANGE = 2, (0.15, 2.5)
"""A custom model gets non-pixel values unscaled if every channel is within these limits."""


def build_model_for_dataset(
    config: Config, dataset: Dataset, classes: tuple[str, ...], codec: Codec | None = None
) -> Model:
    """Returns the uninitialized model that `config` specifies for `dataset`."""
    require(
        classes or not config.model.conditional,
        f"model.conditional needs labels, and {config.data.source or 'the data'} has none.\n"
        "Put each image in a subdirectory named after its class, or set --data.label-column.",
    )
    units, condition = _get_normalization(dataset), _get_condition_spec(dataset)
    if condition:
        is_one_hot = bool(condition.units.class_ids) and not condition.is_downscaled
        condition = replace(condition, has_null_flag=True, is_one_hot=is_one_hot)
    shape = codec.get_encoded_shape(dataset.shape) if codec else dataset.shape
    try:
        model = build_uninitialized_model(
            config,
            shape,
            classes,
            clip=(-1.0, 1.0) if units.pixels else None,
            units=units,
            condition=condition,
        )
    except UserError as error:
        hint = f"\nThat is the size of the latents of {dataset.shape} images." if codec else ""
        raise UserError(f"{error}{hint}") from None
    return attach_codec(model, codec, dataset) if codec else model


def require_several_classes(model: Model) -> None:
    require(
        model.num_classes != 1,
        "model.conditional needs two or more classes, but the only one is "
        f"{format_list(model.classes)}.\n"
        "Put each image in a subdirectory named after its class, or set --data.label-column.",
    )


def adapt_model_to_dataset(model: Model, dataset: Dataset) -> Model:
    """Returns a custom `model` with the normalization and condition spec for `dataset`."""
    require(
        model.data_shape == dataset.shape,
        f"model.{'data_shape' if model.codec else 'shape'} is {model.data_shape}, but must equal "
        f"the data's example shape, {dataset.shape}.",
    )
    require(
        dataset.labels is not None or not model.classes,
        "The model has classes, but the data has no labels. Use load_dataset(array, labels=y).",
    )
    require(
        dataset.condition or not model.condition,
        "The model takes a condition, but the data has none. Use load_dataset(x, condition=c).",
    )
    units = _get_normalization(dataset)
    is_replaceable = units.is_affine and not units.pixels
    if is_replaceable and model.units and not model.units.pixels:
        units = model.units
    elif is_replaceable and _is_near_unit_scale(units):
        units = Normalization()
    elif not units.pixels:
        model = model.replace(clip=None)  # The range does not apply to standardized values.
    condition = _get_condition_spec(dataset)
    condition = model.condition or (condition and condition.with_out_of_range_null())
    return model.replace(units=units, condition=condition)


def _is_near_unit_scale(units: Normalization) -> bool:
    low, high = UNSCALED_STD_RANGE
    is_centered = max(map(abs, units.offset)) <= MAX_UNSCALED_MEAN
    return is_centered and low <= min(units.scale) and max(units.scale) <= high


def _get_normalization(dataset: Dataset) -> Normalization:
    return (dataset.spec and dataset.spec.units) or dataset.get_units()


def _get_condition_spec(dataset: Dataset) -> ConditionSpec | None:
    condition = dataset.condition
    if condition is None:
        return None
    units, vector = _get_normalization(condition), _get_condition_spec(condition)
    return ConditionSpec(condition.shape, units, condition.is_downscaled, vector=vector)
