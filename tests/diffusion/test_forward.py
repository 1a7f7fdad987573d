import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diffusers import DDPMScheduler
from helpers import make_normal_array, make_uint8_images
from hypothesis import given
from hypothesis import strategies as st

import ddpm_jax as ddpm

LINEAR = ddpm.linear_schedule()


@pytest.mark.parametrize(
    ("schedule", "name"), [(LINEAR, "linear"), (ddpm.cosine_schedule(), "squaredcos_cap_v2")]
)
def test_schedules_match_diffusers(schedule, name):
    expected = DDPMScheduler(beta_schedule=name)
    np.testing.assert_allclose(schedule.betas, expected.betas, rtol=1e-5)
    np.testing.assert_allclose(schedule.alpha_bars, expected.alphas_cumprod, rtol=1e-4)


@given(
    st.sampled_from([ddpm.linear_schedule, ddpm.cosine_schedule]), st.sampled_from([21, 50, 4000])
)
def test_snr_decreases_to_pure_noise_for_any_length(make_schedule, T):
    schedule = make_schedule(T)
    assert schedule.betas.min() > 0 and schedule.betas.max() < 1
    assert schedule.alpha_bars[-1] < 1e-4
    assert np.all(np.diff(schedule.snr) < 0)
    np.testing.assert_allclose(np.exp(schedule.log_snr), schedule.snr, rtol=1e-4)


def test_short_linear_schedule_error_suggests_cosine():
    with pytest.raises(ddpm.UserError, match="cosine"):
        ddpm.linear_schedule(10)


def test_betas_that_leave_signal_raise():
    with pytest.raises(ddpm.UserError, match="keeps its signal"):
        ddpm.schedule_from_betas(np.linspace(1e-4, 0.02, 50))


def test_beta_of_one_raises():
    with pytest.raises(ddpm.UserError, match=r"\(0, 1\)"):
        ddpm.schedule_from_betas([0.5, 1.0])


def test_q_chain_moments_match_closed_form(key):
    chain = np.asarray(ddpm.q_chain(LINEAR, key, jnp.full(8000, 0.8)))
    np.testing.assert_allclose(chain.mean(1), 0.8 * np.sqrt(LINEAR.alpha_bars), atol=0.05)
    np.testing.assert_allclose(chain.var(1), LINEAR.one_minus_alpha_bars, rtol=0.08)


@given(st.integers(0, 999))
def test_q_step_matches_equation_2(t):
    x, noise, beta = make_normal_array(8), make_normal_array(8, seed=1), LINEAR.exact_betas[t]
    expected = np.sqrt(1 - beta) * x + np.sqrt(beta) * noise
    np.testing.assert_allclose(ddpm.q_step(LINEAR, x, t, noise), expected, atol=1e-6)


@given(st.integers(0, 999))
def test_q_sample_matches_equation_4(t):
    x_0, noise = make_normal_array(8), make_normal_array(8, seed=1)
    alpha_bar = np.prod(1 - np.linspace(1e-4, 0.02, 1000)[: t + 1])
    expected = np.sqrt(alpha_bar) * x_0 + np.sqrt(1 - alpha_bar) * noise
    np.testing.assert_allclose(ddpm.q_sample(LINEAR, x_0, t, noise), expected, atol=1e-6)


def test_respaced_schedule_has_alphas_of_longer_steps():
    first, second = LINEAR.exact_alpha_bars[[500, 100]]
    np.testing.assert_allclose(
        LINEAR.respace([500, 100]).alphas, [first / second, second], rtol=1e-6
    )


def test_schedule_is_unequal_to_derived_coefficients():
    assert LINEAR not in [LINEAR.at(5, make_normal_array(2)), LINEAR.respace([500, 100])]


@given(st.integers(1, 999))
def test_q_posterior_matches_bayes_rule(t):
    x_0, x_t = make_normal_array(5), make_normal_array(5, seed=1)
    beta, alpha_bar_prev = LINEAR.exact_betas[t], LINEAR.exact_alpha_bars[t - 1]
    precision = (1 - beta) / beta + 1 / (1 - alpha_bar_prev)
    mean = (
        np.sqrt(1 - beta) * x_t / beta + np.sqrt(alpha_bar_prev) * x_0 / (1 - alpha_bar_prev)
    ) / precision
    actual = ddpm.q_posterior(LINEAR, x_0, x_t, t)
    np.testing.assert_allclose(actual.mean, mean, atol=1e-5)
    np.testing.assert_allclose(actual.variance, 1 / precision, rtol=1e-5)


def test_first_step_noise_survives_bfloat16_input():
    x_t = ddpm.q_sample(LINEAR, jnp.ones(10_000, jnp.bfloat16), 0, make_normal_array(10_000))
    assert x_t.dtype == jnp.float32
    assert x_t.std() == pytest.approx(0.01, rel=0.03)


def test_q_sample_accepts_per_example_timesteps(strict):
    x, noise, t = (
        make_normal_array(3, 4, 4, 1),
        make_normal_array(3, 4, 4, 1, seed=1),
        np.array([0, 500, 999]),
    )
    expected = jax.vmap(ddpm.q_sample, (None, 0, 0, 0))(LINEAR, x, t, noise)
    np.testing.assert_allclose(ddpm.q_sample(LINEAR, x, t, noise), expected, atol=1e-6)


@pytest.mark.parametrize("t", [-1, 1000])
def test_out_of_range_timestep_raises(t):
    with pytest.raises(ddpm.UserError, match=r"outside 0\.\.999"):
        ddpm.q_sample(LINEAR, make_normal_array(2), t, make_normal_array(2))


@pytest.mark.parametrize("t", [-1, 1000])
def test_traced_out_of_range_timestep_gives_nan(t):
    assert np.isnan(
        jax.jit(ddpm.q_sample)(LINEAR, make_normal_array(2), t, make_normal_array(2))
    ).all()


def test_uint8_input_raises():
    with pytest.raises(ddpm.UserError, match="to_float"):
        ddpm.q_sample(LINEAR, make_uint8_images(2), 5, make_normal_array(2))


def test_pixel_conversion_round_trips():
    levels = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(ddpm.to_uint8(ddpm.to_float(levels)), levels)
