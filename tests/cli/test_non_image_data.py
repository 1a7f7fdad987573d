"""End-to-end tests on fields, signals, tables and paired data."""

import os

import jax
import numpy as np
import pytest
from helpers import (
    SHALLOW,
    make_normal_array,
    make_random_model,
    make_tiny_config,
    make_uint8_images,
    write_config_file,
    write_images,
)
from PIL import Image

import ddpm_jax as ddpm

SHORT_RUN = {"batch_size": 16, "checkpoint_every": 0, "milestone_every": 0, "log_every": 50}


def run_training(cli, directory, *flags, steps):
    settings = SHORT_RUN | {"steps": steps, "decay_steps": steps + 2, "sample_every": steps}
    data = {"image_size": None, "channels": None}
    config = write_config_file(
        directory,
        data=data,
        diffusion={"prediction": "v", "timesteps": 200},
        train=settings,
    )
    cli("train", "--config", config, "--workdir", "run", *flags)
    assert Image.open(f"run/samples/step_{steps:07}.png").width >= 400


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ((8, 8, 2), ()),
        pytest.param((16, 2), ("--data.layout", "NLC"), marks=pytest.mark.one_device),
        pytest.param((2,), (), marks=[pytest.mark.one_device, pytest.mark.optimized]),
    ],
)
def test_samples_have_original_units(shape, flags, cli, run_cli_expecting_error, tmp_path):
    mean, std = np.float32([2e-4, 285]), np.float32([3e-4, 9])
    count = 4000 // np.prod(shape[:-1], dtype=int)  # 4,000 values for each channel
    np.save("x.npy", mean + std * make_normal_array(max(count, 500), *shape))
    run_training(cli, tmp_path, "--data.source", "x.npy", *flags, steps=200)
    sampler = "sde" if shape[:-1] else "ddpm"  # A convolution is slow at ddpm's 200 steps.
    cli("sample", "run", "--num", count, "--sampler", sampler, "--out", "samples.npy")
    samples = np.load("samples.npy")
    assert samples.dtype == np.float32 and samples.shape[1:] == shape
    np.testing.assert_allclose((samples.reshape(-1, 2).mean(0) - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose(samples.reshape(-1, 2).std(0), std, rtol=0.1)

    assert ".npy" in run_cli_expecting_error("sample", "run", "--out", "samples.npz")
    assert "--features pixels" in run_cli_expecting_error("evaluate", "run")
    assert "bits needs" in run_cli_expecting_error("evaluate", "run", "--metrics", "bits")
    assert "cannot express" in run_cli_expecting_error("export", "run", "--out", "pipeline")
    table = cli("evaluate", "samples.npy", "--data.source", "x.npy", "--features", "pixels", *flags)
    assert abs(float(table.splitlines()[1].split()[1])) < 0.05


def test_paired_model_follows_condition(cli, run_cli_expecting_error, tmp_path, key):
    """Each image is its condition's negative, so flipping only one of the two would fail."""
    halves = np.uint8(255 * (make_uint8_images(32, 1, 2) > 127)).repeat(8, 1).repeat(4, 2)
    write_images("conditions", halves), write_images("targets", 255 - halves)
    run_training(
        cli, tmp_path, "--data.source", "targets", "--data.condition", "conditions", steps=250
    )
    assert "--condition" in run_cli_expecting_error("sample", "run")
    for sampler, guidance in (("ddpm", 1), ("unipc", 1.5), ("tuned", 1)):
        flags = ("--sampler", sampler, "--steps", 5, "--guidance", guidance, "--num", 40)
        cli("sample", "run", "--condition", "conditions", *flags, "--out", f"{sampler}.npz")
        samples = np.load(f"{sampler}.npz")["arr_0"][..., 0]
        assert np.mean((samples > 127) == (np.resize(halves, samples.shape) == 0)) > 0.97
    condition = ddpm.to_float(halves[:3, ..., None].repeat(3, -1))
    x = ddpm.sample(ddpm.load("run"), key, 3, steps=5, condition=condition)
    assert np.mean(x * condition < 0) > 0.97
    assert "bits" in cli(
        "evaluate", "run", "--features", "pixels", "--num", 4, "--steps", 2, "--bound-steps", 8
    )


def test_super_resolution_accepts_either_input_size(cli, tmp_path):
    write_images("large", make_uint8_images(4, 8, 8, 3))
    run_training(
        cli, tmp_path, "--data.source", "large", "--data.condition", "downscale:4", steps=3
    )
    write_images("small", ddpm.load_dataset("large", condition="downscale:4").condition[:])
    for source in ("large", "small", "small/0000.png"):
        cli(
            "sample",
            "run",
            "--condition",
            source,
            "--num",
            2,
            "--steps",
            2,
            "--out",
            f"{os.path.basename(source)}.npy",
        )
    large, small, single = (np.load(f"{name}.npy") for name in ("large", "small", "0000.png"))
    np.testing.assert_array_equal(large, small)
    assert ddpm.load("run").condition.is_downscaled
    assert np.array_equal(single[0], small[0]) and not np.array_equal(single[1], small[1])


@pytest.mark.parametrize("classes", [(), ("b",)])
def test_fine_tuning_with_new_conditioning_preserves_outputs(classes, tmp_path):
    parent = make_random_model(SHALLOW, schedule=ddpm.cosine_schedule(50), classes=classes)
    ddpm.save(parent, tmp_path / "parent")
    data = ddpm.load_dataset(
        make_uint8_images(8, 8, 8), labels=["a", "b"] * 4, condition=make_uint8_images(8, 8, 8, 3)
    )
    settings = {"steps": 1, "lr": 1e-12, "init_from": str(tmp_path / "parent")}
    config = make_tiny_config(model={"conditional": True}, train=settings)
    child = ddpm.train(config, tmp_path / "run", data=data)
    assert set(child.classes) == {"a", "b"} and jax.tree.structure(child) == jax.tree.structure(
        ddpm.load(tmp_path / "run")
    )
    x, condition = make_normal_array(2, 8, 8, 1), make_normal_array(2, 8, 8, 3, seed=1)
    np.testing.assert_allclose(child(x, 5, "a", condition=condition), parent(x, 5), atol=1e-5)
    np.testing.assert_allclose(
        child(x, 5, "b", condition=condition), parent(x, 5, *classes), atol=1e-5
    )
