"""Reads the footer of a Parquet file, and streams selected rows from it in small batches."""

import io
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.data.cells import ONLY_ITEM, get_stored_fields
from scanner.data.errors import FILE_CHANGED_MESSAGE, ShardError, validate_file_header
from scanner.data.formats.parquet_pages import LargePageReader
from scanner.data.source import OpenSourceFile
from scanner.data.table import (
    BYTES_PER_READ,
    Cursor,
    RowBatch,
    Table,
    TableSource,
    ValueCounts,
    select_rows,
)
from scanner.storage.location import MAX_SMALL_FILE_BYTES, Location
from scanner.utils.hashing import compute_digest

PARQUET_MAGIC = b"PAR1"
TAIL_BYTES = 16 << 10  # most footers fit in this, which saves a request
BUFFER_BYTES = 4 << 20

_LIST_ITEM_PATTERN = re.compile(r"\.list\.(element|item)\b")


class ParquetSource(TableSource):
    """A Parquet file, whose groups are its row groups."""

    def open_cursor(self, column_names: list[str], max_batch_size: int) -> Cursor:
        return _Cursor(self, column_names, max_batch_size)

    def inspect(self) -> Table:
        return inspect_parquet(self.location, self.size)


def read_footer(file: IO[bytes], size: int) -> tuple[pq.FileMetaData, str]:
    """Read the footer of a Parquet file.

    Args:
        file: A seekable file.
        size: Its size in bytes.

    Returns:
        The metadata, and the digest of the footer's bytes.

    Raises:
        ShardError: The file has no footer.
    """
    file.seek(max(size - TAIL_BYTES, 0))
    tail = file.read(TAIL_BYTES)
    footer_size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(PARQUET_MAGIC) or footer_size + len(PARQUET_MAGIC) > size:
        file.seek(0)
        validate_file_header(header := file.read(64))
        if PARQUET_MAGIC.startswith(header[: len(PARQUET_MAGIC)]):
            raise ShardError("the file is truncated: it has no Parquet footer")
        raise ShardError("not a Parquet file")
    if footer_size > len(tail):
        file.seek(size - footer_size)
        tail = file.read(footer_size)
    footer = tail[-footer_size:]
    return pq.read_metadata(pa.BufferReader(PARQUET_MAGIC + footer)), compute_digest(footer)


def inspect_parquet(location: Location, size: int, content: bytes | None = None) -> Table:
    """Read the footer of a Parquet file of `size` bytes, from its `content` if that is known.

    Raises:
        ShardError: The file has no footer.
    """
    if content is None and size <= MAX_SMALL_FILE_BYTES and not location.is_local:
        content = location.read_prefix(size)  # a single request
    with location.open() if content is None else io.BytesIO(content) as file:
        metadata, footer_digest = read_footer(file, size)
    group_sizes = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    return Table(
        ParquetSource(location, size, footer_digest),
        metadata.schema.to_arrow_schema().with_metadata(_get_user_metadata(metadata)),
        metadata.num_rows,
        max(group_sizes, default=0),
        partial(_count_values, metadata),
    )


def _get_user_metadata(metadata: pq.FileMetaData) -> dict[bytes, bytes]:
    return {
        key: value for key, value in (metadata.metadata or {}).items() if key != b"ARROW:schema"
    }


def _count_values(metadata: pq.FileMetaData, name: str) -> ValueCounts | None:
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    leaf_names = [_LIST_ITEM_PATTERN.sub(ONLY_ITEM, leaf.path) for leaf in leaves]
    if name not in leaf_names:
        return None
    value_count = null_count = 0
    for group_index in range(metadata.num_row_groups):
        chunk = metadata.row_group(group_index).column(leaf_names.index(name))
        if not ((statistics := chunk.statistics) and statistics.has_null_count):
            return None
        value_count, null_count = value_count + chunk.num_values, null_count + statistics.null_count
    return ValueCounts(value_count, null_count)


class _Cursor:
    """An open Parquet file, and the batch that was most recently decoded from it."""

    def __init__(self, source: ParquetSource, column_names: list[str], max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        opened = OpenSourceFile(source)
        self._file = opened.file
        self.check_unchanged = opened.check_unchanged
        self._page_readers: dict[str, LargePageReader] = {}  # by leaf column path
        metadata, footer_digest = read_footer(self._file, opened.size)
        if (opened.size, footer_digest) != (source.size, source.digest):
            raise ShardError(FILE_CHANGED_MESSAGE)
        self._parquet_file = pq.ParquetFile(
            self._file,
            metadata=metadata,
            pre_buffer=False,  # with `buffer_size`, this stops pyarrow from loading entire groups
            buffer_size=BUFFER_BYTES,
            page_checksum_verification=True,
        )
        if any("[" in name for name in column_names):
            schema = self._parquet_file.schema_arrow
            column_names = [".".join(get_stored_fields(schema, name)) for name in column_names]
        self._column_names = column_names
        row_counts = (metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
        self._group_boundaries = [0, *accumulate(row_counts)]
        self._group_index = -1
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch | None = None
        self._batch_start = self._batch_stop = self._next_unread_row = 0

    def get_group_stop(self, row: int) -> int:
        return self._group_boundaries[bisect_right(self._group_boundaries, row)]

    def read_batch(self, rows: Sequence[int]) -> RowBatch:
        """Read a non-empty prefix of `rows`, which must all be in one row group."""
        batch = self._seek_to_row(rows[0])
        rows = rows[: bisect_left(rows, self._batch_stop)]
        batch = select_rows(batch, self._batch_start, rows)
        group_start = self._group_boundaries[self._group_index]
        for leaf_path, page_reader in self._page_readers.items():
            values = [page_reader.read_value(row - group_start) for row in rows]
            array = pa.array(values, pa.large_binary())
            batch = _insert_leaf_column(batch, leaf_path, array, self._column_names)
        self._next_unread_row = rows[-1] + 1
        return RowBatch(rows, batch)

    def close(self) -> None:
        self._close_page_readers()
        self._file.close()

    def _seek_to_row(self, row: int) -> pa.RecordBatch:
        group_index = bisect_right(self._group_boundaries, row) - 1
        first_available_row = self._next_unread_row if self._page_readers else self._batch_start
        if group_index != self._group_index or row < first_available_row:
            self._open_row_group(group_index)
        while row >= self._batch_stop:
            self._batch = next(self._batches, None)
            if self._batch is None:
                raise ShardError(f"row group {group_index} has fewer rows than the footer declares")
            self._batch_start = self._batch_stop
            self._batch_stop += len(self._batch)
        return self._batch

    def _open_row_group(self, group_index: int) -> None:
        self._close_page_readers()
        row_group = self._parquet_file.metadata.row_group(group_index)
        uncompressed_size, pyarrow_leaves = 1, []
        requested_names = {*self._column_names}
        for index in range(row_group.num_columns):
            leaf, chunk = self._parquet_file.schema.column(index), row_group.column(index)
            if requested_names.isdisjoint(accumulate(leaf.path.split("."), "{}.{}".format)):
                continue
            uncompressed_size += chunk.total_uncompressed_size
            may_hold_files = {leaf.path, leaf.path.removesuffix(".bytes")} & requested_names
            if may_hold_files and (
                reader := LargePageReader.open_if_needed(self._file, chunk, leaf)
            ):
                self._page_readers[leaf.path] = reader
            else:
                pyarrow_leaves.append(leaf.path)
        rows_within_budget = max(BYTES_PER_READ * row_group.num_rows // uncompressed_size, 1)
        self._batches = self._parquet_file.iter_batches(
            min(rows_within_budget, self._max_batch_size),
            [group_index],
            pyarrow_leaves if self._page_readers else self._column_names,
            use_threads=False,
        )
        self._group_index = group_index
        self._batch_start = self._batch_stop = self._group_boundaries[group_index]

    def _close_page_readers(self) -> None:
        while self._page_readers:
            self._page_readers.popitem()[1].close()


def _insert_leaf_column(
    batch: pa.RecordBatch, leaf_path: str, values: pa.Array, column_names: list[str]
) -> pa.RecordBatch:
    """Add `values` to `batch` as a column, or as the `bytes` field of its struct."""
    name = leaf_path if leaf_path in column_names else leaf_path.removesuffix(".bytes")
    arrays = dict(zip(batch.column_names, batch.columns, strict=True))
    if name != leaf_path:
        struct = arrays.get(name)
        field_names, fields = ([], []) if struct is None else (struct.type.names, struct.flatten())
        null_mask = None if struct is None else struct.is_null()
        values = pa.StructArray.from_arrays(
            [values, *fields], ["bytes", *field_names], mask=null_mask
        )
    return pa.record_batch(arrays | {name: values})
