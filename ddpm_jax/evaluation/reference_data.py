"""The real data that samples are compared with."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.model_inputs import adapt_dataset_to_model, get_data_spec, open_data_argument
from ddpm_jax.data.paired import downscale_dataset
from ddpm_jax.data.sources import (
    load_dataset,
    log_unread_inputs,
    open_dataset,
    open_held_out_split,
    sample_random_subset,
)
from ddpm_jax.data.validation_split import split_train_validation
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.normalization import BYTES
from ddpm_jax.diffusion.pixels import is_image_shape, to_uint8
from ddpm_jax.errors import require
from ddpm_jax.storage.dataset_lookup import is_training_data, open_model_data
from ddpm_jax.storage.model_io import open_model_directory


@dataclass(frozen=True)
class ReferenceData:
    config: DataConfig
    """Names the source, and says which part of it is held out."""
    dataset: Dataset
    """The source's training split, including any examples held out for validation."""
    is_training_data: bool = False
    """Whether the model is known to have been trained on `dataset`."""

    def split_held_out(self) -> tuple[Dataset, Dataset | None]:
        """Returns the training examples, and the test or validation examples if there are any."""
        test = open_held_out_split(self.dataset, self.config)
        if test is None:
            return split_train_validation(self.dataset, self.config)
        return self.dataset, test

    def sample_test_set(self, model: Model, max_count: int | None, seed: int) -> Dataset:
        """Returns a random subset of the held-out examples, or of `dataset` if there are none."""
        _, test = self.split_held_out()
        test = adapt_reference_dataset(model, test) if test else self.dataset
        return sample_random_subset(test, max_count, seed)

    def describe_test_set(self, test: Dataset, suffix: str = "") -> str:
        """Returns the source of the result of `sample_test_set`, and whether it was held out."""
        split = f"{test.split} split" if test.split != self.dataset.split else "not trained on"
        if not self.split_held_out()[1]:
            split = "as trained on: it has no test split" if self.is_training_data else "all of it"
        return f"{self.config.source or 'the data'} ({split}{suffix})"


def adapt_reference_dataset(model: Model, dataset: Dataset) -> Dataset:
    """Returns `dataset` with the model's normalization and labels, after checking its shapes."""
    require(
        dataset.shape == model.data_shape,
        f"The data has shape {dataset.shape}, but the model generates {model.data_shape}.",
    )
    require(
        bool(dataset.condition) == bool(model.condition),
        "This model needs paired data. Pass --data.condition, or in Python "
        "data=ddpm.load_dataset(source, condition=...)."
        if model.condition
        else "This model takes no condition, but the data has one. Remove the condition.",
    )
    if model.condition and dataset.condition:
        require(
            bool(model.condition.vector) == bool(dataset.condition.condition),
            "This model also needs a vector for each example. Pass --data.vector."
            if model.condition.vector
            else "This model takes no vector, but the data has one. Remove --data.vector.",
        )
    return adapt_dataset_to_model(model, dataset, True)


def find_reference_data(model_path: str, model: Model, requested: DataConfig) -> ReferenceData:
    """Opens the source that `requested` names, or else the training data of `model_path`."""
    run = open_model_directory(model_path)
    config, dataset = open_model_data(model, run, requested)
    log_unread_inputs(dataset)
    was_trained_on = not requested.source or is_training_data(dataset, run.read_record() or {})
    return ReferenceData(config, adapt_reference_dataset(model, dataset), was_trained_on)


def open_reference_data(model: Model, data: Any) -> ReferenceData:
    """Opens an array, a `Dataset` or a source name with the model's normalization."""
    config = DataConfig(os.fspath(data) if isinstance(data, str | os.PathLike) else None)
    dataset = open_data_argument(data, model, get_data_spec(model, None))
    log_unread_inputs(dataset)
    if model.pixel_range and dataset.units is None:  # A custom `Dataset` may yield [-1, 1].
        read = dataset.read
        dataset = replace(dataset, read=lambda i: to_uint8(read(i)), units=BYTES, is_8_bit=True)
    if model.condition and model.condition.is_downscaled and not dataset.condition:
        factor = model.data_shape[0] // model.condition.shape[0]
        config = replace(config, condition=f"downscale:{factor}")
        origin = config.source or dataset.fingerprint, dataset.split
        dataset = replace(dataset, condition=downscale_dataset(dataset, factor, origin))
    return ReferenceData(config, adapt_reference_dataset(model, dataset))


def open_saved_samples(source: str, config: DataConfig) -> tuple[Dataset, ReferenceData]:
    """Returns the samples saved in `source` and the data of `config`, with one normalization."""
    is_sequence = config.layout and "L" in config.layout
    samples = load_dataset(source, layout="NLC" if is_sequence else None)  # Saved channels last.
    shape = samples.shape
    image_size, channels = (
        ((shape[0], shape[1]), shape[2]) if is_image_shape(shape) else (None, None)
    )
    sample_layout = samples.spec.layout if samples.spec else None
    config = replace(config, layout=config.layout or (None if image_size else sample_layout))
    real = open_dataset(replace(config, image_size=image_size, channels=channels))
    require(real.shape == shape, f"The samples have shape {shape}, but the data has {real.shape}.")
    # Images of a class map store its IDs at full contrast, as `iterate_metric_inputs` yields them.
    if real.spec and not (real.get_units().class_ids and samples.get_units() == BYTES):
        spec = replace(real.spec, layout=sample_layout, folded_shape=None)
        samples = open_dataset(DataConfig(source), spec)
    return samples, ReferenceData(config, real)
