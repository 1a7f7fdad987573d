import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, make_uint8_images, write_images, write_rows_config_file
from processes import spawn_cli_in_new_interpreter, wait_for_exit

import ddpm_jax as ddpm
from ddpm_jax.runtime import cache


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_changed_images_replace_cache_entry(cache_directory, tmp_path):
    datasets = []
    for seed in range(3):
        write_images(tmp_path / "images", make_uint8_images(1, 8, 8, 3, seed=seed), suffix=".bmp")
        os.utime(tmp_path / "images/0000.bmp", (0, 0))
        datasets.append(ddpm.load_dataset(tmp_path / "images"))
        np.testing.assert_array_equal(datasets[-1][:], make_uint8_images(1, 8, 8, 3, seed=seed))
    assert len(list(cache_directory.glob("data/*.raw"))) == 1
    assert len({dataset.fingerprint for dataset in datasets}) == 1  # Stored runs rely on it.
    assert len({dataset.contents for dataset in datasets}) == 3


def test_eviction_deletes_least_recently_used_entry_and_no_user_file(
    cache_directory, monkeypatch, cli
):
    monkeypatch.setenv("DDPM_JAX_CACHE_GB", "2.5e-6")
    (cache_directory / "data").mkdir(parents=True)
    (cache_directory / "data/mine.npy").write_bytes(bytes(5000))
    keys = [("data", letter * 24, "0" * 24, ".json") for letter in "abc"]
    for age, key in zip((1, 2, 0), keys, strict=True):
        cache.write_entry(*key, bytes(1000))
        os.utime(next(cache_directory.glob(f"data/{key[1]}*")), (1e9 - age, 1e9 - age))
    assert [cache.read_entry(*key) is not None for key in keys] == [True, False, True]
    assert "in 2 files" in cli("cache").splitlines()[-1]
    assert "in 0 files" in cli("cache", "--clear").splitlines()[-1]
    assert os.listdir(cache_directory / "data") == ["mine.npy"]


@pytest.mark.parametrize("failure", ["full", "unwritable"])
def test_evaluate_works_without_usable_cache(
    failure, cache_directory, tmp_path, monkeypatch, cli, trained
):
    if failure == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    else:
        cache_directory.write_text("not a directory")
    write_images("images", make_uint8_images(4, 8, 8))
    flags = ("--features", "pixels", "--num", 4, "--steps", 2, "--metrics", "fid")
    assert "fid" in cli("evaluate", trained, *flags, "--data.source", "images")


def test_training_works_without_home_or_passwd_entry(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pwd\n"
        "for name in ('HOME', 'USER', 'LOGNAME', 'XDG_CACHE_HOME', 'DDPM_JAX_CACHE'):\n"
        "    os.environ.pop(name, None)\n"
        "pwd.getpwuid = {}.__getitem__\n"
    )
    config = write_rows_config_file(tmp_path, architecture="mlp", train={"steps": 1})
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    wait_for_exit(spawn_cli_in_new_interpreter("train", "--config", config, env=env, cwd=tmp_path))
    assert (tmp_path / "runs/tiny/checkpoints/1").exists() and not (tmp_path / "~").exists()
