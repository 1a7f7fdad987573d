"""Samplers that are exported as StableHLO."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import TINY, TWO_LEVELS, make_gaussian_model, make_normal_array, make_random_model
from processes import (
    get_subprocess_options,
    wait_for_exit,
)

import ddpm_jax as ddpm
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.interop.stablehlo import serialize_sampler

SEEDS = np.uint32([7, 0, 2**32 - 1])
SERVER = """
import sys, jax, numpy as np
sampler = jax.export.deserialize(bytearray(open("sampler.stablehlo", "rb").read()))
assert sampler.platforms == ("cpu", "cuda", "tpu")
np.save("x.npy", sampler.call(np.uint32([5, 0])))
assert not {"ddpm_jax", "flax"} & set(sys.modules)
"""


@dataclass(frozen=True)
class RepeatCodec(Codec):
    def encode(self, x):
        return x[..., ::2]

    def decode(self, z):
        return z.repeat(2, -1)

    def get_data_shape(self, shape):
        return (2 * shape[0],)

    def get_encoded_shape(self, data_shape):
        return (data_shape[0] // 2,)


def load_program(model, **settings):
    return jax.export.deserialize(bytearray(serialize_sampler(model, **settings)))


def sample_each_seed(model, conditioning=None, **settings):
    def sample_seed(i):
        inputs = {name: values[i : i + 1] for name, values in (conditioning or {}).items()}
        return ddpm.sample(model, jax.random.key(SEEDS[i]), 1, **inputs, **settings)

    return np.concatenate([sample_seed(i) for i in range(len(SEEDS))])


def test_program_runs_with_jax_alone(cli, trained, key):
    output = cli("export", trained, "--format", "stablehlo", "--out", "sampler.stablehlo")
    assert "(seeds: uint32[n]) -> float32[n, 8, 8, 1]" in output
    wait_for_exit(subprocess.Popen([sys.executable, "-c", SERVER], **get_subprocess_options()))
    expected = ddpm.sample(ddpm.load(trained), key, 1)
    np.testing.assert_allclose(np.load(Path("x.npy"))[1:], expected, atol=1e-3)


def test_program_takes_any_batch_size():
    program = load_program(make_gaussian_model(), sampler="sde", steps=3)
    np.testing.assert_allclose(program.call(SEEDS[1:2]), program.call(SEEDS)[1:2], atol=1e-6)


def test_program_applies_default_autoguidance():
    model = make_gaussian_model().replace(
        weaker=GuideParams(make_gaussian_model(mean=-1).params),
        defaults=SamplerDefaults("unipc", 4, 2.0),
    )
    np.testing.assert_allclose(load_program(model).call(SEEDS), sample_each_seed(model), atol=1e-4)


def test_program_guides_by_labels_within_interval():
    model, labels = make_gaussian_model(classes=("a", "b")), np.int32([0, 1, 2])
    settings = {"steps": 5, "guidance": 3.0, "guidance_interval": (0.1, 5.0)}
    expected = sample_each_seed(model, {"labels": labels}, **settings)
    actual = load_program(model, **settings).call(SEEDS, labels)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_program_decodes_latents():
    model = make_gaussian_model(codec=RepeatCodec())
    expected = sample_each_seed(model, steps=2).repeat(2, -1)
    np.testing.assert_allclose(load_program(model, steps=2).call(SEEDS), expected, atol=1e-4)


def test_data_units_apply_to_conditions_and_samples():
    def apply_network(params, x_t, t, condition, vector):
        return condition + vector[:, None]

    vector_spec = ConditionSpec((1,), Normalization((1.0,), (4.0,)))
    spec = ConditionSpec((3, 1), Normalization((10.0,), (2.0,)), vector=vector_spec)
    units = Normalization((100.0,), (5.0,))
    model = ddpm.Model(
        ddpm.linear_schedule(), (), apply_network, (3, 1), "x0", units=units, condition=spec
    )
    condition, vector = 10 + make_normal_array(3, 3, 1), make_normal_array(3, 1, seed=1)
    actual = load_program(model, data_units=True, steps=1).call(SEEDS, condition, vector)
    expected = 100 + 5 * ((condition - 10) / 2 + (vector[:, None] - 1) / 4)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (TWO_LEVELS, (5, 4, 1)),
        (replace(TINY, architecture="uvit", depth=1), (4, 4, 4, 1)),
        (replace(TINY, architecture="dit", depth=1), (6, 2)),
        (TINY, (2,)),
    ],
    ids=["unet", "uvit", "dit", "mlp"],
)
def test_every_architecture_exports(config, shape):
    program = load_program(make_random_model(config, shape), steps=2)
    assert str(program.out_avals[0].shape) == f"(n, {', '.join(map(str, shape))})"


def test_bound_conditioning_is_rejected():
    with pytest.raises(ddpm.UserError, match="bound to labels"):
        serialize_sampler(make_gaussian_model(classes=("a", "b")).bind(labels=0))
