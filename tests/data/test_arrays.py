import itertools
import os

import numpy as np
import pytest
from helpers import make_uint8_images
from hypothesis import given
from hypothesis import strategies as st

import ddpm_jax as ddpm
from ddpm_jax.data.batching import get_batch_indices, iterate_device_batches
from ddpm_jax.runtime import devices

SCALES = {
    "uint8": lambda x: x,
    "int64": lambda x: x.astype(np.int64),
    "0 to 1": lambda x: x / 255,
    "-1 to 1": lambda x: np.float32(x / 127.5 - 1),
    "0 to 255": lambda x: np.float32(x),
}
LAYOUTS = {
    "NHW": lambda x: x[..., 0],
    "NHWC": lambda x: x,
    "NCHW": lambda x: x.transpose(0, 3, 1, 2),
}


@pytest.mark.parametrize(("scale", "layout"), list(itertools.product(SCALES, LAYOUTS)))
def test_images_are_independent_of_layout_and_range(scale, layout, tmp_path):
    images = make_uint8_images(5, 8, 12, 1 if layout == "NHW" else 3)
    np.save(tmp_path / "x.npy", SCALES[scale](LAYOUTS[layout](images)))
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path / "x.npy")[:], images)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 3, 8, 3), np.uint8), "ambiguous"),
        (np.zeros((5, 256, 2)), "--data.layout: NLC"),
        (np.full((5, 8, 8), np.nan), "NaN"),
        (np.zeros((5, 64), np.uint8), "--data.shape 1 8 8"),
        (np.zeros((0, 8, 8), np.uint8), r"\(0, 8, 8\)"),
        (np.array([{}]), "objects"),
    ],
)
def test_invalid_or_ambiguous_array_is_rejected(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load_dataset(tmp_path / "x.npy")


def test_npz_labels_are_mapped_to_sorted_classes(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=make_uint8_images(3, 8, 8, 1), y_train=[7, 3, 7])
    dataset = ddpm.load_dataset(tmp_path / "x.npz")
    assert (dataset.classes, dataset.labels.tolist()) == (("3", "7"), [1, 0, 1])


def test_split_selects_npz_array(tmp_path):
    train, test = make_uint8_images(3, 8, 8, 1), make_uint8_images(2, 8, 8, 1, seed=1)
    np.savez(tmp_path / "x.npz", x_train=train, y_train=[7, 3, 7], x_test=test, y_test=[3, 7])
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path / "x.npz")[:], train)
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path / "x.npz", split="test")[:], test)


def test_float_labels_index_npz_class_names(tmp_path):
    np.savez(tmp_path / "x.npz", make_uint8_images(2, 8, 8), [1.0, 0.0], classes=["cat", "dog"])
    dataset = ddpm.load_dataset(tmp_path / "x.npz")
    assert (dataset.classes, dataset.labels.tolist()) == (("cat", "dog"), [1, 0])


@pytest.mark.parametrize("label", [-1, 2])
def test_label_outside_npz_class_names_is_rejected(label, tmp_path):
    np.savez(tmp_path / "x.npz", make_uint8_images(2, 8, 8), [0, label], classes=["cat", "dog"])
    with pytest.raises(ddpm.UserError, match="from 0 to 1"):
        ddpm.load_dataset(tmp_path / "x.npz")


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 2**32 - 1))
def test_each_epoch_is_permutation_of_dataset(size, batch_size, seed):
    rows = np.concatenate(
        [get_batch_indices(size, batch_size, seed, step) for step in range(2 * size)]
    )
    epochs = rows.reshape(-1, size)
    assert np.all(np.sort(epochs) == np.arange(size))
    assert size < 12 or np.any(epochs[0] != epochs[1])


def test_sharded_batch_matches_indices_of_first_step():
    dataset = ddpm.load_dataset("digits")
    batch = next(
        iterate_device_batches(
            dataset, 8, 1, 500, devices.get_batch_sharding(devices.create_mesh())
        )
    )
    rows = get_batch_indices(1797, 8, 1, 500)
    assert [len(shard.data) for shard in batch.images.addressable_shards] == [2] * 4
    np.testing.assert_array_equal(batch.images, dataset[rows])
    np.testing.assert_array_equal(batch.conditioning["labels"], dataset.labels[rows])


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_only_modified_array_file_is_rejected_on_read(name, tmp_path):
    path, save = tmp_path / name, np.save if name == "x.npy" else np.savez
    save(path, make_uint8_images(5, 8, 8))
    dataset = ddpm.load_dataset(path)
    os.link(path, tmp_path / "backup")
    np.testing.assert_array_equal(dataset[:], make_uint8_images(5, 8, 8, 1))
    save(path, make_uint8_images(5, 8, 8, seed=1))
    with pytest.raises(ddpm.UserError, match="has changed"):
        dataset[:]
