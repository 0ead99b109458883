"""Streaming decoders for the encodings in a Parquet page: Thrift, RLE and Snappy."""

import io
from collections.abc import Iterator
from itertools import count, repeat
from typing import IO, Any

import pyarrow as pa

from scanner.data.errors import ShardError

SNAPPY_BLOCK_BYTES = 64 << 10  # the compressor's back-references never cross a block boundary
TRUE, FALSE, I16, I32, I64, BINARY, STRUCT = 1, 2, 4, 5, 6, 8, 12  # Thrift compact protocol types


def read_varint(stream: IO[bytes]) -> int:
    """Read an unsigned LEB128 integer from `stream`."""
    value = 0
    for shift in count(0, 7):
        (byte,) = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def read_thrift_struct(stream: IO[bytes]) -> dict[int, Any]:
    """Read a struct in the Thrift compact protocol.

    Args:
        stream: Positioned at the start of the struct, and left at its end.

    Returns:
        The Boolean, integer and struct fields by field ID. Binary fields are skipped.

    Raises:
        ShardError: A field has a type that Parquet page headers do not use.
    """
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := ord(stream.read(1)):
        id_delta, field_type = field_header >> 4, field_header & 15
        field_id = field_id + id_delta if id_delta else _read_zigzag_varint(stream)
        if field_type in (TRUE, FALSE):
            fields[field_id] = field_type == TRUE
        elif field_type in (I16, I32, I64):
            fields[field_id] = _read_zigzag_varint(stream)
        elif field_type == BINARY:
            stream.seek(read_varint(stream), io.SEEK_CUR)
        elif field_type == STRUCT:
            fields[field_id] = read_thrift_struct(stream)
        else:
            raise ShardError(f"a page header is corrupt: unexpected Thrift type {field_type}")
    return fields


def decode_rle_hybrid(data: bytes, bit_width: int) -> Iterator[int]:
    """Yield the `bit_width`-bit integers in Parquet's RLE/bit-packing hybrid encoding."""
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        run_length, is_bit_packed = divmod(read_varint(stream), 2)
        if is_bit_packed:
            for _ in range(run_length):  # counts groups of eight values
                group = int.from_bytes(stream.read(bit_width), "little")
                yield from ((group >> bit_width * index) % (1 << bit_width) for index in range(8))
        else:
            value = int.from_bytes(stream.read((bit_width + 7) // 8), "little")
            yield from repeat(value, run_length)


def decompress_snappy_blocks(stream: IO[bytes], uncompressed_size: int) -> Iterator[bytes]:
    """Decompress raw Snappy data incrementally.

    Tags are parsed only to find the block boundaries. pyarrow decompresses each block.

    Args:
        stream: Positioned at the first tag, after the length preamble.
        uncompressed_size: The value of that preamble, in bytes.

    Yields:
        Decompressed blocks of `SNAPPY_BLOCK_BYTES`. The last may be shorter.
    """
    remaining_size = uncompressed_size
    while remaining_size > 0:
        elements, block_size = [], 0
        while block_size < min(SNAPPY_BLOCK_BYTES, remaining_size):
            (tag,) = tag_byte = stream.read(1)
            length_bits, tag_type = tag >> 2, tag & 3
            if tag_type:  # a copy, followed by its offset
                elements += [tag_byte, stream.read(1 << tag_type - 1)]
                block_size += (length_bits & 7) + 4 if tag_type == 1 else length_bits + 1
                continue
            length_bytes = stream.read(max(length_bits - 59, 0))  # only a long literal has these
            length = (int.from_bytes(length_bytes, "little") if length_bytes else length_bits) + 1
            elements += [tag_byte, length_bytes, stream.read(length)]
            block_size += length
        preamble = bytes(
            (block_size >> shift) % 128 + 128 * (shift < 28) for shift in range(0, 29, 7)
        )
        yield pa.decompress(b"".join([preamble, *elements]), block_size, "snappy", asbytes=True)
        remaining_size -= block_size


def _read_zigzag_varint(stream: IO[bytes]) -> int:
    encoded = read_varint(stream)
    return (encoded >> 1) ^ -(encoded & 1)
