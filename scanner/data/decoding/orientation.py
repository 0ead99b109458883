"""Reads an image's orientation without parsing the rest of its metadata, which may be corrupt."""

import contextlib
import re
import struct
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image

from scanner.data.decoding import tiff

TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
XMP_ORIENTATION_PATTERN = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")


def get_orientation_transpose(
    image_format: str | None, info: Mapping[Any, Any]
) -> Image.Transpose | None:
    """Return the transposition that makes an image upright. EXIF takes precedence over XMP.

    Args:
        image_format: Pillow's name for the file format.
        info: The image's `info` dictionary, after it has been loaded.

    Returns:
        The transposition, or None if none is needed. FLIP_LEFT_RIGHT has the value 0.
    """
    if image_format in ("TIFF", "HEIF"):  # their decoders have applied the orientation
        return None
    orientation = _parse_exif_orientation(_get_exif_block(info))
    if orientation is None and image_format != "AVIF":  # in AVIF, only the container counts
        match = XMP_ORIENTATION_PATTERN.search(info.get("xmp") or b"")
        orientation = match and int(match[1])
    return TRANSPOSE_BY_ORIENTATION.get(orientation or 1)


def _get_exif_block(info: Mapping[Any, Any]) -> bytes:
    if text := info.get("Raw profile type exif"):  # how ImageMagick stores EXIF in a PNG
        with contextlib.suppress(ValueError, IndexError):
            return bytes.fromhex(text.split(maxsplit=2)[2])
    return bytes(info.get("exif") or b"")


def _parse_exif_orientation(block: bytes) -> int | None:
    block = re.sub(rb"\A(Exif\0.)+", b"", block)
    with contextlib.suppress(struct.error, OverflowError):
        for field in tiff.iter_fields(block):
            if field.tag == ExifTags.Base.Orientation:
                value, *denominator = struct.unpack_from(field.struct_format, block, field.start)
                value /= max([1, *denominator])
                value -= ord("0") if value > ord("0") else 0  # stored as an ASCII digit
                return int(value) if value in range(1, 9) else None
    return None
