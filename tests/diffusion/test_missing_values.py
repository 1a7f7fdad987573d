from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.missing_mask import Imputer, MissingMask, fill_missing_values
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.transforms import Transform
from ddpm_jax.storage.model_spec import ModelSpec

SHAPE = (4, 4, 1)
LAND = np.tri(4, k=-1, dtype=bool)[..., None]
UNITS = Normalization(has_missing_values=True, missing_mask=MissingMask.from_array(LAND))
IMPUTING_UNITS = replace(UNITS, imputer=Imputer())
KEY = jax.random.key(0)


def make_fields(count):
    return np.where(LAND, np.nan, 0.3 + 0.5 * make_normal_array(count, *SHAPE))


def make_model(apply, units=UNITS, shape=SHAPE, **settings):
    return ddpm.Model(ddpm.linear_schedule(), jnp.ones(()), apply, shape, units=units, **settings)


def test_simple_loss_averages_observed_values():
    model = make_model(lambda params, x_t, t: jnp.where(LAND, 100, jnp.ones_like(x_t)))
    assert ddpm.simple_loss(model, KEY, make_fields(2000)) == pytest.approx(2, rel=0.03)


def test_bound_omits_missing_values():
    def compute_bound(units, x_0):
        model = make_gaussian_model(shape=SHAPE, units=units)
        return float(ddpm.variational_bound(model, KEY, x_0, steps=50).total.mean())

    complete = 0.3 + 0.5 * make_normal_array(500, *SHAPE)
    expected = compute_bound(Normalization(), complete)
    assert compute_bound(UNITS, make_fields(500)) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("units", [UNITS, IMPUTING_UNITS])
def test_samples_have_mask_and_moments_of_data(units):
    model = make_gaussian_model(shape=SHAPE, units=units)
    values = np.asarray(model.to_data(ddpm.sample(model, KEY, 1000, sampler="dpm++", steps=50)))
    assert (np.isnan(values) == LAND).all()
    np.testing.assert_allclose([np.nanmean(values), np.nanstd(values)], [0.3, 0.5], atol=0.02)


def test_bound_counts_information_at_imputed_positions():
    model = make_model(lambda params, x_t, t: 0 * x_t, IMPUTING_UNITS, (2, 1), prediction="x0")
    x_0 = jnp.array([[0.5, np.nan], [0.5, 0.5]])[..., None]
    bound = ddpm.variational_bound(model, KEY, x_0, steps=8)
    imputed, complete = (bound.total - bound.decoder).tolist()
    assert imputed == pytest.approx(2 * complete, rel=1e-4)


def test_stored_mask_is_default_input():
    model = make_model(lambda params, x_t, t, missing: missing.astype(float))
    np.testing.assert_array_equal(model(np.ones((1, *SHAPE)), 0)[0], LAND)


def test_network_without_imputer_cannot_see_missing_positions():
    model, x_t = make_model(lambda params, x_t, t: x_t), make_normal_array(2, *SHAPE)
    np.testing.assert_array_equal(model(np.where(LAND, 9.0, x_t), 0), model(x_t, 0))


def test_gaps_are_filled_with_mean_of_observed_neighbours():
    x = jnp.array([1, np.nan, 3, np.nan, np.nan, np.nan])[None, :, None]
    np.testing.assert_array_equal(fill_missing_values(x, jnp.isnan(x)).ravel(), [1, 2, 3, 3, 0, 0])


def test_gaps_are_imputed_before_noise_is_added():
    def compute_noise_error(model, examples):
        expected = ddpm.q_sample(
            model.schedule, jnp.ones_like(examples.x_0), examples.t, examples.noise
        )
        return abs(model(examples.x_t, examples.t) - expected) * model.params

    recipe = ddpm.Recipe(optax.sgd(0.1), compute_noise_error)
    state = recipe.init(make_model(lambda params, x_t, t: x_t, IMPUTING_UNITS))
    x_0 = np.where(np.eye(4)[None, ..., None], np.nan, np.float32(1))
    assert jax.jit(recipe.step)(state, KEY, Batch(x_0))[1].loss < 1e-6


def test_prediction_is_imputed_at_missing_positions():
    model = make_model(lambda params, x_t, t: x_t, IMPUTING_UNITS, (3, 1), prediction="x0")
    x_t = jnp.array([1.0, 9, 3]).reshape(1, 3, 1)
    np.testing.assert_array_equal(model.predict(x_t, 5, missing=x_t == 9).x0.ravel(), [1, 2, 3])


def test_vector_is_imputed_with_conditional_mean():
    covariance = np.array([[1, 0.8, -0.3], [0.8, 1, 0], [-0.3, 0, 1]])
    rng = np.random.default_rng(0)
    rows = rng.multivariate_normal([5, 0, -5], 4 * covariance, 40_000)
    units = ddpm.load_dataset(np.where(rng.random(rows.shape) < 0.3, np.nan, rows)).units
    x = jnp.array([[np.nan, 1, 2], [1, np.nan, np.nan]])
    expected = [[0.8 - 0.6, 1, 2], [1, 0.8, -0.3]]
    np.testing.assert_allclose(units.impute_values(x, jnp.isnan(x)), expected, atol=0.04)


def test_inconsistent_correlations_give_finite_imputation():
    pairs = np.array([[1, 1, np.nan], [np.nan, 1, 1], [1, np.nan, -1]])
    units = ddpm.load_dataset(np.concatenate([pairs * i for i in range(-9, 10)])).units
    assert np.linalg.eigvalsh(units.imputer.correlation).min() > 0


def test_step_derives_mask_after_augmentation():
    def count_mismatches(model, examples):
        mismatches = model.conditioning["missing"] != (examples.x_0 == 0)
        return model.params * mismatches, {"missing": model.conditioning["missing"] != LAND}

    recipe = ddpm.Recipe(optax.sgd(0.1), count_mismatches, flip=True, augment=0.5)
    state = recipe.init(make_model(lambda params, x_t, t: x_t))
    _, metrics = jax.jit(recipe.step)(state, KEY, Batch(make_fields(32)))
    assert metrics.loss == 0 and metrics.extra["missing"] > 0.1


def test_missing_condition_is_marked():
    channels = ConditionSpec((2,), UNITS).expand_channels(jnp.array([[np.nan, 3]]))
    np.testing.assert_array_equal(channels, [[0, 3, 1, 0]])


def test_nan_condition_is_rejected_if_training_had_none():
    with pytest.raises(ddpm.UserError, match="condition contains NaN"):
        ConditionSpec((2,), Normalization()).prepare_batch(np.array([np.nan, 0]), SHAPE)


def test_mask_and_transform_are_stored():
    units = replace(UNITS, transform=Transform("log1p", 0.5, True), imputer=Imputer(((1.0,),)))
    spec = ModelSpec.from_model(make_gaussian_model(shape=SHAPE, units=units))
    assert ModelSpec.from_json(spec.to_json(), "model.json").units == units
