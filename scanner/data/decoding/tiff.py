"""Parses the first directory of a TIFF file or EXIF block. Pillow stops at a malformed field."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

# The `struct` format of one value, by TIFF field type. A rational is two numbers.
STRUCT_FORMATS = dict(enumerate("BBHI-bBhi-fdI", 1)) | {5: "II", 10: "ii", 16: "Q"}


class TiffField(NamedTuple):
    """A directory entry: its tag, the format of one value, and the byte range of its values."""

    tag: int
    struct_format: str
    start: int
    end: int


def iter_fields(block: bytes) -> Iterator[TiffField]:
    """Yield the fields of known type in the first directory of `block`.

    Raises:
        struct.error: The directory is truncated.
    """
    byte_order = "<" if block.startswith(b"II") else ">"
    is_bigtiff = b"+" in block[2:4]
    count_format, offset_format, offset_size = ("Q", "Q", 8) if is_bigtiff else ("H", "I", 4)
    (offset,) = struct.unpack_from(byte_order + offset_format, block, offset_size)
    (field_count,) = struct.unpack_from(byte_order + count_format, block, offset)
    offset += struct.calcsize(count_format)
    entry = struct.Struct(f"{byte_order}HH2{offset_format}")
    for _ in range(field_count):
        tag, field_type, value_count, value_offset = entry.unpack_from(block, offset)
        offset += entry.size
        if field_type in STRUCT_FORMATS:
            struct_format = byte_order + STRUCT_FORMATS[field_type]
            size = value_count * struct.calcsize(struct_format)
            start = value_offset if size > offset_size else offset - offset_size
            yield TiffField(tag, struct_format, start, start + size)


def is_truncated(data: bytes) -> bool:
    """Return whether the directory, or a value that it points to, extends past the end."""
    try:
        return any(field.end > len(data) for field in iter_fields(data))
    except struct.error:
        return True
