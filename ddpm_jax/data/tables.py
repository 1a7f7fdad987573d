"""Streams the rows of Parquet, Arrow and CSV files."""

import contextlib
import csv
import json
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ddpm_jax.data.csv_files import read_csv_batches, read_csv_schema
from ddpm_jax.data.file_listing import FileEntry, FileListing
from ddpm_jax.errors import UserError

IMAGE_ROWS_PER_BATCH, NUMERIC_ROWS_PER_BATCH = 64, 256


@dataclass(frozen=True)
class Table:
    """The concatenated rows of several files. A Hive partition, `key=value/`, is a column."""

    listing: FileListing
    files: list[FileEntry]
    row_filter: tuple[str, str] | None = None
    """A column, and the value that the rows must have in it."""

    @cached_property
    def schema(self) -> Any:
        file = self.files[0]
        with self._open(file) as stream:
            if _is_csv(file):
                schema = read_csv_schema(stream)
            elif _is_parquet(file):
                schema = pq.read_schema(stream)
            else:
                schema = pa.ipc.open_stream(stream).schema
        for key in parse_partitions(file.name):
            schema = schema if key in schema.names else schema.append(pa.field(key, pa.string()))
        return schema

    @property
    def is_csv(self) -> bool:
        return _is_csv(self.files[0])

    @cached_property
    def image_columns(self) -> list[str]:
        return [field.name for field in self.schema if _is_binary_type(field.type)]

    @property
    def text_columns(self) -> list[str]:
        text_types = pa.string(), pa.large_string(), pa.string_view()
        return [field.name for field in self.schema if field.type in text_types]

    def get_numeric_columns(self, include_booleans: bool) -> list[str]:
        checks = [pa.types.is_floating, pa.types.is_integer]
        checks += [pa.types.is_boolean] if include_booleans else []
        return [
            field.name
            for field in self.schema
            if any(check(_get_element_type(field.type)) for check in checks)
        ]

    def get_class_names(self, column: str) -> list[str] | None:
        """Returns the names of a Hugging Face `ClassLabel` column."""
        info = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        feature = info.get("features", {}).get(column)
        return feature.get("names") if isinstance(feature, dict) else None

    def count_rows(self) -> int:
        return sum(map(len, self.read_batches([])))

    def read_cells(self, column: str) -> Iterator[Any]:
        """Yields the cells of `column`. Those of a CSV file are text, so that 007 stays 007."""
        batches = self.read_batches([column], text_columns=[column])
        return (cell for batch in batches for cell in batch[0].to_pylist())

    def read_batches(
        self, columns: Sequence[str], text_columns: Sequence[str] = ()
    ) -> Iterator[Any]:
        """Yields non-empty record batches of `columns`."""
        text_columns = [*text_columns, *(self.row_filter or ())[:1]]
        required_columns = list(dict.fromkeys([*columns, *(self.row_filter or ())[:1]]))
        for file in self.files:
            for batch in self._read_file(file, required_columns, text_columns):
                if self.row_filter:
                    column, value = self.row_filter
                    batch = batch.filter(pc.equal(batch[column].cast(pa.string()), value))
                if len(batch):
                    yield batch.select(columns)

    def _read_file(
        self, file: FileEntry, columns: list[str], text_columns: list[str]
    ) -> Iterator[Any]:
        partitions = parse_partitions(file.name)
        with self._open(file) as stream:
            if _is_csv(file):
                types = {name: self.schema.field(name).type for name in columns}
                batches = read_csv_batches(stream, types | dict.fromkeys(text_columns, pa.string()))
            elif _is_parquet(file):
                has_images = not set(columns).isdisjoint(self.image_columns)
                row_count = IMAGE_ROWS_PER_BATCH if has_images else NUMERIC_ROWS_PER_BATCH
                reader = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = reader.iter_batches(row_count, columns=columns, use_threads=False)
            else:
                batches = pa.ipc.open_stream(stream)
            for batch in batches:
                for name in sorted(set(columns).difference(batch.schema.names)):
                    if name not in partitions:
                        raise UserError(
                            f"{file.path} has no column {name}, unlike {self.files[0].name}."
                        )
                    batch = batch.append_column(name, pa.array([partitions[name]] * len(batch)))
                yield batch

    @contextlib.contextmanager
    def _open(self, file: FileEntry) -> Iterator[Any]:
        try:
            with self.listing.open(file) as stream:
                yield stream
        except UnicodeDecodeError:
            raise UserError(f"{file.path} is not UTF-8 text. Save it as UTF-8.") from None
        except (pa.ArrowException, csv.Error) as error:
            raise UserError(f"{file.path} cannot be read: {error!s:.300}") from None


def parse_partitions(path: str) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {key: urllib.parse.unquote(value) for key, value in pairs}


def _is_csv(file: FileEntry) -> bool:
    return file.name.lower().endswith((".csv", ".tsv"))


def _is_parquet(file: FileEntry) -> bool:
    return file.name.lower().endswith(".parquet")


def _is_binary_type(arrow_type: Any) -> bool:
    if pa.types.is_struct(arrow_type):
        return bool(arrow_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(arrow_type) or pa.types.is_large_binary(arrow_type))


def _get_element_type(arrow_type: Any) -> Any:
    while hasattr(arrow_type, "value_type") and not pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return arrow_type
