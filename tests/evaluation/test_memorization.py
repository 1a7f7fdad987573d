"""Pretrained DINOv2, the patch distance, and the memorization score."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from helpers import compute_relative_error, make_normal_array, make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.evaluation.sliced_wasserstein import compute_patch_distance

REPOSITORY = "facebook/dinov2-small"


@pytest.mark.parametrize(("side", "channels"), [(224, 3), (112, 1)])
@pytest.mark.one_device
def test_dinov2_matches_transformers(side, channels, monkeypatch):
    monkeypatch.setattr("ddpm_jax.evaluation.features.IMAGES_PER_DEVICE", {"cpu": 2})
    images = (
        ddpm.load_dataset("digits", image_size=32, channels=channels)[:2] // 2
        + make_uint8_images(2, 32, 32, channels) // 4
    )

    def resize_plane(plane):
        return Image.fromarray(np.float32(plane / 255)).resize(
            (side, side), Image.Resampling.BICUBIC
        )

    x = torch.tensor(
        np.array([[resize_plane(p) for p in image.transpose(2, 0, 1)] for image in images])
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(REPOSITORY)((x.clamp(0, 1) - mean) / std)
    assert (
        compute_relative_error(ddpm.dinov2_features(side)(images), expected.pooler_output.numpy())
        < 1e-3
    )


def test_patch_distance_detects_blur_or_tint():
    real, other = make_normal_array(32, 16, 16, 3), make_normal_array(32, 16, 16, 3, seed=1)
    blurred = (other + np.roll(other, 1, 1)) / np.sqrt(2)
    assert 2 * compute_patch_distance(other, real) < min(
        compute_patch_distance(x, real) for x in (blurred, other + 0.5)
    )


@pytest.mark.parametrize("has_test_split", [False, True])
def test_copies_metric_detects_memorization(has_test_split, cli, key):
    digits, schedule = (
        np.random.default_rng(0).permutation(ddpm.load_dataset("digits")[:]),
        ddpm.cosine_schedule(),
    )
    np.savez(
        "data.npz", x_train=digits[:20], **({"x_test": digits[20:400]} if has_test_split else {})
    )

    def predict_exact_x0(x_0, x_t, t):
        """The optimal denoiser of a finite set of images, which only reproduces them."""
        at_t = schedule.at(t, x_t[:, None])
        squared_errors = (
            x_t[:, None] - jnp.sqrt(at_t.alpha_bars) * x_0
        ) ** 2 / at_t.one_minus_alpha_bars
        return jnp.tensordot(jax.nn.softmax(-squared_errors.sum((2, 3, 4)) / 2), x_0, 1)

    def compute_copy_fraction(training_images):
        model = ddpm.Model(
            schedule, ddpm.to_float(training_images), predict_exact_x0, (8, 8, 1), "x0"
        )
        np.save(
            "samples.npy", ddpm.to_uint8(np.asarray(ddpm.sample(model, key, 200, sampler="sde")))
        )
        cli(
            "evaluate",
            "samples.npy",
            "--data.source",
            "data.npz",
            "--features",
            "pixels",
            "--out",
            "scores.json",
            "--overwrite",
        )
        scores = json.loads(Path("scores.json").read_text())
        assert scores.keys() == {"fid", "kid", "precision", "recall", "copies"}
        return scores["copies"]["value"]

    assert compute_copy_fraction(digits[:20]) == 1 and compute_copy_fraction(digits[400:]) < 0.15


def test_patch_distance_of_scalars_equals_shift():
    assert compute_patch_distance(
        make_normal_array(4000) + 0.5, make_normal_array(4000, seed=1)
    ) == pytest.approx(0.45, abs=0.1)
