"""Commands locate a run's data from any working directory."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_uint8_images, snapshot_files, write_config_file, write_images

import ddpm_jax as ddpm

EVALUATE_FLAGS = ("--features", "pixels", "--num", 4, "--steps", 2, "--metrics", "fid")


@pytest.fixture
def project(cli, tmp_path):
    write_images("project/images", make_uint8_images(8, 8, 8), suffix=".bmp")
    config = write_config_file(tmp_path, data={"source": "images"}, train={"steps": 2})
    os.chdir("project")
    cli("train", "--config", config, "--workdir", "run")
    os.chdir(tmp_path)


def test_evaluate_finds_training_data_by_fingerprint(cli, run_cli_expecting_error, project):
    def compute_fid(run):
        return cli("evaluate", run, *EVALUATE_FLAGS).split()[1]

    write_images(
        "images", make_uint8_images(8, 8, 8, seed=1) // 4, suffix=".bmp"
    )  # The same names and sizes
    expected = cli(
        "evaluate", "project/run", *EVALUATE_FLAGS, "--data.source", "project/images"
    ).split()[1]
    assert compute_fid("project/run") == expected
    os.rename("project", "moved")
    assert compute_fid("moved/run") == expected
    shutil.copytree("images", "moved/images", dirs_exist_ok=True)
    assert "other data now" in run_cli_expecting_error("evaluate", "moved/run", *EVALUATE_FLAGS)


def test_stored_config_resumes_with_moved_data(cli, project):
    os.rename("project/images", "elsewhere")
    command = ("train", "--config", "project/run/config.toml", "--data.source", "elsewhere")
    before = snapshot_files(".")
    cli(*command, "--train.steps", 1, "--train.log-every", 7)
    assert snapshot_files(".") == before
    cli(*command, "--train.steps", 3)
    assert [row["step"] for row in ddpm.read_metrics("project/run")] == [1, 2, 3]
    assert not os.path.exists("runs") and "fid" in cli("evaluate", "project/run", *EVALUATE_FLAGS)


def test_run_resumes_after_moving_with_its_validation_data(cli, tmp_path):
    for seed, name in enumerate(("images", "held_out")):
        write_images(f"project/{name}", make_uint8_images(8, 8, 8, seed=seed))
    config = write_config_file(
        tmp_path, data={"source": "project/images", "validation": "project/held_out"}
    )
    cli("train", "--config", config, "--workdir", "project/run", "--train.steps", 1)
    os.rename("project", "moved")
    cli("train", "--config", "moved/run/config.toml", "--train.steps", 2)
    assert "validation_loss" in ddpm.read_metrics("moved/run")[1]


def test_mistyped_key_in_stored_config_is_reported(run_cli_expecting_error, project):
    config = Path("project/run/config.toml")
    config.write_text(config.read_text().replace("image_size", "image_sise"))
    assert "did you mean 'data.image_size'" in run_cli_expecting_error(
        "evaluate", "project/run", *EVALUATE_FLAGS
    )


def test_bound_subsamples_sorted_data_at_random(cli, trained):
    flat, noisy = np.zeros((100, 8, 8), np.uint8), make_uint8_images(100, 8, 8)
    for name, images in {"flat": flat, "noisy": noisy, "both": np.vstack([flat, noisy])}.items():
        np.savez(name, x_train=images, y_train=np.arange(len(images)) // 100)

    def compute_bits(name):
        flags = ("--metrics", "bits", "--bound-images", 40, "--out", "a.json", "--overwrite")
        cli("evaluate", trained, "--data.source", f"{name}.npz", *flags)
        return json.loads(Path("a.json").read_text())["bits_per_dim"]["value"]

    low, high, both = compute_bits("flat"), compute_bits("noisy"), compute_bits("both")
    assert (both - low) / (high - low) == pytest.approx(0.5, abs=0.2) and compute_bits(
        "both"
    ) == both


def test_paths_may_contain_special_characters(cli, tmp_path):
    source, run = os.fsdecode(b"caf\xe9"), os.fsdecode(b"runs/try [1] *?%20#|\xe9")
    write_images(source + os.fsdecode(b"/\xff"), make_uint8_images(8, 8, 8))
    command = (
        "train",
        "--config",
        write_config_file(tmp_path),
        "--data.source",
        source,
        "--workdir",
        run,
    )
    for steps in (2, 3):
        cli(*command, "--train.steps", steps)
    assert "fid" in cli("evaluate", run, *EVALUATE_FLAGS)
    assert [row["step"] for row in ddpm.read_metrics(run)] == [1, 2, 3]
