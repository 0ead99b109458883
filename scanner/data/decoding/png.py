"""Rewrites a PNG as its first frame, so that Pillow rejects it exactly when pixels are missing."""

import struct
import zlib
from collections.abc import Iterator

from scanner.data.decoding.pixel_limit import validate_declared_sizes

SIGNATURE = b"\x89PNG\r\n\x1a\n"
RETAINED_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"eXIf")
TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0")
INFLATE_BLOCK_BYTES = 1 << 14  # inflates to at most 17 MB


def extract_first_frame(data: bytes) -> bytes:
    """Return a still PNG with only the chunks that affect the first frame's appearance.

    Raises:
        EOFError: The file is truncated.
        ValueError: The signature or a checksum is wrong.
        Image.DecompressionBombError: The image exceeds MAX_PIXELS.
    """
    if not SIGNATURE.startswith(data[:8]):
        raise ValueError("the PNG signature's line endings were converted")
    validate_declared_sizes(data[:24])
    chunks: list[tuple[bytes, bytes]] = []
    stream_parts: list[bytes] = []
    size_field, pixel_chunk_type = b"", b"IDAT"
    is_16_bit_rgb = declares_animation = has_frame_control = is_truncated = has_bad_crc = False
    for chunk_type, body, crc_matches in _iter_chunks(data):
        if chunk_type in (b"IHDR", b"PLTE") and crc_matches is False:
            raise _build_checksum_error(data)
        if chunk_type == b"IHDR":
            size_field, is_16_bit_rgb = body[:8], body[8:10] == b"\x10\2"
        if chunk_type == b"tRNS" and is_16_bit_rgb:
            # Pillow keeps the pixels' high bytes, but compares them with the key's low bytes.
            body = b"".join(high_byte.to_bytes(2) for high_byte in body[::2])
        if chunk_type == pixel_chunk_type:
            stream_parts.append(body if chunk_type == b"IDAT" else body[4:])
            is_truncated, has_bad_crc = crc_matches is None, has_bad_crc or crc_matches is False
        elif chunk_type == b"fcTL" and crc_matches is not None:
            if stream_parts and not has_frame_control and body[4:12] == size_field:
                # The data so far is the fallback image for viewers that do not support APNG.
                stream_parts, pixel_chunk_type, has_bad_crc = [], b"fdAT", False
            elif stream_parts:
                pixel_chunk_type = b""
            has_frame_control = True
        elif chunk_type in RETAINED_CHUNK_TYPES or (
            chunk_type in TEXT_CHUNK_TYPES and crc_matches and body.startswith(ORIENTATION_KEYWORDS)
        ):
            chunks.append((chunk_type, body))
        elif chunk_type == b"acTL":
            declares_animation = True
    stream = b"".join(stream_parts)
    if not stream or (declares_animation and not has_frame_control and b"IEND" not in data[-8:]):
        raise EOFError
    if has_bad_crc and not _is_valid_zlib_stream(stream):
        raise _build_checksum_error(data)
    # Pillow leaves rows black if the stream ends early. Without the last byte of its checksum the
    # stream never ends, and Pillow reports the missing rows.
    chunks += [(b"IDAT", stream if is_truncated else stream[:-1]), (b"IEND", b"")]
    return b"".join([SIGNATURE, *(_encode_chunk(*chunk) for chunk in chunks)])


def _iter_chunks(data: bytes) -> Iterator[tuple[bytes, bytes, bool | None]]:
    """Yield each chunk's type and body, and whether its CRC matches (None if it is truncated)."""
    offset = len(SIGNATURE)
    while (chunk_type := data[offset + 4 : offset + 8]).isalpha() and chunk_type != b"IEND":
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        body, crc = data[offset + 8 : end], data[end : end + 4]
        yield chunk_type, body, crc == _compute_crc(chunk_type, body) if len(crc) == 4 else None
        offset = end + 4


def _compute_crc(chunk_type: bytes, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(chunk_type)).to_bytes(4)


def _encode_chunk(chunk_type: bytes, body: bytes) -> bytes:
    header = struct.pack(">I4s", len(body), chunk_type)
    return b"".join([header, body, _compute_crc(chunk_type, body)])


def _is_valid_zlib_stream(stream: bytes) -> bool:
    """Return whether `stream` is complete and matches zlib's own checksum."""
    decompressor = zlib.decompressobj()
    try:
        for offset in range(0, len(stream), INFLATE_BLOCK_BYTES):
            decompressor.decompress(stream[offset : offset + INFLATE_BLOCK_BYTES])
    except zlib.error:
        return False
    return decompressor.eof


def _build_checksum_error(data: bytes) -> Exception:
    """Zeros in place of the IEND chunk indicate an interrupted download, not corruption."""
    return EOFError() if data.endswith(bytes(12)) else ValueError("PNG checksum mismatch")
