"""Parses the CSV of `review` and of `--examples`, each line of which marks a row of the run."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from scanner.data.formats.csv_file import DELIMITERS, HEADER_SEARCH_ROWS
from scanner.errors import RefusedError
from scanner.storage.location import Location

MAX_FILE_BYTES = 64 << 20
MAX_MARK_COUNT = 100_000
KEY_COLUMNS = ("id", "shard", "row", "content_key")
# A spreadsheet may write an integer with a decimal point. "1.000" could mean a thousand.
_ROW_PATTERN = re.compile(r"(\d{1,15})(?:[.,]0{1,2})?", re.ASCII)


class Mark[Value](NamedTuple):
    """One line. It has an `id`, or a `shard` and a `row`, or a `content_key`. Others are empty."""

    line_number: int
    value: Value
    id: str
    shard: str
    row: int | None
    content_key: str


@dataclass(frozen=True, kw_only=True)
class MarkFormat[Value]:
    """What the lines of a file say about their rows.

    Attributes:
        option: The file, as messages name it.
        column_names: The possible headers of the value's column, in descending priority. Without
            any of them, it is the only column that does not identify the row.
        values: The meaning of each lowercase word. A line with an empty cell is skipped.
        expected_values: Names the usual words, for messages.
    """

    option: str
    column_names: Sequence[str]
    values: Mapping[str, Value]
    expected_values: str

    def build_error(self, problem: str, line_number: int | None = None) -> RefusedError:
        """Return an error for a `problem` whose subject is the file, or one of its lines."""
        subject = f"Line {line_number:,} of {self.option}" if line_number else self.option
        return RefusedError(f"{subject} {problem}")


class _Layout(NamedTuple):
    delimiter: str
    header_line_number: int  # 0 without a header
    key_indices: dict[str, int]
    value_index: int


def read_marks[Value](file: Location, mark_format: MarkFormat[Value]) -> list[Mark[Value]]:
    """Return the lines that have a value, of which there is at least one.

    Raises:
        RefusedError: The file is missing, too large, not UTF-8 or not such a table.
    """
    if file.get_entry_type() != "file":
        raise mark_format.build_error("is not a file.")
    if file.get_version().size > MAX_FILE_BYTES:
        raise mark_format.build_error(f"is larger than {MAX_FILE_BYTES >> 20} MiB.")
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise mark_format.build_error("is not UTF-8 text. Save it as CSV in UTF-8.") from None
    layout, line_number = _detect_layout(text, mark_format), 0
    marks: list[Mark[Value]] = []
    try:
        for line_number, cells in _iterate_records(text, layout.delimiter):
            if line_number > layout.header_line_number:
                marks += filter(None, [_parse_mark(line_number, cells, layout, mark_format)])
            if len(marks) > MAX_MARK_COUNT:
                raise mark_format.build_error(f"marks more than {MAX_MARK_COUNT:,} rows.")
    except csv.Error as error:
        raise mark_format.build_error(
            f"is not valid CSV after line {line_number:,}: {error}."
        ) from None
    if not marks:
        raise mark_format.build_error(f"marks no row as {mark_format.expected_values}.")
    return marks


def _iterate_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the number of its last line."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _detect_layout[Value](text: str, mark_format: MarkFormat[Value]) -> _Layout:
    headerless_layout = None
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # quotes are invalid with another delimiter
            records = islice(_iterate_records(text, delimiter), HEADER_SEARCH_ROWS)
            for record_index, (line_number, cells) in enumerate(records):
                names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
                if indices := _find_columns(names, line_number, mark_format):
                    return _Layout(delimiter, line_number, *indices)
                if not record_index and len(names) == 2 and names[1] in mark_format.values:
                    headerless_layout = _Layout(delimiter, 0, {"id": 0}, 1)
    if headerless_layout is None:
        raise mark_format.build_error(
            f"needs a header with the column {mark_format.column_names[0]} "
            f"({mark_format.expected_values}), and either id, or shard and row."
        )
    return headerless_layout


def _find_columns[Value](
    names: list[str], line_number: int, mark_format: MarkFormat[Value]
) -> tuple[dict[str, int], int] | None:
    """Return the indices of the key columns and of the value column, if `names` is a header."""
    key_names = [name for name in KEY_COLUMNS if name in names]
    if "id" not in key_names and not {"shard", "row"} <= {*key_names}:
        return None
    other_names = [name for name in names if name and name not in KEY_COLUMNS]
    known_names = [name for name in mark_format.column_names if name in other_names]
    if not known_names and len(other_names) != 1:
        return None
    value_name = (known_names or other_names)[0]
    for name in (*key_names, value_name):
        if names.count(name) > 1:
            raise mark_format.build_error(f"has two columns named {name}.", line_number)
    return {name: names.index(name) for name in key_names}, names.index(value_name)


def _parse_mark[Value](
    line_number: int, cells: list[str], layout: _Layout, mark_format: MarkFormat[Value]
) -> Mark[Value] | None:
    cells_by_index = dict(enumerate(cells))
    word = cells_by_index.get(layout.value_index, "").strip()
    if not word:
        return None
    if word.lower() not in mark_format.values:
        problem = f"has {word[:40]!r} instead of {mark_format.expected_values}."
        raise mark_format.build_error(problem, line_number)
    row_id, shard, row_text, content_key = (
        cells_by_index.get(layout.key_indices.get(name, -1), "") for name in KEY_COLUMNS
    )
    row = None
    if shard.strip() and row_text.strip():
        if not (match := _ROW_PATTERN.fullmatch(row_text.strip())):
            problem = f"has the row {row_text[:40]!r}. Write it with digits only."
            raise mark_format.build_error(problem, line_number)
        row = int(match[1])
    elif not row_id.strip():
        raise mark_format.build_error("has neither an id, nor a shard and a row.", line_number)
    value = mark_format.values[word.lower()]
    return Mark(line_number, value, row_id, shard, row, content_key.strip().lower())
