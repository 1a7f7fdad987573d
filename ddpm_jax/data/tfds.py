"""TensorFlow Datasets, read as `array_record` files without TensorFlow."""

import importlib.util
import io
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock

from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.decode_cache import decode_with_cache
from ddpm_jax.data.image_io import read_image
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import ALL_SPLITS, choose_split
from ddpm_jax.diffusion.normalization import BYTES
from ddpm_jax.errors import UserError, require, require_choice
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_fingerprint, get_file_signature
from ddpm_jax.runtime.paths import is_remote, to_absolute_path

FILE_FORMAT = "array_record"


def open_tfds(name: str, config: DataConfig, spec: DataSpec) -> Dataset:
    """Opens a prepared directory, or a data set by name, which is downloaded on first use."""
    require(
        spec.is_complete
        or not (spec.layout or spec.folded_shape or spec.range or spec.label_column),
        "data.layout, shape, range and label_column have no effect on TFDS. Omit them.",
    )
    require(not is_remote(name), f"A TFDS source must be a local or mounted directory, got {name}.")
    if (to_absolute_path(name) / "dataset_info.json").is_file():
        return _open_prepared_directory(to_absolute_path(name), config.split, spec)
    root = config.tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    require(not is_remote(root), f"data.tfds_dir must be a local or mounted directory, got {root}.")
    root = os.path.expanduser(root)
    try:
        builder = tfds.builder(name, data_dir=root)
    except tfds.core.registered.DatasetNotFoundError:
        require_choice("TFDS data set", name, tfds.list_builders(with_community_datasets=False))
        raise
    except (ValueError, AssertionError) as error:
        raise UserError(f"tfds:{name}: {str(error).splitlines()[0]}") from None
    _require_images(builder)
    if not builder.is_prepared():
        _prepare_dataset_in_subprocess(name, root)
    return _open_prepared_directory(Path(builder.data_dir), config.split, spec)


def _open_prepared_directory(directory: Path, requested: str, spec: DataSpec) -> Dataset:
    builder = tfds.builder_from_directory(directory)
    info = builder.info
    _require_images(builder)
    require(
        info.file_format == tfds.core.FileFormat.ARRAY_RECORD,
        f"{directory} is not in {FILE_FORMAT} format. Prepare it again in another --data.tfds-dir.",
    )
    splits = tuple(map(str, info.splits))
    requested = "+".join(splits) if requested == ALL_SPLITS else requested
    is_slice = any(mark in requested for mark in "[+")
    split = choose_split(requested.partition("[")[0].partition("+")[0], splits)
    split = requested if is_slice else split
    source = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    height, width, channels = info.features["image"].shape
    require(
        spec.image_size or height,
        f"The images of {info.name} differ in size. Set --data.image-size.",
    )
    shape = (*(spec.image_size or (height, width)), spec.channels or (1 if channels == 1 else 3))

    def decode_image(encoded: bytes) -> np.ndarray:
        return read_image(io.BytesIO(encoded), (shape[0], shape[1]), shape[2])

    identity = compute_fingerprint(
        [info.full_name, split, len(source), int(info.dataset_size), shape]
    )
    info_signature = get_file_signature(directory / "dataset_info.json")
    key = (
        compute_fingerprint([directory.resolve(), split, shape]),
        compute_fingerprint([identity, info_signature]),
    )
    read = decode_with_cache(
        decode_image, len(source), shape, np.uint8, key, lambda row: source[row]["image"]
    )
    dataset = Dataset(
        len(source), shape, read, identity, units=BYTES, is_8_bit=True, split=split, splits=splits
    )
    dataset = replace(dataset, spec=spec, reading="8-bit pixels")
    label = dict(info.features.items()).get("label")
    if not isinstance(label, tfds.features.ClassLabel):
        return dataset

    def read_labels() -> bytes:
        return np.array([example["label"] for example in source], np.int32).tobytes()

    labels = np.frombuffer(cache.get_or_compute("data", *key, ".labels", read_labels), np.int32)
    return replace(dataset, labels=labels, classes=tuple(label.names))


def _require_images(builder: Any) -> None:
    features = builder.info.features
    require(
        "image" in features, f"{builder.name} has no 'image' feature, only {list(features.keys())}."
    )


def _prepare_dataset_in_subprocess(name: str, root: str) -> None:
    """Uses a subprocess, so that TensorFlow holds no accelerator or memory during training."""
    require(
        importlib.util.find_spec("tensorflow"),
        f'Preparing tfds:{name} for the first time needs TensorFlow: pip install ".[tfds]"',
    )
    os.makedirs(root, exist_ok=True)
    cpu_only_env = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "2"}
    with FileLock(os.path.join(root, ".ddpm_jax.lock")):
        script = Path(__file__).with_name("prepare_tfds.py")
        process = subprocess.run(
            [sys.executable, "-P", script, name, root], env=os.environ | cpu_only_env
        )
    require(process.returncode == 0, f"TFDS failed to prepare {name}. See its error above.")
