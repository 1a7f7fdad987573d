import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from helpers import ROOT, SHALLOW, make_random_model, make_uint8_images, write_config_file
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.cli import train
from ddpm_jax.cli.main import COMMANDS

FAST_SAMPLING = ("--num", 4, "--steps", 2)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(make_uint8_images(8, 8)).save(tmp_path / "photo.png")
    return "photo.png"


def test_help_imports_no_jax():
    code = (
        "import sys, contextlib; from ddpm_jax.cli.main import main, COMMANDS\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "assert 'jax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.count("usage: ddpm-jax") == len(COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "preset", "workdir"),
    [
        ("", "digits", "runs/digits"),
        ("--config cifar10", "cifar10", "runs/cifar10"),
        ("--data.source ./cats/", "photos", "runs/photos-cats"),
        ("--data.source=faces.npy", "small_images", "runs/small_images-faces"),
        ("--config digits --data.source x.npz", "digits", "runs/digits-x"),
    ],
)
def test_source_selects_default_preset_and_workdir(arguments, preset, workdir):
    options = train._get_flag_defaults(arguments.split())
    assert (options.config, options.workdir) == (preset, workdir)


def test_dry_run_writes_nothing_without_data(cli, tmp_path):
    config = write_config_file(tmp_path, data={"source": "not_there.npy"})
    output = cli("train", "--config", config, "--train.lr", "0.5", "--dry-run")
    assert tomllib.loads(output)["train"]["lr"] == 0.5
    assert all(word in output for word in ("Parameters", "FLOPs", "Memory"))
    assert os.listdir(tmp_path) == ["tiny.toml"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trian", "did you mean 'train'"),
        ("train --train.stepz 3", "train.steps"),
        ("train --train.batch-size 7", "Use 8"),
        ("train --config cifar", "did you mean 'cifar10'"),
        ("train --config photos", "--data.source"),
        ("train --data.source nowhere", "nowhere does not exist"),
        ("train --config cifar10 --data.image-size 4", "downsamples by 8"),
        ("train --train.init-from m --model.blocks 3", "model.blocks cannot be set"),
        ("train --cluster.num-processes 2", "all three"),
        ("sample runs/nowhere", "does not exist"),
        ("sample RUN --steps 51", "from 1 to 50"),
        ("sample RUN --step best", "never validated"),
        ("sample RUN --num 0", "num is 0"),
        ("sample RUN --label 3", "no classes"),
        ("sample RUN --out grid.jpg", "not a .png"),
        ("sample RUN --num 50000", ".npz"),
        ("sample RUN --sampler tuned --steps 21", "1 to 20"),
        ("evaluate RUN --inception-weights none.pth", "none.pth"),
        ("evaluate RUN --features pixels --inception-weights a.pth", "--inception-weights has no"),
        ("evaluate RUN --metrics bits --steps 3", "--steps has no effect"),
        ("evaluate RUN --metrics fid --bound-images 3", "--bound-images has no effect"),
        ("export RUN --out x --dtype bfloat16", "--dtype has no effect"),
        ("train --loss.low-noise-share 0.5", "loss.low_noise_share has no effect"),
        ("train --loss.label-dropout 0.5", "loss.label_dropout has no effect"),
        ("train --data.split test", "data.split has no effect"),
        ("train --model.head-width 8", "model.head_width has no effect"),
        ("train --model.widths 100000000 8", "at most 4096"),
        ("train --model.blocks 1000000000", "1 to 32"),
        ("train --model.widths 4096 4096 4096 --model.blocks 32", "Reduce --model.widths"),
        ("train --model.norm-eps nan", "norm_eps is nan"),
        ("train --steps 3", "did you mean --train.steps"),
        ("train --train.steps many", "--train.steps"),
        ("train --train.steps", "--train.steps needs a value"),
        ("sample", "Give MODEL"),
        ("sample RUN --sampler euler", "ddim, ddpm, dpm++"),
        ("sample RUN --guidance nan", "--guidance is nan"),
        ("plot", "noising"),
        ("redraw RUN none.png", "none.png"),
        ("plot loss .", "not a training run"),
    ],
)
def test_user_error_prints_at_most_two_lines(
    arguments, expected, run_cli_expecting_error, trained, tmp_path
):
    assert expected in run_cli_expecting_error(
        *(trained if word == "RUN" else word for word in arguments.split())
    )
    assert not os.listdir(tmp_path)


@pytest.mark.one_device
def test_out_of_memory_error_suggests_flags(run_cli_expecting_error, tmp_path):
    np.save(tmp_path / "x.npy", make_uint8_images(1, 512, 512))
    oversized_model = {"widths": [8], "attention": [0], "head_width": 1}
    config = write_config_file(
        tmp_path,
        architecture="unet",
        data={"source": "x.npy", "image_size": 512},
        model=oversized_model,
    )
    message = run_cli_expecting_error("train", "--config", config)
    assert "--train.accumulate" in message and "remat" not in message


def test_all_output_formats_match_python_samples(cli, trained, key):
    expected = ddpm.to_uint8(np.asarray(ddpm.sample(ddpm.load(trained), key, 4, steps=2)))
    for out in ("a.npz", "directory", "grid.png"):
        cli("sample", trained, *FAST_SAMPLING, "--out", out)
    samples = np.load("a.npz")["arr_0"]
    assert samples.dtype == np.uint8
    np.testing.assert_allclose(samples.astype(int), expected, atol=1)
    np.testing.assert_array_equal(ddpm.load_dataset("directory", channels=1)[:], samples)
    np.testing.assert_array_equal(Image.open("grid.png"), ddpm.image_grid(samples))


def test_existing_output_requires_overwrite(cli, run_cli_expecting_error, trained):
    for out in ("a.npz", "directory", "grid.png"):
        cli("sample", trained, *FAST_SAMPLING, "--out", out)
        assert "--overwrite" in run_cli_expecting_error(
            "sample", trained, *FAST_SAMPLING, "--out", out
        )
        cli("sample", trained, "--num", 2, "--steps", 2, "--out", out, "--overwrite")
    assert len(os.listdir("directory")) == len(np.load("a.npz")["arr_0"]) == 2


def test_overwrite_rejects_directory_with_other_files(run_cli_expecting_error, trained, photo):
    assert "did not write" in run_cli_expecting_error(
        "sample", trained, *FAST_SAMPLING, "--out", ".", "--overwrite"
    )


def test_default_output_gets_unused_name(cli, trained):
    assert [cli("sample", trained, *FAST_SAMPLING) for _ in "ab"] == [
        "Wrote samples.png\n",
        "Wrote samples_2.png\n",
    ]


def test_conditional_grid_has_one_row_per_class(cli):
    ddpm.save(make_random_model(SHALLOW, classes=("cat", "dog", "fox")), "model")
    cli("sample", "model", "--num", 6, "--steps", 2, "--guidance", 2)
    assert Image.open("samples.png").size == (2 * 58 - 2, 3 * 58 - 2)


def test_label_selects_class_by_name(cli, run_cli_expecting_error):
    ddpm.save(make_random_model(SHALLOW, classes=("cat", "dog", "fox")), "model")
    cli("sample", "model", *FAST_SAMPLING, "--label", "dog", "--out", "dogs.npz")
    assert np.load("dogs.npz")["arr_1"].tolist() == [1] * 4
    assert "did you mean 'dog'" in run_cli_expecting_error("sample", "model", "--label", "dogs")


def test_saved_samples_score_same_as_model(cli, trained):
    sampling, pixel_features = ("--num", 12, "--steps", 2), ("--features", "pixels")
    table = cli(
        "evaluate", trained, *sampling, *pixel_features, "--bound-images", 4, "--out", "a.json"
    )
    cli("sample", trained, *sampling, "--out", "a.npz")
    cli("evaluate", "a.npz", "--data.source", "digits", *pixel_features, "--out", "b.json")
    with open("a.json") as a, open("b.json") as b:
        from_model, saved = json.load(a), json.load(b)
    assert "samples 12; sampler ddpm, 2 steps; features pixels" in table
    assert (
        from_model["bits_per_dim"]["images"] == 4
        and "no test split" in from_model["bits_per_dim"]["data"]
    )
    for metric in ("fid", "kid"):
        assert saved[metric]["value"] == pytest.approx(from_model[metric]["value"])


def test_inpaint_changes_only_masked_pixels(cli, trained, photo):
    mask = np.arange(64).reshape(8, 8) < 24
    Image.fromarray(mask).save("mask.png")
    cli("inpaint", trained, photo, "mask.png", "--steps", 4)
    before, after = (np.asarray(Image.open(name)) for name in (photo, "inpainted.png"))
    np.testing.assert_array_equal(after[~mask], before[~mask])
    assert np.mean(after[mask] != before[mask]) > 0.8


def test_redraw_from_first_timestep_changes_little(cli, trained, photo):
    cli("redraw", trained, photo, "--t", 0)
    before, after = (np.asarray(Image.open(name), int) for name in (photo, "redrawn.png"))
    assert 0 < np.abs(after - before).mean() < 12


def test_exported_pipeline_loads(cli, saved_unet):
    cli("export", saved_unet, "--out", "pipeline")
    assert ddpm.load("pipeline").schedule == ddpm.cosine_schedule(50)


def test_inversion_round_trip_matches_python(cli, trained, key):
    images, model = ddpm.load_dataset("digits")[:4], ddpm.load(trained)
    np.save("images.npy", images)
    cli("invert", trained, "images.npy", "--steps", 4)
    x_T = ddpm.invert(model, ddpm.to_float(images), sampler="unipc", steps=4)
    np.testing.assert_allclose(np.load("x_T.npy"), x_T, atol=1e-3)
    cli("sample", trained, "--noise", "x_T.npy", "--steps", 4, "--out", "again.npy")
    expected = model.to_data(ddpm.sample(model, key, x_T=x_T, sampler="unipc", steps=4))
    np.testing.assert_allclose(np.load("again.npy"), expected, atol=0.5)


def test_integer_noise_is_rejected(run_cli_expecting_error, trained):
    np.save("images.npy", make_uint8_images(4, 8, 8, 1))
    assert "finite floats" in run_cli_expecting_error("sample", trained, "--noise", "images.npy")
