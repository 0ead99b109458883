"""A reader for binary columns whose Parquet pages are too large to hold in memory.

By default pyarrow writes 1,024 values per page regardless of their size, and every Parquet library
reads a page at once, using up to five times its size. This reader decompresses each page to a
temporary file instead.
"""

import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, repeat
from typing import IO, Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.data.errors import ShardError
from scanner.data.formats.parquet_encodings import (
    decode_rle_hybrid,
    decompress_snappy_blocks,
    read_thrift_struct,
    read_varint,
)
from scanner.storage.filesystem import RangeFile

LARGE_PAGE_BYTES = 96 << 20
DEFAULT_VALUES_PER_PAGE = 1024
COPY_BUFFER_BYTES = 4 << 20
HEADER_BUFFER_BYTES = 64 << 10
# Snappy tags are parsed in Python, which is fast only if the data is mostly long literals.
MIN_SNAPPY_SIZE_RATIO = 0.8
SUPPORTED_CODECS = {"UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI"}
SUPPORTED_ENCODINGS = {"PLAIN", "RLE", "RLE_DICTIONARY", "PLAIN_DICTIONARY"}

# Field IDs from parquet.thrift: of PageHeader, then of DataPageHeader and DataPageHeaderV2.
UNCOMPRESSED_SIZE_FIELD, COMPRESSED_SIZE_FIELD, CHECKSUM_FIELD = 2, 3, 4
DATA_V1_FIELD, DICTIONARY_FIELD, DATA_V2_FIELD = 5, 7, 8
VALUE_COUNT_FIELD, V1_ENCODING_FIELD = 1, 2
V2_ENCODING_FIELD, V2_LEVELS_SIZE_FIELD, V2_IS_COMPRESSED_FIELD = 4, 5, 7
PLAIN_ENCODING = 0


class _Page(NamedTuple):
    header: dict[int, Any]
    body_offset: int


class _ValueSpan(NamedTuple):
    file: IO[bytes]
    offset: int
    size: int


class LargePageReader(ExitStack):
    """Reads one binary column chunk sequentially. Closing it deletes its temporary files."""

    def __init__(self, file: IO[bytes], chunk: pq.ColumnChunkMetaData, max_level: int) -> None:
        super().__init__()
        self._file = file
        self._codec = chunk.compression
        self._max_definition_level = max_level
        self._next_page_offset = chunk.dictionary_page_offset or chunk.data_page_offset
        self._dictionary_page: _Page | None = None
        self._dictionary: list[_ValueSpan] = []
        self._page_resources = self.enter_context(ExitStack())
        self._page_values: list[_ValueSpan | None] = []
        self._page_start_row = self._page_stop_row = 0

    @classmethod
    def open_if_needed(
        cls, file: IO[bytes], chunk: pq.ColumnChunkMetaData, leaf: pq.ColumnSchema
    ) -> Self | None:
        """Create a reader if the first page of `chunk` exceeds `LARGE_PAGE_BYTES`.

        Args:
            file: The open Parquet file, which the caller closes.
            chunk: One column of one row group.
            leaf: The schema of that column.

        Returns:
            None if pyarrow should read the column: its pages are small, or its type, codec or
            encoding is not supported here.
        """
        size = chunk.total_uncompressed_size
        estimated_page_size = size * min(DEFAULT_VALUES_PER_PAGE / max(chunk.num_values, 1), 1)
        is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if estimated_page_size <= LARGE_PAGE_BYTES or not is_binary or leaf.max_repetition_level:
            return None
        codec = chunk.compression
        if codec not in SUPPORTED_CODECS or not SUPPORTED_ENCODINGS.issuperset(chunk.encodings):
            return None
        if codec == "SNAPPY" and chunk.total_compressed_size < MIN_SNAPPY_SIZE_RATIO * size:
            return None
        reader = cls(file, chunk, leaf.max_definition_level)
        first_page_size = reader._peek_page().header[UNCOMPRESSED_SIZE_FIELD]
        return reader if first_page_size > LARGE_PAGE_BYTES else None

    def read_value(self, row: int) -> bytes | None:
        """Read one value.

        Args:
            row: The index in the row group. It must not decrease between calls.

        Returns:
            The value, or None if it is null.

        Raises:
            ShardError: A page is corrupt.
        """
        while row >= self._page_stop_row:
            page = self._peek_page()
            self._next_page_offset = page.body_offset + page.header[COMPRESSED_SIZE_FIELD]
            if DICTIONARY_FIELD in page.header:
                self._dictionary_page = page
            elif data_header := page.header.get(DATA_V1_FIELD) or page.header.get(DATA_V2_FIELD):
                self._page_start_row = self._page_stop_row
                self._page_stop_row += data_header[VALUE_COUNT_FIELD]
                if row < self._page_stop_row:
                    self._page_resources.close()
                    self._page_values = self._read_data_page(page)
        if (span := self._page_values[row - self._page_start_row]) is None:
            return None
        span.file.seek(span.offset)
        return span.file.read(span.size)

    def _peek_page(self) -> _Page:
        # Statistics make a header as large as two values. Parsing it seeks past them.
        size = self._file.seek(0, io.SEEK_END)
        stream = io.BufferedReader(RangeFile(size, self._read_range), HEADER_BUFFER_BYTES)
        stream.seek(self._next_page_offset)
        header = read_thrift_struct(stream)
        if min(header[UNCOMPRESSED_SIZE_FIELD], header[COMPRESSED_SIZE_FIELD]) < 0:
            raise ShardError("a page header is corrupt: its size is negative")
        return _Page(header, stream.tell())

    def _read_range(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def _read_data_page(self, page: _Page) -> list[_ValueSpan | None]:
        v2_header = page.header.get(DATA_V2_FIELD)
        data_header = v2_header or page.header[DATA_V1_FIELD]
        body = self._decompress_page(page, self._page_resources)
        max_level = self._max_definition_level
        levels: Iterator[int] = repeat(0)
        if max_level:
            if v2_header:
                levels_size = v2_header[V2_LEVELS_SIZE_FIELD]
            else:
                levels_size = int.from_bytes(body.read(4), "little")
            levels = decode_rle_hybrid(body.read(levels_size), max_level.bit_length())
        if data_header[V2_ENCODING_FIELD if v2_header else V1_ENCODING_FIELD] == PLAIN_ENCODING:
            spans = _locate_plain_values(body, page.header[UNCOMPRESSED_SIZE_FIELD])
        else:
            encoded = body.read()
            indices = decode_rle_hybrid(encoded[1:], bit_width=sum(encoded[:1]))
            spans = (self._get_dictionary_value(index) for index in indices)
        levels = islice(levels, data_header[VALUE_COUNT_FIELD])
        return [next(spans) if level == max_level else None for level in levels]

    def _get_dictionary_value(self, index: int) -> _ValueSpan:
        if not self._dictionary and (page := self._dictionary_page):
            body = self._decompress_page(page, self)
            self._dictionary = [*_locate_plain_values(body, page.header[UNCOMPRESSED_SIZE_FIELD])]
        return self._dictionary[index]

    def _decompress_page(self, page: _Page, resources: ExitStack) -> IO[bytes]:
        """Return the page body in a temporary file, which is closed with `resources`."""
        body = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        raw = _ChecksumRangeReader(self._file, page.body_offset, page.header[COMPRESSED_SIZE_FIELD])
        compressed = io.BufferedReader(raw, COPY_BUFFER_BYTES)
        v2_header = page.header.get(DATA_V2_FIELD, {})
        # The levels of a version 2 page are never compressed.
        body.write(compressed.read(v2_header.get(V2_LEVELS_SIZE_FIELD, 0)))
        if self._codec == "UNCOMPRESSED" or not v2_header.get(V2_IS_COMPRESSED_FIELD, True):
            body.writelines(iter(lambda: compressed.read(COPY_BUFFER_BYTES), b""))
        elif self._codec == "SNAPPY":
            body.writelines(decompress_snappy_blocks(compressed, read_varint(compressed)))
        else:
            stream = pa.CompressedInputStream(pa.PythonFile(compressed, "r"), self._codec.lower())
            body.writelines(iter(lambda: stream.read(COPY_BUFFER_BYTES), b""))
        expected_checksum = page.header.get(CHECKSUM_FIELD, raw.checksum) % 2**32
        if (body.tell(), raw.checksum) != (page.header[UNCOMPRESSED_SIZE_FIELD], expected_checksum):
            raise ShardError("a page is corrupt: its size or checksum does not match its header")
        body.seek(0)
        return body


class _ChecksumRangeReader(io.RawIOBase):
    """Reads a byte range of a file, and computes the CRC-32 of the bytes read."""

    def __init__(self, file: IO[bytes], offset: int, size: int) -> None:
        self._file = file
        self._remaining_size = size
        self.checksum = 0
        file.seek(offset)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._remaining_size))
        buffer[: len(data)] = data
        self._remaining_size -= len(data)
        self.checksum = zlib.crc32(data, self.checksum)
        return len(data)


def _locate_plain_values(body: IO[bytes], end_offset: int) -> Iterator[_ValueSpan]:
    """Yield the span of each length-prefixed value from the current position of `body`."""
    offset = body.tell()
    while offset < end_offset:
        body.seek(offset)
        size = int.from_bytes(body.read(4), "little")
        if (offset := offset + 4 + size) > end_offset:
            raise ShardError("a page is corrupt: a value extends past its end")
        yield _ValueSpan(body, offset - size, size)
