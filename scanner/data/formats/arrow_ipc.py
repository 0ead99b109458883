"""Arrow IPC streams and files, such as those of Hugging Face's `save_to_disk`.

A stream has no footer, and pyarrow reads a message's header only together with its body. So the
headers are parsed here, which finds each batch's offset without transferring the file.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

import numpy as np
import pyarrow as pa

from scanner.data.arrow_types import is_list_type
from scanner.data.cells import ONLY_ITEM, get_stored_fields
from scanner.data.errors import FILE_CHANGED_MESSAGE, ShardError, validate_file_header
from scanner.data.source import OpenSourceFile
from scanner.data.table import RowBatch, Table, TableSource, ValueCounts, select_rows
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest

FILE_MAGIC = b"ARROW1\0\0"
FOOTER_MAGIC = b"ARROW1"
CONTINUATION_MARKER = b"\xff" * 4
FIRST_READ_BYTES = 4 << 10  # most headers fit in this, which saves a request
TRUNCATED_MESSAGE = "the Arrow file is truncated"
# From Message.fbs: the field indices of Message and of RecordBatch, and a value of MessageHeader.
HEADER_TYPE_FIELD, HEADER_FIELD, BODY_LENGTH_FIELD = 1, 2, 3
ROW_COUNT_FIELD, NODES_FIELD = 0, 1
RECORD_BATCH = 3
BLOCK_FIELDS = (2, 3)  # from File.fbs: the footer's dictionaries and batches

ByteRange = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class ArrowSource(TableSource):
    """An Arrow IPC file, in which each record batch is a group.

    Attributes:
        serialized_schema: The message with the schema.
        dictionary_ranges: The messages with dictionaries.
        batches: The message of each batch, and the number of dictionaries that precede it.
        batch_stops: The row after the last of each batch.
    """

    serialized_schema: bytes
    dictionary_ranges: tuple[ByteRange, ...]
    batches: tuple[tuple[ByteRange, int], ...]
    batch_stops: tuple[int, ...]

    def open_cursor(self, column_names: list[str], max_batch_size: int) -> "_Cursor":
        return _Cursor(self, column_names, max_batch_size)

    def inspect(self) -> Table:
        return inspect_arrow(self.location, self.size)


def inspect_arrow(location: Location, size: int) -> Table:
    """Read the message headers of an Arrow IPC file of `size` bytes.

    Raises:
        ShardError: The file is truncated, or has another format.
    """
    dictionary_ranges: list[ByteRange] = []
    batches, row_counts, node_counts = [], [], []
    with location.open() as file:
        validate_file_header(prefix := file.read(FIRST_READ_BYTES))
        if prefix.startswith(FILE_MAGIC):
            messages = _list_file_messages(file, size)
            schema = pa.ipc.open_file(file).schema
        elif prefix.startswith(CONTINUATION_MARKER):
            (schema_range, _), *messages = _list_stream_messages(file)
            schema = pa.ipc.open_stream(_read_ranges(file, [schema_range])).schema
        else:
            raise ShardError("not an Arrow IPC file")
    for byte_range, message in messages:
        if message.read_scalar(HEADER_TYPE_FIELD, "B") == RECORD_BATCH:
            batch = message.get_child(HEADER_FIELD)
            batches.append((byte_range, len(dictionary_ranges)))
            row_counts.append(batch.read_scalar(ROW_COUNT_FIELD, "<Q"))
            node_counts.append(batch.read_structs(NODES_FIELD, 2))
        else:
            dictionary_ranges.append(byte_range)
    source = ArrowSource(
        location,
        size,
        compute_digest(prefix),
        serialized_schema=schema.remove_metadata().serialize().to_pybytes(),
        dictionary_ranges=tuple(dictionary_ranges),
        batches=tuple(batches),
        batch_stops=tuple(accumulate(row_counts)),
    )
    totals = np.sum(node_counts, axis=0).tolist() if node_counts else []
    counts = dict(zip(_list_node_names(schema), map(ValueCounts._make, totals), strict=False))
    return Table(source, schema, sum(row_counts), max(row_counts, default=0), counts.get)


class _Cursor:
    """An open file, and the batch that was most recently read from it."""

    def __init__(self, source: ArrowSource, column_names: list[str], max_batch_size: int) -> None:
        opened = OpenSourceFile(source)
        self._source, self._file = source, opened.file
        self._column_names, self._max_batch_size = column_names, max_batch_size
        self._batch_index, self._batch = -1, pa.record_batch({})
        self.check_unchanged, self.close = opened.check_unchanged, opened.file.close
        digest = compute_digest(self._file.read(FIRST_READ_BYTES))
        if (opened.size, digest) != (source.size, source.digest):
            self.close()
            raise ShardError(FILE_CHANGED_MESSAGE)

    def get_group_stop(self, row: int) -> int:
        return self._source.batch_stops[bisect_right(self._source.batch_stops, row)]

    def read_batch(self, rows: Sequence[int]) -> RowBatch:
        source = self._source
        if (index := bisect_right(source.batch_stops, rows[0])) != self._batch_index:
            batch_range, dictionary_count = source.batches[index]
            self._batch_index, self._batch = -1, None  # frees the previous batch first
            ranges = [*source.dictionary_ranges[:dictionary_count], batch_range]
            stream = _read_ranges(self._file, ranges, source.serialized_schema)
            batch = next(pa.ipc.open_stream(stream))
            names = {get_stored_fields(batch.schema, name)[0] for name in self._column_names}
            batch = batch.select([name for name in batch.column_names if name in names])
            # Unlike Parquet's, this decoder trusts offsets. Invalid UTF-8 is a caption's defect.
            batch.validate()
            self._batch_index, self._batch = index, batch
        rows = rows[: self._max_batch_size]
        first_row = source.batch_stops[index - 1] if index else 0
        return RowBatch(rows, select_rows(self._batch, first_row, rows))


class _FlatTable:
    """The FlatBuffers table to which the offset at `position` points."""

    def __init__(self, buffer: bytes, position: int) -> None:
        self._buffer = buffer
        self._start = position + self._unpack("<I", position)
        self._vtable = self._start - self._unpack("<i", self._start)

    def get_child(self, index: int) -> "_FlatTable":
        return _FlatTable(self._buffer, self._find_field(index))

    def read_scalar(self, index: int, struct_format: str) -> int:
        position = self._find_field(index)
        return position and self._unpack(struct_format, position)

    def read_structs(self, index: int, width: int) -> np.ndarray:
        """Return a vector of structs, as rows of `width` 64-bit integers."""
        if not (position := self._find_field(index)):
            return np.empty((0, width), int)
        position += self._unpack("<I", position)
        count = width * self._unpack("<I", position)
        return np.frombuffer(self._buffer, "<i8", count, position + 4).reshape(-1, width)

    def _find_field(self, index: int) -> int:
        """Return the position of a field, or 0 if it has its default value."""
        entry = 4 + 2 * index
        has_entry = entry < self._unpack("<H", self._vtable)
        offset = self._unpack("<H", self._vtable + entry) if has_entry else 0
        return offset and self._start + offset

    def _unpack(self, struct_format: str, position: int) -> int:
        return int(struct.unpack_from(struct_format, self._buffer, position)[0])


def _list_stream_messages(file: IO[bytes]) -> list[tuple[ByteRange, _FlatTable]]:
    messages, offset = [], 0
    while message := _read_message(file, offset):
        messages.append(message)
        (_, offset), _ = message
    return messages


def _list_file_messages(file: IO[bytes], size: int) -> list[tuple[ByteRange, _FlatTable]]:
    """A file is a stream with a footer, but Polars writes one whose stream is invalid."""
    footer_stop = size - 4 - len(FOOTER_MAGIC)
    if not (tail := _read_ranges(file, [(max(footer_stop, 0), size)])).endswith(FOOTER_MAGIC):
        raise ShardError(TRUNCATED_MESSAGE)
    footer_start = footer_stop - int.from_bytes(tail[:4], "little")
    footer = _FlatTable(_read_ranges(file, [(footer_start, footer_stop)]), 0)
    offsets = (row[0] for field in BLOCK_FIELDS for row in footer.read_structs(field, 3).tolist())
    return [*filter(None, (_read_message(file, offset) for offset in offsets))]


def _read_message(file: IO[bytes], offset: int) -> tuple[ByteRange, _FlatTable] | None:
    """Return the range and the header of the message at `offset`, or None for the end marker."""
    file.seek(offset)
    data = file.read(FIRST_READ_BYTES)
    if len(data) >= 8 and not data.startswith(CONTINUATION_MARKER):
        raise ShardError(f"the Arrow file is corrupt at byte {offset:,}")
    header_size = 8 + int.from_bytes(data[4:8], "little")
    if len(data := data + file.read(max(header_size - len(data), 0))) < header_size:
        raise ShardError(TRUNCATED_MESSAGE)
    if header_size == 8:
        return None
    header = _FlatTable(data[8:header_size], 0)
    return (offset, offset + header_size + header.read_scalar(BODY_LENGTH_FIELD, "<Q")), header


def _read_ranges(file: IO[bytes], ranges: Iterable[ByteRange], prefix: bytes = b"") -> bytes:
    chunks = [prefix]
    for start, stop in ranges:
        file.seek(start)
        chunks.append(file.read(stop - start))
    return b"".join(chunks)


def _list_node_names(fields: Iterable[pa.Field]) -> Iterator[str]:
    """Yield a column name for each field node of a record batch, in depth-first order."""

    def list_names(name: str, data_type: pa.DataType) -> Iterator[str]:
        yield name
        data_type = getattr(data_type, "storage_type", data_type)
        for child in map(data_type.field, range(data_type.num_fields)):
            suffix = ONLY_ITEM if is_list_type(data_type) else f".{child.name}"
            yield from list_names(name + suffix, child.type)

    for field in fields:
        yield from list_names(field.name, field.type)
