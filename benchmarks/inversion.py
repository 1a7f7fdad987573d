"""How much of an image is left after inverting it and sampling it again."""

import jax
import numpy as np
import tyro
from common import print_table

import ddpm_jax as ddpm


def main(
    source: str,
    /,
    model: str = "google/ddpm-cifar10-32",
    num: int = 16,
    steps: int = 20,
    samplers: tuple[str, ...] = ("ddim", "unipc"),
) -> None:
    ddpm.start_jax()
    loaded, x_0, rows = ddpm.load(model), ddpm.to_float(ddpm.load_dataset(source)[:num]), []
    for sampler in samplers:
        x_T = np.asarray(ddpm.invert(loaded, x_0, sampler=sampler, steps=steps))
        again = ddpm.sample(loaded, jax.random.key(0), x_T=x_T, sampler=sampler, steps=steps)
        psnr = 10 * np.log10(4 / np.square(np.asarray(again) - x_0).mean((1, 2, 3)))
        row = {"sampler": sampler, "mean PSNR (dB)": psnr.mean(), "least": psnr.min()}
        correlation = np.corrcoef(x_T[:, 1:].ravel(), x_T[:, :-1].ravel())[0, 1]
        rows.append(row | {"std of x_T": x_T.std(), "its neighbours' correlation": correlation})
    print_table(rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
