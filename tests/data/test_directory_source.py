import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_uint8_images, write_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data import decode_cache


def test_grey_level_is_independent_of_mode_and_format(tmp_path):
    grey = Image.new("L", (12, 12), 100)
    files = {
        "grey.png": grey,
        "palette.png": grey.convert("P"),
        "rgba.png": Image.new("RGBA", grey.size, (0, 0, 0, 155)),
        "grey_alpha.png": Image.new("LA", grey.size, (0, 155)),
        "cmyk.jpg": grey.convert("RGB").convert("CMYK"),
        "deep.png": Image.fromarray(np.full((12, 12), 100 * 257, np.uint16)),
        "deep.tiff": Image.fromarray(np.full((12, 12), 100 * 257, np.uint16)),
        **{f"rgb.{suffix}": grey.convert("RGB") for suffix in ("jpeg", "webp", "bmp", "tif")},
    }
    for name, image in files.items():
        image.save(tmp_path / name)
    dataset = ddpm.load_dataset(tmp_path, image_size=8)
    assert dataset[:].shape == (len(files), 8, 8, 3)
    np.testing.assert_allclose(dataset[:], 100, atol=2)


def test_exif_rotation_precedes_centre_crop(tmp_path):
    upright = np.zeros((300, 200, 3), np.uint8)
    upright[:150], upright[:30] = 255, (255, 0, 0)  # The crop removes the red rows.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).rotate(90, expand=True).save(tmp_path / "a.JPG", exif=exif)
    Image.fromarray(upright).resize((100, 150)).save(tmp_path / "b.png")
    images = ddpm.load_dataset(tmp_path, image_size=16)[:]
    assert images[:, :6].min() > 240 and images[:, 10:].max() < 15


def test_top_level_directories_are_classes(tmp_path):
    for name in ("고양이/2024 trip/사진 1.JPG", "my dogs/a.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    for name in (".DS_Store", "my dogs/._a.jpg", "my dogs/Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("not an image")
    dataset = ddpm.load_dataset(tmp_path)
    assert (dataset.classes, dataset.labels.tolist()) == (("my dogs", "고양이"), [0, 1])


def test_downscaling_is_antialiased(tmp_path):
    Image.fromarray(np.uint8(np.indices((99, 99)).sum(0) % 2 * 255)).save(tmp_path / "check.png")
    np.testing.assert_allclose(ddpm.load_dataset(tmp_path, image_size=9)[:], 127.5, atol=4)


def test_corrupt_files_are_reported_on_load(tmp_path):
    for name in ("good.jpg", "cut.jpg"):
        Image.fromarray(make_uint8_images(64, 64, 3)).save(tmp_path / name)
    os.truncate(tmp_path / "cut.jpg", 1500)
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    with pytest.raises(ddpm.UserError, match=r"(?s)cut\.jpg.*huge\.png") as error:
        ddpm.load_dataset(tmp_path, image_size=8)
    assert "good.jpg" not in str(error.value)


@pytest.mark.parametrize("name", ["a.tif", "c.tif"])
@pytest.mark.parametrize(("dtype", "image_size"), [(np.uint8, None), (np.float32, 4)])
def test_empty_file_is_reported_as_unreadable(name, dtype, image_size, tmp_path):
    Image.fromarray(make_uint8_images(8, 8).astype(dtype)).save(tmp_path / "b.tif")
    (tmp_path / name).touch()
    with pytest.raises(ddpm.UserError, match=f"{name} is not in a"):
        ddpm.load_dataset(tmp_path, image_size=image_size)


def test_images_of_different_sizes_require_image_size(tmp_path):
    write_images(tmp_path, [make_uint8_images(8, 8), make_uint8_images(8, 12)])
    with pytest.raises(ddpm.UserError, match=r"8×8.*0001\.png is 8×12.*--data\.image-size"):
        ddpm.load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [(".", "contains no images"), ("missing", "does not exist")]
)
def test_empty_or_missing_directory_is_rejected(name, message, tmp_path):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load_dataset(tmp_path / name)


def test_images_are_decoded_again_only_after_modification(tmp_path, monkeypatch):
    reads = []
    decode = decode_cache.map_in_parallel
    monkeypatch.setattr(decode_cache, "map_in_parallel", lambda *a: reads.append(a) or decode(*a))
    for grey, expected_reads in ((10, 1), (None, 1), (20, 2)):
        if grey:
            Image.new("L", (8, 8), grey).save(tmp_path / "a.bmp")
        image = ddpm.load_dataset(tmp_path, image_size=8)[:]
        assert len(reads) == expected_reads and image.max() == (grey or 10)


@pytest.mark.parametrize("free_bytes", [10**12, 0])
def test_large_dataset_is_readable_with_or_without_cache(free_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_cache, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    images = make_uint8_images(5, 8, 8, 3)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path)[[4, 0, 4]], images[[4, 0, 4]])


def test_numeric_class_names_sort_by_value(tmp_path):
    for name in ("10", "2", "1", "other"):
        write_images(tmp_path / name, make_uint8_images(1, 8, 8))
    dataset = ddpm.load_dataset(tmp_path)
    assert dataset.classes == ("1", "2", "10", "other") and dataset.labels.tolist() == [0, 2, 1, 3]


def test_read_image_resizes_to_square_rgb(tmp_path):
    write_images(tmp_path, make_uint8_images(1, 8, 8))
    assert ddpm.read_image(tmp_path / "0000.png", 4).shape == (4, 4, 3)
