"""Calibration on Gaussian random fields, conditioned on their correlation length and their std.

It trains with default settings, and compares the model with the true sampler on held-out
parameters. It then inpaints a field from 8 observations, whose true posterior is also Gaussian.
"""

from pathlib import Path

import jax
import numpy as np
import tyro
from common import print_table, run_command

import ddpm_jax as ddpm
from ddpm_jax.evaluation.ensembles import compute_ensemble_scores
from ddpm_jax.figures.ensembles import power_spectra_figure, rank_histogram_figure

SIZE = 16
LENGTH_RANGE, STD_RANGE = (1.0, 5.0), (0.5, 2.0)
PERIOD = 2 * SIZE
"""Fields are cut from a larger periodic grid, on which they can be sampled by FFT."""
OBSERVATION_COUNT = 8


def compute_spectrum(length: float, std: float) -> np.ndarray:
    """Returns the Matérn power spectrum of smoothness 3/2, of shape `[PERIOD, PERIOD]`."""
    k = 2 * np.pi * np.fft.fftfreq(PERIOD)
    power = (3 / length**2 + k**2 + k[:, None] ** 2) ** -2.5
    return std**2 * power / power.mean()


def compute_covariance(length: float, std: float) -> np.ndarray:
    positions = np.argwhere(np.ones((SIZE, SIZE)))
    rows, columns = (positions[:, None] - positions).T
    return np.fft.ifft2(compute_spectrum(length, std)).real[rows, columns]


def sample_parameters(random: np.random.Generator, count: int) -> np.ndarray:
    return np.float32(random.uniform(*np.transpose([LENGTH_RANGE, STD_RANGE]), (count, 2)))


def sample_fields(random: np.random.Generator, parameters: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` fields for each row of `parameters`: `[rows, count, SIZE, SIZE, 1]`."""
    amplitudes = np.sqrt([compute_spectrum(*row) for row in parameters])[:, None]
    noise = random.normal(size=(len(parameters), count, PERIOD, PERIOD))
    fields = np.fft.ifft2(amplitudes * np.fft.fft2(noise)).real
    return np.float32(fields[..., :SIZE, :SIZE, None])


def train_model(directory: Path, count: int, steps: int | None) -> ddpm.Model:
    """Trains in `directory`, or loads the finished run that is there."""
    random = np.random.default_rng(0)
    parameters = sample_parameters(random, count)
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "parameters.npy", parameters)
    np.save(directory / "fields.npy", sample_fields(random, parameters, 1)[:, 0])
    cost = run_command(
        *("train", "--workdir", directory / "run", "--data.source", directory / "fields.npy"),
        *("--data.condition", directory / "parameters.npy"),
        *(("--train.steps", steps) if steps else ()),
    )
    print(f"The train command took {cost.seconds:.0f} s.")
    return ddpm.load(directory / "run")


def compare_ensembles(model: ddpm.Model, directory: Path, count: int, size: int) -> None:
    random = np.random.default_rng(1)
    parameters = sample_parameters(random, count)
    fields = sample_fields(random, parameters, size + 1)
    targets, condition = fields[:, 0], model.normalize_condition(parameters.repeat(size, 0))
    batches = ddpm.sample_batches(model, jax.random.key(0), count * size, condition=condition)
    generated = model.to_data(np.concatenate(list(batches))).reshape(fields[:, 1:].shape)
    ensembles = {"true sampler": fields[:, 1:], f"model ({model.defaults})": generated}
    print_table([{"": name} | compute_ensemble_scores(x, targets) for name, x in ensembles.items()])
    rank_histogram_figure(generated, targets).save(directory / "rank-histogram.png")
    power_spectra_figure(generated[:, 0], targets).save(directory / "power-spectra.png")


def compare_posteriors(model: ddpm.Model, count: int) -> None:
    random, parameters = np.random.default_rng(2), np.float32([[3.0, 1.0]])
    field, covariance = sample_fields(random, parameters, 1).ravel(), compute_covariance(3.0, 1.0)
    is_observed = random.permutation(SIZE**2) < OBSERVATION_COUNT
    cross = covariance[is_observed][:, ~is_observed]
    gain = np.linalg.solve(covariance[is_observed][:, is_observed], cross).T
    mean = gain @ field[is_observed]
    std = np.sqrt(np.diag(covariance)[~is_observed] - np.diag(gain @ cross))
    x_0 = model.from_data(np.where(is_observed, field, np.nan).reshape(1, *model.shape))
    condition = model.normalize_condition(parameters)
    x = ddpm.inpaint(model, jax.random.key(0), x_0.repeat(count, 0), steps=24, condition=condition)
    z = (np.reshape(model.to_data(x), (count, -1))[:, ~is_observed] - mean) / std
    # The sampling error of the mean is subtracted.
    squared_bias = np.mean(z.mean(0) ** 2 - z.var(0, ddof=1) / count)
    spread = np.sqrt(z.var(0, ddof=1).mean())
    print_table([{"RMS error of the mean, in std": max(squared_bias, 0) ** 0.5, "spread": spread}])


def main(
    directory: Path = Path("runs/random_fields"),
    steps: int | None = None,
    training_count: int = 8000,
    test_count: int = 256,
    samples_per_condition: int = 4,
    posterior_count: int = 64,
) -> None:
    ddpm.start_jax()
    model = train_model(directory, training_count, steps)
    compare_ensembles(model, directory, test_count, samples_per_condition)
    if posterior_count:
        compare_posteriors(model, posterior_count)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
