"""Vector conditions, and pairs as they are distributed."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_normal_array, make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.sources import find_median_short_side, open_dataset, open_held_out_split
from ddpm_jax.errors import UserError

IMAGES, INPUTS = make_uint8_images(4, 8, 8, 3), make_uint8_images(4, 8, 8, 3, seed=1)
VECTORS = np.asarray(make_normal_array(4, 2))
ALL = slice(None)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_images(template, images, start=0):
    for number, pixels in enumerate(images, start):
        path = Path(template.format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def encode_cells(images):
    buffers = [io.BytesIO() for _ in images]
    for pixels, buffer in zip(images, buffers, strict=True):
        Image.fromarray(pixels).save(buffer, "PNG")
    return [{"bytes": buffer.getvalue(), "path": None} for buffer in buffers]


def create_frame(**columns):
    return pd.DataFrame(columns | {"a": VECTORS[:, 0], "b": VECTORS[:, 1]})


@pytest.mark.parametrize(
    "source", ["v.npy", "v.csv", "v.csv:a,b", "v.parquet:a,b", "v.parquet:c", "v"]
)
def test_vector_condition_is_matched_by_row(source):
    save_images("d/{}.png", IMAGES)
    np.save("v.npy", VECTORS)
    create_frame().to_csv("v.csv")
    create_frame(c=list(VECTORS)).to_parquet("v.parquet")
    Path("v").mkdir()
    for row, vector in enumerate(VECTORS):
        np.save(f"v/{row}.npy", vector)
    condition = ddpm.load_dataset("d", condition=source).condition
    np.testing.assert_allclose(condition.values(ALL), VECTORS, rtol=1e-6)


def test_scalars_are_vectors_of_length_one():
    condition = ddpm.load_dataset(IMAGES, condition=VECTORS[:, 0]).condition
    np.testing.assert_array_equal(condition.values(ALL), VECTORS[:, :1])


@pytest.mark.parametrize("template", ["{}.jpg", "{}", "d\\{}.png"])
def test_table_is_matched_by_file_name(template):
    save_images("d/im{}.png", IMAGES[:3])
    create_frame(image_id=[template.format(f"im{row}") for row in (2, 9, 0, 1)]).to_csv("v.csv")
    condition = ddpm.load_dataset("d", condition="v.csv").condition
    np.testing.assert_allclose(condition.values(ALL), VECTORS[[2, 3, 0]], rtol=1e-6)
    np.testing.assert_allclose(condition.examples(ALL).mean(0), 0, atol=1e-5)


@pytest.mark.parametrize("column", ["", "patient_id", "subject"])
def test_name_column_is_found_by_contents(column):
    save_images("d/p{}.png", IMAGES[:2])
    Path("v.csv").write_text(f"{column},age\np1,30\np0,50\n")
    assert ddpm.load_dataset("d", condition="v.csv").condition.values(ALL).tolist() == [[50], [30]]


@pytest.mark.parametrize(
    ("names", "message"), [("0129", r"lacks 3\.png"), ("01233", r"2 rows for 3\.png")]
)
def test_table_needs_one_row_per_file(names, message):
    save_images("d/{}.png", IMAGES)
    pd.DataFrame({"file": [f"{name}.png" for name in names], "a": 0.5}).to_csv("v.csv")
    with pytest.raises(UserError, match=message):
        ddpm.load_dataset("d", condition="v.csv")


def test_held_out_files_get_their_own_rows():
    save_images("d/train/{}.png", IMAGES[:2])
    save_images("d/val/{}.png", IMAGES[2:])
    names = ["val/0.png", "val/1.png", "train/0.png", "train/1.png"]
    pd.DataFrame({"file_name": names, "a": [1, 2, 0, 3]}).to_csv("v.csv")
    config = DataConfig("d", "v.csv")
    held_out = open_held_out_split(open_dataset(config), config)
    assert held_out.condition.values(ALL).tolist() == [[1], [2]]


def test_training_table_is_not_matched_to_test_files():
    save_images("d/train/{}.png", IMAGES[:2])
    save_images("d/test/{}.png", IMAGES[2:])
    create_frame(id=range(4)).to_csv("train.csv")
    config = DataConfig("d", "train.csv")
    assert open_held_out_split(open_dataset(config), config) is None


def test_metadata_gives_condition_labels_and_splits():
    save_images("d/{}.png", IMAGES)
    names, splits = [f"{row}.png" for row in range(4)], ["test", "train", "train", "train"]
    create_frame(file_name=names, label=list("xyzy"), split=splits).to_csv(
        "d/metadata.csv", index=False
    )
    dataset = ddpm.load_dataset("d", condition="d/metadata.csv:a,b")
    assert (dataset.classes, dataset.unread) == (("y", "z"), ())
    np.testing.assert_allclose(dataset.condition.values(ALL), VECTORS[1:], rtol=1e-6)


def test_condition_columns_are_not_data():
    create_frame(c=[1.0, 2, 3, 5]).to_csv("x.csv")
    assert ddpm.load_dataset("x.csv", condition="x.csv:b").spec.columns == ("c", "a")


@pytest.mark.parametrize("condition", [INPUTS, "downscale:2"], ids=["array", "downscale"])
def test_vector_accompanies_image_condition(condition):
    dataset = ddpm.load_dataset(IMAGES, condition=condition, vector=VECTORS)
    expected = (VECTORS - VECTORS.mean(0)) / VECTORS.std(0)
    np.testing.assert_allclose(dataset.conditioning([2, 0])["vector"], expected[[2, 0]], atol=1e-5)


def test_vector_keeps_training_normalization_in_held_out_split():
    save_images("d/train/{}.png", IMAGES[:2])
    save_images("d/val/{}.png", IMAGES[2:], start=2)
    pd.DataFrame({"id": range(4), "a": [0, 2, 1, 3]}).to_csv("v.csv")
    config = DataConfig("d", "downscale:2", vector="v.csv")
    held_out = open_held_out_split(open_dataset(config), config)
    np.testing.assert_allclose(held_out.conditioning([0, 1])["vector"], [[0], [2]], atol=1e-6)


@pytest.mark.parametrize("condition", [None, VECTORS + 1], ids=["none", "vector"])
def test_vector_needs_image_condition(condition):
    with pytest.raises(UserError, match="condition"):
        ddpm.load_dataset(IMAGES, condition=condition, vector=VECTORS)


def test_fractional_labels_are_rejected():
    with pytest.raises(UserError, match="condition="):
        ddpm.load_dataset(IMAGES, labels=VECTORS[:, 0])


@pytest.mark.parametrize("source", ["d", "d:left"])
def test_side_by_side_images_are_split_before_resizing(source):
    save_images("d/{}.png", np.concatenate([IMAGES, INPUTS], 2))
    dataset = ddpm.load_dataset(source, condition="d:right", image_size=(4, 6))
    np.testing.assert_array_equal(dataset[:], ddpm.load_dataset(IMAGES, image_size=(4, 6))[:])
    np.testing.assert_array_equal(
        dataset.condition[:], ddpm.load_dataset(INPUTS, image_size=(4, 6))[:]
    )


def test_default_size_is_that_of_one_half():
    save_images("d/{}.png", IMAGES)
    assert find_median_short_side(DataConfig("d", "d:left")) == 4


def test_odd_width_has_no_halves():
    save_images("d/{}.png", IMAGES[:, :, :7])
    with pytest.raises(UserError, match="7 pixels wide"):
        ddpm.load_dataset("d", condition="d:left")


@pytest.mark.parametrize("source", ["d/x.parquet", "d"])
def test_parquet_image_columns_are_paired(source):
    Path("d").mkdir()
    columns = {"input_image": encode_cells(INPUTS), "edited_image": encode_cells(IMAGES)}
    pd.DataFrame(columns).to_parquet("d/x.parquet")
    dataset = ddpm.load_dataset(source, condition=f"{source}:input_image")
    assert (dataset[:] == IMAGES).all() and (dataset.condition[:] == INPUTS).all()


@pytest.mark.parametrize(
    ("target", "condition"),
    [("{:04}", "{:04}x4"), ("img_{}_HR", "img_{}_LR"), ("volume-{}", "segmentation-{}")],
)
def test_names_are_paired_without_common_affixes(target, condition):
    save_images(f"d/{target}.png", IMAGES, start=8)
    save_images(f"c/{condition}.png", 255 - IMAGES, start=8)
    dataset = ddpm.load_dataset("d", condition="c")
    np.testing.assert_array_equal(dataset.condition[:], 255 - dataset[:])


def test_affixed_name_without_partner_is_rejected():
    save_images("d/{:04}.png", IMAGES)
    save_images("c/{:04}x4.png", IMAGES[:3])
    with pytest.raises(UserError, match=r"Unmatched: 0003\.png\."):
        ddpm.load_dataset("d", condition="c")
