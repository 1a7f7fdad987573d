from dataclasses import dataclass, replace
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import tomli_w
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.config.loading import (
    config_to_tables,
    flatten_tables,
    override_config,
    parse_config,
)
from ddpm_jax.config.schema import flatten_config
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.model_factory import get_param_shapes

ROOT = Path(__file__).parents[1]
PUBLIC = "google/ddpm-cifar10-32"
TINY = ddpm.UNetConfig(widths=(8,), blocks=1, attention=(), middle_attention=False, groups=2)
SHALLOW = replace(TINY, architecture="shallow")
TWO_LEVELS = ddpm.UNetConfig(widths=(8, 16), blocks=1, attention=(1,), groups=2)
SMALL_DIFFUSERS_UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}


def make_normal_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_uint8_images(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def compute_relative_error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()


def make_random_model(config=TINY, shape=(8, 8, 1), schedule=None, seed=0, **settings):
    """Returns a U-Net with nonzero weights. A new one outputs zero, and passes any comparison."""
    settings.setdefault("dtype", "float32")  # On a GPU too
    model = ddpm.unet_model(None, schedule or ddpm.linear_schedule(), shape, config, **settings)
    random = np.random.default_rng(seed)

    def sample_weight(leaf):
        scale = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.5
        return jnp.asarray(random.normal(0, scale, leaf.shape), jnp.float32)

    return model.replace(params=jax.tree.map(sample_weight, get_param_shapes(model)))


@dataclass(frozen=True)
class ExactDenoiser:
    """The optimal denoiser for N(mean, std²), independent of the package's conversions."""

    schedule: ddpm.Schedule
    prediction: str

    def __call__(self, params, x_t, t, labels=None, dropout_keys=None):
        mean, std = params
        if labels is not None:  # Class 1 lies at +mean, class 0 at −mean, and "no class" at 0.
            mean = mean * jnp.array([-1.0, 1.0, 0.0])[labels].reshape(-1, *(1,) * (x_t.ndim - 1))
        at = self.schedule.at(t, x_t)
        a, s = jnp.sqrt(at.alpha_bars), jnp.sqrt(at.one_minus_alpha_bars)
        scaled_residual = (x_t - a * mean) / (a**2 * std**2 + s**2)
        x0, epsilon = mean + a * std**2 * scaled_residual, s * scaled_residual
        mu = (x_t - at.betas * scaled_residual) / jnp.sqrt(at.alphas)
        return {"epsilon": epsilon, "x0": x0, "v": a * epsilon - s * x0, "mean": mu}[
            self.prediction
        ]


@dataclass(frozen=True)
class PoolingCodec(Codec):
    def encode(self, x):
        return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4))

    def decode(self, z):
        return z.repeat(2, 1).repeat(2, 2)

    def get_data_shape(self, shape):
        return 2 * shape[0], 2 * shape[1], shape[2]

    def get_encoded_shape(self, data_shape):
        return data_shape[0] // 2, data_shape[1] // 2, data_shape[2]


def make_gaussian_model(
    mean=0.3, std=0.5, schedule=None, shape=(2,), prediction="epsilon", **settings
):
    schedule = schedule or ddpm.linear_schedule()
    params = (jnp.float32(mean), jnp.float32(std))
    apply = ExactDenoiser(schedule, prediction)
    return ddpm.Model(schedule, params, apply, shape, prediction, **settings)


def make_tiny_config(architecture="shallow", **changes):
    config = ddpm.load_config(
        "digits",
        data={"flip": True, "validation": "none"},
        model={"widths": [8], "groups": 2, "dropout": 0.1, "dtype": "float32"},
        diffusion={"schedule": "cosine", "timesteps": 50},
        loss={"timesteps": "uniform"},
        train={"steps": 10, "batch_size": 8, "optimizer": "adam", "lr": 1e-2, "warmup_steps": 2},
    )
    plain = {"momentum": None, "weight_decay": 0}
    often = {"log_every": 1, "sample_every": 0, "checkpoint_every": 2, "milestone_every": 2}
    plain |= {"choose_sampler": False}
    tables = {"train": plain | often, "model": {"architecture": architecture}}
    config = parse_config(flatten_config(config) | flatten_tables(tables))
    return override_config(config, flatten_tables(changes), given=flatten_tables(changes))


def write_config_file(directory, **changes):
    path = directory / "tiny.toml"
    path.write_text(tomli_w.dumps(config_to_tables(make_tiny_config(**changes))))
    return path


def write_rows_config_file(directory, source=None, **changes):
    np.save(directory / "rows.npy", make_normal_array(16, 2))
    data = {"source": source or str(directory / "rows.npy"), "image_size": None, "channels": None}
    return write_config_file(directory, data=data, **changes)


def assert_same_weights(a, b):
    """Allows for rounding, which Adam turns into a full step where a gradient is near 0."""
    leaves = zip(get_host_leaves(a), get_host_leaves(b), strict=True)
    mismatches = [np.ravel(~(abs(x - y) < 1e-4)) for x, y in leaves]
    assert np.concatenate(mismatches).mean() < 0.01
    assert max(leaf.mean() for leaf in mismatches) < 0.15


def assert_identical(a, b):
    chex.assert_trees_all_equal(get_host_leaves(a), get_host_leaves(b))


def get_host_leaves(tree):
    return jax.device_get(jax.tree.leaves(tree))


def write_images(directory, images, suffix=".png"):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(Path(directory) / f"{index:04}{suffix}")


def snapshot_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}
