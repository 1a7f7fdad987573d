"""Normalization is inferred once, from the training split, and stored in a `DataSpec`."""

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import make_normal_array, make_uint8_images, write_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.sources import open_array, open_dataset
from ddpm_jax.data.validation_split import split_train_validation
from ddpm_jax.diffusion.pixels import as_float

SHAPE = (64, 16, 16)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_network_input(dataset):
    return as_float(dataset.examples(slice(None)))


def make_class_maps(ids, dtype=np.uint8):
    indices = np.random.default_rng(0).integers(0, len(ids), (6, 5, 5))
    return np.array(ids, dtype)[indices].repeat(7, 1).repeat(7, 2)


def sample_rainfall(random):
    return np.minimum((random.random(SHAPE) < 0.3) * random.lognormal(-1, 1.4, SHAPE), 200)


@pytest.mark.parametrize(
    "sample_values",
    [
        sample_rainfall,
        lambda random: sample_rainfall(random) / 200,
        lambda random: random.poisson(3, SHAPE),
        lambda random: random.poisson(60, SHAPE),
        lambda random: random.poisson(20, (*SHAPE, 3)).astype(np.uint8),
        lambda random: random.poisson(0.1, SHAPE).astype(np.uint8),
        lambda random: random.poisson(3, SHAPE).astype(np.uint16),
    ],
)
def test_measurements_within_pixel_range_are_standardized(sample_values):
    x = get_network_input(ddpm.load_dataset(sample_values(np.random.default_rng(0))))
    np.testing.assert_allclose([x.mean(), x.std()], [0, 1], atol=1e-4)


def test_dark_16_bit_greyscale_files_are_standardized():
    images = np.uint16(make_uint8_images(3, 8, 8)) // 4 + 100
    images[0, 0, 0] = 600  # With a hot pixel, the others would span 6% of the range.
    write_images("images", np.tile(images, (1, 4, 4)))
    assert get_network_input(ddpm.load_dataset("images")).std() == pytest.approx(1, abs=1e-3)


def test_digits_are_read_as_pixels_in_every_encoding():
    images = ddpm.load_dataset("digits")[:200]
    for stored in (images, np.int64(images), images / 255, images / 127.5 - 1):
        np.testing.assert_array_equal(ddpm.load_dataset(stored)[:], images)


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize("ids", [(0, 1), (0, 2), (1, 2, 3), (0, 7, 26, 255), (10, 20, 40, 80, 95)])
def test_resized_class_map_keeps_its_ids_at_full_contrast(ids, as_files):
    source = make_class_maps(ids)
    if as_files:
        write_images("masks", source)
    dataset = ddpm.load_dataset("masks" if as_files else source, image_size=16)
    assert tuple(np.unique(dataset.values(slice(None)))) == ids
    levels = np.unique(get_network_input(dataset))
    np.testing.assert_allclose(levels, np.linspace(-1, 1, len(ids)), atol=1e-6)


def test_class_map_is_recognised_when_most_masks_are_empty():
    masks = np.zeros((1000, 35, 35), np.uint8)
    masks[5:11] = make_class_maps((0, 2))
    assert ddpm.load_dataset(masks).units.class_ids == (0, 2)


def test_class_map_spec_rejects_photo():
    with pytest.raises(ddpm.UserError, match="takes the class IDs 0, 1, but"):
        open_array(make_uint8_images(1, 35, 35), ddpm.load_dataset(make_class_maps((0, 1))).spec)


@pytest.mark.parametrize(("training_id", "other_id"), [(1, 255), (255, 1)])
def test_binary_mask_input_is_independent_of_foreground_id(training_id, other_id):
    write_images("training", make_class_maps((0, training_id)))
    write_images("other", make_class_maps((0, other_id)))
    training = ddpm.load_dataset("training")
    other = open_dataset(DataConfig("other"), training.spec)
    np.testing.assert_array_equal(get_network_input(other), get_network_input(training))


def test_class_map_samples_are_rounded_to_valid_ids():
    units = ddpm.load_dataset(make_class_maps((0, 7, 500), np.int32)).units
    x = np.float32([[-1.2], [-0.6], [0.3], [0.7]])
    for values in (units.to_data(x), jax.jit(units.to_data)(x)):
        assert values.ravel().tolist() == [0, 0, 7, 500]


@pytest.mark.parametrize("levels", [(0, 255), (0, 100), (0, 128, 255)])
def test_flat_drawing_is_read_as_pixels(levels):
    write_images("drawings", make_class_maps(levels))
    assert ddpm.load_dataset("drawings").reading == "8-bit pixels"


@pytest.mark.parametrize(("shape", "size"), [((50, 2), None), ((5, 8, 8, 1), 4)])
def test_large_offset_keeps_its_precision(shape, size):
    dataset = ddpm.load_dataset(1.7e9 + np.float64(make_normal_array(*shape)), image_size=size)
    x = get_network_input(dataset)
    assert x.std() > 0.3
    restored = dataset.units.to_data(jax.numpy.asarray(x))
    np.testing.assert_allclose(restored, dataset.values(slice(None)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("constant", [0.0, 0.1])
def test_constant_training_column_stays_constant(constant):
    training = ddpm.load_dataset(np.c_[make_normal_array(9), np.full(9, constant)])
    other = open_array(make_normal_array(5, 2), training.spec)
    assert not get_network_input(other)[:, 1].any()
    np.testing.assert_array_equal(
        training.units.to_data(make_normal_array(5, 2))[:, 1], np.float32(constant)
    )


@pytest.mark.parametrize("factor", [0.05, 1.2])
def test_validation_split_uses_training_normalization(factor):
    train = np.uint16(make_uint8_images(4, 8, 8, 1)) * 16
    np.savez("a.npz", x_train=train, x_val=np.uint16(train * factor))
    config = DataConfig("a.npz", validation="auto")
    validation = split_train_validation(open_dataset(config), config)[1]
    expected = np.uint16(train * factor) / 4095 * 2 - 1
    np.testing.assert_allclose(get_network_input(validation), expected, atol=1e-6)


@pytest.mark.parametrize("training_scale", ["uint8", "uint16", "float", "float255"])
@pytest.mark.parametrize("other_scale", ["uint8", "uint16", "float", "signed"])
def test_network_input_is_independent_of_pixel_encoding(training_scale, other_scale):
    images = make_uint8_images(3, 8, 8, 3)
    stored = {"uint8": images, "uint16": np.uint16(images) * 257, "float": images / 255}
    stored |= {"float255": np.float64(images), "signed": images / 127.5 - 1}
    other = open_array(stored[other_scale], ddpm.load_dataset(stored[training_scale]).spec)
    np.testing.assert_allclose(get_network_input(other), ddpm.to_float(images), atol=1e-6)


def test_other_source_in_other_units_is_rejected():
    celsius = 15 + 5 * make_normal_array(20, 2)
    with pytest.raises(ddpm.UserError, match="far outside"):
        open_array(celsius + 273, ddpm.load_dataset(celsius).spec)


def test_other_source_may_have_its_channels_last():
    signals = make_normal_array(5, 2, 16)
    other = open_array(signals.mT, ddpm.load_dataset(signals, layout="NCL").spec)
    np.testing.assert_array_equal(other[:], signals.mT)


def test_columns_of_another_table_are_matched_by_name():
    pq.write_table(pa.table({"a": [1.0, 2.0], "b": [3.0, 5.0], "kind": [0, 1]}), "train.parquet")
    pq.write_table(pa.table({"kind": [1], "b": [4.0], "id": [9], "a": [1.5]}), "other.parquet")
    spec = ddpm.load_dataset("train.parquet", label_column="kind").spec
    other = open_dataset(DataConfig("other.parquet"), spec)
    assert (other[:].tolist(), other.classes) == ([[1.5, 4]], ("1",))


@pytest.mark.parametrize(
    "paired_array", [{"condition": make_uint8_images(11, 4, 4)}, {"labels": range(11)}]
)
def test_unpadded_file_numbers_are_not_matched_with_rows(paired_array, tmp_path):
    for index in range(11):
        Image.new("L", (4, 4)).save(f"frame{index}.png")
    with pytest.raises(ddpm.UserError, match=r"order is ambiguous.*frame10\.png"):
        ddpm.load_dataset(tmp_path, **paired_array)


def test_pair_with_different_aspect_ratios_is_rejected():
    write_images("images", [make_uint8_images(32, 48), make_uint8_images(32, 48)])
    write_images("masks", [make_uint8_images(16, 24), make_uint8_images(24, 16)])
    with pytest.raises(ddpm.UserError, match=r"0001\.png is 32×48 and its condition 24×16"):
        ddpm.load_dataset("images", condition="masks", image_size=8)


def test_pair_whose_sizes_differ_by_rounding_is_accepted():
    dataset = ddpm.load_dataset(
        make_uint8_images(2, 67, 101), condition=make_uint8_images(2, 16, 25), image_size=8
    )
    assert dataset.condition.shape == (8, 8, 1)
