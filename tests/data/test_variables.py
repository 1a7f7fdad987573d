"""HDF5, NetCDF and Zarr sources. xarray writes the files, and is the reference decoder."""

import sys

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import make_normal_array, make_uint8_images

import ddpm_jax as ddpm
from ddpm_jax.data import variables
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.source_uri import get_source_member, get_source_path
from ddpm_jax.data.sources import open_dataset, open_held_out_split
from ddpm_jax.errors import UserError

IMAGES = make_uint8_images(12, 8, 8, 3)
FIELDS = 280 + 10 * np.asarray(make_normal_array(12, 6, 10))
ROWS = [7, 0, 7, 11, 3]
WRITERS = {
    "x.nc": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "classic.nc": lambda data, path: data.to_netcdf(path, format="NETCDF3_CLASSIC"),
    "x.h5": lambda data, path: data.to_netcdf(path, engine="h5netcdf"),
    "v2.zarr": lambda data, path: data.to_zarr(path, zarr_format=2),
    "v3.zarr": lambda data, path: data.to_zarr(path, zarr_format=3, consolidated=False),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_hdf5(arrays, path="x.h5", **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            if isinstance(array, h5py.SoftLink):
                file[name] = array
            else:
                file.create_dataset(name, data=array, **options)


def write_fields(dimensions, values, name="x.nc", **encoding):
    lengths = dict(zip(dimensions, values.shape, strict=True))
    data = xr.Dataset({"t2m": (dimensions, values)}, {k: np.arange(n) for k, n in lengths.items()})
    data["t2m"].encoding = encoding
    WRITERS[name](data, name)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a.h5:group/x", ("a.h5", "group/x")),
        ("gs://bucket/a.zarr/:u,v", ("gs://bucket/a.zarr/", "u,v")),
        ("a.csv:time: s,b", ("a.csv", "time: s,b")),
        ("12:30/photos", ("12:30/photos", None)),
        ("gs://bucket", ("gs://bucket", None)),
        ("photos:left", ("photos", "left")),
    ],
)
def test_source_splits_into_path_and_member(source, expected):
    assert (get_source_path(source), get_source_member(source)) == expected


@pytest.mark.parametrize("gigabytes", ["1", "0"], ids=["cached", "uncached"])
def test_compressed_chunks_are_read_in_any_order(gigabytes, monkeypatch):
    monkeypatch.setenv("DDPM_JAX_CACHE_GB", gigabytes)
    monkeypatch.setattr(variables, "MAX_VALUES_PER_TILE", 200)
    write_hdf5({"a/b/pixels": IMAGES}, chunks=(5, 3, 3, 2), compression="gzip", shuffle=True)
    np.testing.assert_array_equal(ddpm.load_dataset("x.h5")[ROWS], IMAGES[ROWS])


def test_each_chunk_is_read_once(monkeypatch):
    monkeypatch.setattr(variables, "MAX_VALUES_PER_TILE", 50)
    tiles = []
    variable = variables.Variable(
        FIELDS.shape, FIELDS.dtype, lambda t: tiles.append(t) or FIELDS[t], (12, 2, 2), ("",) * 3
    )
    with open("copy", "wb") as file:
        variables.write_variable(variable, file)
    assert len(tiles) == 3 * 5
    np.testing.assert_array_equal(np.fromfile("copy", FIELDS.dtype), FIELDS.ravel())


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
        {"dtype": "float32", "_FillValue": -999.0},
    ],
    ids=["packed", "float"],
)
def test_values_are_decoded_like_xarray(name, encoding):
    fields = np.where(np.arange(10) == 3, np.nan, FIELDS)
    write_fields(("time", "lat", "lon"), fields, name, **encoding)
    actual = ddpm.load_dataset(name).values(ROWS)[..., 0]
    options = {"engine": "zarr", "consolidated": False} if "zarr" in name else {}
    with xr.open_dataset(name, **options) as data:
        np.testing.assert_allclose(actual, data["t2m"].values[ROWS], rtol=1e-6)
    assert np.isnan(actual[..., 3]).all()


def test_unwritten_netcdf_values_are_missing():
    with netCDF4.Dataset("x.nc", "w") as file:
        for name, length in zip(("time", "y", "x"), FIELDS.shape, strict=True):
            file.createDimension(name, length)
        file.createGroup("g").createVariable("t", "f4", ("time", "y", "x"))[:, 1:] = FIELDS[:, 1:]
    values = ddpm.load_dataset("x.nc:g/t").values(ROWS)
    assert np.isnan(values[:, 0]).all() and not np.isnan(values[:, 1:]).any()


def test_white_netcdf_pixels_are_not_missing():
    write_fields(("sample", "y", "x", "band"), np.maximum(IMAGES, [0, 0, 255]).astype(np.uint8))
    assert (ddpm.load_dataset("x.nc")[:][..., 2] == 255).all()


def test_big_endian_pixels_keep_their_depth():
    write_hdf5({"x": IMAGES.astype(">u2") * 16}, dtype=">u2")
    assert ddpm.load_dataset("x.h5:x").units.range == (0, 4095)


@pytest.mark.parametrize(
    ("dimensions", "shape", "arrange"),
    [
        (("lat", "lon", "time"), (6, 10, 12), lambda x: np.moveaxis(x, 2, 0)[..., None]),
        (("time", "level", "lat", "lon"), (4, 6, 6, 3), lambda x: np.moveaxis(x, 1, -1)),
        (("member", "time", "lat", "lon"), (3, 4, 6, 10), lambda x: x.reshape(12, 6, 10, 1)),
        (("sample", "time", "channel"), (4, 20, 2), lambda x: x),
        (("sample", "z", "y", "x"), (3, 4, 6, 8), lambda x: x[..., None]),
        (("lat", "lon"), (6, 10), lambda x: x[None, ..., None]),
    ],
    ids=["time-last", "levels", "ensemble", "series", "volume", "single"],
)
@pytest.mark.parametrize("gigabytes", ["1", "0"], ids=["cached", "uncached"])
def test_dimension_names_set_layout(dimensions, shape, arrange, gigabytes, monkeypatch):
    monkeypatch.setenv("DDPM_JAX_CACHE_GB", gigabytes)
    values = np.asarray(make_normal_array(*shape))
    write_fields(dimensions, values)
    dataset = ddpm.load_dataset("x.nc")
    np.testing.assert_array_equal(dataset.values(slice(None)), arrange(values))
    assert open_dataset(DataConfig("x.nc"), dataset.spec).has_same_examples(dataset)


def test_soft_link_is_followed():
    write_hdf5({"raw/pixels": IMAGES, "latest": h5py.SoftLink("/raw/pixels")})
    np.testing.assert_array_equal(ddpm.load_dataset("x.h5:latest")[:], IMAGES)


def test_several_variables_are_channels():
    write_hdf5({"u": FIELDS, "v": -FIELDS, "w": FIELDS})
    expected = np.stack([-FIELDS, FIELDS], -1)
    np.testing.assert_array_equal(ddpm.load_dataset("x.h5:v,u").values(ROWS), expected[ROWS])


def test_ambiguous_variable_is_rejected():
    write_hdf5({"u": FIELDS, "v": FIELDS})
    with pytest.raises(UserError, match=r"u \(12, 6, 10\), v .* x.h5:NAME"):
        ddpm.load_dataset("x.h5")


def test_misspelt_variable_gets_suggestion():
    write_hdf5({"velocity": FIELDS})
    with pytest.raises(UserError, match="did you mean 'velocity'"):
        ddpm.load_dataset("x.h5:velocty")


def test_condition_variable_is_not_default_data():
    write_hdf5({"fields": FIELDS, "parameters": FIELDS[:, 0, :2]})
    dataset = ddpm.load_dataset("x.h5", condition="x.h5:parameters")
    assert (dataset.shape, dataset.condition.shape, dataset.unread) == ((6, 10, 1), (2,), ())


@pytest.mark.parametrize("source", ["x.h5", "x.h5:images"])
def test_string_labels_are_read(source):
    write_hdf5({"images": IMAGES, "labels": ["dog", "cat"] * 6})
    dataset = ddpm.load_dataset(source)
    assert dataset.classes == ("cat", "dog") and dataset.labels.tolist() == [1, 0] * 6


@pytest.mark.parametrize("template", ["{}/images", "x_{}"])
def test_splits_are_found(template):
    write_hdf5({template.format("train"): IMAGES[:9], template.format("test"): IMAGES[9:]})
    dataset = ddpm.load_dataset("x.h5")
    held_out = open_held_out_split(dataset, DataConfig("x.h5"))
    np.testing.assert_array_equal(np.concatenate([dataset[:], held_out[:]]), IMAGES)


def test_directory_of_files_is_concatenated(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "MAX_VALUES_PER_TILE", 180)
    (tmp_path / "era").mkdir()
    for year, rows in enumerate([slice(5), slice(5, 6), slice(6, 12)], 2000):
        packing = {
            "dtype": "int16",
            "scale_factor": 0.01,
            "add_offset": year / 7,
            "_FillValue": -32767,
        }
        write_fields(("time", "lat", "lon"), FIELDS[rows], **packing)
        (tmp_path / "x.nc").rename(f"era/{year}.nc")
    np.testing.assert_allclose(
        ddpm.load_dataset("era:t2m").values(ROWS)[..., 0], FIELDS[ROWS], atol=0.006
    )


def test_file_of_another_shape_is_named(tmp_path):
    write_hdf5({"x": FIELDS}, "a.h5")
    write_hdf5({"x": FIELDS[..., :8]}, "b.h5")
    with pytest.raises(UserError, match=r"b\.h5 has no variable x"):
        ddpm.load_dataset(tmp_path)


def test_file_names_give_splits(tmp_path):
    write_hdf5({"x": IMAGES[:9]}, "train.h5")
    write_hdf5({"x": IMAGES[9:]}, "test.h5")
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path)[:], IMAGES[:9])


def test_modified_zarr_chunk_invalidates_cache():
    array = zarr.create_array("store", data=IMAGES, chunks=(4, 8, 8, 3))
    ddpm.load_dataset("store")
    array[5] = 0
    assert not ddpm.load_dataset("store")[[5]].any()


@pytest.mark.filterwarnings("ignore:The Pickle codec")
def test_pickled_zarr_array_is_not_read():
    group = zarr.open_group("x.zarr", mode="w", zarr_format=2)
    group.create_array("x", shape=(4, 8, 8), dtype="f4", compressors=numcodecs.Pickle())
    with pytest.raises(UserError, match=r"(?i)pickle"):
        ddpm.load_dataset("x.zarr:x")


@pytest.mark.parametrize("name", ["x.h5", "x.nc"])
def test_corrupt_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"not an array")
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        ddpm.load_dataset(name)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("x.nc", "netCDF4", "netcdf"), ("x.zarr.zip", "zarr", "zarr"), ("x.nii", "nibabel", "nifti")],
)
def test_missing_library_names_extra(name, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=rf"ddpm-jax\[{extra}\].*pip install {module}"):
        ddpm.load_dataset(name)
