"""The interface through which the rows of every columnar format are inspected and read."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from scanner.data.cells import add_derived_columns, get_column
from scanner.data.errors import ShardError, translate_read_errors
from scanner.data.source import SourceFile
from scanner.errors import OutageError, describe_error
from scanner.storage.location import Location

ROWS_PER_READ = 32
BYTES_PER_READ = 16 << 20
MAX_COLUMN_BATCH_SIZE = 1 << 16


class RowBatch(NamedTuple):
    """Row indices with either their values or the error that prevented reading them."""

    rows: Sequence[int]
    values: pa.RecordBatch | None
    read_error: str | None = None


class Cursor(Protocol):
    """An open table. Its methods raise arbitrary exceptions for a corrupt file."""

    def get_group_stop(self, row: int) -> int:
        """Return the end of the rows that an error in reading `row` makes unreadable too."""

    def read_batch(self, rows: Sequence[int]) -> RowBatch:
        """Read a non-empty prefix of `rows`, which are ascending and in one group."""

    def check_unchanged(self) -> None:
        """Raise `ShardError` if the file has changed since it was opened."""

    def close(self) -> None:
        """Release the file."""


class TableSource(SourceFile, ABC):
    """A picklable reference to one version of a table. Each format implements it."""

    @abstractmethod
    def open_cursor(self, column_names: list[str], max_batch_size: int) -> Cursor:
        """Open the table to read the columns that hold `column_names` (see `cells.py`)."""

    @abstractmethod
    def inspect(self) -> "Table":
        """Read the table's metadata again."""

    def describe_columns(self, column_names: Collection[str]) -> list[object]:
        """Return JSON values for what determines the columns' values, besides the file itself."""
        return []

    def read_table(self) -> pa.Table:
        """Return every column of every row, or raise `ShardError`."""
        return self.inspect().read_columns()


class ValueCounts(NamedTuple):
    """The number of values in a leaf column, in which an empty list counts as one null."""

    value_count: int
    null_count: int


class Table(NamedTuple):
    """A table's metadata, on the driver.

    Attributes:
        source: The reference that workers read from.
        schema: The columns.
        row_count: The number of rows.
        max_group_size: The most rows in a group, which can be read only from its start.
        count_values: Returns the counts that the metadata has for a column name, if any.
    """

    source: TableSource
    schema: pa.Schema
    row_count: int
    max_group_size: int
    count_values: Callable[[str], ValueCounts | None] = lambda _name: None

    def read_columns(self, column_names: Sequence[str] | None = None) -> pa.Table:
        """Return the named columns, by default all, of every row, or raise `ShardError`."""
        names = [*dict.fromkeys(self.schema.names if column_names is None else column_names)]
        batches = []
        with closing(TableReader()) as reader:
            rows = range(self.row_count)
            for batch in reader.read(self.source, names, rows, MAX_COLUMN_BATCH_SIZE):
                if batch.values is None:
                    raise ShardError(str(batch.read_error))
                batches.append(pa.table({name: get_column(batch.values, name) for name in names}))
        if not batches:
            return pa.table({name: pa.nulls(0) for name in names})
        return pa.concat_tables(batches, promote_options="permissive")


TableOpener = Callable[[Location, int], Table]  # takes a file and its size


def read_column(source: TableSource, name: str, row_count: int) -> Iterator[pa.Array]:
    """Yield the first `row_count` values of a column in chunks, omitting unreadable rows."""
    batch_size = min(row_count, MAX_COLUMN_BATCH_SIZE)
    with closing(TableReader()) as reader:
        for row_batch in reader.read(source, [name], range(row_count), batch_size):
            if row_batch.values is not None:
                yield get_column(row_batch.values, name)


def select_rows(batch: pa.RecordBatch, first_row: int, rows: Sequence[int]) -> pa.RecordBatch:
    """Return the ascending `rows` of a batch that starts at `first_row`, whatever its types."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return batch.slice(rows[0] - first_row, len(rows))
    gap_indices = (np.flatnonzero(np.diff(rows) > 1) + 1).tolist()
    return pa.concat_batches(
        [
            batch.slice(rows[start] - first_row, stop - start)
            for start, stop in pairwise([0, *gap_indices, len(rows)])
        ]
    )


class TableReader:
    """Reads selected rows of tables.

    A group of rows can only be read from its start, so the reader retains its position between
    calls. Consecutive ranges of one large group then cost a single pass over it.
    """

    def __init__(self) -> None:
        self._cursor: Cursor | None = None
        self._cursor_key: tuple[TableSource, list[str]] | None = None

    def read(
        self,
        source: TableSource,
        column_names: list[str],
        rows: Sequence[int],
        batch_size: int = ROWS_PER_READ,
    ) -> Iterator[RowBatch]:
        """Read rows of one table.

        Args:
            source: The table at discovery.
            column_names: The names that `get_column` will be asked for.
            rows: Row indices in ascending order.
            batch_size: The maximum number of rows to decode at once.

        Yields:
            Batches that together cover exactly `rows`. An error affects the remaining rows of its
            group, or all remaining rows if the file cannot be opened.

        Raises:
            OutageError: The storage does not respond.
        """
        while rows:
            try:
                row_batch = self._read_next_batch(source, column_names, rows, batch_size)
            except (OutageError, MemoryError):
                self.close()
                raise
            if row_batch.values is None:
                self.close()
            rows = rows[len(row_batch.rows) :]
            yield row_batch

    def close(self) -> None:
        """Close the current file. The reader remains usable."""
        if self._cursor:
            self._cursor.close()
        self._cursor = None

    def _read_next_batch(
        self, source: TableSource, column_names: list[str], rows: Sequence[int], batch_size: int
    ) -> RowBatch:
        affected_rows = rows
        try:
            with translate_read_errors():
                if not self._cursor or self._cursor_key != (source, column_names):
                    self.close()
                    self._cursor = source.open_cursor(column_names, batch_size)
                    self._cursor_key = source, column_names
                affected_rows = rows[: bisect_left(rows, self._cursor.get_group_stop(rows[0]))]
                batch_rows, values, _ = self._cursor.read_batch(affected_rows)
                if len(batch_rows) == len(rows):
                    self._cursor.check_unchanged()
                return RowBatch(batch_rows, add_derived_columns(values, column_names))
        except ShardError as error:
            return RowBatch(affected_rows, None, describe_error(error))
