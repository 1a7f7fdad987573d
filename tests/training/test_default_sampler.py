import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.sampling.registry import build_step_rule, resolve_sampler_options
from ddpm_jax.training.setup.default_sampler import choose_default_sampler, compute_principal_std

SHAPE = (32, 32, 3)


def make_flat_images(std):
    """All pixels of an image are equal, so the principal standard deviation is std · √3072."""
    levels = std * np.float32([1, -1] * 128)
    return ddpm.Dataset(
        256, SHAPE, lambda rows: np.multiply.outer(levels[rows], np.ones(SHAPE)), ""
    )


def get_default_sigmas(model):
    rule = build_step_rule(model, **resolve_sampler_options(model, {}))
    return model.schedule.timestep_to_sigma(rule.times)


def test_principal_std_matches_closed_form():
    assert compute_principal_std(make_flat_images(0.5)) == pytest.approx(0.5 * 3072**0.5, rel=1e-4)


@pytest.mark.parametrize("std", [0.01, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("schedule", [ddpm.linear_schedule(), ddpm.cosine_schedule()])
def test_image_default_takes_15_or_16_evaluations(std, schedule):
    model = make_gaussian_model(schedule=schedule, shape=SHAPE, prediction="v")
    model = model.replace(defaults=choose_default_sampler(model, make_flat_images(std)))
    sigmas = get_default_sigmas(model)
    assert len(sigmas) + np.sum((sigmas >= 0.1) & (sigmas <= 1.5)) in (15, 16)


def test_default_grid_steps_from_pure_noise_to_data_scale():
    model = make_gaussian_model(shape=SHAPE, prediction="v")
    model = model.replace(defaults=choose_default_sampler(model, make_flat_images(0.2)))
    expected = [157.4, 1.3 * 0.2 * 3072**0.5, 0.02]
    np.testing.assert_allclose(get_default_sigmas(model)[[0, 1, -1]], expected, rtol=0.1)


@pytest.mark.parametrize("settings", [{"shape": (8,)}, {"condition": ConditionSpec((2,))}])
def test_measurements_and_conditional_models_are_unguided(settings):
    model = make_gaussian_model(**{"shape": SHAPE} | settings)
    data = ddpm.load_dataset(make_normal_array(4, 8))
    assert choose_default_sampler(model, data).autoguidance is None


def test_epsilon_model_gets_stochastic_sampler():
    model = make_gaussian_model(shape=SHAPE)
    assert choose_default_sampler(model, make_flat_images(0.2)).sampler == "sde"
