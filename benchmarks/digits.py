"""Judges a `digits` model's samples by the real digits: are they digits, all ten, and new?"""

from dataclasses import dataclass

import jax
import numpy as np
import tyro
from common import print_table
from sklearn.svm import SVC

import ddpm_jax as ddpm


@dataclass(frozen=True)
class Options:
    model: tyro.conf.Positional[str] = "runs/digits"
    num: int = 200
    steps: int | None = None
    guidance: float | None = None


def compute_distance_ratios(samples: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Each sample's distance to the nearest real digit, over the median among real ones."""
    between = ddpm.nearest_neighbours(real, real, k=2)[1][:, 1]
    return ddpm.nearest_neighbours(samples, real, k=1)[1][:, 0] / np.median(between)


def main(options: Options) -> None:
    ddpm.start_jax()
    model, digits = ddpm.load(options.model), ddpm.load_dataset("digits")
    labels = np.arange(options.num) % 10 if model.classes else None
    settings = {"labels": labels, "guidance": options.guidance, "steps": options.steps}
    samples = ddpm.to_uint8(
        np.asarray(ddpm.sample(model, jax.random.key(0), options.num, sampler="ddpm", **settings))
    )
    classifier = SVC().fit(digits[:].reshape(-1, 64), digits.labels)
    read_as, ratios = (
        classifier.predict(samples.reshape(-1, 64)),
        compute_distance_ratios(samples, digits[:]),
    )
    row = {"median distance ratio": np.median(ratios), "least distance ratio": ratios.min()}
    row["samples read as 0 to 9"] = " ".join(map(str, np.bincount(read_as, minlength=10)))
    print_table([row if labels is None else row | {"as asked": np.mean(read_as == labels)}])


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
