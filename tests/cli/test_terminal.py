"""Help output, the suggested next command, and the shell or notebook environment."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SHALLOW, make_random_model, make_uint8_images, write_images
from processes import get_subprocess_options

import ddpm_jax as ddpm
from ddpm_jax.cli.hints import format_sample_hint
from ddpm_jax.cli.main import main
from ddpm_jax.data.config import DataConfig
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.normalization import BYTES


def parse_hint(workdir, data):
    return shlex.split(format_sample_hint(workdir, data).partition(": ")[2])


def test_help_omits_internal_fields(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    output = capsys.readouterr().out
    assert "--seed" in output and "--given" not in output and "--follows" not in output


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_succeeds_with_closed_pipe(arguments, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        try:
            main(arguments)
        except SystemExit as exit_request:
            assert exit_request.code == 0


@pytest.mark.parametrize(
    ("workdir", "data", "condition_size"),
    [
        ("Bob's run $1", DataConfig("targets", "my $inputs"), 8),
        ("-run", DataConfig("my $inputs", "downscale:2"), 4),
    ],
)
def test_paired_model_hint_runs(workdir, data, condition_size, cli):
    condition = ConditionSpec((condition_size, condition_size, 1), BYTES, bool(data.downscale))
    ddpm.save(make_random_model(SHALLOW, condition=condition), workdir)
    write_images("my $inputs", make_uint8_images(2, 8, 8))
    cli(*parse_hint(workdir, data)[1:], "--num", 4, "--steps", 2)
    assert Path("samples.png").exists()


def test_unpaired_model_hint_has_no_condition():
    assert parse_hint("run", DataConfig("digits"))[1:] == ["sample", "run"]


def test_hint_forwards_tfds_directory():
    arguments = parse_hint("run", DataConfig("tfds:mnist", "downscale:2", tfds_dir="/my data"))
    assert arguments[:2] == ["env", "TFDS_DATA_DIR=/my data"]


def test_hint_runs_without_activated_environment(monkeypatch):
    monkeypatch.setenv("PATH", "")
    program = parse_hint("run", DataConfig("digits"))[:-2]
    assert subprocess.run([*program, "--help"], **get_subprocess_options()).returncode == 0


@pytest.mark.parametrize(("backend", "expected"), [("uninstalled_inline", "None"), ("svg", "svg")])
def test_figures_render_under_any_mplbackend(backend, expected):
    program = """
import os
from ddpm_jax.figures.matplotlib_utils import create_figure, render_figure

render_figure(create_figure(1, 1))
import matplotlib
print(os.environ["MPLBACKEND"], matplotlib.get_backend(auto_select=False))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], **get_subprocess_options({"MPLBACKEND": backend})
    )
    assert result.stdout.endswith(f"{backend} {expected}\n")
