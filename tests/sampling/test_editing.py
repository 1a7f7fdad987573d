import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm

SCHEDULE = ddpm.linear_schedule()
ONES = jnp.ones((8, 8, 1))


def predict_constant_image(params, x_t, t):
    """Returns the exact x̂₀ for constant images whose grey level is distributed as N(0, 0.5²)."""
    at = SCHEDULE.at(t, x_t)
    level, noise = x_t.mean((1, 2, 3), keepdims=True), at.one_minus_alpha_bars / 64
    return 0 * x_t + 0.25 * jnp.sqrt(at.alpha_bars) * level / (0.25 * at.alpha_bars + noise)


MODEL = ddpm.Model(SCHEDULE, None, predict_constant_image, ONES.shape, "x0")


def test_default_interpolation_spans_both_sources(key):
    levels = ddpm.interpolate(MODEL, key, -0.8 * ONES, 0.8 * ONES).mean((1, 2, 3))
    np.testing.assert_allclose(levels, np.linspace(-0.8, 0.8, 9), atol=0.3)


def test_redraw_changes_more_at_larger_t(key):
    x_0 = jnp.stack([0.8 * ONES] * 32)
    changes = [np.abs(ddpm.redraw(MODEL, key, x_0, t) - x_0).mean() for t in (10, 300, 999)]
    assert changes[0] < 0.02 < changes[1] < 0.3 < changes[2]


def test_inpaint_continues_unchanged_known_pixels(key):
    mask = np.arange(64).reshape(8, 8) >= 32
    x_0 = np.where(mask[..., None], -1, 0.6 * ONES)[None].repeat(8, 0)
    inpainted = np.asarray(ddpm.inpaint(MODEL, key, x_0, mask))
    np.testing.assert_array_equal(inpainted[:, ~mask], x_0[:, ~mask])
    np.testing.assert_allclose(inpainted[:, mask], 0.6, atol=0.03)


def test_inpaint_rejects_mismatched_mask(key):
    with pytest.raises(ddpm.UserError, match="does not broadcast"):
        ddpm.inpaint(MODEL, key, ONES[None], np.ones((4, 4)))


def test_ddim_inversion_round_trips(key):
    model, x_0 = make_gaussian_model(), 0.3 + 0.5 * make_normal_array(2000, 2)
    x_T = ddpm.invert(model, x_0, steps=500)
    assert x_T.std() == pytest.approx(1, abs=0.04)
    reconstruction = ddpm.sample(model, key, x_T=x_T, sampler="ddim", steps=500)
    np.testing.assert_allclose(reconstruction, x_0, atol=0.04)


def test_later_branch_points_give_less_diverse_samples(key):
    times, x_t, samples = ddpm.shared_latents(MODEL, key, splits=3, num=32, steps=50)
    assert x_t.shape == (3, *ONES.shape) and np.all(np.diff(times) < 0)
    stds = samples.std(1).mean((1, 2, 3))
    assert stds[0] > 0.35 and stds[-1] < 0.2


def test_fractional_t_result_is_close_to_adjacent_timesteps(key):
    model, x_0 = make_gaussian_model(), make_normal_array(4, 2)
    low, middle, high = (
        ddpm.redraw(model, key, x_0, t, sampler="unipc") for t in (300, 300.5, 301.0)
    )
    assert 0 < np.abs(middle - low).max() < 0.01 > np.abs(middle - high).max() > 0
