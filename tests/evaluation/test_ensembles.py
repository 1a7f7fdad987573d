"""Ensemble scores and their figures."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.evaluation.ensembles import compute_channel_scores, compute_ensemble_scores
from ddpm_jax.figures.ensembles import compute_power_spectrum, count_ranks

SCHEDULE, STD = ddpm.linear_schedule(), 0.5
UNITS = Normalization((280.0,), (10.0,))
ENSEMBLES, TARGETS = make_normal_array(6, 3, 4, 2), make_normal_array(6, 4, 2, seed=1)


def predict_around_condition(params, x_t, t, condition):
    """Returns the exact x̂₀ for N(condition, STD²)."""
    alpha_bar = SCHEDULE.at(t, x_t).alpha_bars
    gain = alpha_bar**0.5 * STD**2 / (alpha_bar * STD**2 + 1 - alpha_bar)
    return condition + gain * (x_t - alpha_bar**0.5 * condition)


SPEC = ConditionSpec((4, 4, 1), UNITS)
MODEL = ddpm.Model(
    SCHEDULE, jnp.zeros(()), predict_around_condition, SPEC.shape, "x0", units=UNITS, condition=SPEC
)


def make_pairs(count=256):
    conditions = 280 + 10 * make_normal_array(count, *SPEC.shape)
    targets = conditions + 10 * STD * make_normal_array(count, *SPEC.shape, seed=1)
    return ddpm.load_dataset(targets, condition=conditions)


def test_crps_matches_pairwise_definition():
    distances = abs(ENSEMBLES[:, None] - ENSEMBLES[:, :, None]).sum((1, 2)) / (3 * 2)
    expected = abs(ENSEMBLES - TARGETS[:, None]).mean() - distances.mean() / 2
    assert compute_ensemble_scores(ENSEMBLES, TARGETS)["crps"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [2, 8])
def test_scores_of_calibrated_ensemble_do_not_depend_on_size(size):
    values = make_normal_array(50_000, size + 1)
    scores = compute_ensemble_scores(values[:, 1:], values[:, 0])
    assert [scores["crps"], scores["spread_skill"]] == pytest.approx([np.pi**-0.5, 1], rel=0.015)


def test_psnr_is_that_of_ensemble_mean():
    ensembles = np.broadcast_to([[20.0], [31.0]], (5, 2, 1))
    assert compute_ensemble_scores(ensembles, np.zeros((5, 1)), 255)["psnr"] == pytest.approx(20)


def test_ratios_do_not_depend_on_channel_units():
    expected = compute_ensemble_scores(ENSEMBLES, TARGETS)
    scores = compute_ensemble_scores(ENSEMBLES * [1, 1e4], TARGETS * [1, 1e4])
    assert scores == pytest.approx(expected | {"crps": scores["crps"]})


def test_missing_values_are_ignored():
    ensembles, targets = ENSEMBLES.copy(), TARGETS.copy()
    targets[:, 3], ensembles[:, :, 3] = np.nan, 1e6
    expected = compute_ensemble_scores(ENSEMBLES[:, :, :3], TARGETS[:, :3])
    assert compute_ensemble_scores(ensembles, targets) == pytest.approx(expected)


def test_batches_do_not_change_scores():
    batches = [(ENSEMBLES[:1], TARGETS[:1]), (ENSEMBLES[1:], TARGETS[1:])]
    expected = compute_ensemble_scores(ENSEMBLES, TARGETS)
    assert compute_channel_scores(batches).summarize() == pytest.approx(expected)


def test_default_metrics_of_conditional_fields_match_closed_forms():
    data = make_pairs()
    scores = ddpm.evaluate(MODEL, data, samples_per_condition=4, sampler="unipc")
    peak, error = np.ptp(data.values(slice(None))), 10 * STD * (1 + 1 / 4) ** 0.5
    expected = {
        "crps": 10 * STD / np.pi**0.5,
        "spread_skill": 1,
        "psnr": 20 * np.log10(peak / error),
    }
    assert scores == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (make_gaussian_model(), {}, "needs a conditional model"),
        (MODEL.replace(units=Normalization.from_pixel_range(0, 1, (0, 1))), {}, "class map"),
        (MODEL, {"samples_per_condition": 1}, "at least 2"),
    ],
)
def test_invalid_ensemble_request_is_rejected(model, options, message):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.evaluate(model, make_pairs(8), "crps", **options)


def test_ranks_of_calibrated_ensemble_with_ties_are_uniform():
    rainfall = make_normal_array(20_000, 4, 1).clip(0)
    np.testing.assert_allclose(count_ranks(rainfall[:, 1:], rainfall[:, 0]), 5000, rtol=0.05)


def test_ranks_omit_missing_targets():
    counts = count_ranks(np.zeros((2, 3, 1)), [[1], [np.nan]])
    np.testing.assert_array_equal(counts, [[0, 0, 0, 1]])


@pytest.mark.parametrize("shape", [(32,), (12, 20), (8, 8, 8)])
def test_white_noise_has_flat_spectrum(shape):
    _, power = compute_power_spectrum(5 + 2 * make_normal_array(1000, *shape, 1))
    np.testing.assert_allclose(power[1:], 4, rtol=0.12)


def test_spectrum_peaks_at_frequency_of_wave():
    wave = np.sin(2 * np.pi * 0.25 * np.arange(16))[:, None] * np.ones((1, 16, 32))
    frequencies, power = compute_power_spectrum(wave[..., None])
    assert frequencies[power.argmax()] == pytest.approx(0.25, abs=0.04)
