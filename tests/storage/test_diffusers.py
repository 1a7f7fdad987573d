import dataclasses
import json

import diffusers
import numpy as np
import pytest
import torch
from helpers import (
    PUBLIC,
    TWO_LEVELS,
    assert_identical,
    compute_relative_error,
    make_normal_array,
    make_random_model,
)
from helpers import SMALL_DIFFUSERS_UNET as SMALL

import ddpm_jax as ddpm


def to_torch(x):
    return torch.tensor(np.asarray(x).transpose(0, 3, 1, 2))


def call_diffusers_unet(unet, x, t, *labels):
    with torch.no_grad():
        return unet.eval()(to_torch(x), torch.tensor(t), *labels).sample.permute(0, 2, 3, 1).numpy()


def save_pipeline(directory, unet=SMALL, **scheduler):
    torch.manual_seed(0)
    pipeline = diffusers.DDPMPipeline(
        diffusers.UNet2DModel(**unet), diffusers.DDPMScheduler(**scheduler)
    )
    for weight in pipeline.unet.parameters():  # Norms start as the identity.
        weight.data += 0.05 * torch.randn_like(weight) * (weight.ndim == 1)
    pipeline.save_pretrained(directory)
    return pipeline


def test_public_checkpoint_output_matches_diffusers():
    model, x, t = (
        ddpm.load(PUBLIC, dtype="float32"),
        make_normal_array(4, 32, 32, 3),
        np.array([0, 9, 500, 999]),
    )
    expected = call_diffusers_unet(diffusers.UNet2DModel.from_pretrained(PUBLIC), x, t)
    assert compute_relative_error(model(x, t), expected) < 1e-4
    assert (model.variance, model.schedule) == ("large", ddpm.linear_schedule())


@pytest.mark.parametrize(
    "unet",
    [
        {"in_channels": 3, "out_channels": 3, "block_out_channels": (32, 64, 128, 128)},
        SMALL
        | {
            "attention_head_dim": None,
            "downsample_padding": 0,
            "freq_shift": 1,
            "flip_sin_to_cos": False,
        },
        SMALL
        | {
            "resnet_time_scale_shift": "scale_shift",
            "add_attention": False,
            "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
        },
        SMALL | {"resnet_time_scale_shift": "scale_shift"},
    ],
)
def test_random_unet_output_matches_diffusers(unet, tmp_path):
    pipeline, x, t = (
        save_pipeline(tmp_path, unet),
        make_normal_array(2, 8, 16, 3),
        np.array([3, 871]),
    )
    assert (
        compute_relative_error(ddpm.load(tmp_path)(x, t), call_diffusers_unet(pipeline.unet, x, t))
        < 1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"variance_type": "fixed_large", "clip_sample": False, "beta_schedule": "scaled_linear"},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
        {"beta_schedule": "sigmoid", "prediction_type": "sample", "clip_sample_range": 0.5},
        {"variance_type": "learned_range", "trained_betas": np.linspace(1e-3, 0.03, 1000).tolist()},
    ],
)
def test_reverse_step_matches_diffusers(settings, tmp_path):
    learned = settings.get("variance_type") == "learned_range"
    pipeline = save_pipeline(tmp_path, SMALL | {"out_channels": 6 if learned else 3}, **settings)
    model, x = ddpm.load(tmp_path), make_normal_array(2, 8, 8, 3)
    noise = torch.randn(2, 3, 8, 8, generator=torch.manual_seed(1)).permute(0, 2, 3, 1).numpy()
    for t in (0, 40, 700):
        output = to_torch(call_diffusers_unet(pipeline.unet, x, t))
        expected = pipeline.scheduler.step(output, t, to_torch(x), torch.manual_seed(1)).prev_sample
        assert (
            compute_relative_error(to_torch(ddpm.p_step(model, x, t, noise)), expected.numpy())
            < 1e-4
        )


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("unet/config.json", "act_fn", "mish"),
        ("unet/config.json", "a_new_setting", 1),
        ("scheduler/scheduler_config.json", "thresholding", True),
        ("scheduler/scheduler_config.json", "num_train_timesteps", None),
        ("scheduler/scheduler_config.json", "beta_end", "high"),
        ("scheduler/scheduler_config.json", "_class_name", "ScoreSdeVeScheduler"),
        ("unet/config.json", "block_out_channels", None),
    ],
)
def test_unsupported_setting_is_rejected_by_name(file, name, value, tmp_path):
    save_pipeline(tmp_path)
    (tmp_path / file).write_text(
        json.dumps(json.loads((tmp_path / file).read_text()) | {name: value})
    )
    with pytest.raises(ddpm.UserError, match=name):
        ddpm.load(tmp_path)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_every_weight_format_matches_diffusers(safe, variant, shard, tmp_path):
    pipeline, x, t = (
        save_pipeline(tmp_path / "plain"),
        make_normal_array(2, 8, 8, 3),
        np.array([3, 871]),
    )
    pipeline.unet.to(torch.float16 if variant else torch.float32)
    pipeline.save_pretrained(
        tmp_path / "a", safe_serialization=safe, variant=variant, max_shard_size=shard
    )
    expected = call_diffusers_unet(pipeline.unet.float(), x, t)
    assert compute_relative_error(ddpm.load(tmp_path / "a")(x, t), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PNDM", {}),
        ("DPMSolverMultistep", {"use_karras_sigmas": True}),
        ("UniPCMultistep", {"beta_schedule": "scaled_linear"}),
        ("DDPM", {"num_train_timesteps": 400}),
        ("DDIM", {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}),
    ],
)
def test_imported_schedule_matches_scheduler_betas(name, settings, tmp_path, capsys, key):
    save_pipeline(tmp_path)
    scheduler = getattr(diffusers, f"{name}Scheduler")(**settings)
    scheduler.save_pretrained(tmp_path / "scheduler")
    model = ddpm.load(tmp_path)
    assert ("is not pure noise" in capsys.readouterr().err) == (model.schedule.T == 400)
    np.testing.assert_allclose(model.schedule.alpha_bars, scheduler.alphas_cumprod, 1e-3, 1e-7)
    assert np.isfinite(ddpm.sample(model, key, 1, steps=3)).all()
    ddpm.save(model, tmp_path / "saved")
    assert ddpm.load(tmp_path / "saved").schedule == model.schedule


def test_class_conditioning_survives_import_and_export(tmp_path):
    imported_unet = save_pipeline(tmp_path / "a", SMALL | {"num_class_embeds": 3}).unet
    exported_model = make_random_model(TWO_LEVELS, (8, 8, 3), classes=("cat", "dog"))
    ddpm.export(exported_model, tmp_path / "b")
    exported = diffusers.DDPMPipeline.from_pretrained(tmp_path / "b").unet
    x, t, labels = make_normal_array(3, 8, 8, 3), np.array([3, 500, 871]), np.array([2, 0, 1])
    for model, unet in ((ddpm.load(tmp_path / "a"), imported_unet), (exported_model, exported)):
        assert (
            compute_relative_error(
                model(x, t, labels), call_diffusers_unet(unet, x, t, torch.tensor(labels))
            )
            < 1e-4
        )
    assert ddpm.load(tmp_path / "b").classes == exported_model.classes
    assert_identical(ddpm.load(tmp_path / "b"), exported_model)


def test_pipeline_without_sample_size_requires_image_size(tmp_path, key):
    save_pipeline(tmp_path, SMALL | {"sample_size": None})
    with pytest.raises(ddpm.UserError, match="--image-size"):
        ddpm.sample(ddpm.load(tmp_path), key, 1)
    assert ddpm.load(tmp_path, image_size=16).shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (TWO_LEVELS, {"schedule": ddpm.linear_schedule(50)}),
        (
            dataclasses.replace(TWO_LEVELS, scale_shift=True, head_width=4),
            {"schedule": ddpm.cosine_schedule(50), "prediction": "v", "variance": "learned_range"},
        ),
    ],
)
def test_export_round_trips_and_matches_in_diffusers(config, settings, tmp_path):
    model, x, t = (
        make_random_model(config, **settings),
        make_normal_array(2, 8, 8, 1),
        np.array([0, 33]),
    )
    ddpm.export(model, tmp_path)
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    assert compute_relative_error(model(x, t), call_diffusers_unet(pipeline.unet, x, t)) < 1e-4
    np.testing.assert_allclose(pipeline.scheduler.betas, model.schedule.betas, rtol=1e-5)
    images = pipeline(num_inference_steps=50, output_type="np").images
    assert images.shape == (1, 8, 8, 1) and np.isfinite(images).all()
    loaded = ddpm.load(tmp_path)
    assert loaded.replace(params=None).__dict__ == model.replace(params=None).__dict__
    assert_identical(loaded, model)


def test_export_requires_overwrite_to_replace_pipeline(tmp_path):
    model = make_random_model(TWO_LEVELS)
    ddpm.export(model, tmp_path)
    with pytest.raises(ddpm.UserError, match="overwrite"):
        ddpm.export(model, tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"shape": (8, 2)}, "shape"),
        ({"prediction": "mean"}, "mean"),
        ({"variance": "learned"}, "learned"),
    ],
)
def test_export_rejects_unsupported_setting_by_name(settings, name, tmp_path):
    with pytest.raises(ddpm.UserError, match=name):
        ddpm.export(make_random_model(**settings), tmp_path / "out")
    assert not (tmp_path / "out").exists()
