"""Sampling at the size of the condition, in blended tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.sampling import tiling
from ddpm_jax.sampling.tiling import TiledApply


def upsample_condition(params, x_t, t, condition, vector=None):
    for axis in range(1, x_t.ndim - 1):
        condition = condition.repeat(x_t.shape[axis] // condition.shape[axis], axis)
    return condition if vector is None else condition * vector[:, None, None]


def make_copying_model(factor=1, vector=None):
    spec = ConditionSpec((8 // factor, 8 // factor, 1), vector=vector)
    schedule = ddpm.linear_schedule()
    return ddpm.Model(schedule, None, upsample_condition, (8, 8, 1), "x0", condition=spec)


@pytest.mark.parametrize(
    ("size", "factor"), [((50,), 1), ((19, 36), 1), ((4, 44), 4), ((10, 6, 14), 2)]
)
def test_tiled_pointwise_network_equals_untiled(size, factor, monkeypatch):
    monkeypatch.setattr(tiling, "get_pixel_budget", lambda: 2 * 4 * 8 ** len(size))

    def apply_network(params, x_t, t, condition, labels):
        offset = jnp.expand_dims(t + labels, range(1, x_t.ndim))
        return x_t * upsample_condition(params, x_t, t, condition) + offset

    x_t, t = make_normal_array(2, *size, 3), np.array([1, 2])
    condition = make_normal_array(2, *(n // factor for n in size), 1, seed=1)
    inputs = {"condition": condition, "labels": np.array([3, 5])}
    actual = jax.jit(TiledApply(apply_network, (8,) * len(size), 3))(None, x_t, t, **inputs)
    np.testing.assert_allclose(actual, apply_network(None, x_t, t, **inputs), atol=1e-5)


def test_network_input_does_not_grow_with_example():
    shapes = []

    def apply_network(params, x_t, t):
        shapes.append(x_t.shape)
        return x_t

    x_t = jax.ShapeDtypeStruct((1, 2048, 2048, 1), jnp.float32)
    jax.eval_shape(TiledApply(apply_network, (32, 32), 1), None, x_t, np.zeros(1))
    assert {shape[1:] for shape in shapes} == {(32, 32, 1)}
    assert max(map(np.prod, shapes)) <= tiling.get_pixel_budget()


def test_disagreeing_tiles_leave_no_seam():
    def predict_tile_mean(params, x_t, t):
        return jnp.broadcast_to(x_t.mean(1, keepdims=True), x_t.shape)

    ramp = jnp.arange(224.0).reshape(1, -1, 1)
    output = jax.jit(TiledApply(predict_tile_mean, (32,), 1))(None, ramp, np.zeros(1))
    assert np.diff(output[0, :, 0]).max() < 0.25 * 24  # Neighbouring tiles differ by 24.


@pytest.mark.parametrize("factor", [1, 2])
def test_sample_has_size_of_condition_times_factor(factor, key):
    condition = make_normal_array(3, 13, 6, 1)
    x = ddpm.sample(make_copying_model(factor), key, condition=condition, steps=2)
    np.testing.assert_allclose(x, condition.repeat(factor, 1).repeat(factor, 2), atol=1e-4)


def test_condition_of_sample_size_is_downscaled(key):
    model, condition = make_copying_model(2), make_normal_array(8, 8, 1)
    assert jax.eval_shape(lambda: ddpm.sample(model, key, condition=condition)).shape[:2] == (1, 8)


def test_x_T_resolves_ambiguous_condition_size(key):
    condition, x_T = make_normal_array(1, 8, 8, 1), make_normal_array(1, 16, 16, 1)
    x = ddpm.sample(make_copying_model(2), key, x_T=x_T, condition=condition, steps=2)
    np.testing.assert_allclose(x[:, ::2, ::2], condition, atol=1e-4)


def test_batches_carry_vector_and_condition_size(key):
    model = make_copying_model(vector=ConditionSpec((1,)))
    inputs = {"condition": make_normal_array(5, 9, 12, 1), "vector": make_normal_array(5, 1)}
    x = np.concatenate(list(ddpm.sample_batches(model, key, 5, batch_size=4, steps=2, **inputs)))
    np.testing.assert_allclose(x, inputs["condition"] * inputs["vector"][:, None, None], atol=1e-4)
