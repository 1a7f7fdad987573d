import numpy as np
import pytest
from helpers import make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data.masks import read_mask

REGION = np.arange(256).reshape(16, 16) % 16 < 5
PHOTO = make_uint8_images(16, 16, 3)
BINARY_IMAGE = np.uint8(255 * (make_uint8_images(16, 16, 1) > 127)).repeat(3, -1)


def make_rgba_layer(colour, opaque):
    return np.dstack([np.broadcast_to(colour, (16, 16, 3)), 255 * opaque]).astype(np.uint8)


def write_and_read_mask(directory, mask, photo):
    for name, array in {"mask.png": mask, "photo.png": photo}.items():
        Image.fromarray(array).save(directory / name)
    return read_mask(directory / "mask.png", directory / "photo.png", (16, 16))[..., 0]


@pytest.mark.parametrize(
    ("mask", "photo"),
    [
        (REGION, PHOTO),
        (make_rgba_layer(255 * REGION[..., None], REGION | True), PHOTO),
        (make_rgba_layer(255, REGION), PHOTO),
        (make_rgba_layer(255 * REGION[..., None], REGION), PHOTO),
        (make_rgba_layer(0, ~REGION), PHOTO),
        (make_rgba_layer(PHOTO, ~REGION), PHOTO),
        (make_rgba_layer(BINARY_IMAGE, ~REGION), BINARY_IMAGE),
        (make_rgba_layer(255 * REGION[..., None], ~REGION | (np.arange(16) < 2)), PHOTO),
    ],
)
def test_mask_conventions_select_same_region(mask, photo, tmp_path):
    np.testing.assert_array_equal(write_and_read_mask(tmp_path, mask, photo), REGION)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (make_rgba_layer([255, 0, 0], REGION), "one colour"),
        (PHOTO // 2 + 64, "mostly grey"),
        (np.uint8(REGION), "no white or transparent pixels"),
        (REGION[:8], "aspect ratio"),
    ],
)
def test_ambiguous_mask_is_rejected(mask, message, tmp_path):
    with pytest.raises(ddpm.UserError, match=message):
        write_and_read_mask(tmp_path, mask, PHOTO)
