"""The ddpm-jax export format, in a local directory."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from autoencoders import save_autoencoder
from helpers import (
    assert_identical,
    make_gaussian_model,
    make_normal_array,
    make_random_model,
    snapshot_files,
)
from markdown_it import MarkdownIt

import ddpm_jax as ddpm
from ddpm_jax.config.redaction import redact_record
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.missing_mask import MissingMask
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.exporting import hub_directory
from ddpm_jax.exporting.sample_grid import render_sample_grid
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder
from ddpm_jax.interop.model_card import Provenance, render_model_card
from ddpm_jax.runtime import atomic_io
from ddpm_jax.storage.model_io import open_model_directory
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.storage.png import encode_png

GUIDED = make_random_model().replace(
    weaker=GuideParams(make_random_model(seed=1).params), defaults=SamplerDefaults("sde", 4, 1.5)
)
LAND_MASK = MissingMask.from_array(make_normal_array(8, 8, 2) > 1)
FIELD_UNITS = Normalization(
    (285.0, 0.0), (9.0, 3e-4), has_missing_values=True, missing_mask=LAND_MASK
)
MODELS = {
    "guided": GUIDED,
    "field": make_random_model(shape=(8, 8, 2), units=FIELD_UNITS, clip=None),
    "pair": make_random_model(condition=ConditionSpec((8, 8, 3), has_null_flag=True)),
    "student": make_random_model().replace(defaults=SamplerDefaults("ddpm", 2, times=(900, 300))),
}


@pytest.fixture
def export_without_sampling(monkeypatch, tmp_path):
    """Exports to "shared" in an empty directory, with a blank grid, which needs no compilation."""
    grid = encode_png(ddpm.image_grid(np.zeros((1, 8, 8, 1))), signed_as="samples.png")
    monkeypatch.setattr(hub_directory, "render_sample_grid", lambda model: (grid, "Blank."))
    monkeypatch.chdir(tmp_path)
    return lambda model, **options: ddpm.export(model, "shared", format="ddpm-jax", **options)


@pytest.mark.parametrize("name", MODELS)
def test_export_round_trips(name, export_without_sampling):
    export_without_sampling(MODELS[name])
    loaded = ddpm.load("shared")
    assert ModelSpec.from_model(loaded) == ModelSpec.from_model(MODELS[name])
    assert_identical(loaded, MODELS[name])


def test_guide_weights_round_trip(export_without_sampling):
    export_without_sampling(GUIDED)
    assert_identical(ddpm.load("shared").weaker.params, GUIDED.weaker.params)


def test_column_major_weights_round_trip(export_without_sampling):
    export_without_sampling(GUIDED.replace(params=jax.tree.map(np.asfortranarray, GUIDED.params)))
    assert_identical(ddpm.load("shared"), GUIDED)


def test_export_keeps_data_spec_of_run(export_without_sampling, trained):
    export_without_sampling(trained)
    actual, expected = (open_model_directory(path).read_record() for path in ("shared", trained))
    assert actual["dataset"]["spec"] == expected["dataset"]["spec"]


def test_export_contains_no_local_path(export_without_sampling, trained):
    config = Path(shutil.copytree(trained, "run")) / "config.toml"
    sources = 'source = "/secret/a"\ncondition = "secret.npy"\ntfds_dir = "/secret"'
    text = config.read_text().replace('source = "digits"', sources)
    config.write_text(text.replace("[train]", '[train]\ninit_from = "secret/parent"'))
    scores = {"kid": {"value": 0.25, "data": "secret", "sampler": "saved in secret.npz"}}
    export_without_sampling("run", scores=scores)
    content = b"".join(snapshot_files("shared").values())
    assert b"secret" not in content and os.fsencode(trained.parent) not in content
    assert b"Fine-tuned" in content and b"| `kid` | 0.25 |" in content


@pytest.fixture(scope="module")
def latent_model(tmp_path_factory):
    codec = load_autoencoder(save_autoencoder(directory := tmp_path_factory.mktemp("secret")))
    shutil.rmtree(directory)
    return make_random_model(shape=(4, 4, 4), clip=None).replace(codec=codec)


def test_local_autoencoder_is_copied_without_its_path(latent_model, export_without_sampling):
    export_without_sampling(latent_model)
    assert_identical(ddpm.load("shared").codec.params, latent_model.codec.params)
    assert b"secret" not in b"".join(snapshot_files("shared").values())


def test_autoencoder_path_in_downloaded_export_is_rejected(latent_model, export_without_sampling):
    export_without_sampling(latent_model)
    spec = Path("shared/model.json")
    spec.write_text(spec.read_text().replace('"source": ""', '"source": "/private"'))
    with pytest.raises(ddpm.UserError, match=r"autoencoder\.source is '/private'"):
        ddpm.load("shared")


def test_redaction_keeps_downscale_factor():
    record = {"data": {"source": "/photos", "condition": "downscale:4", "flip": True}}
    assert redact_record(record) == {"data": {"condition": "downscale:4", "flip": True}}


def test_data_source_in_downloaded_export_is_ignored(export_without_sampling):
    export_without_sampling(GUIDED)
    with open("shared/ddpm_jax.toml", "a") as file:
        file.write('[data]\nsource = "private.npy"\n')
    assert open_model_directory("shared").read_record()["data"] == {}


def test_grid_of_paired_model_uses_null_condition():
    received = []

    def apply_network(params, x_t, t, condition, condition_dropped):
        jax.debug.callback(lambda *inputs: received.append(inputs), condition, condition_dropped)
        return 0 * x_t

    spec = ConditionSpec((4, 4, 1), is_downscaled=True, has_null_flag=True)
    render_sample_grid(
        ddpm.Model(ddpm.linear_schedule(), (), apply_network, (8, 8, 1), condition=spec)
    )
    assert received and all(dropped.all() and not values.any() for values, dropped in received)


def test_class_names_stay_text_in_card():
    names = ("<script>", "[a](http://b)", "`x`", "a|b", "*c*", "line\n---\n# title", "![i](j)")
    scores = {"a|<b>": {"value": 1.0}}
    card = render_model_card(
        make_gaussian_model(classes=names), "ddpm-jax", "Usage", Provenance(scores=scores)
    )
    _, header, body = card.split("---\n", 2)
    assert yaml.safe_load(header) == {"library_name": "ddpm-jax", "tags": ["diffusion", "ddpm-jax"]}
    blocks = MarkdownIt().enable("table").parse(body)
    spans = [t.content for b in blocks for t in b.children or () if t.type == "code_inline"]
    assert spans == [*(name.replace("\n", r"\n") for name in names), "a|<b>"]


def test_replacing_export_requires_overwrite(export_without_sampling):
    export_without_sampling(GUIDED)
    with pytest.raises(ddpm.UserError, match="--overwrite"):
        export_without_sampling(MODELS["field"])


def test_overwrite_replaces_only_own_files(export_without_sampling):
    export_without_sampling(GUIDED)
    Path("shared/LICENSE").write_text("MIT")
    card = Path("shared/README.md")
    card.write_text(edited := card.read_text().replace("tags:", "license: mit\ntags:"))
    export_without_sampling(MODELS["field"], overwrite=True)
    assert card.read_text() == edited and ddpm.load("shared").shape == (8, 8, 2)
    expected = "LICENSE README.md ddpm_jax.toml model.json model.safetensors samples.png"
    assert sorted(os.listdir("shared")) == expected.split()


def test_overwrite_updates_unedited_card(export_without_sampling):
    export_without_sampling(GUIDED)
    export_without_sampling(GUIDED, overwrite=True, repository="me/digits")
    assert 'ddpm.load("me/digits")' in Path("shared/README.md").read_text()


@pytest.mark.parametrize("name", ["guide.safetensors", "samples.png"])
@pytest.mark.parametrize("has_export", [False, True])
def test_foreign_file_is_never_replaced(name, has_export, export_without_sampling):
    export_without_sampling(MODELS["field"]) if has_export else os.mkdir("shared")
    Path("shared", name).write_text("mine")
    with pytest.raises(ddpm.UserError, match=f"{name}, which this command did not write"):
        export_without_sampling(GUIDED, overwrite=True)


def test_interrupted_overwrite_leaves_complete_model(export_without_sampling, monkeypatch):
    old, new, write = GUIDED, MODELS["field"], atomic_io.write_atomically
    loaded_shapes = []

    def write_and_load(path, content):
        write(path, content)
        model = ddpm.load("shared")
        assert_identical(model, old if model.shape == old.shape else new)
        loaded_shapes.append(model.shape)

    export_without_sampling(old)
    monkeypatch.setattr(atomic_io, "write_atomically", write_and_load)
    export_without_sampling(new, overwrite=True)
    assert (loaded_shapes[0], loaded_shapes[-1]) == (old.shape, new.shape)


def test_export_recovers_from_failure_during_commit(export_without_sampling, monkeypatch):
    write = atomic_io.write_atomically

    def fail_on_weights(path, content):
        if path.parts[-2:] == ("shared", "model.safetensors"):
            raise OSError("No space left")
        write(path, content)

    export_without_sampling(GUIDED)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(atomic_io, "write_atomically", fail_on_weights)
        export_without_sampling(MODELS["field"], overwrite=True)
    export_without_sampling(MODELS["pair"], overwrite=True)
    assert ddpm.load("shared").condition and not Path("shared/.replacement").exists()


def replace_in_spec(**changes):
    return "model.json", lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", lambda content: content[:-1] + b"x", "SHA-256"),
        ("guide.safetensors", lambda content: b"version https://git-lfs", "SHA-256"),
        ("ddpm_jax.toml", lambda content: content.replace(b"= ", b"= 9", 1), "Upgrade"),
        ("ddpm_jax.toml", lambda content: content.replace(b"step = 0", b"step = []"), "step is"),
        (*replace_in_spec(shape=[8, 8, 3]), "does not fit"),
        (*replace_in_spec(shape=[8, 8, -1]), "shape is"),
        (*replace_in_spec(betas=[0.1, 2.0]), "betas"),
        (*replace_in_spec(units={"offset": [0, 1, 2]}), "units"),
        (*replace_in_spec(units={"missing_mask": {"shape": [8], "bits": "AAAA"}}), "missing_mask"),
        (*replace_in_spec(defaults={"sampler": "ddpm", "steps": 1, "times": [1000]}), "times"),
    ],
)
def test_corrupt_export_is_rejected(name, corrupt, message, export_without_sampling):
    export_without_sampling(GUIDED)
    Path("shared", name).write_bytes(corrupt(Path("shared", name).read_bytes()))
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.load("shared")


def test_card_reports_validation_loss_of_exported_step(export_without_sampling, trained):
    rows = [{"step": 8, "validation_loss": 0.5}, {"step": 10, "validation_loss": 0.125}]
    shutil.copytree(trained, "run")
    Path("run/metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    export_without_sampling("run")
    assert "| `validation_loss` | 0.125 |" in Path("shared/README.md").read_text()
    assert tomllib.loads(Path("shared/ddpm_jax.toml").read_text())["step"] == 10


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--format ddpm-jax --steps 3", "--steps has no effect without --format stablehlo"),
        ("--format ddpm-jax --repository name", "user/name"),
        ("--format stablehlo --label 1", "--label has no effect"),
        ("--format stablehlo --scores a.json", "--scores has no effect"),
    ],
)
def test_invalid_flag_is_named(flags, expected, run_cli_expecting_error, trained):
    assert expected in run_cli_expecting_error("export", trained, "--out", "out", *flags.split())
    assert not os.listdir()
