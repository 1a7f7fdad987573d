"""One small network in each of three styles. As a script, it trains them as one of two hosts."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ddpm_jax as ddpm

WIDTH = 32
POINTS = np.float32(np.random.default_rng(0).normal((1.5, -0.5), 0.2, (512, 2)))


def build_features(x_t, t):
    return jnp.concatenate([x_t.reshape(len(x_t), -1), t[:, None] / 50], -1)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x_t, t):
        h = nn.silu(nn.Dense(WIDTH)(build_features(x_t, t)))
        return nn.Dense(x_t[0].size)(h).reshape(x_t.shape)


class NNX(nnx.Module):
    def __init__(self, size, rngs):
        self.layers = nnx.List(
            [nnx.Linear(size + 1, WIDTH, rngs=rngs), nnx.Linear(WIDTH, size, rngs=rngs)]
        )

    def __call__(self, x_t, t):
        return self.layers[1](nnx.silu(self.layers[0](build_features(x_t, t)))).reshape(x_t.shape)


def apply_plain_network(params, x_t, t):
    (first, bias), last = params
    return (jax.nn.silu(build_features(x_t, t) @ first + bias) @ last).reshape(x_t.shape)


@functools.cache  # Equal models then share compiled programs.
def get_flax_apply(style, size):
    if style == "linen":
        return Linen().apply
    graph, _ = nnx.split(NNX(size, nnx.Rngs(0)))
    return lambda params, x_t, t: nnx.merge(graph, params)(x_t, t)


def make_custom_model(style, shape=(2,)):
    size, key = int(np.prod(shape)), jax.random.key(0)
    apply = apply_plain_network if style == "plain" else get_flax_apply(style, size)
    if style == "linen":
        params = Linen().init(key, jnp.zeros((1, *shape)), jnp.zeros(1))
    elif style == "nnx":
        _, params = nnx.split(NNX(size, nnx.Rngs(0)))
    else:
        first = jax.random.normal(key, (size + 1, WIDTH)) / np.sqrt(size)
        params = (first, jnp.zeros(WIDTH)), jnp.zeros((WIDTH, size))
    return ddpm.Model(ddpm.cosine_schedule(50), params, apply, shape, "v")


def make_muon_config(steps, **changes):
    settings = {"steps": steps, "batch_size": 32, "lr": 2e-2, "warmup_steps": 2, "decay_steps": 300}
    return ddpm.load_config("small_images", train=settings | {"sample_every": 0} | changes)


if __name__ == "__main__":
    directory, address, process_id = sys.argv[1:]
    ddpm.start_jax(ddpm.Cluster(address, 2, int(process_id)))
    for style in ("linen", "nnx", "plain"):
        settings = {"sample_every": 6} if style == "nnx" else {"choose_sampler": False}
        for steps in (3, 6):
            config = make_muon_config(steps, **settings)
            ddpm.train(config, f"{directory}/{style}", model=make_custom_model(style), data=POINTS)
