"""Miscompilation tests: at realistic shapes, a batch must equal its examples computed singly."""

from operator import itemgetter

import jax
import numpy as np
import pytest
from helpers import (
    compute_relative_error,
    make_gaussian_model,
    make_normal_array,
    make_random_model,
)
from scipy.fft import dctn, idctn

import ddpm_jax as ddpm
from ddpm_jax.inference import batched_sampling
from ddpm_jax.runtime import programs
from ddpm_jax.sampling.tuned.solver import TunedSolver, get_band_indices
from ddpm_jax.training.setup.builders import build_uninitialized_model

CIFAR, MNIST, LARGE = ((32, 32, 3), 16), ((28, 28, 1), 13), ((128, 128, 3), 3)


@pytest.fixture(scope="module", autouse=True)
def enable_xla_optimizations():
    """conftest.py disables them for the suite. No in-memory cache is keyed by that flag."""

    def set_optimizations_disabled(is_disabled):
        jax.config.update("jax_disable_most_optimizations", is_disabled)
        for function in (*vars(programs).values(), *vars(batched_sampling).values()):
            if hasattr(function, "cache_clear"):  # It caches a `jit` with its compiler options.
                function.cache_clear()
        jax.clear_caches()

    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    set_optimizations_disabled(False)
    yield
    set_optimizations_disabled(was_disabled)


def make_examples(model, x_0):
    t, noise = np.arange(len(x_0)) * 61 % 1000, make_normal_array(*x_0.shape, seed=1)
    return ddpm.Examples(x_0, t, noise, ddpm.q_sample(model.schedule, x_0, t, noise))


def split_examples(examples):
    examples = jax.device_get(examples)
    return [jax.tree.map(itemgetter(slice(i, i + 1)), examples) for i in range(len(examples.t))]


def make_quantized_data(shape, batch_size):
    return ddpm.to_float(ddpm.to_uint8(0.3 + 0.5 * make_normal_array(batch_size, *shape)))


@pytest.mark.parametrize(
    ("sampler", "shape", "batch_size"),
    [
        ("ddpm", *CIFAR),
        ("sde", *MNIST),
        ("ddim", *LARGE),
        ("dpm++", *LARGE),
        ("unipc", *CIFAR),
        ("heun", *MNIST),
    ],
)
def test_sampler_is_batch_invariant(sampler, shape, batch_size, key):
    model = make_gaussian_model(shape=shape, prediction="v")
    options = {"sampler": sampler, "steps": 10}
    batched = ddpm.sample(model, key, batch_size, **options)
    singles = ddpm.sample_batches(model, key, batch_size, batch_size=1, **options)
    np.testing.assert_allclose(batched, np.concatenate(list(singles)), atol=1e-3)


@pytest.mark.parametrize(("shape", "batch_size"), [CIFAR, MNIST, LARGE])
def test_tuned_solver_matches_numpy(shape, batch_size, key):
    """JAX before 0.12.2 miscompiled a sum of 11 broadcast products at the CIFAR-10 shape."""
    model, times = make_gaussian_model(shape=shape), np.linspace(900, 0, 10, dtype=np.float32)
    bands, axes = get_band_indices(shape), (1, 2, 3)
    weights = make_normal_array(11, 11, bands.max() + 1, seed=1) / 3
    offsets = make_normal_array(11, *shape, seed=2)
    x_T = make_normal_array(batch_size, *shape)

    spectra, term = [], x_T
    for row, t in enumerate([*times, None]):
        spectra.append(dctn(term, axes=axes, norm="ortho"))
        total = sum(weights[row, i][bands] * spectrum for i, spectrum in enumerate(spectra))
        expected = idctn(total + offsets[row], axes=axes, norm="ortho")
        term = None if t is None else np.asarray(model.predict(expected, t).x0)

    actual = ddpm.sample(model, key, x_T=x_T, sampler=TunedSolver(times, weights, offsets))
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.gpu
def test_variational_bound_is_batch_invariant(key):
    model, x_0 = make_gaussian_model(shape=CIFAR[0], clip=(-1, 1)), make_quantized_data(*CIFAR)
    batched = ddpm.variational_bound(model, key, x_0, 10).total
    singles = [ddpm.variational_bound(model, key, x[None], 10, first=i) for i, x in enumerate(x_0)]
    np.testing.assert_allclose(batched, [bound.total[0] for bound in singles], rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("loss", "shape", "batch_size"),
    [(ddpm.squared_error, *LARGE), (ddpm.bound_loss, *MNIST), (ddpm.hybrid_loss, *CIFAR)],
)
def test_loss_is_batch_invariant(loss, shape, batch_size):
    model, loss = make_gaussian_model(shape=shape, clip=(-1, 1)), jax.jit(loss)
    examples = make_examples(model, make_quantized_data(shape, batch_size))
    singles = [loss(model, example) for example in split_examples(examples)]
    np.testing.assert_allclose(loss(model, examples), np.concatenate(singles), rtol=1e-3)


def test_preset_gradient_is_batch_invariant():
    config = ddpm.load_config("fashion_mnist")
    preset = build_uninitialized_model(config, MNIST[0])
    model = make_random_model(
        config.model.unet, preset.shape, preset.schedule, prediction=preset.prediction
    )
    examples = make_examples(model, 0.5 * make_normal_array(MNIST[1], *model.shape))
    gradient = jax.jit(
        jax.grad(lambda model, examples: ddpm.squared_error(model, examples).sum()),
        compiler_options=programs.get_compiler_options(),  # Those of the train step
    )

    def compute_flat_gradient(examples):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradient(model, examples))])

    expected = sum(map(compute_flat_gradient, split_examples(examples)))
    assert compute_relative_error(compute_flat_gradient(examples), expected) < 1e-3
