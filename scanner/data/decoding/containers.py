"""Parses the containers of AVIF, HEIC, TIFF and JPEG 2000, whose decoders miss some truncations."""

import re

from PIL import ExifTags, Image, TiffImagePlugin

from scanner.data.decoding.pixel_limit import validate_declared_sizes

EXIF_ITEM_PATTERN = re.compile(rb"(infe[\2\3].{7,9})Exif", re.DOTALL)
EXIF_HEADER_PATTERN = re.compile(rb"II\*\0|MM\0\*")
ZERO_PADDING = bytes(64)  # how an interrupted download into a preallocated file ends
Tag = ExifTags.Base


def sanitize_heif(data: bytes) -> bytes:
    """Return an AVIF or HEIC file with its EXIF item disabled.

    EXIF does not determine the orientation in these formats, and a corrupt item fails the decoder.

    Raises:
        Image.DecompressionBombError: An item's declared size exceeds MAX_PIXELS.
    """
    meta_box = _find_boxes(data).get(b"meta", slice(0, 0))
    validate_declared_sizes(data[meta_box])
    header = data[: meta_box.start]
    if is_truncated_heif(data):  # an animation also stores its first frame as a still image
        header = header.replace(b"avis", b"avif")
    return header + EXIF_ITEM_PATTERN.sub(rb"\1skip", data[meta_box]) + data[meta_box.stop :]


def is_truncated_heif(data: bytes) -> bool:
    """Return whether an AVIF or HEIC file ends inside a box, or before its pixel data."""
    boxes = _find_boxes(data)
    return b"mdat" not in boxes or any(box.stop > len(data) for box in boxes.values())


def _find_boxes(data: bytes) -> dict[bytes, slice]:
    """Return the byte range of each top-level box, by its type."""
    boxes, offset = {}, 0
    while (box_type := data[offset + 4 : offset + 8]).isalnum():
        size = int.from_bytes(data[offset : offset + 4])
        if size == 1:
            size = int.from_bytes(data[offset + 8 : offset + 16])
        end = offset + size if size else len(data)
        boxes[box_type], offset = slice(offset, end), end
    return boxes


def is_pixel_data_incomplete(image: Image.Image, data: bytes) -> bool:
    """Return whether a file ends, or turns to zeros, before its last pixel.

    Args:
        image: The file, opened and not yet loaded.
        data: The file's bytes.
    """
    # Uncompressed strips are read without their byte counts, which some encoders get wrong.
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.use_load_libtiff:
        tags = image.tag_v2
        offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
        sizes = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
        return any(offset + size > len(data) for offset, size in zip(offsets, sizes, strict=False))
    if image.format == "JPEG2000":  # the end marker must follow the last start-of-tile marker
        return data.rfind(b"\xff\xd9") <= data.rfind(b"\xff\x90")
    if image.format in ("AVIF", "HEIF"):
        media = data[_find_boxes(data).get(b"mdat", slice(0))]
        # The bitstream ends in a set bit, but EXIF may come last and end in zeros of its own.
        return media.endswith(ZERO_PADDING) and not EXIF_HEADER_PATTERN.search(media[-65536:])
    return False
