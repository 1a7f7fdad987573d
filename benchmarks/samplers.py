"""Sample error against network calls and wall time, for our samplers beside diffusers' best.

The error is each image's RMSE, in grey levels, against the converged probability-flow solution
from the same x_T: 200 third-order steps, uniform in log-SNR.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import tyro
from common import print_table
from peer import SCHEDULERS, build_peer_sampler, export_to_pipeline

import ddpm_jax as ddpm
from ddpm_jax.figures.matplotlib_utils import create_figure, render_figure, render_table_figure
from ddpm_jax.inference.solver_cache import get_or_tune_solver
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.sampling.time_grids import time_grid
from ddpm_jax.storage.cache import get_or_compute_arrays
from ddpm_jax.storage.model_spec import compute_model_fingerprint

BATCH = 16


@dataclass(frozen=True)
class Options:
    model: str = "google/ddpm-cifar10-32"
    num: int = 32
    """Images, a multiple of 16."""
    seed: int = 0
    """Of their noise."""
    calls: tuple[int, ...] = (5, 10, 20)
    most_tuned: int = 20
    """The tuned solver is fitted for no more calls than this."""
    samplers: tuple[str, ...] = ("ddim", "dpm++", "unipc", "tuned")
    """Each is a name, or name:grid, or name:grid:order."""
    peers: tuple[str, ...] = tuple(SCHEDULERS)
    """diffusers' settings to try."""
    pictures: Path | None = None
    """A directory for the plot and the grid of samples."""


def map_in_batches(draw, x_T: np.ndarray) -> tuple[np.ndarray, float]:
    """The clipped samples, and the seconds of the fastest batch, which has no compiling in it."""
    parts, seconds = [], []
    for batch in np.split(x_T, len(x_T) // BATCH):
        began = time.perf_counter()
        parts.append(np.asarray(draw(batch)))
        seconds.append(time.perf_counter() - began)
    return np.concatenate(parts).clip(-1, 1), min(seconds)


def build_sampler(model: ddpm.Model, **settings):
    return lambda x_T: ddpm.sample(model, jax.random.key(0), x_T=x_T, **settings)


def get_sampler_settings(model: ddpm.Model, name: str, calls: int) -> dict:
    if name == "tuned":
        return {"sampler": get_or_tune_solver(model, calls)}
    sampler, grid, order = [*name.split(":"), None, None][:3]
    return {"sampler": sampler, "steps": calls, "grid": grid, "order": order and int(order)}


def sample_reference(model: ddpm.Model, x_T: np.ndarray) -> np.ndarray:
    schedule = model.schedule
    ends = schedule.timestep_to_sigma([time_grid(schedule, 1)[0], 0])
    draw = build_sampler(
        model, sampler="unipc", grid=schedule.sigma_to_timestep(np.geomspace(*ends, 201))
    )
    key = compute_fingerprint([compute_model_fingerprint(model), x_T])
    return get_or_compute_arrays("statistics", key, lambda: {"x_0": map_in_batches(draw, x_T)[0]})[
        "x_0"
    ]


def compute_sharpness(x: np.ndarray) -> float:
    return sum(np.square(np.diff(x, axis=axis)).mean() for axis in (1, 2))


def write_figures(directory: Path, rows: list[dict], samples: dict, truth: np.ndarray) -> None:
    curves: dict[str, dict[int, dict]] = {}
    for row in sorted(rows, key=lambda row: -row["error"]):  # So the best setting is what stays.
        name = "diffusers' best" if row["sampler"] in SCHEDULERS else row["sampler"]
        curves.setdefault(name, {})[row["calls"]] = row
    figure = create_figure(9, 3.6)
    labels = {"calls": "network calls", "seconds": f"seconds for {BATCH} images"}
    for axes, (x, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, curve in sorted(curves.items()):
            points = [(curve[calls][x], curve[calls]["error"]) for calls in sorted(curve)]
            axes.plot(*np.transpose(points), "ks--" if "diffusers" in name else "o-", label=name)
        axes.set(xlabel=label, ylabel="error (grey levels)", yscale="log", xlim=(0, None))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].legend(loc="lower left")
    render_figure(figure).save(directory / "samplers.png")

    calls = int(np.median([row["calls"] for row in rows]))
    shown = {name: samples[curve[calls]["sampler"], calls] for name, curve in curves.items()}
    shown["converged"] = truth
    images = [each[:8] for each in shown.values()]
    render_table_figure(f"The same noise, {calls} calls", images, [], [*shown]).save(
        directory / "same_seeds.png"
    )


def main(options: Options) -> None:
    ddpm.start_jax()
    model = ddpm.load(options.model, dtype="float32")
    random = np.random.default_rng(options.seed)
    x_T = random.standard_normal((options.num, *model.shape), np.float32)
    truth, peer = sample_reference(model, x_T), options.peers and export_to_pipeline(model)
    rows, samples = [], {}
    for calls in options.calls:
        draws = {
            name: build_sampler(model, **get_sampler_settings(model, name, calls))
            for name in options.samplers
            if name != "tuned" or calls <= options.most_tuned
        }
        draws |= {
            name: build_peer_sampler(peer.unet, peer.scheduler, name, calls)
            for name in options.peers
        }
        for name, draw in draws.items():
            x_0, seconds = map_in_batches(draw, x_T)
            errors = 127.5 * np.sqrt(np.square(x_0 - truth).mean((1, 2, 3)))
            row = {
                "sampler": name,
                "calls": calls,
                "error": errors.mean(),
                "median": np.median(errors),
            }
            rows.append(
                row
                | {
                    "sharpness": compute_sharpness(x_0) / compute_sharpness(truth),
                    "seconds": seconds,
                }
            )
            samples[name, calls] = x_0
    print_table(rows)
    if options.pictures:
        write_figures(options.pictures, rows, samples, truth)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
