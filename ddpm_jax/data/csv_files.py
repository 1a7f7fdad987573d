"""Streams the rows of a CSV file as Arrow batches, and detects its dialect."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.csv as arrow_csv

from ddpm_jax.errors import format_list

CHARACTERS_PER_BLOCK = 2**22
SAMPLE_LINE_COUNT = 50
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    decimal_point: str
    columns: list[str]
    """The header's names, or "0", "1", ... if there is no header."""
    skipped_line_count: int


def read_csv_schema(stream: IO[bytes]) -> Any:
    """Returns the column types: float64, bool or string, inferred from the first block."""
    dialect, blocks = _open_blocks(stream)
    inferred = _parse_block(next(blocks, b"\n"), dialect, {}).schema
    numeric_checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_null

    def widen_type(arrow_type: Any) -> Any:
        if any(check(arrow_type) for check in numeric_checks):  # Later blocks may have fractions.
            return pa.float64()
        return arrow_type if pa.types.is_boolean(arrow_type) else pa.string()

    return pa.schema((field.name, widen_type(field.type)) for field in inferred)


def read_csv_batches(stream: IO[bytes], column_types: dict[str, Any]) -> Iterator[Any]:
    """Yields batches of those columns of `column_types` that the file has."""
    dialect, blocks = _open_blocks(stream)
    column_types = {name: column_types[name] for name in dialect.columns if name in column_types}
    for block in blocks:
        table = _parse_block(block, dialect, column_types or {dialect.columns[0]: pa.string()})
        yield from table.to_batches()


def _parse_block(block: bytes, dialect: Dialect, column_types: dict[str, Any]) -> Any:
    return arrow_csv.read_csv(
        pa.BufferReader(block),
        arrow_csv.ReadOptions(
            use_threads=False, block_size=len(block) + 1, column_names=dialect.columns
        ),
        # In a file with one column, an empty line is a missing value.
        arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=len(dialect.columns) > 1,
        ),
        arrow_csv.ConvertOptions(
            column_types=column_types,
            include_columns=list(column_types),
            decimal_point=dialect.decimal_point,
        ),
    )


def _open_blocks(stream: IO[bytes]) -> tuple[Dialect, Iterator[bytes]]:
    """Returns the dialect, and blocks of whole rows. Arrow's own streaming reads far ahead."""
    is_utf_16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream.seek(0)
    text = io.TextIOWrapper(stream, "utf-16" if is_utf_16 else "utf-8-sig")
    dialect = detect_dialect(list(itertools.islice(text, SAMPLE_LINE_COUNT)))
    text.seek(0)
    for _ in range(dialect.skipped_line_count):
        text.readline()

    def iterate_blocks() -> Iterator[bytes]:
        while lines := text.readlines(CHARACTERS_PER_BLOCK):
            quote_count = sum(line.count('"') for line in lines)
            # A quoted cell may span lines, and empty lines at the end of the file are not rows.
            while (quote_count % 2 or lines[-1] == "\n") and (line := text.readline()):
                lines.append(line)
                quote_count += line.count('"')
            if block := "".join(lines).rstrip("\n"):
                yield f"{block}\n".encode()

    return dialect, iterate_blocks()


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """Returns the dialect of a file that starts with `lines`."""
    # Excel writes "sep=;", and `numpy.savetxt` writes the header as a comment.
    preamble = list(itertools.takewhile(lambda line: re.match(r"# |sep=.$|\s*$", line), lines))
    body = lines[len(preamble) :]
    if not body:
        raise csv.Error("it has no rows.")
    delimiter = _detect_delimiter(body)
    rows = [[cell.strip() for cell in row] for row in csv.reader(body, delimiter=delimiter) if row]
    comment = next(csv.reader([line[2:] for line in preamble[-1:]], delimiter=delimiter), [])
    has_header = _is_header(rows[0], rows[1:])
    if has_header or (len(comment) == len(rows[0]) and preamble[-1].startswith("#")):
        header = rows[0] if has_header else [name.strip() for name in comment]
        columns = [name or f"Unnamed: {index}" for index, name in enumerate(header)]
    else:
        columns = list(map(str, range(len(rows[0]))))
    if len(set(columns)) < len(columns):
        duplicates = sorted({name for name in columns if columns.count(name) > 1})
        raise csv.Error(f"its header repeats the columns {format_list(duplicates)}. Rename them.")
    numbers = "".join(cell for row in rows for cell in row if _NUMBER.fullmatch(cell))
    has_decimal_comma = delimiter != "," and "," in numbers and "." not in numbers
    return Dialect(
        delimiter, "," if has_decimal_comma else ".", columns, len(preamble) + has_header
    )


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Returns the first delimiter that gives every row the same number of cells."""
    for delimiter in "\t;|,":
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if row]
        counts = set(map(len, rows[:-1] or rows))  # The last row may be cut inside a quoted cell.
        if len(counts) == 1 and min(counts) > 1:
            return delimiter
    cells = lines[-1].strip().split(" ")  # `numpy.savetxt` writes spaces by default.
    if len(cells) > 1 and all(map(_NUMBER.fullmatch, cells)):
        return " "
    # The rows differ in length, which the parser reports, or there is a single column.
    return max(",;\t", key=lines[0].count)


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    """Returns whether `first` differs in kind from the `rows` that follow it."""
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    columns = list(zip(first, *rows, strict=False))
    if not numbers or any(
        name not in ("", "NA", "null", *numbers) and cells and all(map(_NUMBER.fullmatch, cells))
        for name, *cells in columns
    ):
        return True
    # Numbered columns, such as pandas' default names, or wavelengths above fractional values.
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return True
    values = [cell for name, *cells in columns if name in numbers for cell in cells]
    is_increasing = all(map(str.isdigit, numbers)) and all(
        int(a) < int(b) for a, b in itertools.pairwise(numbers)
    )
    return is_increasing and not any(value.lstrip("-").isdigit() for value in values)
