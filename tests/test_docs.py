import re
import shutil
import subprocess
import sys
import zipfile

import nbclient
import nbformat
import pytest
from helpers import (
    PUBLIC,
    ROOT,
    SHALLOW,
    make_random_model,
    make_uint8_images,
    write_rows_config_file,
)
from PIL import Image
from processes import get_subprocess_options

import ddpm_jax as ddpm
from ddpm_jax.config.loading import list_presets

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_SIZES = """
import shallow_network, compile_savings, ddpm_jax

shallow_network.NETWORKS["unet"] = shallow_network.NETWORKS["shallow"]
compile_savings.install_compile_savings()
ddpm_jax.start_jax()
POINT_STEPS = POINT_COUNT = DIGIT_STEPS = FIELD_STEPS = PHOTO_STEPS = 5
WIDTHS, MODEL, STEPS, SIZE, PHOTOS, HELD_OUT = (8,), "small", 4, 32, ".", "0.jpg"
"""


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_shows_figures(path, tmp_path, monkeypatch):
    env = get_subprocess_options({"PYTHONPATH": f"{ROOT}:{ROOT}/tests"})["env"]
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(path.stem != "forward_process")  # It runs long.
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    ddpm.save(make_random_model(SHALLOW, (8, 8, 3)), tmp_path / "small")
    for index, image in enumerate(make_uint8_images(2, 32, 48, 3)):
        Image.fromarray(image).save(tmp_path / f"{index}.jpg")
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        assert not re.search(r"ddpm_jax\.|\._[a-z]", cell.source)
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = SMALL_SIZES
    nbclient.execute(notebook, cwd=tmp_path, timeout=240)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


def test_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ddpm.save(
        make_random_model(SHALLOW, (8, 8, 3)), PUBLIC
    )  # A local directory takes precedence over a Hub id.
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S):
        exec(block, names)
    assert names["images"].shape[1:] == (8, 8, 3) and (tmp_path / "grid.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    def is_valid_link(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not is_valid_link(link)] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    documented = re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text())
    assert [name for name in ddpm.__all__ if getattr(ddpm, name).__name__ not in documented] == []


def test_wheel_works_outside_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ddpm_jax", source / "ddpm_jax")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True
    )
    wheel = next(source.glob("dist/*.whl"))
    shipped = ["py.typed", "__init__.pyi", *(f"presets/{name}.toml" for name in list_presets())]
    assert {f"ddpm_jax/{name}" for name in shipped} <= set(zipfile.ZipFile(wheel).namelist())

    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    config = write_rows_config_file(tmp_path, architecture="mlp", train={"steps": 1})
    for command in (f"train --config {config}", "sample runs/tiny --num 4 --steps 2"):
        script = ["env", f"PYTHONPATH={site}", site / "bin/ddpm-jax", *command.split()]
        subprocess.run(script, cwd=tmp_path, check=True)
    assert (tmp_path / "samples.png").exists()


@pytest.mark.one_device
def test_extending_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S):
        exec(block, names)
    assert names["images"].shape == (4, 8, 8, 1) and names["state"].step == 3
    losses = [
        line["validation_loss"]
        for line in ddpm.read_metrics("runs/transformer")
        if "training_loss" in line
    ]
    assert losses[-1] < losses[0]
