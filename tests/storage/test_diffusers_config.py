"""Each pipeline class, scheduler class and config key of diffusers is read or rejected."""

import inspect
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from helpers import SMALL_DIFFUSERS_UNET

import ddpm_jax as ddpm
from ddpm_jax.interop.diffusers import config_parsing

SCHEDULER_FILE = "scheduler/scheduler_config.json"
ALL_SCHEDULERS = {name for name in dir(diffusers) if name.endswith("Scheduler")}
# DPMSolverSDEScheduler cannot be constructed without torchsde.
IMPLEMENTED = sorted(config_parsing.SCHEDULERS.keys() - {"DPMSolverSDEScheduler"})
SAMPLER_KEYS = {
    *("algorithm_type", "corrector_order", "disable_corrector", "dynamic_thresholding_ratio"),
    *("eta", "euler_at_final", "final_sigmas_type", "flow_shift", "interpolation_type"),
    *("lambda_min_clipped", "lower_order_final", "predict_x0", "predictor_order"),
    *("sample_max_value", "set_alpha_to_one", "shift_terminal", "sigma_max", "sigma_min"),
    *("skip_prk_steps", "solver_order", "solver_p", "solver_type", "steps_offset", "tau_func"),
    *("time_shift_type", "timestep_spacing", "use_beta_sigmas", "use_dynamic_shifting"),
    *("use_exponential_sigmas", "use_karras_sigmas", "use_lu_lambdas"),
}


@pytest.fixture(scope="module")
def original_pipeline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipeline")
    unet = diffusers.UNet2DModel(**SMALL_DIFFUSERS_UNET)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(directory)
    return directory


@pytest.fixture
def pipeline(original_pipeline, tmp_path):
    return shutil.copytree(original_pipeline, tmp_path / "pipeline")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_scheduler(pipeline, name, **settings):
    (pipeline / SCHEDULER_FILE).write_text(json.dumps({"_class_name": name} | settings))
    update_json(pipeline / "model_index.json", scheduler=["diffusers", name])


def get_init_keys(class_name):
    return set(inspect.signature(getattr(diffusers, class_name)).parameters)


def measure_clip_range(scheduler):
    """Returns the range to which `step` clips x̂₀, or None."""
    scheduler.set_timesteps(10)
    x = torch.full((1, 3, 2, 2), 1e4)
    names = inspect.signature(scheduler.step).parameters
    inpainting = {"original_image": x, "mask": 0 * x} if "mask" in names else {}
    output = scheduler.step(0 * x, scheduler.timesteps[0], x, **inpainting)
    x_0 = getattr(output, "pred_original_sample", None)
    limit = float((output.prev_sample if x_0 is None else x_0).max())
    return (-limit, limit) if limit <= 1 else None


@pytest.mark.parametrize("settings", [{}, {"clip_sample": True, "clip_sample_range": 0.5}])
@pytest.mark.parametrize("name", IMPLEMENTED)
def test_clip_range_matches_diffusers(name, settings, pipeline):
    set_scheduler(pipeline, name, **settings)
    scheduler = getattr(diffusers, name).from_pretrained(pipeline / "scheduler")
    assert ddpm.load(pipeline).clip == measure_clip_range(scheduler)


@pytest.mark.parametrize("name", IMPLEMENTED)
def test_default_betas_match_diffusers(name, pipeline):
    set_scheduler(pipeline, name)
    expected = getattr(diffusers, name)().betas
    np.testing.assert_allclose(ddpm.load(pipeline).schedule.betas, expected, rtol=1e-5)


@pytest.mark.parametrize("name", IMPLEMENTED)
def test_ignored_keys_match_constructor(name):
    optional = {"clip_sample", "clip_sample_range", "rescale_betas_zero_snr", "prediction_type"}
    assert set(config_parsing.SCHEDULERS[name].ignored) == optional - get_init_keys(name)


def test_every_scheduler_key_is_read_or_sampler_only():
    keys = set().union(*map(get_init_keys, IMPLEMENTED))
    read = {*config_parsing._SCHEDULER_SETTINGS, *config_parsing._SCHEDULER_VALUES}
    assert keys - read == SAMPLER_KEYS | {"timestep_type"}


def test_every_unet_key_is_read():
    read = {*config_parsing._UNET_SETTINGS, *config_parsing._UNET_VALUES}
    assert get_init_keys("UNet2DModel") <= read


def test_other_scheduler_classes_are_rejected_by_name(pipeline):
    for name in ALL_SCHEDULERS - config_parsing.SCHEDULERS.keys():
        set_scheduler(pipeline, name)
        with pytest.raises(ddpm.UserError, match=name):
            ddpm.load(pipeline)


def test_only_pixel_space_pipeline_classes_load(pipeline):
    loaded = set()
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        update_json(pipeline / "model_index.json", _class_name=name)
        try:
            ddpm.load(pipeline)
            loaded.add(name)
        except ddpm.UserError as error:
            assert f"class {name}," in str(error)
    assert loaded == {"DDPMPipeline", "DDIMPipeline", "PNDMPipeline", "RePaintPipeline"}


def test_vector_quantized_autoencoder_is_rejected_by_name(tmp_path):
    unet = diffusers.UNet2DModel(**SMALL_DIFFUSERS_UNET)
    autoencoder = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2)
    diffusers.LDMPipeline(autoencoder, unet, diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(ddpm.UserError, match=r"VQModel.*not implemented"):
        ddpm.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"vae": ["diffusers", "AutoencoderKL"]}, "with vae"),
        ({"unet": ["my_code", "UNet2DModel"]}, "my_code"),
        ({"unet": ["diffusers", "UNet1DModel"]}, "UNet1DModel"),
        ({"scheduler": ["diffusers", "LCMScheduler"]}, "LCMScheduler"),
        ({"_class_name": ["my_pipeline", "MyPipeline"]}, "MyPipeline"),
    ],
)
def test_unknown_component_is_rejected_by_name(changes, expected, pipeline):
    update_json(pipeline / "model_index.json", **changes)
    with pytest.raises(ddpm.UserError, match=expected):
        ddpm.load(pipeline)


@pytest.mark.parametrize(
    "changes",
    [{"scheduler": ["diffusers", "UniPCMultistepScheduler"]}, {"_class_name": "PNDMPipeline"}],
)
def test_index_overrides_scheduler_class(changes, pipeline):
    update_json(pipeline / "model_index.json", **changes)
    scheduler = diffusers.DiffusionPipeline.from_pretrained(pipeline).scheduler
    assert ddpm.load(pipeline).clip is measure_clip_range(scheduler) is None


def test_continuous_timesteps_are_rejected_by_name(pipeline):
    settings = {"timestep_type": "continuous", "prediction_type": "v_prediction"}
    assert diffusers.EulerDiscreteScheduler(**settings).timesteps.max() < 2
    set_scheduler(pipeline, "EulerDiscreteScheduler", **settings)
    with pytest.raises(ddpm.UserError, match="timestep_type = 'continuous'"):
        ddpm.load(pipeline)


def test_timestep_type_has_no_effect_on_epsilon_prediction(pipeline):
    scheduler = diffusers.EulerDiscreteScheduler(timestep_type="continuous")
    set_scheduler(pipeline, "EulerDiscreteScheduler", timestep_type="continuous")
    assert scheduler.timesteps.max() == ddpm.load(pipeline).schedule.T - 1


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("PNDMScheduler", "rescale_betas_zero_snr", True),
        ("RePaintScheduler", "prediction_type", "v_prediction"),
    ],
)
def test_training_setting_ignored_by_scheduler_is_rejected(name, key, value, pipeline):
    set_scheduler(pipeline, name, **{key: value})
    with pytest.raises(ddpm.UserError, match=f"{key} = .*, which {name} ignores"):
        ddpm.load(pipeline)
