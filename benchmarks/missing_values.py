"""Compares the moments of samples with the truth, after training on data with missing values.

The data is Gaussian, with mean 5 and standard deviation 2. `--length` is its correlation length.
"""

import argparse

import jax
import numpy as np
import optax

import ddpm_jax as ddpm
from ddpm_jax.data.batching import read_training_batch

EXAMPLE_COUNT, SAMPLED_VALUE_COUNT = 4096, 2**16


def generate_fields(shape: list[int], correlation_length: float, seed: int) -> np.ndarray:
    fields = np.random.default_rng(seed).standard_normal((EXAMPLE_COUNT, *shape))
    for axis, length in enumerate(shape, 1):
        distances = np.subtract.outer(np.arange(length), np.arange(length)) / correlation_length
        covariance = (np.exp(-0.5 * distances**2) + 0.02 * np.eye(length)) / 1.02
        factor = np.linalg.cholesky(covariance)
        fields = np.moveaxis(np.moveaxis(fields, axis, -1) @ factor.T, -1, axis)
    return (5 + 2 * fields[..., None]).astype(np.float32)


def format_moments(name: str, values: np.ndarray) -> str:
    mean, variance = np.nanmean(values), np.nanvar(values)
    correlation = 1 - np.nanvar(np.diff(values, axis=1)) / (2 * variance)
    return f"{name:9} mean {mean:.3f}  std {variance**0.5:.3f}  correlation {correlation:.3f}"


def train_and_sample(values: np.ndarray, steps: int, batch_size: int) -> np.ndarray:
    dataset = ddpm.load_dataset(values, layout={2: "ND", 3: "NLC", 4: "NHWC"}[values.ndim])
    network = ddpm.UNetConfig(
        architecture="mlp" if values.ndim == 2 else "unet",
        widths=(64 if values.ndim == 2 else 32,),
        blocks=1,
        attention=(),
        middle_attention=False,
        groups=4,
        dropout=0.0,
    )
    settings = {"prediction": "v", "clip": None, "units": dataset.units}
    model = ddpm.unet_model(
        jax.random.key(0), ddpm.cosine_schedule(), dataset.shape, network, **settings
    )
    learning_rate = optax.warmup_cosine_decay_schedule(0, 4e-3, min(50, steps - 1), steps)
    recipe = ddpm.Recipe(optax.adam(learning_rate), ema_decay=0.99)
    state, train_step = recipe.init(model), jax.jit(recipe.step)
    for step in range(steps):
        batch = read_training_batch(dataset, batch_size, 0, step)
        state, _ = train_step(state, jax.random.key(1), batch)
    sample_count = SAMPLED_VALUE_COUNT // values[0].size
    x = ddpm.sample(state.ema_model, jax.random.key(2), sample_count, sampler="dpm++", steps=24)
    return np.asarray(model.to_data(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--masks", nargs="+", default=["none", "constant", "varying", "random"])
    parser.add_argument("--shape", nargs="+", type=int, default=[16])
    parser.add_argument("--vectors", action="store_true", help="train an MLP on table rows")
    parser.add_argument("--length", type=float, default=2)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch-size", type=int, default=64)
    options, rng = parser.parse_args(), np.random.default_rng(1)
    fields = generate_fields(options.shape, options.length, seed=0)
    masks = {
        "none": False,
        "constant": np.linspace(0, 1, options.shape[-1])[:, None] > 0.7,
        "random": rng.random(fields.shape) < 0.3,
        "varying": (rng.uniform(0, 0.6, EXAMPLE_COUNT) > rng.random(fields.shape).T).T,
    }
    print(format_moments("truth", fields))
    for name in options.masks:
        values = np.where(masks[name], np.nan, fields)
        values = values[..., 0] if options.vectors else values
        samples = train_and_sample(values, options.steps, options.batch_size)
        print(format_moments(name, samples), flush=True)


if __name__ == "__main__":
    main()
