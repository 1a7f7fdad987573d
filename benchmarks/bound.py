"""Bits/dim of a model on some test images: estimated on all, and exact on the first few."""

from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import tyro
from common import print_table

import ddpm_jax as ddpm

BATCH = 16


@dataclass(frozen=True)
class Options:
    images: tyro.conf.Positional[Path]
    """An .npz or .npy file."""
    model: str = "google/ddpm-cifar10-32"
    steps: int = 60
    exact: int = 2
    """How many images get the exact bound too."""


def main(options: Options) -> None:
    ddpm.start_jax()
    model, key = ddpm.load(options.model, dtype="float32"), jax.random.key(0)
    x_0 = ddpm.to_float(ddpm.load_dataset(options.images)[:])
    parts = [
        ddpm.variational_bound(model, key, x_0[first : first + BATCH], options.steps, first=first)
        for first in range(0, len(x_0), BATCH)
    ]
    estimate = jax.tree.map(lambda *each: np.concatenate(each), *parts)
    exact = ddpm.variational_bound(model, key, x_0[: options.exact])

    def format_row(bound: ddpm.Bound, num: int, calls: int) -> dict:
        total, prior, decoder, terms, _ = (np.asarray(each[:num]) for each in bound)
        means = {"bits/dim": total.mean(), "rate": terms.sum(1).mean(), "decoder": decoder.mean()}
        return {"images": num, "calls": calls, **means, "prior": prior.mean()}

    rows = [format_row(estimate, num, options.steps) for num in (len(x_0), BATCH, options.exact)]
    print_table([*rows, format_row(exact, options.exact, model.schedule.T)])


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
