"""Every source format gives the same images and labels."""

import json
import shutil
import zipfile

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import make_normal_array, make_uint8_images, write_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.storage.png import encode_png

IMAGES, NAMES = make_uint8_images(4, 8, 8, 3), ["cat", "cat", "dög", "dög"]
FILES = [f"{index:04}.png" for index in range(4)]
SMOOTH_IMAGES = np.uint8(np.cumsum(IMAGES // 32, 1) + np.uint8([0, 90, 180]))
FLAT_IMAGES = SMOOTH_IMAGES.transpose(0, 3, 1, 2).reshape(4, -1)


def assert_expected_examples(dataset):
    np.testing.assert_array_equal(dataset[:], IMAGES)
    assert [dataset.classes[label] for label in dataset.labels] == NAMES


def write_classes(directory):
    write_images(directory / "cat", IMAGES[:2]), write_images(directory / "dög", IMAGES[2:])


@pytest.mark.parametrize("validation", ["val", "valid", "Validation"])
@pytest.mark.parametrize("zipped", [False, True])
def test_splits_are_not_classes(validation, zipped, tmp_path):
    source = tmp_path / "set"
    write_classes(source / "train")
    write_images(source / validation, IMAGES[:1]), write_images(source / "test/cat", IMAGES[:3])
    source = shutil.make_archive(source, "zip", tmp_path, "set") if zipped else source
    assert_expected_examples(ddpm.load_dataset(source))
    assert [len(ddpm.load_dataset(source, split=name)) for name in ("val", "test")] == [1, 3]


def test_train_directory_without_held_out_sibling_is_class(tmp_path):
    write_images(tmp_path / "train", IMAGES), write_images(tmp_path / "ship", IMAGES)
    assert ddpm.load_dataset(tmp_path).classes == ("ship", "train")
    with pytest.raises(ddpm.UserError, match="no splits"):
        ddpm.load_dataset(tmp_path, split="test")


def format_metadata_rows(template):
    return "".join(
        template.format(*pair) for pair in reversed(list(zip(FILES, NAMES, strict=True)))
    )


METADATA_FILES = pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,text,label\n" + format_metadata_rows('{},"a, b",{}\n')),
        (
            "metadata.csv",
            "\ufeffMy pets\r\n\r\nFile Name; Class ;\r\n"
            + format_metadata_rows(".\\{}; {} ;\r\n")
            + ";;\r\n",
        ),
        ("metadata.csv", "filename\tspecies\n" + format_metadata_rows("{}\t{}\n")),
        ("metadata.jsonl", format_metadata_rows('{{"file_name": "{}", "label": "{}"}}\n')),
        ("dataset.json", json.dumps({"labels": list(zip(FILES, NAMES, strict=True))})),
    ],
)


@METADATA_FILES
def test_metadata_gives_labels(name, text, tmp_path):
    write_images(tmp_path, IMAGES)
    (tmp_path / name).write_bytes(text.encode())
    assert_expected_examples(ddpm.load_dataset(tmp_path))


@METADATA_FILES
def test_file_without_metadata_row_is_rejected(name, text, tmp_path):
    write_images(tmp_path, IMAGES)
    (tmp_path / name).write_bytes(text.encode())
    shutil.copy(tmp_path / FILES[0], tmp_path / "extra.png")
    with pytest.raises(ddpm.UserError, match=r"no row for extra\.png"):
        ddpm.load_dataset(tmp_path)


@METADATA_FILES
def test_metadata_row_without_file_is_rejected(name, text, tmp_path):
    write_images(tmp_path, IMAGES)
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / FILES[2]).unlink()
    with pytest.raises(ddpm.UserError, match=r"no file: 0002\.png"):
        ddpm.load_dataset(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_flat_rows_are_reshaped_to_data_shape(save, tmp_path):
    save(tmp_path / "x.npz", data=FLAT_IMAGES)
    dataset = ddpm.load_dataset(tmp_path / "x.npz", shape=(3, 8, 8))
    np.testing.assert_array_equal(dataset[:], SMOOTH_IMAGES)


@pytest.mark.parametrize("shape", [None, (8, 8, 3)])
def test_missing_or_wrong_data_shape_suggests_correct_shape(shape, tmp_path):
    np.savez(tmp_path / "x.npz", data=FLAT_IMAGES)
    with pytest.raises(ddpm.UserError, match=r"--data\.shape 3 8 8"):
        ddpm.load_dataset(tmp_path / "x.npz", shape=shape)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_hot_labels_are_converted_to_indices(save, tmp_path):
    save(tmp_path / "x.npz", data=IMAGES, labels=np.eye(3)[[2, 0, 0, 1]])
    assert ddpm.load_dataset(tmp_path / "x.npz").labels.tolist() == [2, 0, 0, 1]


def test_image_valued_y_suggests_data_condition(tmp_path, capsys):
    np.savez(path := tmp_path / "x.npz", x=IMAGES // 2, y=IMAGES)
    assert ddpm.load_dataset(path).labels is None
    assert f"--data.condition {path}:x" in capsys.readouterr().err


def test_npz_arrays_are_paired_by_row(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=IMAGES // 2, y=IMAGES)
    dataset = ddpm.load_dataset(f"{path}:y", condition=f"{path}:x")
    np.testing.assert_array_equal([dataset[:], dataset.condition[:]], [IMAGES, IMAGES // 2])


def test_directory_of_npy_files_is_read(tmp_path):
    fields = 1e-3 * make_normal_array(3, 8, 8, 2)
    for index, field in enumerate(fields):
        np.save(tmp_path / f"{index}.npy", field.transpose(2, 0, 1))
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path)[:], fields)


@pytest.mark.parametrize("file_format", ["parquet", "arrow"])
def test_hugging_face_shards_are_read_by_split(file_format, tmp_path):
    cells = [{"bytes": encode_png(Image.fromarray(image)), "path": None} for image in IMAGES]
    features = {"info": {"features": {"label": {"names": ["dög", "cat"], "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": cells, "label": [1, 1, 0, 0]}, metadata={"huggingface": json.dumps(features)}
    )
    for split, shard, rows in (
        ("train", 0, table[:3]),
        ("train", 1, table[3:]),
        ("test", 0, table[:1]),
    ):
        name = (
            f"data/{split}-0000{shard}.parquet"
            if file_format == "parquet"
            else f"{split}/data-0000{shard}.arrow"
        )
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).with_name("dataset_info.json").write_text("{}")
        with (pq.ParquetWriter if file_format == "parquet" else pa.ipc.new_stream)(
            tmp_path / name, table.schema
        ) as writer:
            writer.write_table(rows)
    assert_expected_examples(ddpm.load_dataset(tmp_path))
    assert len(ddpm.load_dataset(tmp_path, split="test")) == 1


def test_numeric_columns_form_feature_vectors(tmp_path):
    rows = make_normal_array(100, 2)
    pq.write_table(
        pa.table({"a": rows[:, 0], "note": ["x"] * 100, "b": rows[:, 1]}), tmp_path / "a.parquet"
    )
    np.testing.assert_array_equal(ddpm.load_dataset(tmp_path / "a.parquet")[:], rows)


def test_heic_photos_are_read(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 100, 30))).save(tmp_path / "a.HEIC")
    np.testing.assert_allclose(
        ddpm.load_dataset(tmp_path, image_size=8)[:][0, 4, 4], [200, 100, 30], atol=4
    )


def test_oversized_archive_is_rejected_before_extraction(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", b"x")
        archive.filelist[0].file_size = 2**40
    with pytest.raises(ddpm.UserError, match=r"is 1,024\.0 GiB uncompressed"):
        ddpm.load_dataset(tmp_path / "a.zip")


def test_pairs_are_matched_by_file_stem(tmp_path):
    write_images(tmp_path / "data", IMAGES), write_images(tmp_path / "cond", IMAGES // 2, ".bmp")
    for old, new in (("0000", "0000-1"), ("0001", "0000")):  # Their order depends on the suffix.
        for name in (f"data/{old}.png", f"cond/{old}.bmp"):
            (tmp_path / name).rename(tmp_path / name.replace(old, new))
    dataset = ddpm.load_dataset(tmp_path / "data", condition=tmp_path / "cond")
    np.testing.assert_array_equal(dataset.condition[:], dataset[:] // 2)


def test_unpaired_files_are_reported(tmp_path):
    write_images(tmp_path / "data", IMAGES), write_images(tmp_path / "cond", IMAGES // 2, ".bmp")
    (tmp_path / "cond/0003.bmp").rename(tmp_path / "cond/0004.bmp")
    with pytest.raises(ddpm.UserError, match=r"0003\.png, 0004\.bmp \(condition\)"):
        ddpm.load_dataset(tmp_path / "data", condition=tmp_path / "cond")


def test_downscaling_is_bicubic():
    smooth = np.stack([Image.fromarray(image).resize((16, 16)) for image in IMAGES])
    expected = [Image.fromarray(image).resize((4, 4), Image.Resampling.BICUBIC) for image in smooth]
    actual = ddpm.load_dataset(smooth, condition="downscale:4").condition[:]
    np.testing.assert_allclose(actual.astype(int), np.stack(expected), atol=1)
