import jax
import numpy as np
import pytest
import torch
from helpers import compute_relative_error, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.diffusion.model_factory import get_param_shapes
from ddpm_jax.nn.registry import size_network
from ddpm_jax.nn.transformer import Patchify, Unpatchify, rotate_by_position


def to_channels_first(x):
    return torch.tensor(np.moveaxis(x, -1, 1))


def test_patchify_matches_strided_convolution():
    x, kernel = make_normal_array(2, 4, 6, 2, 3), make_normal_array(2, 2, 2, 3, 5)
    actual = Patchify(5).apply({"params": {"kernel": kernel, "bias": np.ones(5)}}, x)
    weight = torch.tensor(kernel).permute(4, 3, 0, 1, 2)
    expected = torch.conv3d(to_channels_first(x), weight, torch.ones(5), stride=2)
    np.testing.assert_allclose(actual, expected.movedim(1, -1), atol=1e-5)


def test_unpatchify_matches_transposed_convolution():
    x, kernel = make_normal_array(2, 2, 3, 4), make_normal_array(4, 3, 3, 5)
    params = {"kernel": kernel.reshape(4, -1), "bias": np.zeros(45)}
    actual = Unpatchify(5, size=3).apply({"params": params}, x)
    weight = torch.tensor(kernel).permute(0, 3, 1, 2)
    expected = torch.conv_transpose2d(to_channels_first(x), weight, stride=3)
    np.testing.assert_allclose(actual, expected.movedim(1, -1), atol=1e-5)


def test_rotary_logits_depend_on_both_offsets_and_not_on_position():
    query, key = (
        rotate_by_position(np.tile(vector, (1, 20, 1, 1)), (4, 5))[0, :, 0]
        for vector in make_normal_array(2, 16)
    )
    logits = np.asarray(query @ key.T).reshape(4, 5, 4, 5)
    np.testing.assert_allclose(logits[1:, 2:, 1:, 2:], logits[:-1, :-2, :-1, :-2], atol=1e-4)
    assert len(np.unique(logits[0, 0].round(3))) == 20


@pytest.mark.parametrize("architecture", ["uvit", "dit"])
def test_default_transformer_in_float16_is_close_to_float32(architecture):
    shape = (32, 32, 3)
    config = ddpm.UNetConfig(
        architecture=architecture, **size_network(architecture, shape[:2], True)
    )
    half, single = (
        make_random_model(config, shape, dtype=dtype)(make_normal_array(1, *shape), 500)
        for dtype in ("float16", "float32")
    )
    assert 0 < compute_relative_error(half, single) < 0.02


@pytest.mark.parametrize("architecture", ["uvit", "dit"])
def test_muon_leaves_input_and_output_layers_to_adam(architecture):
    config = ddpm.UNetConfig((8, 8), architecture=architecture, groups=2, depth=1)
    params = get_param_shapes(ddpm.unet_model(None, ddpm.linear_schedule(), (8, 8, 1), config))
    adam_names = jax.eval_shape(ddpm.muon(1.0).init, params).square.keys()
    kernels = {name for name in adam_names if name.endswith("kernel")}
    assert kernels == {"conv_in/kernel", "conv_out/kernel"}


@pytest.mark.parametrize("architecture", ["unet", "uvit", "dit"])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_default_size_fits_any_shape(architecture, is_cpu):
    for shape in [(1,), (50,), (100_000,), (19, 36), (1, 64), (512, 512), (3, 40, 40)]:
        config = ddpm.UNetConfig(
            architecture=architecture, **size_network(architecture, shape, is_cpu)
        )
        assert (
            ddpm.unet_model(None, ddpm.linear_schedule(), (*shape, 1), config).shape[:-1] == shape
        )
