import numpy as np
from helpers import make_gaussian_model

import ddpm_jax as ddpm
from ddpm_jax.distillation.scores import ModelScorer
from ddpm_jax.evaluation.features import PIXELS


def test_exact_model_has_near_zero_kid_on_data_with_missing_values(key):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((400, 6)) < 0.5, np.nan, rng.standard_normal((400, 6)))
    data = ddpm.load_dataset(values)
    model = make_gaussian_model(mean=0.0, std=1.0, shape=(6,), units=data.units)
    scores = ModelScorer(data, PIXELS, key, 400).score_model(model)
    assert abs(scores.kid) < 0.01 and scores.precision > 0.9
