"""Commands delete only files that they wrote, and never an input."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SHALLOW, make_random_model, make_uint8_images, snapshot_files, write_config_file
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.runtime import atomic_io
from ddpm_jax.storage.sample_writer import SampleWriter

FAST_SAMPLING = ("--num", 4, "--steps", 2)


@pytest.fixture
def after_batch(monkeypatch):
    """Returns a function that registers a callback to run after each written batch."""

    def register_callback(callback):
        add = SampleWriter.add_batch
        monkeypatch.setattr(
            SampleWriter, "add_batch", lambda *arguments: (add(*arguments), callback())
        )

    return register_callback


def write_image(name):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(make_uint8_images(8, 8)).save(name, "PNG")
    return Path(name).read_bytes()


def test_overwrite_preserves_foreign_numbered_images(cli, run_cli_expecting_error, trained):
    write_image("mine/000001.png")
    cli("sample", trained, *FAST_SAMPLING, "--out", "retouched")
    image = Image.open("retouched/000002.png")
    image.putpixel((0, 0), image.getpixel((0, 0)) ^ 1)
    image.save("retouched/000002.png")
    for directory in ("mine", "retouched"):
        before = snapshot_files(directory)
        for flags in ((), ("--overwrite",)):
            message = run_cli_expecting_error(
                "sample", trained, *FAST_SAMPLING, "--out", directory, *flags
            )
            assert "did not write" in message and "--overwrite" not in message
        assert snapshot_files(directory) == before


def test_files_created_during_sampling_are_preserved(cli, trained, after_batch):
    names = ("set/notes.png", "set/000077.png", "set.partial/mine.png", "a.npz")
    after_batch(lambda: [write_image(name) for name in names])
    assert "a_2.npz" in cli("sample", trained, *FAST_SAMPLING, "--out", "a.npz")
    assert len(np.load("a_2.npz")["arr_0"]) == 4
    shutil.rmtree("set"), shutil.rmtree("set.partial")
    cli("sample", trained, *FAST_SAMPLING, "--out", "set")
    assert len(os.listdir("set")) == 6 and os.listdir("set.partial") == ["mine.png"]
    assert {Path(name).read_bytes() for name in names} == {write_image("expected.png")}


def test_sampling_resumes_after_file_name_collision(
    cli, run_cli_expecting_error, trained, after_batch
):
    after_batch(lambda: write_image("set/000001.png"))
    assert "000001.png" in run_cli_expecting_error(
        "sample", trained, *FAST_SAMPLING, "--out", "set"
    )
    after_batch(pytest.fail)
    os.rename("set/000001.png", "mine.png")
    cli("sample", trained, *FAST_SAMPLING, "--out", "set")
    assert len(os.listdir("set")) == 4


def test_output_never_overwrites_input(cli, run_cli_expecting_error, saved_unet, tmp_path):
    np.savez("data.npz", images=make_uint8_images(8, 8, 8))
    cli(
        "train",
        "--config",
        write_config_file(tmp_path, data={"source": "data.npz"}, train={"steps": 1}),
    )
    cli("sample", "runs/tiny", *FAST_SAMPLING, "--out", "samples.npz")
    cli("export", saved_unet, "--out", "pipeline")
    write_image("photo.png"), write_image("mask.png")
    os.symlink("data.npz", "link.npz")
    before, evaluate_command = (
        snapshot_files("."),
        "evaluate samples.npz --data.source data.npz --features pixels",
    )
    for command in (
        "sample runs/tiny --out data.npz",
        "sample runs/tiny --out runs/../link.npz",
        f"{evaluate_command} --out samples.npz",
        f"{evaluate_command} --out data.npz",
        "evaluate runs/tiny --out runs/tiny/model.json",
        "redraw runs/tiny photo.png --out photo.png",
        "inpaint runs/tiny photo.png mask.png --out mask.png",
        "interpolate runs/tiny photo.png mask.png --out mask.png",
        "plot noising photo.png --out photo.png",
        "export pipeline --out pipeline",
    ):
        for flags in ((), ("--overwrite",)):
            message = run_cli_expecting_error(*command.split(), *flags)
            assert "input" in message and "--overwrite" not in message, command
    assert snapshot_files(".") == before


def test_concurrent_jobs_never_share_output(cli, run_cli_expecting_error, trained):
    for out in ("a.npz", "a.png", "directory"):
        with atomic_io.reserve_file(out, overwrite=False):
            message = run_cli_expecting_error(
                "sample", trained, *FAST_SAMPLING, "--out", f"./{out}", "--overwrite"
            )
        assert "Another process" in message
    with atomic_io.reserve_unique_path("samples.png") as first:
        assert cli("sample", trained, *FAST_SAMPLING) == "Wrote samples_2.png\n"
    assert first.name == "samples.png" and os.listdir() == ["samples_2.png"]


@pytest.mark.parametrize("kind", ["StableDiffusionPipeline", "DDPMPipeline"])
def test_export_preserves_foreign_pipeline(kind, cli, run_cli_expecting_error, saved_unet):
    for flags in ((), ("--overwrite",)):
        cli("export", saved_unet, "--out", "pipeline", *flags)
    index = Path("pipeline/model_index.json")
    foreign_metadata = {"_class_name": kind, "_diffusers_version": "0.30.0"}
    index.write_text(json.dumps(json.loads(index.read_text()) | foreign_metadata))
    before = snapshot_files("pipeline")
    assert "did not write" in run_cli_expecting_error(
        "export", saved_unet, "--out", "pipeline", "--overwrite"
    )
    assert snapshot_files("pipeline") == before


def test_class_grid_has_exactly_num_samples(cli):
    ddpm.save(make_random_model(SHALLOW, classes=tuple("abcdefghij")), "model")
    cli("sample", "model", "--num", 64, "--steps", 2)
    grid = np.pad(Image.open("samples.png"), (0, 2), constant_values=255).reshape(10, 58, 7, 58)
    assert (grid.min((1, 3)) < 255).sum(1).tolist() == [7] * 4 + [6] * 6


def test_numeric_label_is_parsed_as_class_name(cli, run_cli_expecting_error, key):
    model = make_random_model(SHALLOW, classes=("1", "2", "10", "\ud55c"))
    ddpm.save(model, "model")
    assert "'0'" in run_cli_expecting_error("sample", "model", "--label", 0)
    for name, index in (("1", 0), ("10", 2), ("\u1112\u1161\u11ab", 3)):
        cli("sample", "model", *FAST_SAMPLING, "--label", name, "--out", f"{index}.npz")
        samples = np.load(f"{index}.npz")
        assert samples["classes"][samples["arr_1"]].tolist() == [model.classes[index]] * 4
        assert ddpm.load_dataset(f"{index}.npz").classes == (model.classes[index],)
        by_name, by_index = (ddpm.sample(model, key, 4, steps=2, labels=x) for x in (name, index))
        np.testing.assert_array_equal(by_name, by_index)
        np.testing.assert_allclose(samples["arr_0"].astype(int), ddpm.to_uint8(by_name), atol=1)


def test_unknown_label_error_truncates_class_list(run_cli_expecting_error):
    ddpm.save(make_random_model(SHALLOW, classes=tuple(f"n{i:08}" for i in range(50_000))), "model")
    assert len(run_cli_expecting_error("sample", "model", "--label", "zebra")) < 300
