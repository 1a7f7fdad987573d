"""The spec of each conditioning input."""

import numpy as np
import pytest

import ddpm_jax as ddpm
from ddpm_jax.diffusion.condition import ConditionSpec, drop_inputs

CONDITION = ConditionSpec(
    (2, 1), has_null_flag=True, null_value=-3.0, vector=ConditionSpec((1,), null_value=5.0)
)
UNCONDITIONAL = ddpm.Model(ddpm.linear_schedule(), (), lambda params, x_t, t: x_t, (2, 1))


def test_dropped_example_gets_null_value_of_each_input():
    specs = UNCONDITIONAL.replace(classes=("a", "b"), condition=CONDITION).conditioning_specs
    inputs = {name: np.ones((2, *spec.shape), spec.dtype) for name, spec in specs.items()}
    actual = drop_inputs(specs, inputs, np.array([False, True]))
    assert {name: values.tolist() for name, values in actual.items()} == {
        "labels": [1, 2],
        "condition": [[[1], [1]], [[-3], [-3]]],
        "vector": [[1], [5]],
        "condition_dropped": [False, True],
    }


@pytest.mark.parametrize("name", ["labels", "condition"])
def test_input_without_spec_is_rejected(name):
    with pytest.raises(ddpm.UserError, match=f"Omit `{name}`"):
        UNCONDITIONAL.bind(**{name: np.zeros(1, int)})
