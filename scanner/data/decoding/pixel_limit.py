"""Rejects an image by its declared size, before a decoder allocates memory for it.

Each function raises `Image.DecompressionBombError` if a size exceeds MAX_PIXELS.
"""

import re
import struct

from PIL import Image

from scanner.schema import MAX_PIXELS

# A PNG header, alone or inside an ICO file, or the size property of an AVIF or HEIC item.
DECLARED_SIZE_PATTERN = re.compile(rb"\0\0\0(?:\x0dIHDR|\x14ispe\0{4})(.{8})", re.DOTALL)

Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # Pillow allows an AVIF frame only half of this


def validate_size(width: int, height: int) -> None:
    """Raise `Image.DecompressionBombError` if `width * height` exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def validate_declared_sizes(data: bytes) -> bytes:
    """Validate the sizes that Pillow allocates while it opens a file, and return `data`."""
    for size in DECLARED_SIZE_PATTERN.findall(data):
        validate_size(*struct.unpack(">II", size))
    return data


def validate_gif_frame_size(data: bytes) -> bytes:
    """Validate the first frame, whose background Pillow allocates on opening, and return `data`."""
    flags = int.from_bytes(data[10:11])
    offset = 13 + (6 << (flags & 7) if flags & 128 else 0)  # skip the global color table
    while data[offset : offset + 1] == b"!":  # an extension: a label, then blocks until size 0
        offset += 2
        while block_size := int.from_bytes(data[offset : offset + 1]):
            offset += 1 + block_size
        offset += 1
    if data[offset : offset + 1] == b"," and offset + 9 <= len(data):
        validate_size(*struct.unpack_from("<HH", data, offset + 5))
    return data
