import numpy as np
import pytest
from helpers import make_normal_array, make_uint8_images, write_images

import ddpm_jax as ddpm
from ddpm_jax.data import encoded_files, patches
from ddpm_jax.data.batching import read_training_batch
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.resizing import downscale_bicubic
from ddpm_jax.data.validation_split import split_train_validation

SIZES = [(40, 57), (33, 16), (64, 48)]


def make_coordinate_images(sizes=SIZES):
    """Returns RGB images whose channels are the row, the column and the image's index."""
    return [
        np.dstack([*np.indices(size), np.full(size, index)]).astype(np.uint8)
        for index, size in enumerate(sizes)
    ]


def load_patches(source, size=16, **settings):
    return ddpm.load_dataset(source, crop="random", image_size=size, **settings)


def split_patches(dataset):
    return split_train_validation(dataset, DataConfig(validation="auto"))


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", make_coordinate_images())
    return tmp_path / "photos"


def test_patches_are_unresized_windows_of_files(photos):
    dataset, images = load_patches(photos), make_coordinate_images()
    assert (len(dataset), dataset.shape) == (2 * 3 + 2 * 1 + 4 * 3, (16, 16, 3))
    for patch in [*dataset[:], *read_training_batch(dataset, 64, 0, 0).images]:
        y, x, index = patch[0, 0]
        np.testing.assert_array_equal(patch, images[index][y : y + 16, x : x + 16])


def test_offsets_are_uniform():
    signal = np.arange(30, dtype=np.float32)[None]
    dataset = load_patches(signal, 8, layout="NL")
    first = dataset.units.to_data(read_training_batch(dataset, 4600, 0, 0).images)[:, 0, 0]
    np.testing.assert_allclose(np.bincount(first.round().astype(int)), [200] * 23, rtol=0.25)


def test_crop_depends_only_on_seed_step_and_index(photos):
    batch = read_training_batch(load_patches(photos), 20, 3, 7).images
    local = read_training_batch(load_patches(photos), 20, 3, 7, np.arange(10, 20)).images
    np.testing.assert_array_equal(local, batch[10:])
    next_epoch = read_training_batch(load_patches(photos), 20, 3, 8).images
    assert len(np.unique(np.concatenate([batch, next_epoch]), axis=0)) > 30


@pytest.mark.parametrize("factor", [1, 4])
def test_condition_files_stay_aligned(factor, photos, tmp_path):
    images = [image[::factor, ::factor, ::-1] for image in make_coordinate_images()]
    write_images(tmp_path / "inputs", images)
    batch = read_training_batch(load_patches(photos, condition=tmp_path / "inputs"), 32, 0, 0)
    np.testing.assert_array_equal(
        ddpm.to_uint8(batch.conditioning["condition"]), batch.images[:, ::factor, ::factor, ::-1]
    )


def test_downscaled_condition_is_window_of_downscaled_image(photos):
    batch = read_training_batch(load_patches(photos, condition="downscale:4"), 32, 0, 0)
    for patch, condition in zip(batch.images, batch.conditioning["condition"], strict=True):
        y, x, index = patch[0, 0]
        height, width = np.array(SIZES[index]) // 4
        image = make_coordinate_images()[index][: 4 * height, : 4 * width]
        expected = downscale_bicubic(image, (height, width, 3))[y // 4 :, x // 4 :][:4, :4]
        np.testing.assert_array_equal(ddpm.to_uint8(condition), expected)


def test_labels_and_vectors_follow_their_source(photos):
    dataset = load_patches(photos, labels=[0, 1, 2], condition=np.arange(3.0))
    batch = read_training_batch(dataset, 32, 0, 0)
    vectors = dataset.condition.units.to_data(batch.conditioning["condition"])
    np.testing.assert_array_equal(batch.conditioning["labels"], batch.images[:, 0, 0, 2])
    np.testing.assert_allclose(vectors[:, 0], batch.images[:, 0, 0, 2], atol=1e-6)


def test_volumes_of_different_sizes_are_scaled_by_all_values(tmp_path):
    volumes = [make_normal_array(9, 12, 10, 1), 5 * make_normal_array(8, 8, 17, 1)]
    for index, volume in enumerate(volumes):
        np.save(tmp_path / f"{index}.npy", volume)
    dataset = load_patches(tmp_path, 8)
    assert (len(dataset), dataset.shape) == (3, (8, 8, 8, 1))
    expected = np.concatenate([volume.ravel() for volume in volumes]).std()
    assert dataset.units.scale[0] == pytest.approx(expected)


def test_files_are_not_decoded_again(photos, monkeypatch):
    dataset = load_patches(photos)
    monkeypatch.setattr(encoded_files.PageReader, "fetch", None)
    assert read_training_batch(dataset, 8, 0, 0).images.shape == (8, 16, 16, 3)


@pytest.mark.parametrize("sizes", [[(130, 150), (100, 200)], [(40, 50)] * 20])
def test_training_never_sees_validation_pixels(sizes, tmp_path):
    write_images(tmp_path, make_coordinate_images(sizes))
    dataset = load_patches(tmp_path)
    training, validation = split_patches(dataset)
    is_held_out = np.zeros((256, 256, 20), bool)
    is_held_out[*validation[:].T] = True
    assert len(validation) >= 6 and len(training) > 0.8 * len(dataset)
    assert not is_held_out[*read_training_batch(training, 4000, 0, 0).images.T].any()


def test_patch_count_is_bounded(monkeypatch):
    monkeypatch.setattr(patches, "MAX_PATCH_COUNT", 16)
    assert len(load_patches(make_uint8_images(1, 64, 64, 3), 4)) == 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 32}, r"0001\.png is 33×16, smaller than the patch size 32×32"),
        ({"size": None}, "--data.image-size"),
        ({"size": 10, "condition": "downscale:4"}, "multiples of 4"),
    ],
)
def test_invalid_patch_size_is_rejected(settings, message, photos):
    with pytest.raises(ddpm.UserError, match=message):
        load_patches(photos, **settings)


def test_condition_with_fractional_resolution_is_rejected():
    with pytest.raises(ddpm.UserError, match="integer factor"):
        load_patches(make_normal_array(2, 48, 48), condition=make_normal_array(2, 32, 32))
