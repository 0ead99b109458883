"""Reduces a WebP file to its complete chunks, and rejects one whose first frame is incomplete."""

import contextlib
import io
from collections.abc import Iterable, Iterator

from PIL import WebPImagePlugin

from scanner.data.decoding.containers import ZERO_PADDING
from scanner.data.decoding.pixel_limit import validate_size

Chunk = tuple[bytes, bytes]  # the type and the body


def drop_incomplete_chunks(data: bytes) -> bytes:
    """Return the file without a truncated tail, which libwebp rejects even after a complete frame.

    Raises:
        EOFError: The first frame is truncated.
    """
    chunks = list(_iter_complete_chunks(data[12 : 8 + int.from_bytes(data[4:8], "little")]))
    if not (bitstream := _find_first_bitstream(chunks)):
        raise EOFError
    chunk_type, body = bitstream
    if body.endswith(ZERO_PADDING):
        validate_size(*_open_bitstream(bitstream).size)
        # A flat area also encodes to zeros, but then the decoder fails without them.
        with contextlib.suppress(OSError):
            _open_bitstream((chunk_type, body[:-32])).load()
            raise EOFError
    return _encode_webp(chunks)


def _iter_complete_chunks(data: bytes) -> Iterator[Chunk]:
    offset = 0
    while data[offset : offset + 1].isalpha():
        end = offset + 8 + int.from_bytes(data[offset + 4 : offset + 8], "little")
        if end > len(data):
            return
        yield data[offset : offset + 4], data[offset + 8 : end]
        offset = end + end % 2


def _find_first_bitstream(chunks: Iterable[Chunk]) -> Chunk | None:
    for chunk_type, body in chunks:
        if chunk_type == b"ANMF":  # a frame's position and duration, then nested chunks
            return _find_first_bitstream(_iter_complete_chunks(body[16:]))
        if chunk_type in (b"VP8 ", b"VP8L"):
            return chunk_type, body
    return None


def _open_bitstream(bitstream: Chunk) -> WebPImagePlugin.WebPImageFile:
    return WebPImagePlugin.WebPImageFile(io.BytesIO(_encode_webp([bitstream])))


def _encode_chunk(chunk_type: bytes, body: bytes) -> bytes:
    return chunk_type + len(body).to_bytes(4, "little") + body + bytes(len(body) % 2)


def _encode_webp(chunks: Iterable[Chunk]) -> bytes:
    return _encode_chunk(b"RIFF", b"WEBP" + b"".join(_encode_chunk(*chunk) for chunk in chunks))
