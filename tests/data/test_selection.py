"""Every file and column is read or reported, and held-out data is excluded from training."""

import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import make_normal_array, make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.sources import open_dataset, open_held_out_split
from ddpm_jax.data.validation_split import split_train_validation


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*paths, level=0):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.new("L", (4, 4), level).save(path)
        elif path.suffix == ".npy":
            np.save(path, make_normal_array(4, 4))
        else:
            path.write_text("text")


def write_table(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def encode_image(level):
    stream = io.BytesIO()
    Image.new("RGB", (4, 4), (level,) * 3).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": None}


@pytest.mark.parametrize(
    ("suffix", "other_suffix"), [("npy", "png"), ("png", "npy"), ("png", "dcm")]
)
def test_file_of_minority_type_is_reported_as_unread(suffix, other_suffix, capsys):
    write_files(*(f"data/{index}.{suffix}" for index in range(10)), f"data/extra.{other_suffix}")
    assert len(ddpm.load_dataset("data")) == 10
    assert f"Not read: extra.{other_suffix}." in capsys.readouterr().err


def test_readme_is_not_reported():
    write_files("data/a.png", "data/README.md", "data/LICENSE", "data/Thumbs.db")
    assert ddpm.load_dataset("data").unread == ()


def test_similar_file_type_counts_require_file_type():
    write_files("data/a.png", "data/b.npy", "data/c.npy")
    with pytest.raises(ddpm.UserError, match=r"a\.png.*b\.npy.*--data\.file-type"):
        ddpm.load_dataset("data")
    assert len(ddpm.load_dataset("data", file_type="npy")) == 2


@pytest.mark.parametrize("extra", [[], ["data/preview.png"]])
def test_unsupported_format_is_rejected(extra):
    write_files(*(f"data/{index}.dcm" for index in range(10)), *extra)
    with pytest.raises(ddpm.UserError, match=r"0\.dcm.* not supported"):
        ddpm.load_dataset("data")


def test_parquet_sidecar_is_skipped():
    write_files("data/0/a.png", "data/0/b.png")
    write_table("data/0.parquet", width=[4, 4])
    dataset = ddpm.load_dataset("data")
    assert (dataset.shape, dataset.unread) == ((4, 4, 3), ("0.parquet",))


def test_table_is_selected_over_single_image():
    write_files("data/plot.png")
    write_table("data/rows.parquet", a=make_normal_array(20))
    assert ddpm.load_dataset("data").shape == (1,)


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("pets/train/{}/0", "pets/test/{}/0"),
        ("{}/train/0", "{}/test/0"),
        ("seg_train/seg_train/{}/0", "seg_test/seg_test/{}/0"),
        ("train2017/{}/0", "val2017/{}/0"),
        ("Training Set/{}/0", "TestSet/{}/0"),
        ("trainset/{}/0", "testset/{}/0"),
        ("train/{}/0", "eval/{}/0"),
        ("split=train/{}/0", "split=test/{}/0"),
        ("{}/train_0", "{}/test_0"),
    ],
)
def test_only_training_split_is_read(train, test, archived):
    write_files(*(f"data/{train.format(name)}.png" for name in "ab"), "data/README.txt")
    write_files(*(f"data/{test.format(name)}.png" for name in "ab"), level=255)
    dataset = ddpm.load_dataset(shutil.make_archive("x", "zip", "data") if archived else "data")
    assert (len(dataset), dataset[:].max(), dataset.classes) == (2, 0, ("a", "b"))


@pytest.mark.parametrize(
    "classes", [("bullet_train", "cat", "dog", "test_tube"), ("invalid", "valid")]
)
def test_class_names_may_contain_split_words(classes):
    write_files(*(f"data/{name}/0.png" for name in classes))
    assert ddpm.load_dataset("data").classes == classes


def test_multiple_training_splits_require_split():
    for level, name in enumerate(("trainA", "trainB", "testA", "testB")):
        write_files(f"data/{name}/0.png", level=level)
    with pytest.raises(ddpm.UserError, match=r"testA.*Choose one with --data\.split"):
        ddpm.load_dataset("data")
    config = DataConfig("data", split="trainB")
    dataset = open_dataset(config)
    assert (dataset[:].max(), open_held_out_split(dataset, config)[:].max()) == (1, 3)


@pytest.mark.parametrize("name", ["test", "valid", "eval", "test_images", "val_256", "TESTSET"])
def test_held_out_directory_without_train_requires_split_all(name):
    write_files("data/cat/0.png", f"data/{name}/0.png")
    with pytest.raises(ddpm.UserError, match=rf"{name}/0\.png.*--data\.split all"):
        ddpm.load_dataset("data")
    assert len(ddpm.load_dataset("data", split="all")) == 2


def test_files_outside_training_split_are_reported():
    write_files("data/train/0.png", "data/train/val/0.png", "data/test/0.png", "data/extra/0.png")
    write_files("data/1.png")
    dataset = ddpm.load_dataset("data")
    assert len(dataset) == len(ddpm.load_dataset("data", split="extra")) == 1
    assert dataset.unread == ("the splits extra", "1.png, train/val/0.png (not in the split train)")


def test_minority_of_split_like_file_names_is_ignored():
    write_files(*(f"data/{name}.png" for name in ("a", "b", "c", "train", "test")))
    assert len(ddpm.load_dataset("data")) == 5


def test_directory_of_split_arrays_is_rejected():
    write_files("data/train.npy", "data/test.npy")
    with pytest.raises(ddpm.UserError, match="full split"):
        ddpm.load_dataset("data")


def test_unlabeled_shards_are_not_merged_into_train():
    for name in ("train", "unlabeled"):
        write_table(f"data/{name}-00000-of-00001.parquet", a=[1.0])
    dataset = ddpm.load_dataset("data")
    assert (len(dataset), dataset.unread) == (1, ("the splits unlabeled",))


def test_numeric_split_column_requires_split():
    write_table("a.parquet", a=[1.0, 2.0, 3.0], split=[0, 0, 2])
    with pytest.raises(ddpm.UserError, match=r"splits 0, 2.*--data\.split"):
        ddpm.load_dataset("a.parquet")
    assert ddpm.load_dataset("a.parquet", split="0")[:].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,split\na.png,train\nb.png,test", "no file: a.png"),
        ("file_name,conditioning_image\nx/a.png,x/b.png", "conditioning_image .* other images"),
    ],
)
def test_inconsistent_metadata_is_rejected(text, message):
    write_files("data/x/a.png", "data/x/b.png")
    Path("data/metadata.csv").write_text(text)
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load_dataset("data")


@pytest.mark.parametrize(
    ("name", "text"),
    [("metadata.csv", "patient,dx\na,nv"), ("dataset.json", '{"labels": {"x": 0}}')],
)
def test_metadata_without_file_names_is_reported(name, text):
    write_files("data/a.png")
    Path("data", name).write_text(text)
    assert ddpm.load_dataset("data").unread == (f"{name}, which has no column file_name",)


@pytest.mark.parametrize(
    "columns", [{"a": [[1.0], [1.0, 2.0]]}, {"a": [1, 2], "labels": [[1], [1, 2]]}]
)
def test_ragged_column_is_rejected(columns):
    write_table("a.parquet", **columns)
    with pytest.raises(ddpm.UserError, match=r"differ in size|has lists"):
        ddpm.load_dataset("a.parquet")


def test_split_column_of_metadata_is_applied():
    write_files("data/a.png", "data/b.png")
    Path("data/metadata.csv").write_text("file_name,split\na.png,test\nb.png,train\n")
    assert list(ddpm.load_dataset("data").names) == ["b.png"]


@pytest.mark.parametrize("partitioned", [False, True])
def test_split_column_of_table_is_applied(partitioned):
    table = pa.table({"a": [1.0, 3.0, 100.0], "split": ["train", "train", "test"]})
    pq.write_to_dataset(table, "data", partition_cols=["split"] if partitioned else None)
    dataset = ddpm.load_dataset("data")
    assert (dataset[:].ravel().tolist(), dataset.units.offset) == ([1, 3], (2,))


def test_hive_partition_gives_labels():
    table = pa.table({"a": [1.0, 2.0], "label": ["cat", "dog"]})
    pq.write_to_dataset(table, "data", partition_cols=["label"])
    assert ddpm.load_dataset("data").classes == ("cat", "dog")


def test_hugging_face_subsets_are_not_merged():
    for subset in ("photos", "sketches"):
        write_table(f"data/{subset}/train-00000-of-00001.parquet", image=[encode_image(0)])
    with pytest.raises(ddpm.UserError, match="subsets photos, sketches"):
        ddpm.load_dataset("data")


def test_boolean_columns_are_read():
    write_table("a.parquet", x=[0.5, 2.0], smoker=[True, False], note=["a", "b"])
    assert ddpm.load_dataset("a.parquet")[:].tolist() == [[0.5, 1], [2, 0]]


def test_text_columns_are_reported_as_unread():
    write_table("a.parquet", x=[0.5, 2.0], smoker=[True, False], note=["a", "b"])
    assert ddpm.load_dataset("a.parquet").unread == ("the columns note",)


def test_two_image_columns_require_columns():
    write_table("a.parquet", before=[encode_image(1)], after=[encode_image(2)])
    with pytest.raises(ddpm.UserError, match=r"before, after.*--data\.columns"):
        ddpm.load_dataset("a.parquet")
    levels = [
        ddpm.load_dataset("a.parquet", columns=[name])[:].max() for name in ("before", "after")
    ]
    assert levels == [1, 2]


def test_shard_with_missing_column_is_rejected():
    write_table("data/0.parquet", a=[1.0], b=[2.0])
    write_table("data/1.parquet", a=[1.0])
    with pytest.raises(ddpm.UserError, match=r"1\.parquet has no column b"):
        ddpm.load_dataset("data")


@pytest.mark.parametrize(
    ("directories", "column", "classes"),
    [(("cat/", "dog/"), "camera", ("cat", "dog")), (("", ""), "license", ())],
)
def test_unrelated_metadata_column_is_not_used_as_label(directories, column, classes):
    names = [f"{directory}{index}.png" for index, directory in enumerate(directories)]
    write_files(*(f"data/{name}" for name in names))
    Path("data/metadata.csv").write_text(f"file_name,{column}\n{names[0]},x\n{names[1]},y\n")
    dataset = ddpm.load_dataset("data")
    assert (dataset.classes, dataset.unread) == (classes, (f"the column {column} of metadata.csv",))


def test_parquet_metadata_gives_labels():
    write_files("data/a.png", "data/b.png")
    write_table("data/metadata.parquet", file_name=["a.png", "b.png"], label=["y", "x"])
    assert ddpm.load_dataset("data").labels.tolist() == [1, 0]


@pytest.mark.parametrize("name", ["depth", "classes"])
def test_unused_npz_array_is_reported(name):
    np.savez("a.npz", images=make_uint8_images(2, 4, 4), **{name: make_uint8_images(2, 4, 4)})
    assert ddpm.load_dataset("a.npz").unread == (f"the arrays {name}",)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images", "masks"),
        ("a/images", "a/masks"),
        ("leftImg8bit/train", "gtFine/train"),
        ("train_images", "train_masks"),
    ],
)
def test_sibling_image_and_mask_directories_are_rejected(images, masks):
    write_files(f"data/{images}/0.png", f"data/{masks}/0.png")
    with pytest.raises(ddpm.UserError, match="look like pairs"):
        ddpm.load_dataset("data")


def test_nested_condition_is_excluded_from_source():
    write_files("data/0.png")
    write_files("data/masks/0.png", level=255)
    dataset = ddpm.load_dataset("data", condition="data/masks")
    assert (dataset[:].max(), dataset.condition[:].min()) == (0, 255)


@pytest.mark.parametrize(
    ("source", "validation"), [("data", "data/other"), ("data", "data/val"), ("data/a", "data")]
)
def test_nested_training_and_validation_sources_are_disjoint(source, validation):
    write_files("data/a/0.png")
    write_files(f"{validation}/1.png", level=255)
    config = DataConfig(source, validation=validation)
    training, held_out = split_train_validation(open_dataset(config), config)
    assert (training[:].max(), held_out[:].min()) == (0, 255)


def test_validation_source_with_splits_uses_validation_split():
    for level, name in enumerate(("train", "val", "test")):
        write_files(f"data/{name}/0.png", level=10 * level)
    config = DataConfig("data/train", validation="data")
    assert split_train_validation(open_dataset(config), config)[1][:].max() == 10


def test_validation_split_without_conditions_is_skipped():
    write_files("images/train/0.png", "images/val/0.png")
    write_files("masks/train/0.png", level=255)
    config = DataConfig("images", "masks", validation="auto")
    assert split_train_validation(open_dataset(config), config)[1] is None


def test_validation_on_training_data_is_rejected():
    np.save("a.npy", make_normal_array(4, 2))
    config = DataConfig("a.npy", validation="./a.npy")
    with pytest.raises(ddpm.UserError, match="the training data"):
        split_train_validation(open_dataset(config), config)


def test_automatic_validation_never_reads_test_split():
    np.savez("a.npz", x_train=make_normal_array(200, 2), x_test=np.full((50, 2), np.nan))
    config = DataConfig("a.npz", validation="auto")
    assert list(map(len, split_train_validation(open_dataset(config), config))) == [190, 10]
