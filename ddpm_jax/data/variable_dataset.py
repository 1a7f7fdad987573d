"""Data sets from HDF5, NetCDF and Zarr: selects the split, the variables and the labels."""

import math
import posixpath
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from ddpm_jax.data.arrays import build_array_dataset
from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.decode_cache import create_mmap_opener
from ddpm_jax.data.lazy_arrays import ArrayOpener
from ddpm_jax.data.metadata import choose_label_column
from ddpm_jax.data.npz import LABEL_NAMES, are_labels, find_split_arrays
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import ALL_SPLITS, choose_split, describe_other_splits, find_splits
from ddpm_jax.data.variable_stores import VariableStore
from ddpm_jax.data.variables import (
    Variable,
    VariableRows,
    ensure_example_axis,
    find_named_layout,
    move_examples_first,
    stack_variables,
    write_variable,
)
from ddpm_jax.errors import UserError, format_list, require, require_choice
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.progress import log_message

VariablePaths = dict[str, str]
"""Maps the name of each variable, without its split and common groups, to its path."""


def open_variables(
    store: VariableStore, member: str | None, spec: DataSpec, split: str, reserved: Collection[str]
) -> Dataset:
    """Opens the variables or the group that `member` names, or else the conventional variable.

    `reserved` names the variables that another source reads, which are never a default.
    """
    member = (member or "").strip("/")
    group = member if any(path.startswith(f"{member}/") for path in store.variables) else ""
    requested = [] if member == group else _split_names(member, store.variables)
    scope = [path for path in store.variables if not group or path.startswith(f"{group}/")]
    splits: tuple[str, ...]
    if requested and set(requested) <= store.variables.keys():  # Full paths have no splits.
        directory = posixpath.dirname(requested[0])
        scope = [p for p in scope if p in requested or posixpath.dirname(p) == directory]
        paths, selected_split, splits = {path: path for path in scope}, None, ()
    else:
        paths, selected_split, splits = _select_split(scope, split)
    candidates = [
        name
        for name, path in paths.items()
        if path not in store.coordinates and name not in reserved and path not in reserved
    ]
    names = requested or _choose_variables(store, paths, candidates, spec)
    for name in names:
        require_choice(f"variable of {store.origin}:", name, paths)
    selected = {paths[name]: store.variables[paths[name]] for name in names}
    rows = _arrange_rows(selected, store.origin)
    others = [name for name in candidates if name not in names]
    label, labels = _read_labels(store, {name: paths[name] for name in others}, names, rows, spec)

    origin = store.origin, *selected, store.split or ""
    version = compute_fingerprint(map(store.get_version, selected))
    dataset = open_variable_rows(rows, spec, origin, version, labels, store.close)
    unread = [name for name in others if name != label and not requested]
    dimensions = rows.variable.dimensions
    reading = format_list(selected, 8) + (f" ({', '.join(dimensions)})" if all(dimensions) else "")
    return replace(
        dataset.with_spec(columns=tuple(names), label_column=label or spec.label_column),
        split=selected_split,
        splits=splits,
        reading=f"the variable {reading}, {dataset.reading}"
        + (f", labels from the variable {label}" if label else ""),
        unread=(
            *([f"the variables {format_list(unread, 8)}"] if unread else []),
            *describe_other_splits(selected_split or "", splits),
        ),
    )


def open_variable_rows(
    rows: VariableRows,
    spec: DataSpec,
    origin: tuple[str, ...],
    version: str,
    labels: np.ndarray | None,
    close: Callable[[], None],
) -> Dataset:
    """Returns the data set of `rows`, from a copy in the cache if it fits. `close` then runs."""
    # Random rows of a chunked file would each cost the decompression of whole chunks.
    byte_count, key = math.prod(rows.shape) * rows.dtype.itemsize, compute_fingerprint([origin])
    write = partial(write_variable, rows.variable)
    file = cache.open_or_create_entry("data", key, version, ".raw", byte_count, write)
    open_array: ArrayOpener = lambda: rows  # noqa: E731
    if file:
        open_array = create_mmap_opener(file, rows.shape, rows.dtype)
        close()
    else:
        log_message(
            f"{origin[0]} ({byte_count / 1e9:.1f} GB) does not fit in the cache, so each batch is "
            "read from it directly, which is slower. See DDPM_JAX_CACHE_GB."
        )
    is_vector = spec.target_shape and len(rows.shape) <= 2
    layout = None if spec.folded_shape or is_vector else find_named_layout(rows)
    # A condition's partial spec has the data's layout, which its own dimension names override.
    if layout and (spec.target_shape or not spec.layout):
        spec = replace(spec, layout=layout)
    try:
        return build_array_dataset(open_array, spec, origin, labels)
    except UserError as error:
        raise UserError(f"{':'.join(origin[:2])}: {error}") from None


def _split_names(member: str, paths: Collection[str]) -> list[str]:
    return [member] if member in paths else [name.strip(" /") for name in member.split(",")]


def _select_split(
    scope: list[str], split: str
) -> tuple[VariablePaths, str | None, tuple[str, ...]]:
    """Returns the variables of `split`, its name, and all splits: groups, or names like x_train."""
    groups = find_splits(scope)
    arrays = find_split_arrays(scope, split)
    splits = tuple(sorted(set(groups.names.values()) if groups.depth is not None else arrays))
    selected_split = choose_split(split, splits) if splits and split != ALL_SPLITS else None
    if selected_split and groups.depth is None:
        pair = zip(("images", "labels"), arrays[selected_split], strict=True)
        return {name: path for name, path in pair if path in scope}, selected_split, splits
    if selected_split:
        scope = [path for path in scope if groups.names.get(path) == selected_split]
    prefix = posixpath.commonpath([posixpath.dirname(path) for path in scope])
    paths = {path.removeprefix(f"{prefix}/"): path for path in scope}
    return paths, selected_split, splits if selected_split else ()


def _choose_variables(
    store: VariableStore, paths: VariablePaths, candidates: list[str], spec: DataSpec
) -> list[str]:
    # Another file of a run, such as its validation data, may use other names.
    if spec.columns and (not spec.is_complete or paths.keys() >= set(spec.columns)):
        return list(spec.columns)
    variables = {name: store.variables[paths[name]] for name in candidates}
    numeric = [name for name, variable in variables.items() if variable.dtype.kind in "buif"]
    arrays = [name for name in numeric if len(variables[name].shape) > 1] or numeric
    conventional = [name for name in LABEL_NAMES if name in arrays]
    shapes = format_list((f"{name} {store.variables[paths[name]].shape}" for name in paths), 8)
    require(
        conventional or len(arrays) == 1,
        f"{store.origin} has the variables {shapes}. Select one as "
        f"{posixpath.basename(store.origin)}:NAME.",
    )
    return (conventional or arrays)[:1]


def _arrange_rows(variables: dict[str, Variable], origin: str) -> VariableRows:
    for name, variable in variables.items():
        require(
            variable.dtype.kind in "buif" and math.prod(variable.shape),
            f"{origin}:{name} must be numeric and non-empty, got dtype {variable.dtype} and "
            f"shape {variable.shape}.",
        )
    return move_examples_first(ensure_example_axis(stack_variables(variables)))


def _read_labels(
    store: VariableStore, paths: VariablePaths, names: list[str], rows: VariableRows, spec: DataSpec
) -> tuple[str | None, np.ndarray | None]:
    """Returns the name and the values of the label variable among `paths`, if there is one."""
    by_base_name = {posixpath.basename(name): path for name, path in paths.items()}
    label = choose_label_column(list(by_base_name), spec)
    if label is None and spec.label_column is None:
        label = LABEL_NAMES.get(posixpath.basename(names[0]))
    if label not in by_base_name:
        return None, None
    variable = store.variables[by_base_name[label]]
    has_label_shape = len(variable.shape) <= 2 and variable.shape[0] == rows.shape[0]
    labels = variable.read_all() if has_label_shape else None
    if labels is not None and are_labels(labels, len(labels)):
        if labels.dtype.kind in "OT":
            return label, np.array(labels.tolist())
        return label, labels.astype(int) if labels.dtype.kind == "f" else labels
    require(
        spec.is_complete or not spec.label_column,
        f"data.label_column is {label}, but that variable does not have one class for each of the "
        f"{rows.shape[0]:,} examples. Pass continuous values as --data.condition.",
    )
    return None, None
