import itertools

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import (
    SHALLOW,
    compute_relative_error,
    make_gaussian_model,
    make_normal_array,
    make_random_model,
)
from hypothesis import given
from hypothesis import strategies as st

import ddpm_jax as ddpm
from ddpm_jax.sampling.registry import build_step_rule
from ddpm_jax.sampling.time_grids import time_grid

SAMPLERS = ["ddpm", "ddim", "dpm++", "unipc"]
LINEAR, COSINE = ddpm.linear_schedule(), ddpm.cosine_schedule()


def solve_flow_exactly(model, x_T, start, end):
    """Returns x̂₀ after the exact probability flow of Gaussian data from `start` to `end`."""
    (mean, std), a = map(float, model.params), model.schedule.interpolate_alpha_bars([start, end])
    z = (x_T - a[0] ** 0.5 * mean) / np.sqrt(a[0] * std**2 + 1 - a[0])
    return mean + z * std**2 * np.sqrt(a[1] / (a[1] * std**2 + 1 - a[1]))


def compute_ancestral_std(std, steps):
    """Returns the std of ancestral samples of N(0, std²) data, with variance β̃."""
    a, variance = LINEAR.interpolate_alpha_bars([*time_grid(LINEAR, steps, "quadratic"), -1]), 1
    for alpha_bar, alpha_bar_next in itertools.pairwise(a):
        beta, shrink = (
            1 - alpha_bar / alpha_bar_next,
            alpha_bar**0.5 * std**2 / (alpha_bar * std**2 + 1 - alpha_bar),
        )
        gain = (alpha_bar_next**0.5 * beta * shrink + (1 - beta) ** 0.5 * (1 - alpha_bar_next)) / (
            1 - alpha_bar
        )
        variance = gain**2 * variance + beta * (1 - alpha_bar_next) / (1 - alpha_bar)
    return variance**0.5


def compute_ddim_std(std, steps):
    a = LINEAR.interpolate_alpha_bars([*time_grid(LINEAR, steps, "uniform"), -1])
    alpha_bar, alpha_bar_next = a[:-1], a[1:]
    return np.prod(
        (
            np.sqrt(alpha_bar * alpha_bar_next) * std**2
            + np.sqrt((1 - alpha_bar) * (1 - alpha_bar_next))
        )
        / (alpha_bar * std**2 + 1 - alpha_bar)
    )


def make_sampler(model, key, sampler, steps):
    return ddpm.tune_solver(model, key, steps, images=4) if sampler == "tuned" else sampler


def predict_nonlinear_v(params, x_t, t):
    return 0.5 * jnp.sin(2 * x_t + t[:, None] / 300)


@pytest.mark.parametrize(
    ("name", "scheduler_options", "options"),
    [
        ("DDIM", {"clip_sample": False}, {"sampler": "ddim", "clip": False}),
        ("DDIM", {}, {"sampler": "ddim"}),
        ("DPMSolverMultistep", {"solver_order": 2}, {"sampler": "dpm++", "order": 2}),
        ("UniPCMultistep", {"solver_order": 2}, {"sampler": "unipc", "order": 2}),
        ("UniPCMultistep", {"solver_order": 3}, {"sampler": "unipc", "order": 3}),
    ],
)
@pytest.mark.parametrize("steps", [10, 20])
def test_solvers_match_diffusers(name, scheduler_options, options, steps, key):
    model = ddpm.Model(LINEAR, None, predict_nonlinear_v, (16,), "v", clip=(-1, 1))
    scheduler = getattr(diffusers, f"{name}Scheduler")(
        prediction_type="v_prediction", **scheduler_options
    )
    scheduler.set_timesteps(steps)
    x = torch.from_numpy(x_T := make_normal_array(4, 16))
    extra = {"use_clipped_model_output": True} if name == "DDIM" else {}
    for t in scheduler.timesteps:
        x = scheduler.step(
            torch.tensor(np.array(model(x.numpy(), int(t)))), t, x, **extra
        ).prev_sample
    actual = ddpm.sample(model, key, x_T=x_T, grid=scheduler.timesteps.numpy(), **options)
    assert compute_relative_error(actual, x.clamp(-1, 1).numpy()) < 1e-3


@pytest.mark.parametrize(
    ("sampler", "order", "expected"),
    [
        ("ddim", None, 1),
        *(("dpm++", order, order) for order in (1, 2, 3)),
        # Fourth-order errors are lost in float32's rounding, so 3 is all that can be measured.
        *(("unipc", order, min(order + 1, 3)) for order in (1, 2, 3)),
    ],
)
def test_order_of_convergence(sampler, order, expected, key, strict):
    """The first and last steps have low order, so the grid ends where their error vanishes."""
    model, x_T, errors = make_gaussian_model(prediction="v"), make_normal_array(64, 2), []
    for steps in (64, 128):
        times = np.float32(LINEAR.sigma_to_timestep(np.geomspace(150, 0.011, steps + 1)))
        x = ddpm.sample(model, key, x_T=x_T, sampler=sampler, grid=times, order=order)
        errors.append(
            np.abs(np.asarray(x) - solve_flow_exactly(model, x_T, times[0], times[-1])).mean()
        )
    assert np.log2(errors[0] / errors[1]) > expected - 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sampler": "ddim", "steps": 500},
        {"sampler": "ddim", "steps": 500, "eta": 0.7},
        {"sampler": "dpm++", "steps": 40},
        {"sampler": "unipc"},
    ],
)
@pytest.mark.parametrize(
    ("schedule", "prediction", "variance"), [(LINEAR, "epsilon", "small"), (COSINE, "v", "large")]
)
def test_samples_match_gaussian_moments(settings, schedule, prediction, variance, key):
    model = make_gaussian_model(0.3, 0.5, schedule, (1000,), prediction, variance=variance)
    x = ddpm.sample(model, key, 16, **settings)
    assert x.mean() == pytest.approx(0.3, abs=0.015)
    assert x.std() == pytest.approx(0.5, rel=0.025)


def predict_zeros(params, x_t, t):
    return 0 * x_t


@pytest.mark.parametrize("sampler", [*SAMPLERS, "tuned"])
def test_zero_network_is_stable_on_cosine_schedule(sampler, key):
    """ε = 0 makes x̂₀ = x_t / √ᾱ_t, so with no clipping a sample is its noise over the first √ᾱ."""
    model, x_T = ddpm.Model(COSINE, None, predict_zeros, (400,)), make_normal_array(4, 400)
    for steps in (4, 7, 10, 20 if sampler == "tuned" else 500):
        x = ddpm.sample(
            model, key, x_T=x_T, sampler=make_sampler(model, key, sampler, steps), steps=steps
        )
        assert 100 < x.std() < 300


@pytest.mark.parametrize("sampler", ["ddpm", "ddim"])
def test_clipping_bounds_states_of_zero_network(sampler, key):
    model, x_T = ddpm.Model(COSINE, None, predict_zeros, (400,)), make_normal_array(4, 400)
    frames = ddpm.sample_frames(
        model.replace(clip=(-1, 1)), key, x_T=x_T, sampler=sampler, steps=1000
    )
    assert np.abs(frames.x_t).max() < 6


@pytest.mark.parametrize("sampler", [*SAMPLERS, "tuned"])
def test_steps_equal_network_evaluations(sampler, key):
    timesteps, point_mass = [], make_gaussian_model(0.3, 0.0, ddpm.linear_schedule(100))

    def record_timestep(params, x_t, t):
        jax.debug.callback(lambda t: timesteps.append(float(t)), t[0], ordered=True)
        return point_mass.apply(params, x_t, t)

    model, max_steps = point_mass.replace(apply=record_timestep), 20 if sampler == "tuned" else 100
    for steps in (1, 5, 7, min(53, max_steps), max_steps):
        rule = make_sampler(point_mass, key, sampler, steps)
        timesteps.clear()
        x = ddpm.sample(model, key, 2, sampler=rule, steps=steps)
        jax.effects_barrier()
        assert len(timesteps) == steps and np.all(np.diff(timesteps) < 0)
        assert sampler == "tuned" or model.schedule.timestep_to_sigma(timesteps[0]) > 20
        np.testing.assert_allclose(x, 0.3, atol=1e-3)


@pytest.mark.parametrize("sampler", [*SAMPLERS, "tuned"])
def test_out_of_range_step_count_raises(sampler, key):
    model = make_gaussian_model(schedule=ddpm.linear_schedule(100))
    for steps in (0, 21 if sampler == "tuned" else 101):
        with pytest.raises(ddpm.UserError, match=f"steps is {steps}"):
            ddpm.sample(
                model, key, 2, sampler=make_sampler(model, key, sampler, steps), steps=steps
            )


@given(
    st.sampled_from([LINEAR, COSINE]),
    st.integers(1, 1000),
    st.sampled_from(["uniform", "quadratic", "log_snr", "karras"]),
)
def test_grid_decreases_strictly_from_pure_noise(schedule, steps, grid):
    times = time_grid(schedule, steps, grid)
    assert len(times) == steps and np.all(np.diff(times) < 0)
    assert times[-1] >= 0 and times[0] <= 999 and schedule.timestep_to_sigma(times[0]) > 100


@pytest.mark.parametrize("sampler", [*SAMPLERS, "tuned"])
def test_skipping_steps_ignores_large_variance(sampler, key):
    model = make_gaussian_model(0, 0.05, shape=(2000,), variance="large")
    x = ddpm.sample(model, key, 4, sampler=make_sampler(model, key, sampler, 20), steps=20)
    expected = {"ddpm": compute_ancestral_std(0.05, 20), "ddim": compute_ddim_std(0.05, 20)}.get(
        sampler, 0.05
    )
    assert x.std() == pytest.approx(expected, rel=0.07 if expected == 0.05 else 0.03)


def test_ddim_recomputes_epsilon_from_clipped_x0(key):
    model, x_T = (
        ddpm.Model(LINEAR, None, predict_zeros, (8,), clip=(-1, 1)),
        make_normal_array(1, 8),
    )
    frames = ddpm.sample_frames(model, key, x_T=x_T, sampler="ddim", grid=[600, 300], frames=2)
    a, a_next = LINEAR.exact_alpha_bars[[600, 300]]
    x0 = np.clip(x_T / a**0.5, -1, 1)
    epsilon = (x_T - a**0.5 * x0) / (1 - a) ** 0.5
    np.testing.assert_allclose(
        frames.x_t[1], a_next**0.5 * x0 + (1 - a_next) ** 0.5 * epsilon, 1e-4
    )


@pytest.mark.parametrize("sampler", [*SAMPLERS, "tuned"])
def test_guidance_extrapolates_class_mean(sampler, key):
    model, labels = make_gaussian_model(0.5, 0.1, shape=(50,), classes=("a", "b")), np.array([0, 1])
    for guidance, mean in ((None, 0.5), (2.0, 1.0)):
        options = {"labels": labels, "guidance": guidance}
        rule = (
            ddpm.tune_solver(model, key, 5, images=4, **options) if sampler == "tuned" else sampler
        )
        x = ddpm.sample(model, key, 2, sampler=rule, **options)
        np.testing.assert_allclose(x.mean(1), [-mean, mean], atol=0.06)


def test_sample_is_independent_of_batching(key):
    model, counts = (
        make_random_model(SHALLOW, schedule=ddpm.cosine_schedule(100), prediction="v"),
        [],
    )
    expected = ddpm.sample(model, key, 7)
    batches = ddpm.sample_batches(model, key, 7, batch_size=3, first=2, progress=counts.append)
    np.testing.assert_allclose(np.concatenate(list(batches)), expected[2:], atol=1e-3)
    assert sum(counts) == 5 * 100
    assert len(np.unique(expected, axis=0)) == 7


def test_frames_follow_trajectory_of_sample(key):
    model = make_gaussian_model()
    frames = ddpm.sample_frames(model, key, 3, frames=4)
    np.testing.assert_array_equal(frames.times, [999, 666, 333, 0])
    np.testing.assert_allclose(frames.x_0[-1], ddpm.sample(model, key, 3), atol=1e-5)


def sample_unipc(model, key):
    return ddpm.sample(model, key, 2, sampler="unipc")


def test_sample_supports_jit_of_vmap(key):
    model, keys = make_gaussian_model(), jax.random.split(key)
    samples = jax.jit(jax.vmap(sample_unipc, (None, 0)))(model, keys)
    np.testing.assert_allclose(samples[1], sample_unipc(model, keys[1]), atol=1e-5)


def test_sample_is_differentiable_in_params(key):
    gradient = jax.grad(lambda model: sample_unipc(model, key).mean())(make_gaussian_model())
    assert gradient.params[0] == pytest.approx(1, abs=0.01)


def test_unsupported_sampler_option_raises():
    with pytest.raises(ddpm.UserError, match="no setting eta"):
        build_step_rule(make_gaussian_model(), "unipc", eta=0.5)


def test_unknown_sampler_error_suggests_closest_name():
    with pytest.raises(ddpm.UserError, match="did you mean 'unipc'"):
        build_step_rule(make_gaussian_model(), "unipcc")


@pytest.mark.parametrize("guidance", [np.nan, np.inf])
def test_non_finite_guidance_raises(guidance, key):
    with pytest.raises(ddpm.UserError, match="must be finite"):
        ddpm.sample(make_gaussian_model(classes=("a", "b")), key, 1, labels=0, guidance=guidance)


def test_gradient_memory_grows_only_by_states(key):
    model, x_T = make_random_model(SHALLOW, (16, 16, 1)), make_normal_array(8, 16, 16, 1)

    def measure_temp_bytes(steps):
        gradient = jax.grad(
            lambda x: ddpm.sample(model, key, x_T=x, sampler="ddim", steps=steps).sum()
        )
        return jax.jit(gradient).lower(x_T).compile().memory_analysis().temp_size_in_bytes

    assert (measure_temp_bytes(44) - measure_temp_bytes(4)) / 40 < 2 * x_T.nbytes
