"""The PSNR of a model of pairs on its data's test split, beside that of enlarging the condition."""

from pathlib import Path

import jax
import numpy as np
import tyro
from common import print_table

import ddpm_jax as ddpm
from ddpm_jax.data.config import DataConfig
from ddpm_jax.evaluation.reference_data import find_reference_data
from ddpm_jax.figures.matplotlib_utils import render_table_figure

SHOWN = 10


def main(run: str, /, num: int = 32, draws: int = 8, picture: Path | None = None) -> None:
    ddpm.start_jax()
    model = ddpm.load(run)
    test = find_reference_data(run, model, DataConfig()).sample_test_set(model, num, seed=0)
    truth, told = ddpm.to_float(test[:]), test.conditioning(slice(None))
    told |= {} if model.defaults else {"sampler": "sde"}
    samples = [ddpm.sample(model, jax.random.key(i), len(test), **told) for i in range(draws)]
    guesses = {
        "bicubic": jax.image.resize(told["condition"], truth.shape, "cubic").clip(-1, 1),
        "one sample": samples[0],
        f"mean of {draws}": np.mean(samples, 0),
    }
    errors = {name: np.square(x - truth).mean((1, 2, 3)) for name, x in guesses.items()}
    print_table([{name: 10 * np.log10(4 / each).mean() for name, each in errors.items()}])
    if picture:
        rows = guesses | {"truth": truth}
        images = [np.asarray(x)[:: max(len(x) // SHOWN, 1)][:SHOWN] for x in rows.values()]
        render_table_figure("Held-out images", images, [], [*rows]).save(picture)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
