"""KID of a latent model that trains for a fraction of a pixel model's time, at each image size.

`seconds` is the whole command, so for the latent model it includes the encoding unless that is
cached. `reconstruction` is the KID of the autoencoder alone, which limits the latent model's.
"""

from pathlib import Path

import tyro
from common import print_table, run_command

import ddpm_jax as ddpm


def main(
    source: str,
    output_directory: Path,
    /,
    autoencoder: str = "stabilityai/sd-vae-ft-mse",
    sizes: tuple[int, ...] = (64, 128, 256),
    minutes: float = 4,
    latent_time_fraction: float = 0.4,
    features: str = "dinov2",
    sample_count: int = 1000,
) -> None:
    rows = []
    for size in sizes:
        for space, fraction, flags in [
            ("pixel", 1, ()),
            ("latent", latent_time_fraction, ("--model.autoencoder", autoencoder)),
        ]:
            workdir = output_directory / f"{space}-{size}"
            cost = run_command(
                *("train", "--data.source", source, "--data.image-size", size, *flags),
                *("--train.minutes", minutes * fraction, "--workdir", workdir, "--overwrite"),
            )
            steps = ddpm.read_metrics(workdir)[-1]["step"]
            rows.append({"size": size, "space": space, "seconds": cost.seconds, "steps": steps})
    ddpm.start_jax()  # Only now, so that the training processes have the device's memory.
    for row in rows:
        model = ddpm.load(output_directory / f"{row['space']}-{row['size']}")
        scores = ddpm.evaluate(model, source, ["kid"], features, sample_count)
        row |= {"KID": scores["kid"], "reconstruction": scores.get("kid_reconstruction", "")}
    print_table(rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
