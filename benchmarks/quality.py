"""KID, precision, recall and copies of some models, on the test split of a source.

Each MODEL may be followed by its settings, as in `runs/a,sampler=ddpm,steps=32`. With none it has
its own default sampler. The features are DINOv2-small's at 112 pixels, which is enough for images
of up to 32. KID is unbiased, and its error is the standard error over the seeds.
"""

import ast
import contextlib
from dataclasses import dataclass

import jax
import numpy as np
import tyro
from common import print_table, time_call

import ddpm_jax as ddpm
from ddpm_jax.evaluation.neighbours import compute_memorization_score


@dataclass(frozen=True)
class Options:
    source: tyro.conf.Positional[str]
    models: tyro.conf.Positional[tuple[str, ...]]
    samples: int = 256
    """For each seed."""
    seeds: int = 3
    real_images: int = 800


def parse_literal(text: str) -> object:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def compute_unbiased_mmd(x: np.ndarray, y: np.ndarray) -> float:
    """KID of two whole sets. `ddpm.kid` draws subsets of one size, for its spread."""

    def compute_kernel_mean(a: np.ndarray, b: np.ndarray) -> float:
        kernel = (np.float64(a) @ b.T / a.shape[1] + 1) ** 3
        return kernel[~np.eye(len(a), dtype=bool)].mean() if a is b else kernel.mean()

    return compute_kernel_mean(x, x) + compute_kernel_mean(y, y) - 2 * compute_kernel_mean(x, y)


def main(options: Options) -> None:
    ddpm.start_jax()
    features, rows = ddpm.dinov2_features(112), []
    for entry in options.models:
        name, *pairs = entry.split(",")
        model = ddpm.load(name)
        settings = {key: parse_literal(value) for key, value in (pair.split("=") for pair in pairs)}
        if not rows:
            size = {"image_size": model.shape[:2], "channels": model.shape[2]}
            train, test = (
                ddpm.load_dataset(options.source, split=split, **size)
                for split in ("train", "test")
            )
            real = ddpm.feature_statistics(test[: options.real_images], features)
        scores = []
        for seed in range(options.seeds):
            batches = ddpm.sample_batches(model, jax.random.key(seed), options.samples, **settings)
            batches, seconds = time_call(list, batches)
            samples = ddpm.to_uint8(np.concatenate(batches))
            drawn = ddpm.feature_statistics(samples, features)
            kid, copied = (
                compute_unbiased_mmd(drawn.features, real.features),
                compute_memorization_score(samples, train, test),
            )
            scores.append([kid, *ddpm.precision_and_recall(drawn, real), copied.value])
        means, errors = np.mean(scores, 0), np.std(scores, 0, ddof=1) / np.sqrt(options.seeds)
        names = ("KID", "precision", "recall", "copies")
        row = {n: f"{mean:.2f} ± {e:.2f}" for n, mean, e in zip(names, means, errors, strict=True)}
        rows.append({"model": entry} | row | {"s per 1,000": 1000 * seconds / options.samples})
    print_table(rows)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
