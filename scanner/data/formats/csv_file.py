"""Parses delimited text that has one row per sample."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from scanner.data.column_roles import infer_role
from scanner.data.columns import ColumnOptions, normalize_column_name
from scanner.data.conversion import TextTable
from scanner.data.errors import ShardError
from scanner.data.file_types import FileType, infer_file_type
from scanner.schema import MAX_TABULAR_FILE_BYTES

DELIMITERS = ",;\t|"
UNQUOTED_DELIMITERS = "\t|"  # files with these are commonly written without any quoting
HEADER_SEARCH_ROWS = 20
HEADER_SEARCH_CHARACTERS = 1 << 16
URL_PATTERN = re.compile("https?://")
TOKEN_PATTERN = re.compile(r"([^\t\n]+)#(\d+)\t(.*)")  # a line of Flickr8k's or Flickr30k's tokens

csv.field_size_limit(MAX_TABULAR_FILE_BYTES)


class _Record(NamedTuple):
    line_number: int
    line_count: int
    cells: list[str]


def has_known_header(text: str, column_options: ColumnOptions) -> bool:
    """Return whether `text` starts like a table of images or IDs with their captions or labels."""
    requested_names = column_options.columns_by_role.values()

    def count_roles(line: str) -> int:
        names = (name.strip('" ') for name in re.split(f"[{DELIMITERS}]", line))
        return len({infer_role(name) or name in requested_names for name in names} - {False})

    lines = text.lstrip().splitlines()[:HEADER_SEARCH_ROWS]
    return any(count_roles(line) > 1 for line in lines) or bool(TOKEN_PATTERN.match(text.lstrip()))


def parse_csv(text: str, column_options: ColumnOptions) -> TextTable:
    """Return the columns, whose values are strings, or None for empty cells.

    Args:
        text: The file's content.
        column_options: The requested column names help to identify the header row.

    Raises:
        ShardError: `text` has no header, or cannot be split into rows.
    """
    if TOKEN_PATTERN.match(text.lstrip()):
        return _parse_tokens(text)
    delimiter, header_line, header = _find_header(text, column_options)
    column_count = max(position for position, name in enumerate(header, 1) if name)
    try:
        records = [*_read_csv_records(text, delimiter, strict=True)]
        _reject_merged_rows(text, records, delimiter, column_count)
    except ShardError:
        if delimiter not in UNQUOTED_DELIMITERS:
            raise
        records = [*_read_csv_records(text, delimiter, quoting=csv.QUOTE_NONE)]
    # Concatenated files repeat their header.
    rows = [(line, cells) for line, _, cells in records if line > header_line and cells != header]
    row_errors = [
        f"line {line} has more cells than the header: put text that holds {delimiter!r} in quotes"
        if any(cells[column_count:])
        else None
        for line, cells in rows
    ]

    def extract_column(index: int) -> list[str | None]:
        return [cells[index] or None if index < len(cells) else None for _, cells in rows]

    columns = [(name, extract_column(index)) for index, name in enumerate(header) if name]
    unnamed_columns = [
        (f"column{index}", extract_column(index))
        for index in range(column_count)
        if not header[index]
    ]
    return TextTable("TSV" if delimiter == "\t" else "CSV", columns, row_errors, unnamed_columns)


def _parse_tokens(text: str) -> TextTable:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    matches = {number: TOKEN_PATTERN.match(line) for number, line in lines if line.strip()}
    columns = [
        (name, [match and match[group].strip() for match in matches.values()])
        for group, name in enumerate(("file_name", "number", "caption"), 1)
    ]
    row_errors = [
        None if match else f"line {number} is not NAME#NUMBER, a tab and a caption"
        for number, match in matches.items()
    ]
    return TextTable("Flickr captions", columns, row_errors)


def _read_csv_records(text: str, delimiter: str, **dialect: Any) -> Iterator[_Record]:
    """Yield each non-blank row, with its cells stripped."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)
    line_number = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip(" \t\n\xa0\ufeff") for cell in cells]):
                yield _Record(line_number, reader.line_num + 1 - line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise _build_quote_error(line_number, f", or is truncated ({error})") from error


def _reject_merged_rows(
    text: str, records: list[_Record], delimiter: str, column_count: int
) -> None:
    """Detect two stray quotes, which form a valid cell that contains the rows between them."""
    suspects = [row for row in records if row.line_count > 1 or len(row.cells) < column_count]
    lines = io.StringIO(text, newline=None).read().split("\n") if suspects else []
    for line_number, line_count, _ in suspects:
        rows = [
            line.split(delimiter) for line in lines[line_number - 1 : line_number - 1 + line_count]
        ]
        if delimiter == "\t":  # a tab is rare in text
            is_row = [len(row) == column_count for row in rows]
        else:
            is_row = [line_count > 1 and any(map(_is_image_name, row)) for row in rows]
        if 2 * sum(is_row) > line_count:
            raise _build_quote_error(line_number, ", and includes the rows after it")


def _build_quote_error(line_number: int, detail: str) -> ShardError:
    return ShardError(
        f"the row on line {line_number} has an unbalanced quote{detail}: "
        "quote the entire cell, and double the quotes inside it"
    )


def _is_image_name(cell: str) -> bool:
    return infer_file_type(cell.strip(' "')) is FileType.IMAGE


def _find_header(text: str, column_options: ColumnOptions) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the header, which title rows may precede."""
    # The header is the row with the most recognized names above the first image path or URL.
    candidates, requested_names = [], column_options.normalized_names
    for delimiter in DELIMITERS:
        records = _read_csv_records(text[:HEADER_SEARCH_CHARACTERS], delimiter)
        for line_number, _, cells in islice(records, HEADER_SEARCH_ROWS):
            tokens = re.split(f"[{DELIMITERS}]", ",".join(cells))
            if any(map(_is_image_name, tokens)) or any(map(URL_PATTERN.match, tokens[1:])):
                break
            recognized_count = sum(
                bool(infer_role(cell)) or normalize_column_name(cell) in requested_names
                for cell in cells
            )
            rank = (recognized_count, sum(map(bool, cells)), -line_number)
            candidates.append((rank, (delimiter, line_number, cells)))
    if not candidates:
        raise ShardError(
            "the file has no header: start it with a row such as file_name,caption, or name its "
            "columns with --metadata-sql"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]
