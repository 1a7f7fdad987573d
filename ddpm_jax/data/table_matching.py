"""Matches the rows of a table of conditions to the files of a data set, by name."""

import posixpath
import re

import numpy as np

from ddpm_jax.data.dataset import Dataset
from ddpm_jax.data.metadata import format_cell, list_id_columns
from ddpm_jax.data.name_matching import NameIndex, has_suffix
from ddpm_jax.data.splits import find_path_role, get_role
from ddpm_jax.data.tables import Table
from ddpm_jax.errors import format_list, require

_PAGE_NUMBER = re.compile(r"#\d+$")


def match_table_rows(
    table: Table, split_column: str | None, target: Dataset
) -> tuple[str | None, np.ndarray | None]:
    """Returns the column that names the files of `target`, and each file's row, or else Nones."""
    if not target.names:
        return None, None
    names = [_PAGE_NUMBER.sub("", name) for name in target.names]
    splits = list(map(format_cell, table.read_cells(split_column))) if split_column else []
    id_columns = list_id_columns([n for n in table.schema.names if n not in table.image_columns])
    unmatched_column = None
    for column in dict.fromkeys(id_columns + table.text_columns):
        ids = list(map(format_cell, table.read_cells(column)))
        matches = _find_rows(ids, splits, names, target.split)
        # A column such as class_id may match some numbered files by chance.
        if any(matches) and (2 * len(set(ids)) >= len(ids) or has_suffix(ids[0])):
            _require_one_row_each(names, matches, f"The column {column} of {table.listing.origin}")
            return column, np.array(matches)[:, 0]
        if column in id_columns and any(map(has_suffix, ids[:1])):
            unmatched_column = f"{column} of {table.listing.origin} has {format_list(ids)}"
    require(
        not unmatched_column,
        f"The column {unmatched_column}, but the files of data.source are {format_list(names)}.",
    )
    return None, None


def _find_rows(
    ids: list[str], splits: list[str], names: list[str], split: str | None
) -> list[list[int]]:
    """Returns the rows that match each of `names`, which are the files of `split`."""
    index, role = NameIndex(ids), get_role(split or "")
    matches = []
    for name in names:
        rows = index.find_indices(name)
        if split:  # Each split may number its files from 1.
            rows = [r for r in rows if find_path_role(posixpath.dirname(ids[r])) in (role, None)]
        if splits and len(rows) > 1:
            rows = [row for row in rows if get_role(splits[row]) == role]
        matches.append(rows)
    return matches


def _require_one_row_each(names: list[str], matches: list[list[int]], column: str) -> None:
    missing = [name for name, rows in zip(names, matches, strict=True) if not rows]
    require(not missing, f"{column} lacks {format_list(missing)}. Add a row for each file.")
    name_by_row: dict[int, str] = {}
    for name, rows in zip(names, matches, strict=True):
        require(len(rows) == 1, f"{column} has {len(rows)} rows for {name}. Keep one.")
        other = name_by_row.setdefault(rows[0], name)
        require(
            other == name, f"{column} has one row for {other} and {name}. Use their full paths."
        )
