import gzip
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_uint8_images, write_config_file
from offline_tfds import offline_path
from processes import spawn_cli, wait_for_exit

import ddpm_jax as ddpm

HIDE_TENSORFLOW = """
import sys

class Hide:
    def find_spec(self, name, *arguments):
        if name == "tensorflow":
            raise ModuleNotFoundError(name)

assert "tensorflow" not in sys.modules
sys.meta_path.insert(0, Hide())
"""
IMAGES = {
    "train": make_uint8_images(40, 28, 28, 1),
    "t10k": make_uint8_images(10, 28, 28, 1, seed=1),
}


@pytest.fixture(scope="module")
def tfds_directory(tmp_path_factory):
    """Prepares the data set from two threads at once, to simulate hosts that start together."""
    root, archives = tmp_path_factory.mktemp("tfds"), {}
    for split, images in IMAGES.items():
        labels = images[:, 0, 0, 0] % 10
        archives[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(bytes(16) + images.tobytes())
        archives[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(bytes(8) + labels.tobytes())
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setenv("PYTHONPATH", str(offline_path(root, archives, 40, 10)))
        jobs = [
            pool.submit(ddpm.load_dataset, "tfds:fashion_mnist", tfds_dir=str(root)) for _ in "ab"
        ]
        assert len({job.result().fingerprint for job in jobs}) == 1
    return root


@pytest.mark.parametrize(("split", "archive"), [("train", "train"), ("test", "t10k")])
def test_tfds_split_has_expected_examples(tfds_directory, split, archive):
    dataset = ddpm.load_dataset("tfds:fashion_mnist", tfds_dir=str(tfds_directory), split=split)
    np.testing.assert_array_equal(np.unique(dataset[:], axis=0), np.unique(IMAGES[archive], axis=0))
    np.testing.assert_array_equal(dataset.labels, dataset[:][:, 0, 0, 0] % 10)
    assert dataset.classes[1] == "Trouser"


def test_prepared_directory_trains_without_tensorflow(tfds_directory, tmp_path):
    source = str(next(tfds_directory.glob("fashion_mnist/*.*")))
    config = write_config_file(tmp_path, data={"source": source}, train={"steps": 2})
    wait_for_exit(
        spawn_cli(
            "train", "--config", config, "--workdir", tmp_path / "run", prelude=HIDE_TENSORFLOW
        )
    )
    assert "Trouser" in (tmp_path / "run/config.toml").read_text()


def test_misspelled_split_suggests_closest_name(tfds_directory):
    with pytest.raises(ddpm.UserError, match="did you mean 'test'"):
        ddpm.load_dataset("tfds:fashion_mnist", tfds_dir=str(tfds_directory), split="tset")


@pytest.mark.parametrize(
    ("missing", "hint"),
    [
        ("tensorflow", r"pip install .*\[tfds\]"),
        ("array_record", "Linux with Python 3.14"),
        ("tensorflow_datasets", "Linux with Python 3.14"),
    ],
)
def test_missing_dependency_is_reported_before_download(missing, hint, tmp_path, monkeypatch):
    monkeypatch.setattr("ddpm_jax.data.tfds.subprocess", None)  # Prevents any download.
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == missing else find(name, *a)
    )
    with pytest.raises(ddpm.UserError, match=hint):
        ddpm.load_dataset("tfds:fashion_mnist", tfds_dir=str(tmp_path))
