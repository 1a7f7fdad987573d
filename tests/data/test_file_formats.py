"""NIfTI volumes, tar shards, CSV rows and label files."""

import io
import json
import tarfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from helpers import make_normal_array, make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data import csv_files, metadata
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.sources import (
    contains_images,
    find_median_short_side,
    open_dataset,
    open_held_out_split,
)
from ddpm_jax.errors import UserError

IMAGES = make_uint8_images(6, 8, 8, 3)
VOLUMES = 100 * np.asarray(make_normal_array(3, 4, 6, 8))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_shard(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def name_images(template, rows=range(6)):
    return {template.format(row): encode_png(IMAGES[row]) for row in rows}


def write_volume(path, values, affine=None, image_class=nibabel.Nifti1Image, **options):
    Path(path).parent.mkdir(exist_ok=True)
    nibabel.save(image_class(values, np.eye(4) if affine is None else affine, **options), path)


def test_nifti_volumes_are_paired_by_name():
    for row, volume in enumerate(VOLUMES):
        write_volume(f"scans/{row}.nii.gz", volume)
        write_volume(f"other/{row}.nii", -volume, image_class=nibabel.Nifti2Image)
    dataset = ddpm.load_dataset("scans", condition="other")
    np.testing.assert_array_equal(dataset.values([2, 0]), VOLUMES[[2, 0], ..., None])
    np.testing.assert_array_equal(dataset.condition.values([2, 0]), -dataset.values([2, 0]))


def test_nifti_is_scaled_and_reoriented_like_nibabel():
    affine = np.array([[0, -2, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
    header = nibabel.Nifti1Header(endianness=">")
    write_volume("x.nii.gz", VOLUMES[0], affine, header=header, dtype=np.int16)
    expected = nibabel.as_closest_canonical(nibabel.load("x.nii.gz")).get_fdata()
    actual = ddpm.load_dataset("x.nii.gz").values([0])[0, ..., 0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_nifti_volumes_of_several_sizes_give_patches():
    write_volume("scans/a.nii.gz", VOLUMES[0])
    write_volume("scans/b.nii.gz", VOLUMES[1, :, :5])
    assert ddpm.load_dataset("scans", crop="random", image_size=4).shape == (4, 4, 4, 1)


def test_fourth_axis_of_one_nifti_file_indexes_examples():
    write_volume("x.nii.gz", np.moveaxis(VOLUMES, 0, -1))
    np.testing.assert_array_equal(
        ddpm.load_dataset("x.nii.gz").values([2, 0])[..., 0], VOLUMES[[2, 0]]
    )


def test_fourth_axis_in_nifti_directory_is_channels():
    write_volume("scans/x.nii.gz", np.moveaxis(VOLUMES, 0, -1))
    assert ddpm.load_dataset("scans").shape == (4, 6, 8, 3)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize(
    ("field", "format_label"), [("cls", str), ("json", lambda n: json.dumps({"label": n}))]
)
def test_shards_give_images_and_labels(suffix, field, format_label):
    for shard, rows in enumerate(([0, 1, 2], [3, 4, 5])):
        sidecars = {f"{row}.{field}": format_label(row % 2) for row in rows}
        captions = {f"{row}.txt": "a caption" for row in rows}
        write_shard(f"d/{shard}.{suffix}", name_images("{}.png", rows) | sidecars | captions)
    dataset = ddpm.load_dataset("d")
    np.testing.assert_array_equal(dataset[:], IMAGES)
    assert dataset.labels.tolist() == [0, 1] * 3 and dataset.unread == ("the fields txt",)


def test_shard_names_give_splits():
    write_shard("d/pets-train-0000.tar", name_images("{}.png", [0, 1]))
    write_shard("d/pets-train-0001.tar", name_images("{}.png", [2, 3]))
    write_shard("d/pets-val-0000.tar", name_images("{}.png", [4, 5]))
    dataset = ddpm.load_dataset("d")
    held_out = open_held_out_split(dataset, DataConfig("d"))
    assert len(dataset) == 4 and (held_out[:] == IMAGES[4:]).all()


def test_keys_may_repeat_across_shards():
    for shard in range(2):
        write_shard(f"d/{shard}.tar", {"0.png": encode_png(IMAGES[shard]), "0.cls": str(shard)})
    dataset = ddpm.load_dataset("d")
    assert (dataset[:] == IMAGES[:2]).all() and dataset.labels.tolist() == [0, 1]


def test_shard_fields_are_paired():
    edges = {f"{row}.edges.png": encode_png(255 - IMAGES[row]) for row in range(6)}
    write_shard("x.tar", name_images("{}.png") | edges)
    with pytest.raises(UserError, match=r"x\.tar:FIELD"):
        ddpm.load_dataset("x.tar")
    dataset = ddpm.load_dataset("x.tar", condition="x.tar:edges.png")
    assert (dataset[:] == IMAGES).all() and (dataset.condition[:] == 255 - IMAGES).all()


def test_plain_tar_is_read_like_directory():
    cats, dogs = name_images("./cat/cat.{}.png", [0, 1]), name_images("./dog/dog.{}.png", [2, 3])
    write_shard("x.tgz", dogs | cats | {"./cat/._cat.0.png": "resource fork"})
    dataset = ddpm.load_dataset("x.tgz")
    assert dataset.classes == ("cat", "dog") and (dataset[:] == IMAGES[:4]).all()


def test_truncated_shard_is_named():
    write_shard("x.tar", name_images("{}.png"))
    Path("x.tar").write_bytes(Path("x.tar").read_bytes()[:1600])
    with pytest.raises(UserError, match=r"x\.tar cannot be read"):
        ddpm.load_dataset("x.tar")


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,2\n3,-4.25\n",
        "\ufeffa;b\r\n1,5;2\r\n3;-4,25\r\n\r\n",
        "a\tb\n1.5\t2\n3\t-4.25".encode("utf-16"),
        ",a,b\n0,1.5,2\n1,3,-4.25\n",
        ",0,1\n0,1.5,2\n1,3,-4.25\n",
        "0,1\n1.5,2\n3,-4.25\n",
        'Id, a, b,note\n7, 1.5, 2,"x,\ny"\n8, 3, -4.25,z\n',
        "1.5,2\n3,-4.25\n",
        "1.5,2,setosa\n3,-4.25,virginica\n",
        "# a b\n1.5e+00 2.0e+00\n3.0e+00 -4.25e+00\n",
    ],
    ids=[
        "plain",
        "excel",
        "utf-16",
        "index",
        "numbered",
        "unnamed",
        "quoted",
        "headerless",
        "text",
        "savetxt",
    ],
)
def test_csv_dialect_is_detected(content):
    write_files({"x.csv": content})
    assert ddpm.load_dataset("x.csv").values([0, 1]).tolist() == [[1.5, 2], [3, -4.25]]


def test_csv_blocks_match_pandas(monkeypatch):
    monkeypatch.setattr(csv_files, "CHARACTERS_PER_BLOCK", 40)
    rows = [f'{row},"two\nlines",{row if row < 20 else row / 8}' for row in range(30)]
    write_files({"x.csv": "\n".join(["a,text,b", *rows])})
    expected = pd.read_csv("x.csv")[["b", "a"]]
    np.testing.assert_array_equal(ddpm.load_dataset("x.csv:b,a").values(slice(None)), expected)


def test_csv_pixels_and_labels_are_read():
    for name, rows in (("train", slice(4)), ("test", slice(4, 6))):
        frame = pd.DataFrame(IMAGES[rows, ..., 0].reshape(-1, 64)).add_prefix("pixel")
        frame.insert(0, "label", [7, 10] * (len(frame) // 2))
        write_files({f"d/{name}.csv": frame.to_csv(index=False)})
    dataset = ddpm.load_dataset("d", shape=(8, 8))
    assert dataset.classes == ("7", "10") and (dataset[:] == IMAGES[:4, ..., :1]).all()


@pytest.mark.parametrize("content", ["", "a,b\n", "a,b\n1,2\n3\n", "a,a\n1,2\n", b"\xb0C,b\n1,2\n"])
def test_invalid_csv_is_named(content):
    write_files({"x.csv": content})
    with pytest.raises(UserError, match=r"x\.csv"):
        ddpm.load_dataset("x.csv")


@pytest.mark.parametrize(
    ("name", "header"), [("trainLabels.csv", "id,label"), ("labels.csv", "image_id,breed")]
)
def test_label_file_ids_need_no_suffix(name, header):
    write_files(name_images("d/train/00{}.png", range(3)) | name_images("d/test/00{}.png", [0]))
    write_files({f"d/{name}": f"{header}\n2,cat\n0,dog\n1,cat\n"})
    write_files({"d/sample_submission.csv": f"{header}\n0,bird\n"})
    dataset = ddpm.load_dataset("d")
    assert [dataset.classes[label] for label in dataset.labels] == ["dog", "cat", "cat"]
    assert open_held_out_split(dataset, DataConfig("d")).labels is None


def test_label_files_give_splits():
    write_files(name_images("d/images/im{}.png", range(3)))
    write_files({"d/train.csv": "id,target\nim0,a\nim2,b\n", "d/test.csv": "id\nim1\n"})
    dataset = ddpm.load_dataset("d")
    assert (dataset[:] == IMAGES[[0, 2]]).all() and dataset.classes == ("a", "b")
    assert (open_held_out_split(dataset, DataConfig("d"))[:] == IMAGES[1:2]).all()


def test_label_file_fractions_are_not_classes():
    write_files(name_images("d/{}.png", range(2)) | {"d/scores.csv": "id,score\n0,0.5\n1,2\n"})
    dataset = ddpm.load_dataset("d")
    assert dataset.labels is None and dataset.unread == ("the column score of scores.csv",)


def test_stored_spec_without_label_files_ignores_them():
    write_files(name_images("d/{}.png", range(2)))
    before = ddpm.load_dataset("d")
    write_files({"d/labels.csv": "id,label\n0,a\n1,b\n"})
    assert open_dataset(DataConfig("d"), before.spec).has_same_examples(before)


def test_metadata_is_parsed_once(monkeypatch):
    write_files(name_images("d/{}.png", range(2)))
    write_files({"d/metadata.csv": "file_name,label,split\n0.png,a,train\n1.png,b,test\n"})
    calls, parse_csv = [], metadata._parse_csv
    monkeypatch.setattr(metadata, "_parse_csv", lambda text: calls.append(1) or parse_csv(text))
    assert contains_images(DataConfig("d")) and find_median_short_side(DataConfig("d")) == 8
    dataset = ddpm.load_dataset("d")
    assert (dataset.classes, dataset.split, len(calls)) == (("a",), "train", 1)
