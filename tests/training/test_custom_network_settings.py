"""The `model` settings that also apply to a custom network."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.config.loading import reset_settings
from ddpm_jax.training.setup.auto_defaults import Hardware, RunContext, resolve_config
from ddpm_jax.training.setup.builders import ComponentOverrides, build_recipe
from ddpm_jax.training.setup.resolve import resolve_new_run


def apply_network(params, x_t, t, augment=None):
    return params["scale"] * x_t + (0 if augment is None else params["augment"] * augment.sum())


PARAMS = {"scale": jnp.float32(0.5), "augment": jnp.float32(0.1)}
MODEL = ddpm.Model(ddpm.cosine_schedule(50), PARAMS, apply_network, (8, 8, 1))


def resolve_recipe(config):
    overrides = ComponentOverrides(MODEL)
    context = RunContext(Hardware(True, 1, 2**30), overrides)
    config = resolve_config(reset_settings(config, overrides.settings), context)
    return build_recipe(config, MODEL, overrides)


@pytest.mark.parametrize(("settings", "is_augmented"), [({}, False), ({"augment": 0.5}, True)])
def test_only_explicit_augmentation_reaches_network(settings, is_augmented, key):
    recipe = resolve_recipe(ddpm.load_config("cifar10_fast", model=settings))
    state, _ = jax.jit(recipe.step)(
        recipe.init(MODEL), key, ddpm.Batch(make_normal_array(64, 8, 8, 1))
    )
    assert np.any(state.optimizer.mean["augment"] != 0) == is_augmented


def test_float16_enables_loss_scaling():
    assert resolve_recipe(ddpm.load_config(model={"dtype": "float16"})).init(MODEL).loss_scale


def test_init_from_loads_weights(tmp_path):
    ddpm.save(MODEL.replace(params=PARAMS | {"scale": jnp.float32(2)}), tmp_path)
    overrides = ComponentOverrides(MODEL, make_normal_array(64, 8, 8, 1))
    config = reset_settings(
        ddpm.load_config(train={"init_from": str(tmp_path)}), overrides.settings
    )
    assert resolve_new_run(config, overrides).model.params["scale"] == 2
