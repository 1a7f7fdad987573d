"""Table 2 of the paper, and Improved DDPM, on the 8×8 digits with a small U-Net.

Each row trains on 1,500 digits, and is scored by the bound on the other 297 and by FID on pixels.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import tyro
from common import print_table

import ddpm_jax as ddpm
from ddpm_jax.evaluation.features import PIXELS

MUON = {"lr": 4e-3, "momentum": 0.95, "weight_decay": 0, "choose_sampler": False}
ROWS = [
    ("mean", "bound", "learned"),
    ("mean", "bound", "large"),
    ("mean", "simple", "large"),
    ("epsilon", "bound", "learned"),
    ("epsilon", "bound", "large"),
    ("epsilon", "simple", "large"),
    ("epsilon", "hybrid", "learned_range"),
]


@dataclass(frozen=True)
class Options:
    steps: int = 1000
    timesteps: int = 100
    width: int = 16
    samples: int = 300


def score_variant(options: Options, row: tuple[str, str, str], data: Path, workdir: Path) -> dict:
    prediction, objective, variance = row
    config = ddpm.load_config(
        "digits",
        data={"source": str(data), "validation": "none"},
        model={"widths": [options.width], "groups": 4},
        diffusion={"timesteps": options.timesteps, "prediction": prediction, "variance": variance},
        loss={"objective": objective},
        train=MUON | {"steps": options.steps, "decay_steps": options.steps, "sample_every": 0},
    )
    result = {"predicts": prediction, "objective": objective, "variance": variance}
    try:
        model, key = ddpm.train(config, workdir), jax.random.key(0)
    except ddpm.UserError as error:
        return result | {"bits/dim": str(error).partition(":")[0]}
    train, test = (ddpm.load_dataset(data, split=split)[:] for split in ("train", "test"))
    samples = ddpm.sample(model, key, options.samples)
    fid = ddpm.fid(*(ddpm.feature_statistics(images, PIXELS) for images in (samples, train)))
    bits = ddpm.variational_bound(model, key, ddpm.to_float(test)).total.mean()
    return result | {"bits/dim": float(bits), "FID on pixels": fid}


def main(options: Options) -> None:
    ddpm.start_jax()
    digits = np.random.default_rng(0).permutation(ddpm.load_dataset("digits")[:])
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "digits.npz")
        np.savez(data, x_train=digits[:1500], x_test=digits[1500:])
        print_table([score_variant(options, row, data, Path(scratch, *row)) for row in ROWS])


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
