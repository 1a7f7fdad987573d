"""Loading preserves the precision and the units of the data."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import make_normal_array, make_uint8_images
from PIL import Image, ImageOps

import ddpm_jax as ddpm

FIELD = make_normal_array(40, 8, 8, 1)


@pytest.mark.parametrize(
    "values",
    [
        2e-4 * FIELD,
        285 + 9 * FIELD,
        50 + 5 * FIELD,
        np.int16(300 * FIELD),
        make_normal_array(40, 8, 8, 4) * np.float32([1e-3, 1, 10, 0.1])
        + np.float32([0, 5, 300, 0]),
        make_normal_array(40, 8, 8, 13),
        make_normal_array(40, 6),
    ],
)
def test_per_channel_standardization_round_trips(values):
    dataset = ddpm.load_dataset(values)
    x = dataset.examples(slice(None))
    np.testing.assert_array_equal(dataset[:], values)
    np.testing.assert_allclose(x.reshape(-1, x.shape[-1]).std(0), 1, rtol=1e-3)
    np.testing.assert_allclose(x.reshape(-1, x.shape[-1]).mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(
        dataset.units.to_data(x), values, rtol=1e-5, atol=1e-5 * np.abs(values).max()
    )


@pytest.mark.parametrize(
    ("min_value", "value_range"), [(0.2, (0, 1)), (-0.1, (-1, 1)), (-1, (-1, 1))]
)
def test_float_pixels_round_trip_at_full_precision(min_value, value_range):
    values = np.float32(np.random.default_rng(0).uniform(min_value, 1, (6, 8, 8, 3)))
    dataset = ddpm.load_dataset(values)
    assert dataset.units.range == value_range and dataset[:].dtype == np.uint8
    np.testing.assert_array_equal(dataset.values(slice(None)), values)
    np.testing.assert_allclose(
        dataset.units.to_data(dataset.examples(slice(None))), values, atol=1e-6
    )


@pytest.mark.parametrize("min_value", [0.2, -0.1, -1])
def test_explicit_range_with_8_bits_quantizes_pixels(min_value):
    values = np.float32(np.random.default_rng(0).uniform(min_value, 1, (6, 8, 8, 3)))
    dataset = ddpm.load_dataset(values, range=(-1, 1), bits=8)
    np.testing.assert_array_equal(dataset.examples(slice(None)), ddpm.to_uint8(values))


def test_values_outside_explicit_range_are_rejected():
    with pytest.raises(ddpm.UserError, match="values range from"):
        ddpm.load_dataset(make_uint8_images(6, 8, 8, 3) / 255, range=(0, 0.5))


@pytest.mark.parametrize("channels", [2, 4, 5, 13])
def test_channel_axis_is_inferred_for_any_channel_count(channels):
    images = make_uint8_images(3, 8, 8, channels)
    for stored in (images, images.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(ddpm.load_dataset(stored)[:], images)


def test_fourth_channel_is_composited_when_channels_is_3():
    images = np.tile(np.uint8([0, 100, 200, 51]), (2, 8, 8, 1))
    for stored in (images, np.float32(images) / 255 + 1e-4):
        np.testing.assert_allclose(
            ddpm.load_dataset(stored, channels=3)[:][0, 0, 0], [204, 224, 244], atol=1
        )


def test_time_series_require_explicit_layout():
    signals = make_normal_array(5, 64, 2)
    np.testing.assert_array_equal(ddpm.load_dataset(signals, layout="NLC")[:], signals)
    np.testing.assert_array_equal(ddpm.load_dataset(signals.mT, layout="NCL")[:], signals)
    assert ddpm.load_dataset(make_normal_array(5, 64, 8), layout="NHW").shape == (64, 8, 1)


@pytest.mark.parametrize("bits", [12, 14, 16])
@pytest.mark.parametrize(("suffix", "channels"), [("png", 1), ("png", 3), ("tif", 1), ("tif", 3)])
def test_high_bit_depth_files_share_one_lossless_scale(bits, suffix, channels, tmp_path):
    images = np.random.default_rng(0).integers(0, 2**bits, (3, 8, 8, channels), np.uint16)
    images[1] //= 16
    for index, image in enumerate(images):
        write = imagecodecs.imwrite if suffix == "png" else tifffile.imwrite
        write(tmp_path / f"{index}.{suffix}", image.squeeze())
    dataset = ddpm.load_dataset(tmp_path, channels=channels)
    np.testing.assert_array_equal(dataset.values(slice(None)), images)
    np.testing.assert_allclose(dataset[:], images / (2**bits - 1) * 255, atol=0.51)


@pytest.mark.parametrize(
    "stack",
    [
        make_uint8_images(5, 8, 8),
        300 + make_normal_array(5, 8, 8),
        np.uint16(make_uint8_images(5, 8, 8)) * 9,
    ],
)
def test_every_tiff_page_is_read(stack, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stack, compression="lzw")
    dataset = ddpm.load_dataset(tmp_path, channels=1)
    np.testing.assert_array_equal(dataset.values(slice(None))[..., 0], stack)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_orientation_matches_pillow(orientation, tmp_path):
    image, exif = make_uint8_images(4, 6), Image.Exif()
    exif[274] = orientation
    Image.fromarray(image).save(tmp_path / "plain.png", exif=exif)
    tifffile.imwrite(
        tmp_path / "deep.tif", np.uint16(image) * 257, extratags=[(274, "H", 1, orientation)]
    )
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "plain.png"))
    np.testing.assert_array_equal(
        ddpm.read_image(tmp_path / "deep.tif", channels=1)[..., 0], expected
    )


def test_resizing_preserves_float_value_range():
    field = np.float32(np.where(np.arange(16) < 8, 1e-4, 3e-4) * np.ones((2, 16, 1)))
    resized = ddpm.load_dataset(field, image_size=8)[:]
    np.testing.assert_allclose(
        [resized.min(), resized.mean(), resized.max()], [1e-4, 2e-4, 3e-4], rtol=1e-4
    )
