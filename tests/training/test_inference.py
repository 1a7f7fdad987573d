import collections

import jax
import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array, make_tiny_config

import ddpm_jax as ddpm
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.runtime.jax_setup import COMPILE_EVENT
from ddpm_jax.training.callbacks.validation import Validator
from ddpm_jax.training.inference import generate_samples

pytestmark = pytest.mark.gpu


def test_python_loop_samples_match_scan(key):
    model = make_gaussian_model(classes=("a", "b"), defaults=SamplerDefaults("sde", 8, 2.0))
    model, labels = (
        model.replace(weaker=GuideParams(make_gaussian_model(0.1).params)),
        np.arange(11) % 2,
    )
    np.testing.assert_allclose(
        generate_samples(model, key, 11, 8, {"labels": labels}),
        ddpm.sample(model, key, 11, labels=labels),
        atol=1e-4,
    )


def test_validation_loss_of_exact_denoiser_is_posterior_variance():
    model = make_gaussian_model(0.0, 0.5, shape=(64,))
    data = ddpm.Dataset(512, (64,), (0.5 * make_normal_array(512, 64)).__getitem__, "")
    validation = Validator(data, data, ddpm.load_config("cifar10").train, [])
    signal = model.schedule.exact_alpha_bars
    expected = np.mean(0.25 * signal / (0.25 * signal + 1 - signal))
    assert validation.compute_losses(model)["validation_loss"] == pytest.approx(expected, rel=0.04)


def test_run_compiles_each_program_once(tmp_path, request):
    compiled = collections.Counter()

    def count_compilation(event, seconds, fun_name=None, **_):
        compiled[fun_name] += event == COMPILE_EVENT

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    request.addfinalizer(
        lambda: jax.monitoring.unregister_event_duration_listener(count_compilation)
    )
    settings = {"steps": 200, "batch_size": 32, "sample_every": 100, "choose_sampler": True}
    settings |= {"checkpoint_every": 0, "milestone_every": 0, "log_every": 50, "steps_per_call": 1}
    config = make_tiny_config(
        data={"validation": "auto"}, model={"conditional": True}, train=settings
    )
    data = ddpm.load_dataset(make_normal_array(200, 7), labels=np.arange(200) % 2)
    model = ddpm.train(config, tmp_path, data=data)

    assert model.weaker and len(list(tmp_path.glob("samples/*.png"))) == 2
    names = ("create_state", "train_step", "compute_output", "scan_steps")
    assert [compiled[f"jit({name})"] for name in names] == [1, 1, 1, 0]
