"""Reads NIfTI volumes in RAS orientation, with their scale factors applied."""

import gzip
from typing import IO, Any

import numpy as np

from ddpm_jax.data.image_io import wrap_decode_errors
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.variables import Tile, Variable, VariableRows
from ddpm_jax.errors import require

NIFTI_SUFFIXES = (".nii", ".nii.gz")
_NIFTI_2_HEADER_SIZE = 540


def read_nifti(file: IO[bytes]) -> np.ndarray:
    """Returns one example of shape `[x, y, z, channels]`, or `[x, y, channels]` for one slice."""
    image = _open_image(file)
    return _arrange_axes(image, np.asarray(image.dataobj))


def open_nifti_series(file: IO[bytes], name: str, spec: DataSpec) -> VariableRows | None:
    """Returns the volumes along the fourth axis, or None if `file` is a single example."""
    image = _open_image(file)
    count = image.shape[3] if len(image.shape) > 3 else 1
    if count == 1 or count == spec.channels:
        return None
    first = _arrange_axes(image, image.dataobj[:, :, :, 0])

    def read_tile(tile: Tile) -> np.ndarray:
        with wrap_decode_errors(name):
            volumes = [image.dataobj[:, :, :, index] for index in range(count)[tile[0]]]
        return np.stack([_arrange_axes(image, volume)[tile[1:]] for volume in volumes])

    names = ("time", *"xyz"[: first.ndim - 1], "channel")
    return VariableRows(
        Variable((count, *first.shape), first.dtype, read_tile, (1, *first.shape), names), 1
    )


def _open_image(file: IO[bytes]) -> Any:
    import nibabel

    file.seek(0)
    is_compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_compressed else file
    prefix = stream.read(4)
    stream.seek(0)
    header_sizes = int.from_bytes(prefix, "little"), int.from_bytes(prefix, "big")
    is_version_2 = _NIFTI_2_HEADER_SIZE in header_sizes
    image_class = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    return image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)


def _arrange_axes(image: Any, values: np.ndarray) -> np.ndarray:
    from nibabel import orientations

    if values.dtype.names:  # RGB
        values = np.stack([values[name] for name in values.dtype.names], -1).reshape(
            *np.atleast_3d(values).shape, -1
        )
    require(values.dtype.kind in "uif", f"its dtype must be real, got {values.dtype}.")
    values = values.reshape(*np.atleast_3d(values).shape[:3], -1)
    if values.shape[2] == 1:
        values = values[:, :, 0]
    elif image.header["sform_code"] or image.header["qform_code"]:
        values = orientations.apply_orientation(values, orientations.io_orientation(image.affine))
    # nibabel scales integers to float64, which would double the size of the cache.
    is_scaled = values.dtype.kind == "f" and image.get_data_dtype().itemsize <= 4
    return values.astype(np.float32 if is_scaled else values.dtype.name, copy=False)
