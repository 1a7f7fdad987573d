"""Colour data for the benchmarks: small crops of a directory's JPEGs, as an .npz in three splits.

Training crops come from the left three quarters of each photo, and the others from the rest.
"""

from pathlib import Path

import numpy as np
import tyro

import ddpm_jax as ddpm

HEIGHT, WIDTH = 256, 384
TRAIN, TEST = 50_000, 2000


def main(directory: Path, out: Path, /, side: int = 16) -> None:
    files, random = sorted(directory.glob("*.jpg")), np.random.default_rng(0)
    photos = np.stack([ddpm.read_image(file, (HEIGHT, WIDTH), 3) for file in files])

    def sample_crops(region: np.ndarray, count: int) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(region, (side, side), (1, 2))
        places = tuple(random.integers(size, size=count) for size in windows.shape[:3])
        return np.moveaxis(windows[places], 1, -1)

    left, right = np.split(photos, [WIDTH * 3 // 4], axis=2)
    np.savez(
        out,
        x_train=sample_crops(left, TRAIN),
        x_test=sample_crops(right, TEST),
        x_val=sample_crops(right, TEST),
    )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
