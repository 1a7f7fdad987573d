"""Latent pipelines, exported schedulers and model cards, against diffusers."""

import dataclasses
import re

import diffusers
import numpy as np
import pytest
import torch
from autoencoders import call_torch, make_diffusers_autoencoder, save_autoencoder
from helpers import SMALL_DIFFUSERS_UNET, TWO_LEVELS, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder

LATENT_UNET = SMALL_DIFFUSERS_UNET | {"in_channels": 4, "out_channels": 4, "sample_size": 4}


def assert_same_images(model, pipeline):
    """Compares DDIM samples from the same noise."""
    images = pipeline(2, torch.manual_seed(0), num_inference_steps=2, output_type="np").images
    x = torch.randn((2, 4, 4, 4), generator=torch.manual_seed(0)).permute(0, 2, 3, 1).numpy()
    times = pipeline.scheduler.timesteps.tolist()
    for t, alpha_bar in zip(times, [model.schedule.alpha_bars[times[1]], 1], strict=True):
        prediction = model.predict(x, t)
        x = alpha_bar**0.5 * prediction.x0 + (1 - alpha_bar) ** 0.5 * prediction.epsilon
    np.testing.assert_allclose(model.to_data(x) / 255, images, atol=1e-3)


def test_imported_latent_pipeline_matches_diffusers(tmp_path):
    autoencoder = make_diffusers_autoencoder(scaling_factor=3.0)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, prediction_type="v_prediction")
    pipeline = diffusers.LDMPipeline(autoencoder, diffusers.UNet2DModel(**LATENT_UNET), scheduler)
    pipeline.save_pretrained(tmp_path)
    assert_same_images(ddpm.load(tmp_path, dtype="float32"), pipeline)


@pytest.mark.parametrize("has_convolutions", [True, False])
def test_exported_latent_pipeline_matches_model(has_convolutions, tmp_path):
    settings = dict.fromkeys(["use_quant_conv", "use_post_quant_conv"], has_convolutions)
    codec = load_autoencoder(save_autoencoder(tmp_path / "vae", **settings), "float32")
    model = make_random_model(TWO_LEVELS, (4, 4, 4), prediction="v", clip=None).replace(
        codec=codec.with_normalization([1, -1, 0, 2], [0.5, 1, 2, 3]),
        defaults=SamplerDefaults("ddim", 2),
    )
    ddpm.export(model, tmp_path / "out")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    assert_same_images(model, pipeline)
    images = make_normal_array(3, 8, 8, 3)
    latents = call_torch(lambda x: pipeline.vqvae.encode(x).latent_dist.mean, images)
    np.testing.assert_allclose(model.encode(images), latents, atol=1e-4)


@pytest.mark.parametrize(
    ("sampler", "scheduler", "algorithm"),
    [
        ("ddpm", "DDPMScheduler", None),
        ("ddim", "DDIMScheduler", None),
        ("sde", "DPMSolverMultistepScheduler", "sde-dpmsolver++"),
        ("unipc", "DPMSolverMultistepScheduler", "dpmsolver++"),
    ],
)
def test_card_samples_with_nearest_scheduler(sampler, scheduler, algorithm, tmp_path):
    model = make_random_model(TWO_LEVELS, (8, 8, 3), ddpm.cosine_schedule(), classes=("a", "b"))
    model = model.replace(defaults=SamplerDefaults(sampler, 5))
    ddpm.export(model, tmp_path)
    code, variables = re.findall(r"(?s)```python(.*?)```", (tmp_path / "README.md").read_text()), {}
    exec(code[0].replace("USER/NAME", str(tmp_path)), variables)
    exported = variables["pipeline"].scheduler
    assert type(exported).__name__ == scheduler
    assert exported.config.get("algorithm_type") == algorithm
    assert len(exported.timesteps) == 5 and np.ptp(variables["images"][0]) > 0
    loaded = ddpm.load(tmp_path)
    assert (loaded.defaults, loaded.clip) == (model.defaults, model.clip)


@pytest.mark.parametrize(
    ("architecture", "settings", "expected"),
    [
        ("uvit", {}, r"'uvit'\.\n.*--model\.architecture unet"),
        ("dit", {}, r"'dit'\.\n.*--model\.architecture unet"),
        ("unet", {"prediction": "flow"}, "'flow'"),
        ("unet", {"shape": (7, 8, 1)}, "downsampling factor 2"),
        ("unet", {"units": Normalization.from_pixel_range(0, 1, (0, 1))}, "class map"),
    ],
)
def test_export_rejects_inexpressible_model(architecture, settings, expected, tmp_path):
    config = dataclasses.replace(TWO_LEVELS, architecture=architecture)
    model = ddpm.unet_model(
        None, ddpm.cosine_schedule(), **{"shape": (8, 8, 1)} | settings, config=config
    )
    with pytest.raises(ddpm.UserError, match=expected):
        ddpm.export(model, tmp_path / "out")
