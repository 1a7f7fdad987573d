"""Peak memory of each source format at two sizes, and the loader's throughput on cached data.

python benchmarks/formats.py [--count 3000] [--formats hdf5 zarr ...]
"""

import argparse
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import print_table

SIDE, BATCH_SIZE, ROWS_PER_BLOCK = 32, 128, 1000
Source = dict[str, str]
"""The arguments of `load_dataset`."""


def iterate_blocks(count: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields random uint8 images of shape `[n, SIDE, SIDE, 3]`, and their rows."""
    random = np.random.default_rng(0)
    for start in range(0, count, ROWS_PER_BLOCK):
        rows = slice(start, min(start + ROWS_PER_BLOCK, count))
        yield rows, random.integers(0, 256, (rows.stop - start, SIDE, SIDE, 3), np.uint8)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_npy(root: Path, count: int) -> Source:
    np.save(root / "x.npy", np.concatenate([images for _, images in iterate_blocks(count)]))
    return {"source": f"{root}/x.npy"}


def write_hdf5(root: Path, count: int) -> Source:
    import h5py

    with h5py.File(root / "x.h5", "w") as file:
        shape, chunks = (count, SIDE, SIDE, 3), (min(count, ROWS_PER_BLOCK), 8, 8, 3)
        array = file.create_dataset("x", shape, "u1", chunks=chunks, compression=1)
        for rows, images in iterate_blocks(count):
            array[rows] = images
    return {"source": f"{root}/x.h5:x"}


def write_netcdf(root: Path, count: int) -> Source:
    import netCDF4

    with netCDF4.Dataset(root / "x.nc", "w") as file:
        dimensions = {"time": count, "lat": SIDE, "lon": SIDE}
        for name, length in dimensions.items():
            file.createDimension(name, length)
        options = {"zlib": True, "complevel": 1, "fill_value": -32767}
        chunks = (min(count, ROWS_PER_BLOCK), 16, 16)
        array = file.createVariable("x", "i2", tuple(dimensions), chunksizes=chunks, **options)
        array.scale_factor, array.add_offset = 0.01, 280.0
        for rows, images in iterate_blocks(count):
            array[rows] = 270 + images[..., 0] / 10
    return {"source": f"{root}/x.nc:x"}


def write_zarr(root: Path, count: int) -> Source:
    import zarr

    shape, chunks = (count, SIDE, SIDE, 3), (ROWS_PER_BLOCK, 16, 16, 3)
    array = zarr.create_array(root / "x.zarr", shape=shape, dtype="u1", chunks=chunks)
    for rows, images in iterate_blocks(count):
        array[rows] = images
    return {"source": f"{root}/x.zarr"}


def write_nifti(root: Path, count: int) -> Source:
    """Writes volumes of `SIDE` slices, so that `count` is the number of slices."""
    import nibabel

    random = np.random.default_rng(0)
    for index in range(max(2, count // SIDE)):
        volume = random.integers(-1000, 1000, (SIDE,) * 3, np.int16)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), root / f"{index:06}.nii.gz")
    return {"source": str(root)}


def write_tar(root: Path, count: int) -> Source:
    for rows, images in iterate_blocks(count):
        with tarfile.open(root / f"{rows.start:08}.tar", "w") as archive:
            for row, pixels in enumerate(images, rows.start):
                for field, content in (("jpg", encode_jpeg(pixels)), ("cls", b"%d" % (row % 10))):
                    info = tarfile.TarInfo(f"{row:08}.{field}")
                    info.size = len(content)
                    archive.addfile(info, io.BytesIO(content))
    return {"source": str(root)}


def write_csv(root: Path, count: int) -> Source:
    """Writes greyscale pixels, as in Kaggle's MNIST."""
    levels = np.array([str(level) for level in range(256)], object)
    with open(root / "x.csv", "w") as file:
        print(*(f"pixel{index}" for index in range(SIDE**2)), sep=",", file=file)
        for _, images in iterate_blocks(count):
            rows = levels[images[..., 0].reshape(len(images), -1)]
            file.writelines(",".join(row) + "\n" for row in rows.tolist())
    return {"source": f"{root}/x.csv", "shape": [SIDE, SIDE]}


def write_parquet_pairs(root: Path, count: int) -> Source:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"input": pa.binary(), "target": pa.binary()})
    with pq.ParquetWriter(root / "x.parquet", schema) as writer:
        for _, images in iterate_blocks(count):
            cells = list(map(encode_jpeg, images))
            writer.write_table(pa.table([cells, cells[::-1]], schema=schema))
    return {"source": f"{root}/x.parquet:target", "condition": f"{root}/x.parquet:input"}


def write_side_by_side(root: Path, count: int) -> Source:
    for rows, images in iterate_blocks(count):
        for row, pixels in enumerate(images, rows.start):
            (root / f"{row:08}.jpg").write_bytes(encode_jpeg(np.hstack([pixels, 255 - pixels])))
    return {"source": str(root), "condition": f"{root}:left"}


def write_vectors(root: Path, count: int) -> Source:
    vectors = np.random.default_rng(0).choice([-1, 1], (count, 40))
    np.savetxt(root / "v.csv", vectors, "%d", ",", header=",".join(f"a{i}" for i in range(40)))
    return write_npy(root, count) | {"condition": f"{root}/v.csv"}


WRITERS = {
    name.removeprefix("write_"): function
    for name, function in list(globals().items())
    if name.startswith("write_")
}


def measure_source(source: Source) -> dict[str, float]:
    """Opens `source` with an empty cache, and reads one shuffled epoch of at least 50 batches."""
    import jax

    import ddpm_jax as ddpm
    from ddpm_jax.data.batching import iterate_device_batches
    from ddpm_jax.runtime import devices

    load, sharding = ddpm.load_dataset, devices.get_batch_sharding(devices.create_mesh())
    start = time.process_time()
    dataset = load(**source)
    open_seconds = time.process_time() - start
    slice_count = SIDE if len(dataset.shape) == 4 else 1  # A volume counts as its slices.
    batches = iterate_device_batches(dataset, BATCH_SIZE // slice_count, 0, 0, sharding)
    jax.block_until_ready(next(batches))
    step_count = max(50, len(dataset) * slice_count // BATCH_SIZE)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for batch in itertools.islice(batches, step_count):
        jax.block_until_ready(batch)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "peak (MB)": int(peak[1]) / 1000,
        "first open (CPU s)": open_seconds,
        "images/s": step_count * BATCH_SIZE / (time.perf_counter() - wall_start),
        "images/CPU s": step_count * BATCH_SIZE / (time.process_time() - cpu_start),
    }


def measure_in_subprocess(name: str, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
        source = json.dumps(WRITERS[name](Path(root), count))
        output = subprocess.check_output(
            [sys.executable, __file__, "--measure", source],
            env=os.environ | {"DDPM_JAX_CACHE": cache},
        )
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000, help="The smaller number of images")
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_source(arguments.measure)))
        return
    rows = []
    for name in arguments.formats:
        small, large = (measure_in_subprocess(name, arguments.count * scale) for scale in (1, 10))
        peaks = {"peak at 1× (MB)": small["peak (MB)"], "peak at 10× (MB)": large.pop("peak (MB)")}
        rows.append({"format": name} | peaks | large)
    print_table(rows)


if __name__ == "__main__":
    main()
