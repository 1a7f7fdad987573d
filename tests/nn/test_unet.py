import dataclasses
import os
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import TINY, TWO_LEVELS, compute_relative_error, make_normal_array, make_random_model

import ddpm_jax as ddpm
from ddpm_jax.diffusion.model_factory import get_param_shapes
from ddpm_jax.nn.layers import embed_timesteps
from ddpm_jax.nn.ops import winograd
from ddpm_jax.nn.ops.convolution import convolve
from ddpm_jax.nn.ops.dropout import apply_dropout
from ddpm_jax.nn.ops.group_norm import NormSpec, apply_group_norm
from ddpm_jax.nn.ops.upsampling import upsample_convolve
from ddpm_jax.runtime import devices
from ddpm_jax.training.setup.builders import build_uninitialized_model
from ddpm_jax.tree_utils import count_params

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_cpu():
    """Winograd convolution is for CPUs. A GPU would round its products to TF32."""
    with jax.default_device("cpu"):
        yield


def convolve_directly(x, kernel, pad):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), [(pad, pad)] * 2, None, None, winograd.LAYOUT, precision="highest"
    )


def assert_same_derivatives(function, reference, *arrays):
    """Compares the values, the gradients and one Hessian-vector product."""

    def compute_results(f):
        gradient = jax.grad(lambda arrays: jnp.sin(f(*arrays)).sum())
        direction = tuple(make_normal_array(*x.shape, seed=3) for x in arrays)
        return jax.tree.leaves([f(*arrays), jax.jvp(gradient, (arrays,), (direction,))])

    actual, expected = (
        jax.jit(compute_results, static_argnums=0)(f) for f in (function, reference)
    )
    assert max(map(compute_relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize(
    ("preset", "image_size", "expected_count"),
    [("cifar10", 32, 35_746_307), ("celebahq256", 256, 113_673_219)],
)
def test_preset_parameter_count_matches_paper(preset, image_size, expected_count):
    assert (
        count_params(
            get_param_shapes(
                build_uninitialized_model(ddpm.load_config(preset), (image_size, image_size, 3))
            )
        )
        == expected_count
    )


@pytest.mark.parametrize(
    ("shape", "size", "width"),
    [
        ((8, 16, 16, 64), 3, 48),
        ((16, 7, 13, 64), 3, 64),
        ((8, 8, 8, 64), 2, 256),
        ((1, 1, 2, 3), 3, 5),
    ],
)
def test_winograd_vjp_matches_direct_convolution(shape, size, width, on_cpu):
    x, kernel = make_normal_array(*shape), make_normal_array(size, size, shape[-1], width, seed=1)

    def compute_results(convolve):
        y, vjp = jax.vjp(lambda x, kernel: convolve(x, kernel, pad=1), x, kernel)
        return y, *vjp(make_normal_array(*y.shape, seed=2))

    for actual, expected in zip(
        jax.jit(lambda: compute_results(winograd.convolve))(),
        compute_results(convolve_directly),
        strict=True,
    ):
        assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.skipif(os.environ["JAX_PLATFORMS"] != "cpu", reason="Requires several CPU devices.")
@pytest.mark.parametrize("transformation", ["sharding", "pmap", "remat"])
def test_winograd_kernel_gradient_is_independent_of_transformation(transformation):
    x, kernel = make_normal_array(16, 8, 8, 32), make_normal_array(3, 3, 32, 32, seed=1) / 17

    def compute_gradient(convolve, x):
        return jax.grad(lambda kernel: jnp.sin(convolve(x, kernel)).sum())(kernel)

    convolve = partial(winograd.convolve, pad=1)
    if transformation == "sharding":
        actual = jax.jit(partial(compute_gradient, convolve))(devices.shard_batch(x))
    elif transformation == "pmap":
        actual = jax.pmap(partial(compute_gradient, convolve))(x.reshape(4, 4, 8, 8, 32)).sum(0)
    else:
        actual = jax.jit(partial(compute_gradient, jax.checkpoint(convolve)))(x)
    expected = compute_gradient(partial(convolve_directly, pad=1), x)
    assert compute_relative_error(actual, expected) < 1e-4


def test_winograd_supports_composed_transformations(on_cpu):
    x, kernel = make_normal_array(8, 8, 8, 32), make_normal_array(3, 3, 32, 32, seed=1) / 17

    def compute_results(convolve):
        def compute_loss(x, kernel):
            return jnp.sin(convolve(x, kernel, pad=1)).sum()

        def compute_squared_gradient_norm(x, kernel):
            return sum(jnp.sum(grad**2) for grad in jax.grad(compute_loss, (0, 1))(x, kernel))

        _, tangents = jax.jvp(jax.grad(compute_loss, (0, 1)), (x, kernel), (x[::-1], kernel[::-1]))
        per_batch = jax.vmap(jax.grad(compute_loss, 1), (0, None))(
            x.reshape(2, 4, 8, 8, 32), kernel
        )
        return *tangents, *jax.grad(compute_squared_gradient_norm, (0, 1))(x, kernel), per_batch

    actual, expected = (
        jax.jit(compute_results, static_argnums=0)(function)
        for function in (winograd.convolve, convolve_directly)
    )
    assert max(map(compute_relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_unet_jacobian_matches_between_autodiff_modes(dtype, tolerance):
    model, x = make_random_model(shape=(4, 4, 1), dtype=dtype), make_normal_array(1, 4, 4, 1)
    forward_mode, reverse_mode = (
        jax.jit(jacobian(lambda x: model(x, 5)))(x) for jacobian in (jax.jacfwd, jax.jacrev)
    )
    assert compute_relative_error(forward_mode, reverse_mode) < tolerance


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 5)])
@pytest.mark.parametrize("silu", [False, True])
def test_group_norm_matches_flax(shape, silu):
    seeds = jnp.arange(shape[0], dtype=jnp.uint32)

    def apply_flax(x, offset, scale, bias):
        offset, scale, bias = (
            jnp.expand_dims(array, range(1, len(shape))) for array in (offset, scale, bias)
        )
        y = nn.GroupNorm(2, use_bias=False, use_scale=False).apply({}, x + offset) * scale + bias
        return apply_dropout(jax.nn.silu(y) if silu else y, 0.25, seeds)

    assert_same_derivatives(
        lambda *arrays: apply_group_norm(NormSpec(2, 1e-6, silu, 0.25), *arrays, seeds),
        apply_flax,
        make_normal_array(*shape, 6),
        *(make_normal_array(shape[0], 6, seed=seed) for seed in (4, 5, 6)),
    )


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_fused_upsampling_matches_unfused(platform, monkeypatch, request):
    if platform == "cpu":
        request.getfixturevalue("on_cpu")
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *x, **branches: branches[platform](*x)
    )
    assert_same_derivatives(
        lambda x, kernel: upsample_convolve(x, kernel, "float32"),
        lambda x, kernel: convolve_directly(x.repeat(2, 1).repeat(2, 2), kernel, 1),
        make_normal_array(2, 3, 5, 4),
        make_normal_array(3, 3, 4, 6, seed=1) / 6,
    )
    convolve.clear_cache()  # A cached trace would keep the patched branch.


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_cpu_path_matches_accelerator_path(dtype, tolerance, monkeypatch, on_cpu):
    model = make_random_model(dataclasses.replace(TINY, widths=(48,)), (16, 16, 1), dtype=dtype)
    x, t = make_normal_array(8, 16, 16, 1), np.arange(8)
    actual = jax.jit(lambda params: model.apply(params, x, t))(model.params)
    with monkeypatch.context() as patch:  # A cached trace would keep the other branch.
        patch.setattr(jax.lax, "platform_dependent", lambda *arrays, cpu, default: default(*arrays))
        convolve.clear_cache()
        expected = jax.jit(lambda params: model.apply(params, x, t))(model.params)
    convolve.clear_cache()
    assert 0 < compute_relative_error(actual, expected) < tolerance


@pytest.fixture(scope="module")
def late_timestep_outputs():
    """Each dtype's outputs for one image at three consecutive timesteps."""
    x, t = make_normal_array(1, 8, 8, 1).repeat(3, 0), np.array([997, 998, 999])
    return {
        name: make_random_model(TWO_LEVELS, dtype=name)(x, t) for name in ("bfloat16", "float32")
    }


def test_bfloat16_output_is_close_to_float32(late_timestep_outputs):
    actual, expected = late_timestep_outputs["bfloat16"], late_timestep_outputs["float32"]
    assert actual.dtype == jnp.float32
    assert 1e-4 < compute_relative_error(actual, expected) < 0.05


def test_bfloat16_network_distinguishes_late_timesteps(late_timestep_outputs):
    assert len(np.unique(embed_timesteps(jnp.array([997, 998, 999]), TWO_LEVELS), axis=0)) == 3
    assert len(np.unique(late_timestep_outputs["bfloat16"], axis=0)) == 3


def apply_dropout_to_ones(first_seed):
    seeds = first_seed + jnp.arange(64, dtype=jnp.uint32)
    return np.asarray(apply_dropout(jnp.ones((64, 4096)), 0.25, seeds))


def test_dropout_zeroes_expected_fraction():
    assert np.mean(apply_dropout_to_ones(0) == 0) == pytest.approx(0.25, abs=0.005)


def test_dropout_preserves_mean():
    assert apply_dropout_to_ones(0).mean() == pytest.approx(1, abs=0.01)


def test_dropout_masks_are_uncorrelated():
    x, next_layer = apply_dropout_to_ones(0), apply_dropout_to_ones(64)
    for a, b in ((x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x, next_layer)):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_remat_stores_fewer_residuals():
    def count_residuals(remat):
        model, x = make_random_model(TWO_LEVELS, remat=remat), make_normal_array(64, 8, 8, 1)
        return count_params(jax.eval_shape(lambda: jax.vjp(lambda model: model(x, 5), model)[1]))

    assert count_residuals(remat=True) < count_residuals(remat=False) / 3


def test_non_square_image_keeps_shape():
    x = make_normal_array(1, 32, 48, 3)
    assert make_random_model(TWO_LEVELS, x.shape[1:])(x, 5).shape == x.shape


def test_size_below_downsampling_factor_is_rejected():
    with pytest.raises(ddpm.UserError, match=r"28×7 is too small .* downsamples by 8"):
        ddpm.unet_model(None, ddpm.linear_schedule(), (28, 7, 1))


def test_invalid_group_count_error_lists_divisors():
    with pytest.raises(ddpm.UserError, match=r"\[1, 2, 3, 4, 6, 8, 12, 16, 24, 48\]"):
        ddpm.UNetConfig(widths=(48, 96))


def test_volume_convolution_matches_pytorch():
    x, kernel = make_normal_array(2, 5, 6, 7, 4), make_normal_array(3, 3, 3, 4, 8)
    weight = torch.tensor(kernel).permute(4, 3, 0, 1, 2)
    expected = torch.conv3d(torch.tensor(x).movedim(-1, 1), weight, padding=1).movedim(1, -1)
    np.testing.assert_allclose(convolve(x, kernel, "float32", (1, 1)), expected, atol=1e-3)
