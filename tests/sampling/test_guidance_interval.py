import jax
import numpy as np
import pytest
from helpers import make_gaussian_model, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion.guidance import build_denoiser, count_network_evaluations
from ddpm_jax.diffusion.model import GuideParams

MODEL = make_gaussian_model(classes=("a", "b")).bind(labels=1)
MODEL = MODEL.replace(weaker=GuideParams(make_gaussian_model(0.1).params))
INTERVAL = (0.5, 2.0)


@pytest.mark.parametrize("name", ["guidance", "autoguidance"])
def test_weight_applies_only_within_interval(name):
    x_t, t = make_normal_array(3, 2), MODEL.schedule.sigma_to_timestep([0.45, 1.8, 2.2])
    actual = build_denoiser(MODEL, guidance_interval=INTERVAL, **{name: 3.0})(x_t, t).x0
    guided, unguided = (build_denoiser(MODEL, **{name: w})(x_t, t).x0 for w in (3.0, 1.0))
    np.testing.assert_allclose(actual, [unguided[0], guided[1], unguided[2]], atol=1e-6)


def test_sampler_skips_evaluations_outside_interval(key):
    calls = []

    def apply_network(params, x_t, t, labels):
        jax.debug.callback(lambda: calls.append(1))
        return MODEL.apply(params, x_t, t, labels)

    sigmas, settings = np.array([9, 3, 1.5, 0.7, 0.1]), {"guidance_interval": INTERVAL}
    settings |= {"guidance": 2.0, "autoguidance": 2.0}
    grid = MODEL.schedule.sigma_to_timestep(sigmas)
    ddpm.sample(MODEL.replace(apply=apply_network), key, 2, sampler="ddim", grid=grid, **settings)
    jax.effects_barrier()
    assert len(calls) == count_network_evaluations(sigmas, **settings) == 3 + 2 * 4


@pytest.mark.parametrize(("guidance", "interval"), [(2, (2, 1)), (2, (-1, 1)), (None, (0, 1))])
def test_invalid_or_unused_interval_is_rejected(guidance, interval):
    with pytest.raises(ddpm.UserError, match="guidance_interval"):
        build_denoiser(MODEL, guidance, guidance_interval=interval)
