"""Data sets from tables: selects the example, label and split columns."""

import io
import math
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from ddpm_jax.data.arrays import build_array_dataset
from ddpm_jax.data.dataset import Dataset, iterate_index_chunks
from ddpm_jax.data.decode_cache import copy_with_cache, create_mmap_opener
from ddpm_jax.data.encoded_files import decode_files
from ddpm_jax.data.file_listing import FileListing
from ddpm_jax.data.metadata import (
    SPLIT_COLUMNS,
    are_continuous,
    choose_label_column,
    find_column,
)
from ddpm_jax.data.page_reader import EncodedFiles
from ddpm_jax.data.selection import Selection
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import (
    ALL_SPLITS,
    are_split_values,
    choose_split,
    describe_other_splits,
    parse_split_name,
)
from ddpm_jax.data.table_matching import match_table_rows
from ddpm_jax.data.tables import Table
from ddpm_jax.errors import UserError, format_list, require, require_choice
from ddpm_jax.runtime.fingerprints import compute_fingerprint

MAX_NAMED_COLUMNS = 12
_PANDAS_INDEX = re.compile(r"__index_level_.*|Unnamed: [\d.]+")
_ID_COLUMN = re.compile(r"index|idx|(.*[_ ])?id|(?-i:.*[a-z]I[dD])", re.IGNORECASE)


def open_table(
    listing: FileListing,
    selection: Selection,
    spec: DataSpec,
    split: str,
    member: str | None,
    target: Dataset | None,
) -> Dataset:
    """Opens the columns that `member` names, or else those of `spec`, or else the default ones.

    `target` is the data set that the table is a condition of. If the table has a column of file
    names, the result has one row for each file of `target`.
    """
    table = Table(listing, selection.files)
    split_column = find_column(table.schema.names, SPLIT_COLUMNS)
    id_column, rows = match_table_rows(table, split_column, target) if target else (None, None)
    if target and rows is not None:
        # Other splits may reuse the IDs, so they need evidence that they have rows of their own.
        has_other_rows = table.count_rows() > len(np.unique(rows))
        has_all_splits = has_other_rows and not parse_split_name(selection.files[0].name)
        selected_split, splits = target.split, target.splits if has_all_splits else ()
    else:
        table, selected_split, splits = _filter_split(table, selection, split_column, split)
    unread = describe_other_splits(selected_split or "", splits) if table.row_filter else []

    if member:
        requested = [member] if member in table.schema.names else member.split(",")
        spec = replace(spec, columns=tuple(name.strip() for name in requested))
    ignored = {*(listing.get_reserved_members(listing.origin) or ())}
    ignored |= {split_column} if split_column and (selected_split or rows is not None) else set()
    ignored |= {id_column} if id_column and rows is not None else set()
    names = [n for n in table.schema.names if n not in ignored and not _PANDAS_INDEX.fullmatch(n)]
    label = choose_label_column([name for name in names if name not in (spec.columns or ())], spec)
    candidates = [name for name in names if name != label]
    if table.is_csv or target:
        candidates = [name for name in candidates if not _ID_COLUMN.fullmatch(name)]
    columns = _choose_columns(table, candidates, spec, is_required=bool(member))
    origin = listing.origin, selected_split, columns
    if columns[0] in table.image_columns:
        dataset, indices = _open_image_column(table, columns[0], spec, origin)
        dataset = dataset if rows is None else dataset.subset(rows)
    else:
        dataset = _open_numeric_columns(table, columns, rows, spec, origin)
        indices = np.arange(len(dataset))

    label = None if target else label  # Only the data's own source has its classes.
    others = [name for name in names if name not in (label, *columns)]
    if others and not (target and member):
        unread.append(f"the columns {format_list(others, MAX_NAMED_COLUMNS)}")
    dataset = replace(
        dataset.with_spec(columns=tuple(columns), label_column=label or spec.label_column),
        names=target.names if target and rows is not None else (),
        split=selected_split,
        splits=splits,
        reading=f"the columns {format_list(columns, MAX_NAMED_COLUMNS)}, {dataset.reading}"
        + (f", labels from the column {label}" if label else "")
        + (f", matched by the column {id_column}" if rows is not None else ""),
        unread=tuple(unread),
    )
    return _add_labels(dataset, table, label, indices, spec) if label else dataset


def _filter_split(
    table: Table, selection: Selection, column: str | None, split: str
) -> tuple[Table, str | None, tuple[str, ...]]:
    """Returns the rows of `split`, its name, and all splits: of the files, or of `column`."""
    if split != ALL_SPLITS:
        _require_one_subset(table.listing, selection)
        values = set(map(str, table.read_cells(column))) if column else set()
        if column and not selection.split and are_split_values(column, values):
            name = choose_split(split, values)
            return replace(table, row_filter=(column, name)), name, tuple(sorted(values))
    return table, selection.split, selection.splits


def _open_image_column(
    table: Table, column: str, spec: DataSpec, origin: object
) -> tuple[Dataset, np.ndarray]:
    """Returns the examples, and the table row that each came from."""
    names = [f"Row {row} of {table.listing.origin}" for row in range(_count_rows(table))]
    identity = [[(file.name, file.size) for file in table.files]]
    cursor, version = _create_cursor(table, column), compute_fingerprint([table.files])
    return decode_files(EncodedFiles(names, cursor, identity, origin, version), spec)


def _count_rows(table: Table) -> int:
    row_count = table.count_rows()
    require(row_count, f"{table.listing.origin} has no rows.")
    return row_count


def _require_one_subset(listing: FileListing, selection: Selection) -> None:
    """Rejects several Hugging Face subsets, each of which has a separate directory."""
    directories = {
        "/".join(part for part in posixpath.dirname(file.name).split("/") if "=" not in part)
        for file in selection.files
    }
    is_repository = selection.split or parse_split_name(selection.files[0].name)
    require(
        len(directories) == 1 or not is_repository,
        f"{listing.origin} has the subsets {format_list(sorted(directories), 12)}. Pass the "
        "directory of one as --data.source.",
    )


def _choose_columns(
    table: Table, candidates: list[str], spec: DataSpec, is_required: bool
) -> list[str]:
    all_numeric_columns = table.get_numeric_columns(spec.reads_boolean_columns)
    image_columns = [name for name in table.image_columns if name in candidates]
    numeric_columns = sorted(
        set(all_numeric_columns) & set(candidates), key=table.schema.get_field_index
    )
    origin = table.listing.origin
    # Another source of a run may have another name for its image column.
    may_differ = spec.is_complete and image_columns and not is_required
    if spec.columns and not (may_differ and spec.columns[0] not in candidates):
        choices = dict.fromkeys(table.image_columns + all_numeric_columns)
        for name in (name for name in spec.columns if name not in choices):
            require_choice(f"image or numeric column of {origin}:", name, choices)
        require(
            len(spec.columns) == 1 or not set(spec.columns) & set(table.image_columns),
            f"data.columns is {spec.columns}, but an image column cannot be combined with others.",
        )
        return list(spec.columns)
    if default := find_column(image_columns, ("image", "img")):
        return [default]
    require(
        len(image_columns) < 2,
        f"{origin} has the image columns {format_list(image_columns)}. Choose with --data.columns.",
    )
    require(
        image_columns or numeric_columns,
        f"{origin} has no image or numeric column: {format_list(table.schema.names)}.",
    )
    return image_columns or numeric_columns


def _add_labels(
    dataset: Dataset, table: Table, column: str, indices: np.ndarray, spec: DataSpec
) -> Dataset:
    labels, classes = list(table.read_cells(column)), table.get_class_names(column)
    require(
        None not in labels and not (table.is_csv and "" in labels),
        f"The label column {column} of {table.listing.origin} has null values.",
    )
    require(
        not any(isinstance(label, list | dict) for label in labels),
        f"The column {column} of {table.listing.origin} has lists or structs, not one class per "
        "row. Set --data.label-column to another column, or to '' for no labels.",
    )
    require(
        spec.is_complete or spec.label_column or not are_continuous(map(str, labels)),
        f"The column {column} of {table.listing.origin} has fractions, not classes. Pass it as "
        f"--data.condition FILE:{column}, or set --data.label-column ''.",
    )
    if not classes:
        return dataset.with_labels(np.array(labels)[indices])
    if min(labels) < 0:  # A test split whose labels are withheld
        return dataset
    return replace(dataset, labels=np.array(labels, np.int32)[indices], classes=tuple(classes))


def _create_cursor(table: Table, column: str) -> Callable[[int], Callable[[], IO[bytes]]]:
    """Returns a function from a row index to a file opener. Seeking backwards restarts the scan."""
    rows: Iterator[tuple[int, Any]] = iter(())
    current_row, cell = -1, None

    def fetch_row(row: int) -> Callable[[], IO[bytes]]:
        nonlocal rows, current_row, cell
        if row < current_row or current_row < 0:
            rows, current_row = enumerate(table.read_cells(column)), -1
        while current_row < row:
            current_row, cell = next(rows)
        content: Any = cell["bytes"] if isinstance(cell, dict) else cell
        require(content, f"Row {row} of {table.listing.origin} has no image bytes.")
        return partial(io.BytesIO, content)

    return fetch_row


def _open_numeric_columns(
    table: Table, columns: list[str], rows: np.ndarray | None, spec: DataSpec, origin: object
) -> Dataset:
    """Returns the arrays of a single array column, or else the columns concatenated as vectors.

    `rows`, if given, selects the examples before their normalization is inferred.
    """
    size_error = f"The rows of {table.listing.origin} differ in size, in {format_list(columns)}."

    def to_array(batch: Any) -> np.ndarray:
        try:
            arrays = [_convert_column_to_array(column) for column in batch.columns]
        except ValueError:
            raise UserError(size_error) from None
        if len(arrays) == 1 and arrays[0].ndim > 1:
            return arrays[0]
        if all(array.ndim == 1 for array in arrays):
            return np.array(arrays).T
        return np.hstack([array.reshape(len(array), -1) for array in arrays])

    def write_rows(file: IO[bytes]) -> None:
        for batch in map(to_array, table.read_batches(columns)):
            require(batch.shape[1:] == shape[1:], size_error)
            file.write(batch.tobytes())

    shape = (_count_rows(table), *to_array(next(table.read_batches(columns))).shape[1:])
    key = compute_fingerprint([origin]), compute_fingerprint([table.files])
    file = copy_with_cache(write_rows, 8 * math.prod(shape), key)
    open_array = create_mmap_opener(file, shape, np.dtype(np.float64))
    if rows is not None:
        open_all = open_array

        def write_selected_rows(file: IO[bytes]) -> None:
            for chunk in iterate_index_chunks(len(rows), shape[1:]):
                file.write(open_all()[rows[chunk]].tobytes())

        selected_shape = len(rows), *shape[1:]
        key = compute_fingerprint([origin, "selected"]), compute_fingerprint([table.files, rows])
        file = copy_with_cache(write_selected_rows, 8 * math.prod(selected_shape), key)
        open_array = create_mmap_opener(file, selected_shape, np.dtype(np.float64))
    return build_array_dataset(open_array, spec, origin)


def _convert_column_to_array(column: Any) -> np.ndarray:
    """Returns float64 of shape `[rows, ...]`, with one more axis for each level of lists."""
    shape = [len(column)]
    column = getattr(column, "storage", column)  # Hugging Face's Array2D is an extension type.
    while hasattr(column, "value_lengths"):
        lengths = np.unique(column.value_lengths().fill_null(0))
        if len(lengths) > 1:
            raise ValueError("The lists differ in length.")
        shape.append(int(lengths.sum()))
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False), np.float64).reshape(shape)
