"""`ddpm.evaluate`."""

import json
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array, make_uint8_images
from networks import POINTS, make_custom_model, make_muon_config

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.normalization import BYTES, Normalization

OPTIONS = {"features": "pixels", "num": 256, "sampler": "unipc", "steps": 12}


def compute_fid(model, data, **options):
    return ddpm.evaluate(model, data, ["fid"], **OPTIONS | options)["fid"]


def copy_condition(params, x_t, t, condition, labels=None):
    """Predicts x₀ as the upsampled condition, negated for class 1."""
    factor = x_t.shape[1] // condition.shape[1]
    x_0 = condition.repeat(factor, 1).repeat(factor, 2)
    return x_0 if labels is None else x_0 * (1 - 2 * labels).reshape(-1, 1, 1, 1)


def make_paired_model(condition, classes=()):
    schedule, shape = ddpm.cosine_schedule(50), (4, 4, 1)
    return ddpm.Model(
        schedule, jnp.zeros(()), copy_condition, shape, "x0", condition=condition, classes=classes
    )


def test_scores_match_command(cli, trained):
    flags = "--features pixels --num 12 --steps 2 --bound-images 4 --seed 3 --out scores.json"
    cli("evaluate", trained, *flags.split())
    results = json.loads(Path("scores.json").read_text())
    results["bits"] = results.pop("bits_per_dim")
    options = {"features": "pixels", "num": 12, "steps": 2, "bound_images": 4, "seed": 3}
    scores = ddpm.evaluate(ddpm.load(trained), "digits", **options)
    assert scores == {name: result["value"] for name, result in results.items()}


def test_returns_requested_metrics_as_floats():
    data = 0.3 + 0.5 * make_normal_array(256, 2)
    scores = ddpm.evaluate(make_gaussian_model(), data, metrics=["kid", "recall"], **OPTIONS)
    assert scores == {"kid": pytest.approx(0, abs=0.03), "recall": pytest.approx(1, abs=0.15)}
    assert {type(value) for value in scores.values()} == {float}


@pytest.mark.parametrize("kind", ["array", "dataset", "path"])
@pytest.mark.parametrize(("shift", "expected"), [(0, 0), (1, 2)])
def test_data_is_scaled_with_model_normalization(kind, shift, expected, tmp_path):
    model = make_gaussian_model(units=Normalization((280.0, 0.0), (10.0, 1e-3)))
    values = model.to_data(0.3 + shift + 0.5 * make_normal_array(1000, 2))
    np.save(tmp_path / "x.npy", values)
    data = {"array": values, "dataset": ddpm.load_dataset(values), "path": tmp_path / "x.npy"}
    assert compute_fid(model, data[kind]) == pytest.approx(expected, abs=0.2)


def test_volumes_are_supported():
    model = make_gaussian_model(shape=(2, 2, 1, 1))
    assert compute_fid(model, 0.3 + 0.5 * make_normal_array(1000, *model.shape)) < 0.05


def test_classes_are_sampled_equally_unless_labels_are_set():
    model = make_gaussian_model(mean=1, std=0.1, classes=("low", "high"))
    data = np.float32([[-1], [1]] * 128) + 0.1 * make_normal_array(256, 2)
    assert compute_fid(model, data) < 0.01
    assert compute_fid(model, data, labels="high") > 2


def test_paired_model_gets_conditions_with_matching_labels():
    conditions, labels = make_uint8_images(16, 4, 4, 1), np.repeat([0, 1], 8)
    images = np.concatenate([conditions[:8], 255 - conditions[8:]])
    model = make_paired_model(ConditionSpec((4, 4, 1), BYTES), classes=("0", "1"))
    data = ddpm.load_dataset(images, labels, condition=conditions)
    assert compute_fid(model, data, num=16) < 1e-3


def test_super_resolution_model_downscales_array():
    images = make_uint8_images(16, 2, 2, 1).repeat(2, 1).repeat(2, 2)
    model = make_paired_model(ConditionSpec((2, 2, 1), BYTES, is_downscaled=True))
    expected = compute_fid(model, ddpm.load_dataset(images, condition="downscale:2"), num=16)
    assert compute_fid(model, images, num=16) == expected


def test_custom_features_are_not_cached():
    model, data = make_gaussian_model(), 0.3 + 0.5 * make_normal_array(256, 2)
    expected = 4 * compute_fid(model, data, features=lambda x: x)
    assert compute_fid(model, data, features=lambda x: 2 * x) == pytest.approx(expected)


def test_custom_dataset_of_floats_reaches_features_as_uint8():
    images = make_uint8_images(16, 2, 2, 1)
    dataset = ddpm.Dataset(16, (2, 2, 1), images.__getitem__, "uint8")
    floats = replace(dataset, read=ddpm.to_float(images).__getitem__, fingerprint="float")
    model = make_gaussian_model(shape=(2, 2, 1))
    options = {"features": lambda x: x.reshape(len(x), -1), "num": 16}
    assert compute_fid(model, floats, **options) == compute_fid(model, dataset, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["recal"]}, "did you mean 'recall'"),
        ({"metrics": "bits"}, "bits needs"),
        ({"metrics": ["is"]}, "--features inception"),
        ({"features": "pixel"}, "did you mean 'pixels'"),
        ({"features": "inception"}, "--features pixels"),
        ({"num": 1}, "at least 2"),
        ({"model": "runs/digits"}, "ddpm.load"),
        ({"model": make_paired_model(ConditionSpec((4, 4, 1), BYTES))}, "paired data"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    model = options.get("model", make_gaussian_model())
    data = make_normal_array(8, *getattr(model, "shape", (2,)))
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.evaluate(**{"model": model, "data": data} | OPTIONS | options)


def test_callback_logs_scores(tmp_path):
    class LogKID(ddpm.Callback):
        def on_validation(self, step, model):
            return ddpm.evaluate(model, POINTS, ["kid"], "pixels", num=64)

    config, model = make_muon_config(3, choose_sampler=False), make_custom_model("plain")
    ddpm.train(config, tmp_path, model=model, data=POINTS, callbacks=[LogKID()])
    assert ddpm.read_metrics(tmp_path)[-1]["kid"] > 0
