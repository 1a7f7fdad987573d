"""Labelled data sets from a directory, bucket or archive of image, .npy or NIfTI files."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.encoded_files import decode_files
from ddpm_jax.data.extras import import_extra
from ddpm_jax.data.file_listing import FileListing, resolve_source_path
from ddpm_jax.data.image_io import wrap_decode_errors
from ddpm_jax.data.layouts import adapt_spec_to_vectors
from ddpm_jax.data.metadata import find_labels
from ddpm_jax.data.nifti import open_nifti_series
from ddpm_jax.data.npz import read_npy_header
from ddpm_jax.data.page_reader import EncodedFiles
from ddpm_jax.data.selection import Selection
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.variable_dataset import open_variable_rows
from ddpm_jax.errors import require
from ddpm_jax.runtime.fingerprints import compute_fingerprint


def open_files(
    listing: FileListing, selection: Selection, spec: DataSpec, half: str | None
) -> Dataset:
    """Opens the selected files. `half` is left or right, for side-by-side images."""
    files = selection.files
    if selection.file_type == "nifti":
        import_extra("nibabel", "nifti", listing.origin)
        require(
            spec.is_complete or spec.target_shape or not (spec.layout or spec.folded_shape),
            "data.layout and data.shape have no effect on NIfTI files. Omit them.",
        )
        is_one_file = resolve_source_path(files[0].path) == listing.origin
        if is_one_file and (series := _open_series(listing, spec)):
            return series
    if selection.file_type == "npy" and spec.target_shape:
        with wrap_decode_errors(files[0].path), listing.open(files[0]) as stream:
            spec = adapt_spec_to_vectors((len(files), *read_npy_header(stream)[0]), spec)
    names = tuple(file.name for file in files)
    short_names, classes, common_directory = _parse_paths(names, selection.split_depth)
    metadata = find_labels(listing, selection.metadata, names, spec, len(set(classes)) > 1)

    encoded = EncodedFiles(
        names=[file.path for file in files],
        fetch=lambda index: partial(listing.open, files[index]),
        # Modification times differ between hosts, so they are in `version` only.
        identity=[names, [file.size for file in files], *[half] * bool(half)],
        # The full suffix of a file in a tar shard is its field.
        origin=(
            listing.origin,
            selection.split,
            half,
            files[0].path.rpartition("/")[2].partition(".")[2],
        ),
        version=compute_fingerprint([names, [file.signature for file in files]]),
        half=half,
    )
    dataset, indices = decode_files(encoded, spec)
    example_names = [
        short_names[index] + name.removeprefix(files[index].path)
        for index, name in zip(indices, dataset.names, strict=True)
    ]
    dataset = replace(
        dataset,
        names=example_names,
        common_directory=common_directory,
        unread=metadata.unread,
        split=selection.split,
        splits=selection.splits,
        reading=f"the {half} half of each image, " * bool(half)
        + "NIfTI in RAS orientation, " * (selection.file_type == "nifti")
        + dataset.reading,
    )
    if metadata.labels:
        classes = metadata.labels
        dataset = replace(
            dataset.with_spec(label_column=metadata.column),
            contents=compute_fingerprint([dataset.contents, classes]),
            reading=f"{dataset.reading}, labels from the column {metadata.column}",
        )
    return dataset.with_labels(np.array(classes)[indices]) if classes else dataset


def _open_series(listing: FileListing, spec: DataSpec) -> Dataset | None:
    """Returns the volumes of a 4-D NIfTI file, or None if the file is one example."""
    (file,) = listing.files
    with contextlib.ExitStack() as stack:
        with wrap_decode_errors(file.path):
            rows = open_nifti_series(stack.enter_context(listing.open(file)), file.path, spec)
        if rows is None:
            return None
        close = stack.pop_all().close
    dataset = open_variable_rows(rows, spec, (file.path,), compute_fingerprint([file]), None, close)
    return replace(dataset, reading=f"the volumes of a NIfTI series, {dataset.reading}")


def _parse_paths(
    paths: tuple[str, ...], split_depth: int | None
) -> tuple[list[str], list[str], str]:
    """Returns the relative paths, their classes if all have one, and their common directory."""
    components = [path.split("/") for path in paths]
    if split_depth is not None:
        components = [parts[:split_depth] + parts[split_depth + 1 :] for parts in components]
    levels = zip(*(parts[:-1] for parts in components), strict=False)
    shared = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
    names = ["/".join(parts[len(shared) :]) for parts in components]
    if all("/" in name for name in names):
        return names, [name.partition("/")[0] for name in names], "/".join(shared)
    return names, [shared[-1]] * len(names) if shared else [], "/".join(shared)
