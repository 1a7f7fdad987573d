"""A preset's network with random weights, and a batch of random images for it."""

from dataclasses import dataclass

import jax
import numpy as np

import ddpm_jax as ddpm
from ddpm_jax.config.schema import Config
from ddpm_jax.diffusion.model_factory import get_param_shapes
from ddpm_jax.training.setup.builders import build_uninitialized_model


def create_config(preset: str, batch_size: int, dtype: str, optimizer: str = "adam") -> Config:
    """By default it has the optimizer and the prediction type of diffusers' step."""
    return ddpm.load_config(
        preset,
        model={"dtype": dtype},
        data={"validation": "none"},
        diffusion={"prediction": "epsilon"},
        train={
            "optimizer": optimizer,
            "momentum": 0.9,
            "batch_size": batch_size,
            "choose_sampler": False,
        },
    )


@dataclass(frozen=True)
class Case:
    preset: str
    config: Config
    model: ddpm.Model
    images: np.ndarray

    @classmethod
    def of(cls, preset: str, batch_size: int, dtype: str, optimizer: str = "adam") -> "Case":
        config = create_config(preset, batch_size, dtype, optimizer)
        model = build_uninitialized_model(config, (*config.data.size, config.data.channels))
        images = np.random.default_rng(0).integers(0, 256, (batch_size, *model.shape), np.uint8)
        return cls(
            preset,
            config,
            model.replace(params=make_random_weights(get_param_shapes(model))),
            images,
        )

    @property
    def dtype(self) -> str:
        return self.config.model.dtype

    @property
    def name(self) -> str:
        return f"`{self.preset}`, {len(self.images)}"


def make_random_weights(shapes):
    random = np.random.default_rng(0)

    def draw_weight(path: tuple, weight: jax.ShapeDtypeStruct) -> np.ndarray:
        is_norm_scale = "scale" in jax.tree_util.keystr(path)
        return is_norm_scale + 0.02 * random.standard_normal(weight.shape, np.float32)

    return jax.device_put(jax.tree.map_with_path(draw_weight, shapes))
