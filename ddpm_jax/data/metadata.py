"""Labels and splits from metadata.csv, EDM's dataset.json, or a label file such as train.csv."""

import contextlib
import csv
import io
import json
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ddpm_jax.data.file_listing import FileEntry, FileListing
from ddpm_jax.data.name_matching import NameIndex, has_suffix
from ddpm_jax.data.source_uri import strip_suffix
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import are_split_values, find_path_role, select_split_names
from ddpm_jax.diffusion.labels import normalize_unicode
from ddpm_jax.errors import UserError, format_list, require, require_choice

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "dataset.json")
FILE_COLUMNS = ("file_name", "filename", "file", "image", "path")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "fine_label")
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_DESCRIPTIVE_COLUMNS = (
    *("text", "caption", "prompt", "description", "title", "license", "licence", "copyright"),
    *("author", "credit", "source", "url", "date", "id", "index", "width", "height", "size"),
)

_ID_COLUMN_PATTERNS = (
    r"(image|img|file|f|photo|scan)_?(id|name|path)s?",
    r"id|id_code|name|key|img",
    r".*_id",
)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")
MAX_LISTED_COLUMNS = 4
MAX_LABEL_FILES = 20
"""More CSV files than this are per-example annotations."""

Row = dict[str, Any]
Columns = dict[str, list[str]]


class MetadataFile(NamedTuple):
    file: FileEntry
    paths: list[str] | None
    """The name of the file that each row describes. None: it has no column of file names."""
    columns: Columns
    """The cells of the other columns."""
    is_label_file: bool = False
    """Whether it was recognized by its contents, not by its name. It may then be unrelated."""


class MetadataLabels(NamedTuple):
    labels: list[str]
    """Empty if the metadata gives no classes."""
    column: str | None
    unread: tuple[str, ...]


def read_metadata(listing: FileListing, names: Sequence[str], spec: DataSpec) -> list[MetadataFile]:
    """Parses the files that describe the examples in `names`, which include all splits."""
    # A table that is also the condition still has the splits and the classes.
    files = [
        file
        for file in listing.files
        if file.name not in listing.excluded or listing.get_reserved_members(file.path) is not None
    ]
    standard = [file for file in files if posixpath.basename(file.name).lower() in METADATA_NAMES]
    candidates = [file for file in files if _may_be_label_file(file.name)]
    allows_label_files = spec.reads_label_files if spec.is_complete else not spec.target_shape
    resolver = _PathResolver(listing, names)
    metadata = [_parse_metadata(listing, file, resolver, allows_label_files) for file in standard]
    if standard or not allows_label_files or len(candidates) > MAX_LABEL_FILES:
        return metadata
    tables = []
    for file in candidates:
        with contextlib.suppress(UserError):  # It is then listed as unread.
            tables.append(_parse_metadata(listing, file, resolver, allows_label_files))
    return [table for table in tables if table.paths]


def find_labels(
    listing: FileListing,
    metadata: Sequence[MetadataFile],
    names: Sequence[str],
    spec: DataSpec,
    has_class_directories: bool,
) -> MetadataLabels:
    """Returns the class of each file in `names`."""
    labels: dict[str, str] = {}
    label_column, unread, selected = None, [], set(names)
    for table in metadata:
        file, paths = table.file, table.paths
        reserved = listing.get_reserved_members(file.path)
        if paths is None:
            reason = f"{file.name}, which has no column file_name"
            require(
                spec.is_complete or not spec.label_column, f"Labels cannot be read from {reason}."
            )
            unread += [reason] if reserved is None else []
            continue
        if selected.isdisjoint(paths) and not listing.names.isdisjoint(paths):
            continue  # It describes another split.
        ignored = (find_column(table.columns, SPLIT_COLUMNS), *(reserved or ()))
        columns = [name for name in table.columns if name not in ignored]
        _require_no_paired_column(table, columns, selected.difference(paths))
        column = _choose_class_column(table, columns, spec, has_class_directories, reserved != ())
        others = [name for name in columns if name != column and reserved != ()]
        if len(others) > MAX_LISTED_COLUMNS:
            unread.append(f"the columns {format_list(others)} of {file.name}")
        else:
            unread += [f"the column {name} of {file.name}" for name in others]
        if column is None:
            continue
        label_column = column
        _require_files(listing, table)
        for path, label in zip(paths, table.columns[column], strict=True):
            require(label or path not in selected, f"{file.path} has no label for {path}.")
            require(
                labels.setdefault(path, label) == label, f"{file.path} has two labels for {path}."
            )
    require(
        labels or spec.is_complete or not spec.label_column,
        f"data.label_column has no effect: {listing.origin} has no metadata with that column.",
    )
    unlisted = [name for name in names if labels and name not in labels]
    require(
        not unlisted,
        f"The metadata of {listing.origin} has no row for {format_list(unlisted)}. Add the rows, "
        "or set --data.label-column '' for no labels.",
    )
    return MetadataLabels([labels[name] for name in names if labels], label_column, tuple(unread))


def _require_no_paired_column(table: MetadataFile, columns: list[str], unlisted: set[str]) -> None:
    for name in columns:
        require(
            _join_path(table.file, table.columns[name][0]) not in unlisted,
            f"The column {name} of {table.file.path} names other images, which would be read as "
            "examples. Pass their directory as --data.condition, or move them.",
        )


def _choose_class_column(
    table: MetadataFile,
    columns: list[str],
    spec: DataSpec,
    has_class_directories: bool,
    may_guess: bool,
) -> str | None:
    if table.is_label_file and spec.label_column:  # Another label file may have the column.
        return find_column(columns, [_normalize_column_name(spec.label_column)])
    has_repeated_files = len(set(table.paths or ())) < len(table.paths or ())
    if table.is_label_file and (has_class_directories or has_repeated_files):
        return None
    column = choose_label_column(columns, spec)
    if may_guess and not (column or has_class_directories or spec.label_column == ""):
        candidates = [n for n in columns if _normalize_column_name(n) not in _DESCRIPTIVE_COLUMNS]
        column = candidates[0] if len(candidates) == 1 else None
    is_continuous = column and are_continuous(table.columns[column])
    # Continuous values are classes only on request, or in a run that was trained on them.
    return None if is_continuous and not (spec.is_complete or spec.label_column) else column


def are_continuous(cells: Iterable[str]) -> bool:
    """Returns whether some cell is a number with a fraction."""
    return any(map(_FRACTION.fullmatch, set(cells)))


def find_metadata_splits(listing: FileListing, metadata: Sequence[MetadataFile]) -> dict[str, str]:
    """Returns each file's split: from a split column, or from label files such as train.csv."""
    splits: dict[str, str] = {}
    for table in metadata:
        column = find_column(table.columns, SPLIT_COLUMNS)
        if table.paths and column and are_split_values(column, set(table.columns[column])):
            _require_files(listing, table)
            splits |= zip(table.paths, table.columns[column], strict=True)
    paths = {
        strip_suffix(table.file.name): table.paths for table in metadata if table.is_label_file
    }
    by_file = {} if splits else select_split_names(paths)
    # A file that is listed for training and also as held out is held out.
    for name, split in sorted(by_file.items(), key=lambda item: item[1].role != "train"):
        splits |= dict.fromkeys(paths[name] or (), split.word)
    return splits


def _require_files(listing: FileListing, table: MetadataFile) -> None:
    missing = sorted(set(table.paths or ()) - listing.names)
    require(not missing, f"{table.file.path} has rows with no file: {format_list(missing)}.")


def choose_label_column(columns: Sequence[str], spec: DataSpec) -> str | None:
    """Returns the label column, or None. Only the training source must have `spec.label_column`."""
    if spec.label_column is None:
        return find_column(columns, LABEL_COLUMNS)
    if not spec.label_column:
        return None
    if not spec.is_complete:
        require_choice(
            "label column",
            _normalize_column_name(spec.label_column),
            map(_normalize_column_name, columns),
        )
    return find_column(columns, (_normalize_column_name(spec.label_column), *LABEL_COLUMNS))


def find_column(columns: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Returns the column that matches the earliest of `candidates`, ignoring case and spaces."""
    by_name = {_normalize_column_name(column): column for column in columns}
    return next((by_name[name] for name in candidates if name in by_name), None)


def list_id_columns(columns: Sequence[str]) -> list[str]:
    """Returns the columns that may hold file names or IDs, the most likely first."""
    found = [
        name
        for pattern in (*FILE_COLUMNS, *_ID_COLUMN_PATTERNS)
        for name in columns
        if re.fullmatch(pattern, _normalize_column_name(name))
    ]
    return list(dict.fromkeys(found))


class _PathResolver:
    """Finds the file that a cell names, with or without its directory and its suffix."""

    def __init__(self, listing: FileListing, names: Sequence[str]) -> None:
        self._listing, self.names = listing, names

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.names)

    def resolve_path(self, file: FileEntry, cell: str) -> str:
        """Returns the name of the file, or else the path that `cell` would have."""
        path = _join_path(file, cell)
        is_standard = not _may_be_label_file(file.name)
        if path in self._listing.names or (is_standard and has_suffix(cell)):
            return path
        matches = [self.names[index] for index in self._index.find_indices(cell)]
        directory = posixpath.join(posixpath.dirname(file.name), "")
        if is_standard:
            matches = [name for name in matches if name.startswith(directory)]
        # Each split may number its files from 1. labels.csv then describes the training split.
        role = find_path_role(file.name)
        if role or len(matches) > 1:
            roles = (role or "train", None)
            matches = [n for n in matches if find_path_role(posixpath.dirname(n)) in roles]
        return matches[0] if len(matches) == 1 else path


def may_be_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in METADATA_NAMES or _may_be_label_file(name)


def _may_be_label_file(name: str) -> bool:
    name = name.lower()
    is_other = "submission" in name or posixpath.basename(name) in METADATA_NAMES
    return name.endswith((".csv", ".tsv")) and name.count("/") <= 1 and not is_other


def _parse_metadata(
    listing: FileListing, file: FileEntry, resolver: _PathResolver, allows_label_files: bool
) -> MetadataFile:
    columns = _read_columns(listing, file)
    has_standard_name = posixpath.basename(file.name).lower() in METADATA_NAMES
    if has_standard_name and (name := find_column(columns, FILE_COLUMNS)):
        return MetadataFile(
            file, [resolver.resolve_path(file, c) for c in columns.pop(name)], columns
        )
    for id_column in list_id_columns(list(columns)) if allows_label_files else ():
        paths = [resolver.resolve_path(file, cell) for cell in columns[id_column]]
        # A label file is often kept whole beside a subset of its images.
        rows = [row for row, path in enumerate(paths) if path in listing.names]
        if 2 * len(rows) > min(len(paths), len(resolver.names)):
            del columns[id_column]
            columns = {name: [cells[row] for row in rows] for name, cells in columns.items()}
            return MetadataFile(file, [paths[row] for row in rows], columns, is_label_file=True)
    return MetadataFile(file, None, {})


def _read_columns(listing: FileListing, file: FileEntry) -> Columns:
    """Returns the cells of the columns that the first row has."""
    columns: Columns = {}
    for row in _read_rows(listing, file):
        columns = columns or {name: [] for name in row if name.strip()}
        for name, cells in columns.items():
            cells.append(sys.intern(format_cell(row.get(name))))  # Most cells repeat.
    return columns


def _read_rows(listing: FileListing, file: FileEntry) -> Iterator[Row]:
    suffix = posixpath.splitext(file.name.lower())[1]
    try:
        with listing.open(file) as stream:
            if suffix == ".parquet":
                import pyarrow.parquet as pq

                for batch in pq.ParquetFile(stream).iter_batches(1024, use_threads=False):
                    yield from batch.to_pylist()
                return
            text = stream.read().decode("utf-8-sig")
        if suffix in (".csv", ".tsv"):
            yield from _parse_csv(text)
        elif suffix == ".jsonl":
            yield from (dict(json.loads(line)) for line in text.split("\n") if line.strip())
        else:
            content = json.loads(text)
            pairs = content.get("labels") if isinstance(content, dict) else None
            pairs = pairs if isinstance(pairs, list) else []
            yield from ({"file": name, "label": label} for name, label in pairs)
    except UnicodeDecodeError:
        raise UserError(f"{file.path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(f"{file.path} cannot be read: {error}") from None


def _parse_csv(text: str) -> Iterator[Row]:
    """Yields the rows after the first line that has a file name column, with any delimiter."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if (len(header) > 1 or not start) and list_id_columns(header):
                rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                cells = (row + [""] * len(header) for row in rows if "".join(row).strip())
                yield from (dict(zip(header, row, strict=False)) for row in cells)
                return


def _join_path(file: FileEntry, cell: str) -> str:
    path = posixpath.join(posixpath.dirname(file.name), cell.replace("\\", "/"))
    return normalize_unicode(posixpath.normpath(path))


def _normalize_column_name(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def format_cell(cell: Any) -> str:
    if isinstance(cell, list) and cell.count(1) == 1 and cell.count(0) == len(cell) - 1:  # One-hot
        cell = cell.index(1)
    return "" if cell is None else str(cell).strip()
