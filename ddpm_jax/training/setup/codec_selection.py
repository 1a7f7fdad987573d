"""Chooses the autoencoder of a new, fine-tuned or resumed run, and checks its data."""

from dataclasses import replace

from ddpm_jax.config.loading import override_config
from ddpm_jax.config.schema import Config
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.diffusion.class_codec import ClassCodec
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import require
from ddpm_jax.interop.diffusers.autoencoder_files import (
    load_autoencoder,
    require_same_autoencoder,
    restore_autoencoder,
)
from ddpm_jax.storage.run_directory import RunDirectory


def select_new_codec(config: Config, parent: Model | None) -> Codec | None:
    """Returns the codec of `parent`, with its normalization, or else `model.autoencoder`."""
    source = config.model.autoencoder
    if parent is None:
        return load_autoencoder(source, config.model.dtype) if source else None
    if source and isinstance(parent.codec, LatentCodec):
        if source != parent.codec.spec.source:
            require_same_autoencoder(parent.codec.spec, load_autoencoder(source).spec)
    else:
        require(
            not source,
            f"model.autoencoder is {source}, but the train.init_from model, "
            f"{config.train.init_from}, diffuses pixels. Remove one of them.",
        )
    return parent.codec


def select_class_codec(dataset: Dataset, parent: Model | None) -> ClassCodec | None:
    """Returns the codec of a new model of class maps. One channel suffices for two classes."""
    class_count = len(dataset.units.class_ids) if dataset.units else 0
    return ClassCodec(class_count) if class_count > 2 and parent is None else None


def select_resumed_codec(config: Config, run: RunDirectory) -> Codec | None:
    """Returns the run's codec. `model.autoencoder` may name a new location of its autoencoder."""
    stored = run.read_spec()
    spec = stored.autoencoder
    source = config.model.autoencoder if "model.autoencoder" in config.given else None
    require(
        spec or not source,
        f"model.autoencoder is {source}, but {run.path} was trained on pixels.\n"
        "Use another --workdir, or --overwrite to restart.",
    )
    if spec is None:
        return stored.class_codec
    return restore_autoencoder(spec, config.model.dtype, run.path, source)


def record_codec(config: Config, codec: Codec | None) -> Config:
    """Returns `config` with the autoencoder's resolved source."""
    source = codec.spec.source if isinstance(codec, LatentCodec) else None
    return override_config(config, {"model.autoencoder": source})


def check_codec_settings(config: Config, codec: Codec | None) -> None:
    """Runs the checks that need no data."""
    require(
        codec is None or isinstance(codec, ClassCodec) or config.data.crop != "random",
        "data.crop is 'random', but a latent diffusion model encodes each image once.\n"
        "Remove --data.crop, or cut the images into patches before training.",
    )
    if isinstance(codec, LatentCodec) and config.data.size:
        channels = config.data.channels or codec.spec.config.image_channels
        codec.get_encoded_shape((*config.data.size, channels))


def attach_codec(model: Model, codec: Codec, dataset: Dataset) -> Model:
    """Returns a new `model` of the encoded shape, with `codec`."""
    units, condition = model.units, model.condition
    if isinstance(codec, ClassCodec):
        require(
            len(model.data_units.class_ids) == codec.class_count,
            f"The model generates maps of {codec.class_count} classes, but the data is read as: "
            f"{dataset.reading or 'other values'}.\nStart a new run, without train.init_from.",
        )
        return model.replace(codec=codec)
    require(
        units and units.pixels and not (units.class_ids or units.has_missing_values),
        f"model.autoencoder needs pixels with no class IDs or missing values, but the data is "
        f"read as: {dataset.reading or 'other values'}.\nRemove it, or set --data.range.",
    )
    if condition and is_image_shape(condition.shape):
        # Resizing a condition to the latent's size would discard most of it.
        height, width, _ = condition.shape
        sizes = range(1, max(height // model.shape[0], 1) + 1)
        patch_size = max(size for size in sizes if height % size == width % size == 0)
        condition = replace(condition, patch_size=patch_size)
    return model.replace(codec=codec, clip=None, condition=condition)
