import numpy as np
import pytest
import tifffile
from helpers import make_normal_array, write_images

import ddpm_jax as ddpm
from ddpm_jax.data.sources import open_array
from ddpm_jax.diffusion.condition import ConditionSpec

LAND = np.tri(8, dtype=bool)[..., None]


def make_ocean_fields(count=32):
    return np.where(LAND, np.nan, 280 + 5 * make_normal_array(count, 8, 8, 1))


def make_class_maps(count=4):
    maps = np.zeros((count, 16, 16), np.uint8)
    maps[:, 4:], maps[:, 10:] = 2, 7
    return maps


@pytest.mark.parametrize(
    ("shape", "layout", "axes"),
    [
        ((2, 4, 6, 8, 2), None, (0, 1, 2, 3, 4)),
        ((2, 1, 4, 6, 8), None, (0, 2, 3, 4, 1)),
        ((2, 4, 6, 8, 2), "NCDHW", (0, 2, 3, 4, 1)),
    ],
)
def test_volume_channels_are_moved_last(shape, layout, axes):
    volumes = make_normal_array(*shape)
    dataset = ddpm.load_dataset(volumes, layout=layout)
    np.testing.assert_array_equal(dataset[:], volumes.transpose(axes))


def test_cubes_are_volumes():
    assert ddpm.load_dataset(make_normal_array(2, 16, 16, 16)).shape == (16, 16, 16, 1)


def test_condition_has_spatial_axes_of_data():
    dataset = ddpm.load_dataset(
        make_normal_array(2, 4, 6, 6, 2), condition=make_normal_array(2, 4, 6, 6)
    )
    assert dataset.condition.shape == (4, 6, 6, 1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 50, 3), "NLC"),
        ((4, 50, 6), "NLC"),
        ((4, 12, 1000), "NCL"),
        ((2, 20, 32, 32), "NDHW"),
    ],
)
def test_ambiguous_shape_needs_layout(shape, message):
    with pytest.raises(ddpm.UserError, match=f"--data.layout.*{message}"):
        ddpm.load_dataset(make_normal_array(*shape))


def test_scaling_omits_missing_values():
    fields = make_ocean_fields()
    units = ddpm.load_dataset(fields).units
    np.testing.assert_allclose(units.offset, np.nanmean(fields, dtype=float))
    np.testing.assert_allclose(units.scale, np.nanstd(fields, dtype=float))


def test_masked_integers_are_missing():
    values = np.ma.masked_equal(np.array([[1, -9999], [3, 5], [5, 7]], np.int16), -9999)
    dataset = ddpm.load_dataset(values)
    assert dataset.units.offset == (3, 6) and np.isnan(dataset.examples([0])[0, 1])


def test_constant_mask_returns_as_nan():
    fields = make_ocean_fields()
    fields[np.random.default_rng(0).random(fields.shape) < 0.1] = np.nan  # Clouds
    values = ddpm.load_dataset(fields).units.to_data(np.zeros((2, 8, 8, 1)))
    np.testing.assert_array_equal(np.isnan(values), [LAND, LAND])


def test_chance_overlap_is_not_constant_mask():
    fields = make_normal_array(3, 16, 16)
    fields[np.random.default_rng(0).random(fields.shape) < 0.5] = np.nan
    units = ddpm.load_dataset(fields).units
    assert units.has_missing_values and units.missing_mask is None


def test_resizing_preserves_mask_and_values():
    fields = np.full((2, 16, 16), 7.0)
    fields[:, :, :6] = np.nan
    expected = np.full((2, 8, 8, 1), 7.0)
    expected[:, :, :3] = np.nan
    np.testing.assert_allclose(ddpm.load_dataset(fields, image_size=8)[:], expected)


def test_no_data_tag_applies_among_complete_files(tmp_path):
    fields = np.random.default_rng(0).integers(1, 5000, (2, 8, 8), np.uint16)
    fields[1, :2] = 0
    for index, field in enumerate(fields):
        tifffile.imwrite(tmp_path / f"{index}.tif", field, extratags=[(42113, "s", 0, "0")])
    values = ddpm.load_dataset(tmp_path)[:]
    np.testing.assert_array_equal(values, np.where(fields, fields, np.nan)[..., None])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([[0, 1], [2, np.inf]], {}, "Row 1 contains infinity"),
        ([[0, np.nan], [2, np.nan]], {}, "column 1 is missing"),
        ([[0, 1], [2, -3]], {"transform": "log1p"}, "Row 1 .* Use asinh"),
    ],
)
def test_unusable_values_are_rejected(rows, settings, message):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load_dataset(np.array(rows, float), **settings)


def test_nan_is_rejected_if_training_data_was_complete():
    spec = ddpm.load_dataset(np.nan_to_num(make_ocean_fields(), nan=280)).spec
    with pytest.raises(ddpm.UserError, match="had no missing values"):
        open_array(make_ocean_fields(), spec)


@pytest.mark.parametrize(("name", "function"), [("log1p", np.log1p), ("asinh", np.arcsinh)])
def test_transform_is_standardized_and_inverted(name, function):
    rain = np.exp(3 * make_normal_array(8, 8, 8, 1)) / 1000
    dataset = ddpm.load_dataset(rain, transform=name, transform_scale=0.001)
    x, y = dataset.examples(slice(None)), function(1000 * rain)
    np.testing.assert_allclose(x, (y - y.mean()) / y.std(), atol=1e-5)
    np.testing.assert_allclose(dataset.units.to_data(x), rain, rtol=1e-4, atol=1e-8)


def test_inverse_transform_is_finite_and_non_negative():
    units = ddpm.load_dataset(np.exp(make_normal_array(8, 2)), transform="log1p").units
    ((low, high),) = units.to_data(np.float32([[-10, 1e4]]))
    assert low == 0 and np.isfinite(high)


def test_condition_has_its_own_transform():
    rain = np.exp(make_normal_array(8, 8, 8))
    dataset = ddpm.load_dataset(rain**2, condition=rain, condition_transform="log1p")
    assert dataset.units.transform is None
    assert dataset.condition.units.offset[0] == pytest.approx(np.log1p(rain).mean())


@pytest.mark.parametrize("kind", ["png", "array", "volume"])
def test_class_map_condition_is_one_hot(kind, tmp_path):
    maps = make_class_maps()[:, None].repeat(4, 1) if kind == "volume" else make_class_maps()
    write_images(tmp_path, make_class_maps())
    source = tmp_path if kind == "png" else maps.astype(np.int64)
    dataset = ddpm.load_dataset(make_normal_array(*maps.shape, 1), condition=source)
    spec = ConditionSpec(dataset.condition.shape, dataset.condition.units, is_one_hot=True)
    channels = spec.expand_channels(dataset.conditioning(slice(None))["condition"])
    np.testing.assert_array_equal(channels, maps[..., None] == [0, 2, 7])


def test_class_map_target_yields_only_valid_ids(tmp_path):
    write_images(tmp_path, make_class_maps())
    data = ddpm.load_config("photos").data
    dataset = ddpm.load_dataset(tmp_path, image_size=8, channels=data.channels)
    assert dataset.shape == (8, 8, 1)
    assert set(dataset.units.to_data(make_normal_array(4, 8, 8, 1)).flat) == {0, 2, 7}


def test_class_map_may_have_missing_values():
    maps = np.ma.masked_equal(
        np.pad(make_class_maps(), ((0, 0), (1, 1), (1, 1)), constant_values=9), 9
    )
    dataset = ddpm.load_dataset(maps)
    assert dataset.units.class_ids == (0, 2, 7)
    values = dataset.units.to_data(dataset.examples([0]))
    np.testing.assert_array_equal(values[0, ..., 0], maps[0].astype(float).filled(np.nan))
