"""A CSV, TSV or JSON file that has one row per sample, by itself or in an archive."""

import gzip
import io
import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scanner.data.cells import get_column
from scanner.data.column_detection import detect_columns
from scanner.data.column_roles import infer_role
from scanner.data.columns import ColumnOptions
from scanner.data.conversion import TextTable, build_json_array, find_unused_name
from scanner.data.errors import AmbiguousColumnError, ShardError, validate_file_header
from scanner.data.file_types import FileType, infer_file_type, is_metadata_file, split_extension
from scanner.data.formats.archive import ArchiveReader
from scanner.data.formats.csv_file import has_known_header, parse_csv
from scanner.data.formats.json_file import parse_json
from scanner.data.index import ShardContents, ShardDescription, get_index_columns
from scanner.data.member import Member
from scanner.data.source import SourceFile
from scanner.data.table import ROWS_PER_READ
from scanner.schema import MAX_TABULAR_FILE_BYTES, Status

JSON_EXTENSIONS = ("json", "jsonl", "ndjson")
JSON_KEY_PATTERN = re.compile(r'"([^"\\]{1,64})"\s*:')
JSON_OBJECT_PATTERN = re.compile(r'\[?\{"')
# A value with a leading zero, or with more digits than the type preserves, is an identifier.
NUMBER_PATTERNS = {
    pa.int64(): r"^-?(0|[1-9]\d{0,17})$",
    pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?$",
}


class TabularSource(NamedTuple):
    """A text table, or a Parquet file in an archive.

    Attributes:
        file: The table, or the archive that holds it.
        member: The table, if it is in an archive.
        column_options: The columns that the user requested.
    """

    file: SourceFile
    member: Member | None
    column_options: ColumnOptions

    def read_contents(self) -> ShardContents:
        """Parse the table, and select its columns.

        Returns:
            The rows. The `read_error` is that of the first invalid row.

        Raises:
            ShardError: The file is too large, is not UTF-8, or cannot be split into rows.
            AmbiguousColumnError: The user must name a column.
        """
        if self._is_parquet:
            table = self.read_table()
            return select_table_columns(table, self.column_options, "Parquet", [None] * len(table))
        layout, columns, row_errors, _ = self._parse()
        arrays = [build_json_array(values) for _, values in columns]
        table = pa.table(arrays, [name for name, _ in columns])
        rows, description = select_table_columns(table, self.column_options, layout, row_errors)
        if layout in ("CSV", "TSV"):
            for name in filter(None, get_index_columns(description.columns).keep):
                index = rows.column_names.index(name)
                rows = rows.set_column(index, name, _cast_if_numeric(rows[name]))
        return ShardContents(rows, description)

    def read_table(self) -> pa.Table:
        """Return every column, including those with a repeated or an empty name."""
        if self._is_parquet:
            return pq.ParquetFile(pa.BufferReader(self._read_bytes())).read()
        parsed = self._parse()
        columns: dict[str, pa.Array] = {}
        for name, values in [*parsed.columns, *parsed.unnamed_columns]:
            array = build_json_array(values)
            if array.type == pa.large_string():
                array = array.cast(pa.string())
            columns[find_unused_name(columns, name) if name in columns else name] = array
        return pa.table(columns)

    @property
    def _is_parquet(self) -> bool:
        return self.member is not None and infer_file_type(self.member.name) is FileType.PARQUET

    def _parse(self) -> TextTable:
        name = (self.member.name if self.member else self.file.location.name).lower()
        text = _decode_text(self._read_bytes())
        if split_extension(name.removesuffix(".gz"))[1] in JSON_EXTENSIONS:
            return parse_json(text)
        return parse_csv(text, self.column_options)

    def _read_bytes(self) -> bytes:
        data: bytes | Status | ShardError = Status.TOO_LARGE
        if self.member:
            with ArchiveReader(self.file) as reader:
                (data,) = reader.read_members([self.member.get_span(MAX_TABULAR_FILE_BYTES)])
        elif self.file.size <= MAX_TABULAR_FILE_BYTES:
            data = self.file.location.read_prefix(self.file.size) if self.file.size else b""
            if data.startswith(b"\x1f\x8b"):
                data = gzip.open(io.BytesIO(data)).read(MAX_TABULAR_FILE_BYTES + 1)  # noqa: SIM115
        if isinstance(data, bytes) and len(data) <= MAX_TABULAR_FILE_BYTES:
            return data
        if isinstance(data, bytes) or data is Status.TOO_LARGE:
            raise ShardError(
                f"the file exceeds {MAX_TABULAR_FILE_BYTES >> 20} MiB: "
                "split it, or convert it to Parquet"
            )
        raise ShardError(str(data))


def may_be_table(name: str, sample: str, column_options: ColumnOptions) -> bool:
    """Return whether a file is worth parsing, given the text of its start and its end.

    This avoids parsing COCO's other annotations, which are five times as large as its captions.
    """
    file_type = infer_file_type(name)
    if file_type is FileType.TEXT:
        # Flickr8k has a second token file, with the lemmas of the same captions.
        return ".lemma." not in name and has_known_header(sample, column_options)
    if file_type is not FileType.JSON or is_metadata_file(name):
        return file_type in (FileType.TABULAR, FileType.JSON, FileType.PARQUET)
    requested_names = (column_options.caption, column_options.label)
    return any(
        (count > 1 or sample.lstrip().startswith("["))
        and (infer_role(key) in ("caption", "label") or key in requested_names)
        for key, count in Counter(JSON_KEY_PATTERN.findall(sample)).items()
    )


def select_table_columns(
    table: pa.Table, column_options: ColumnOptions, layout: str, row_errors: list[str | None]
) -> ShardContents:
    """Select the columns of a table that is in memory, whose rows have `row_errors`.

    Raises:
        AmbiguousColumnError: The user must name a column.
    """

    def peek_values(name: str) -> list[Any]:
        column = name if name in table.column_names else name.rpartition("[")[0]
        rows = table.select([column]).drop_null() if column in table.column_names else table
        return list(get_column(rows[:ROWS_PER_READ], name).drop_null().to_pylist())

    columns = detect_columns(table.schema, column_options, peek_values)
    if columns.caption and not column_options.caption:
        captions = peek_values(columns.caption)
        if captions and all(JSON_OBJECT_PATTERN.match(str(caption)) for caption in captions):
            raise AmbiguousColumnError(
                f"The column {columns.caption} holds JSON objects, not captions. Select a field "
                f"with --caption-column {columns.caption}.FIELD or with --metadata-sql."
            )
    read_error = next(filter(None, row_errors), None)
    return ShardContents.from_columns(
        ShardDescription(columns, table.column_names, layout, read_error),
        lambda name: get_column(table, name),
        pa.array(row_errors, pa.string()),
    )


def _decode_text(data: bytes) -> str:
    validate_file_header(data[:64])
    if b"\0" in data[:4] or data.startswith(b"PK\3\4"):
        raise ShardError("the file is UTF-16 or a workbook, not UTF-8 text: save it as UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise ShardError(f"line {line_number} is not UTF-8 text: save the file as UTF-8") from error


def _cast_if_numeric(cells: pa.Array) -> pa.Array:
    """Cast a CSV column whose cells are all numbers, so that SQL compares them numerically."""
    for data_type, pattern in NUMBER_PATTERNS.items():
        with suppress(pa.ArrowException):
            if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
                return cells.cast(data_type)
    return cells
