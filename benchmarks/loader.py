"""The data pipeline alone: its rate beside PyTorch's DataLoader, its start-up and its memory."""

import io
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
from common import print_table, time_call
from PIL import Image, ImageOps

import ddpm_jax as ddpm
from ddpm_jax.data.batching import iterate_device_batches
from ddpm_jax.runtime import devices

PHOTOS, SIDE = 256, 256
OPEN_AND_READ = """
import re, sys, time, ddpm_jax
load, began = ddpm_jax.load_dataset, time.perf_counter()
dataset = load(sys.argv[1], image_size=144)
seconds = time.perf_counter() - began
for start in range(0, len(dataset), 64):
    dataset[start : start + 64]
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000)
"""


def write_jpegs(directory: Path, count: int, size: tuple[int, int]) -> Path:
    """Smooth, with some grain, so that they compress about as photos do."""
    random, encoded = np.random.default_rng(0), io.BytesIO()
    smooth = Image.fromarray(random.integers(0, 240, (12, 16, 3), np.uint8)).resize(size)
    grain = random.integers(0, 16, (*size[::-1], 1), np.uint8)
    Image.fromarray(np.minimum(smooth, 239) + grain).save(encoded, "JPEG", quality=90)
    directory.mkdir()
    for number in range(count):
        (directory / f"{number}.jpg").write_bytes(encoded.getvalue())
    return directory


def measure_throughput(dataset: ddpm.Dataset, batch_size: int, steps: int) -> float:
    batches = iterate_device_batches(
        dataset, batch_size, 0, 0, devices.get_batch_sharding(devices.create_mesh())
    )
    jax.block_until_ready(next(batches))
    seconds = time_call(
        lambda: [jax.block_until_ready(b) and None for b in itertools.islice(batches, steps)]
    ).seconds
    return batch_size * steps / seconds


class Photos(torch.utils.data.Dataset):
    """As torchvision's ImageFolder reads with Resize and CenterCrop, but in JPEG's draft mode."""

    def __init__(self, directory: Path) -> None:
        self.paths = sorted(directory.iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> np.ndarray:
        image = Image.open(self.paths[row])
        image.draft("RGB", (SIDE, SIDE))
        return np.array(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE), Image.Resampling.BILINEAR))


def compare_throughput(root: Path) -> list[dict]:
    directory, photos = (
        write_jpegs(root / "photos", PHOTOS, (3000, 2000)),
        "6-megapixel JPEGs at 256×256",
    )
    loader = torch.utils.data.DataLoader(Photos(directory), 16, True, num_workers=os.cpu_count())
    theirs = PHOTOS / time_call(list, loader).seconds
    first = PHOTOS / time_call(lambda: ddpm.load_dataset(directory, image_size=SIDE)).seconds
    later = measure_throughput(ddpm.load_dataset(directory, image_size=SIDE), 16, 500)
    np.save(
        root / "x.npy", np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    )
    return [
        {
            "data": "50,000 × 32×32×3, .npy",
            "images/s": measure_throughput(ddpm.load_dataset(root / "x.npy"), 128, 1000),
        },
        {"data": f"{photos}, first pass", "images/s": first, "DataLoader": theirs},
        {"data": f"{photos}, every epoch", "images/s": later, "DataLoader": theirs},
    ]


def time_start_up(root: Path, count: int) -> dict:
    directory, row = write_jpegs(root / str(count), count, (144, 144)), {"files": count}
    for name in ("first", "later"):
        output = subprocess.check_output(
            [sys.executable, "-c", OPEN_AND_READ, directory], text=True
        )
        row[f"{name} start (s)"], row[f"{name} peak (MB)"] = map(float, output.split())
    return row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DDPM_JAX_CACHE"] = scratch
        print_table(compare_throughput(Path(scratch)))
        print_table([time_start_up(Path(scratch), count) for count in (5000, 50_000)])
