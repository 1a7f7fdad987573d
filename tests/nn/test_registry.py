"""What every built-in network must support."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import TINY, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.model_factory import get_network
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.nn.mlp import MLP
from ddpm_jax.nn.unet import UNet
from ddpm_jax.training.setup.fine_tuning import copy_parent_params

SPATIAL_ARCHITECTURES = ["unet", "uvit", "dit"]
VECTOR = ConditionSpec((3,), Normalization())


def make_config(architecture, **changes):
    return ddpm.UNetConfig(
        widths=(8, 8),
        blocks=1,
        attention=(),
        groups=2,
        architecture=architecture,
        depth=1,
        **changes,
    )


@pytest.mark.parametrize(("shape", "expected"), [((8, 8, 1), UNet), ((8, 1), UNet), ((8,), MLP)])
def test_example_shape_selects_default_network(shape, expected):
    model = ddpm.unet_model(None, ddpm.linear_schedule(), shape, TINY)
    assert type(get_network(model)) is expected


@pytest.mark.parametrize(("architecture", "shape"), [("dit", (8,)), ("unet", (4, 4, 4, 4, 1))])
def test_unsupported_shape_error_lists_supported_shapes(architecture, shape):
    with pytest.raises(ddpm.UserError, match=rf"{architecture} takes \(length, channels\)"):
        ddpm.unet_model(None, ddpm.linear_schedule(), shape, make_config(architecture))


@pytest.mark.parametrize(
    ("architecture", "shape"), [("unet", (5, 4, 7, 2)), ("uvit", (7, 9, 1)), ("dit", (13, 2))]
)
def test_indivisible_size_equals_cropped_output_for_mirrored_input(architecture, shape):
    model, x = make_random_model(make_config(architecture), shape), make_normal_array(2, *shape)
    factor = get_network(model).downsampling_factor
    padded = np.pad(x, [(0, 0), *((0, -n % factor) for n in shape[:-1]), (0, 0)], "symmetric")
    expected = model(padded, 5)[:, *map(slice, shape)]
    np.testing.assert_allclose(model(x, 5), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", SPATIAL_ARCHITECTURES)
def test_fine_tuning_with_new_inputs_keeps_outputs(architecture):
    config, shape = make_config(architecture), (4, 4, 1)
    parent, x = make_random_model(config, shape), make_normal_array(2, *shape)
    spec = ConditionSpec(shape, has_null_flag=True, vector=VECTOR)
    child = make_random_model(config, shape, classes=("a", "b"), condition=spec)
    inputs = {"condition": x[::-1] / 4, "vector": x[:, 0, :3, 0], "labels": 1}
    actual = copy_parent_params(parent, child)(
        x, 5, **inputs, condition_dropped=np.array([True, False])
    )
    np.testing.assert_allclose(actual, parent(x, 5), atol=1e-5)


def test_fine_tuning_rejects_vector_in_place_of_image_condition():
    parent = make_random_model(condition=ConditionSpec((8, 8, 3)))
    with pytest.raises(ddpm.UserError, match=r"takes a condition of 3 channels.*has a vector of 3"):
        copy_parent_params(parent, make_random_model(condition=VECTOR))


@pytest.mark.parametrize("architecture", ["uvit", "dit"])
def test_gradient_checkpointing_keeps_transformer_gradients(architecture):
    x, keys = make_normal_array(2, 4, 4, 1), jax.random.split(jax.random.key(0), 2)
    config = make_config(architecture, dropout=0.5)
    plain, checkpointed = (
        jax.jit(jax.grad(lambda model: model(x, 5, dropout_keys=keys).sum()))(
            make_random_model(config, (4, 4, 1), remat=remat)
        ).params
        for remat in (False, True)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), plain, checkpointed)


def test_vector_condition_affects_only_its_own_example():
    model, x = make_random_model(condition=VECTOR), make_normal_array(2, 8, 8, 1)
    first, second = (model(x, 5, condition=np.float32([[0, 1, 0], [0, 0, v]])) for v in (0, 1))
    assert np.abs(first - second).max((1, 2, 3)).astype(bool).tolist() == [False, True]


def test_class_map_condition_reaches_network_as_one_hot():
    units = Normalization.from_pixel_range(0, 7, class_ids=(0, 3, 7))
    spec, ids = ConditionSpec((8, 8, 1), units, is_one_hot=True), np.arange(64).reshape(8, 8) % 3
    model, x = make_random_model(condition=spec), make_normal_array(1, 8, 8, 1)
    condition = model.normalize_condition(np.array(units.class_ids)[ids][..., None])
    reference = model.replace(condition=replace(spec, shape=(8, 8, 3), is_one_hot=False))
    expected = reference(x, 5, condition=np.eye(3, dtype=np.float32)[ids])
    np.testing.assert_allclose(model(x, 5, condition=condition), expected, atol=1e-6)
