"""Decodes a JPEG only if the data of all its pixels is present.

Where data is missing, libjpeg fills in gray and emits a warning. Pillow suppresses the warning.
simplejpeg, which produces the same pixels, raises it. It stops at the first warning, so the
causes of benign warnings are removed from the file first.
"""

import io
import re
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa
import simplejpeg
from PIL import Image, JpegImagePlugin

from scanner.data.decoding.orientation import get_orientation_transpose
from scanner.data.decoding.pixel_limit import validate_size

# The marker codes of ITU-T T.81. APP0 holds JFIF, APP1 holds EXIF or XMP, and APP14 is Adobe's.
SOF0, DHT, EOI, SOS, APP0, APP1, APP14 = 0xC0, 0xC4, 0xD9, 0xDA, 0xE0, 0xE1, 0xEE
FRAME_CODES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL_CODES = {0xC0, 0xC1, 0xC9}
PROGRESSIVE_CODES = {0xC2, 0xCA}
ARITHMETIC_CODES = {0xC9, 0xCA}
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # the markers that end a scan
RESTART_MARKER_PATTERN = re.compile(rb"\xff([\xd0-\xd7])")
# 8 bits, the height, the width, and then grayscale or color in 4:4:4, 4:2:2 or 4:2:0.
COMMON_FRAME_PATTERN = re.compile(
    rb"\x08(..)(..)(\x01\x01\x11.|\x03\x01[\x11\x21\x22].\x02\x11.\x03\x11.)", re.DOTALL
)

LUMA_AC_TABLE_ID = 0x10
ADOBE_TRANSFORM_YCBCR = 1
METADATA_KEYS = {b"Exif\0": "exif", b"http:": "xmp"}  # by the prefix of an APP1 segment
COLOR_SPACES = {"L": "GRAY", "RGB": "RGBX"}  # simplejpeg's name for a Pillow mode
LOOKAHEAD_PADDING = b"\xff\0" * 16  # libjpeg reads a few bytes past the last pixel
ZERO_RUN = bytes(256)
MAX_EXTRANEOUS_BYTES = 4  # between scans or restart intervals


def load_jpeg(data: bytes) -> Image.Image:
    """Decode a JPEG in its stored mode and orientation.

    Raises:
        EOFError: The file is truncated.
        ValueError: The file is corrupt. Pillow may also raise other types.
        Image.DecompressionBombError: The image exceeds MAX_PIXELS.
    """
    stream = _JpegStream(data)
    try:
        header = Image.open(io.BytesIO(data), formats=["JPEG"])
    except (OSError, ValueError):  # Pillow fails on some malformed metadata
        header = Image.open(io.BytesIO(stream.build_sanitized_jpeg()), formats=["JPEG"])
    validate_size(*header.size)
    image = stream.decode_pixels(header.mode)
    image.info = header.info | stream.metadata
    return image


def get_baseline_size(
    data: bytes, accepts_size: Callable[[int, int], bool]
) -> tuple[int, int] | None:
    """Check whether `data` is an intact, upright baseline JPEG that all decoders read alike.

    Like `load_jpeg`, it entropy-decodes the whole file, but only to grayscale at 1/8 scale.

    Args:
        data: The file's bytes, in any format.
        accepts_size: Given the width and height, says whether to continue with the check.

    Returns:
        The width and height, or None if the file fails the check or `accepts_size`.
    """
    if not data.startswith(START_OF_IMAGE):
        return None
    with suppress(EOFError, ValueError):
        if (size := _JpegStream(data).get_baseline_size()) and accepts_size(*size):
            simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
            return size
    return None


class _JpegStream:
    """The segments of a file's first image. Raises EOFError if an entire scan is missing."""

    def __init__(self, data: bytes) -> None:
        self.metadata: dict[str | tuple[int, int], bytes] = {}
        self._segments = [START_OF_IMAGE]
        self._has_end_marker = False
        self._frame_code = self._scan_count = 0
        self._zeros_decode_to_noise = self._has_unusual_transform = False
        self._common_frame: re.Match[bytes] | None = None
        self._pending_coefficients: dict[int, set[int]] = {}  # by component id
        marker = MARKER_PATTERN.search(data)
        while marker and not self._has_end_marker:
            code, start = marker[0][1], marker.end()
            self._has_end_marker = code == EOI
            end = start + int.from_bytes(data[start : start + 2])
            if self._has_end_marker or end > len(data):
                break
            self._add_segment(code, data[start + 2 : end])
            marker = MARKER_PATTERN.search(data, end)
            if code == SOS:
                self._segments.append(data[end : marker.start() if marker else None])
                self._last_scan_index = len(self._segments) - 1
        if not self._pending_coefficients or any(self._pending_coefficients.values()):
            raise EOFError
        if not self._has_end_marker:
            self._drop_zero_padding()
        scan = self._segments[self._last_scan_index].rstrip(b"\0")
        is_sequential = self._frame_code in SEQUENTIAL_CODES
        if is_sequential and self._zeros_decode_to_noise and ZERO_RUN in scan:
            raise ValueError("a range of the scan data is zeroed")

    def get_baseline_size(self) -> tuple[int, int] | None:
        is_baseline = self._has_end_marker and self._frame_code == SOF0 and self._scan_count == 1
        has_tables = any(segment.startswith(bytes([0xFF, DHT])) for segment in self._segments)
        frame = self._common_frame
        if not (is_baseline and has_tables and frame) or self._has_unusual_transform:
            return None
        size = int.from_bytes(frame[2]), int.from_bytes(frame[1])
        return None if get_orientation_transpose("JPEG", self.metadata) else size

    def build_sanitized_jpeg(self) -> bytes:
        """Return the file with an end marker, and without extraneous bytes or metadata."""
        return b"".join([*self._segments, END_OF_IMAGE])

    def decode_pixels(self, mode: str) -> Image.Image:
        """Decode with simplejpeg, or with Pillow if simplejpeg's error is benign."""
        try:
            return self._decode_strictly(mode)
        except ValueError as error:
            self._raise_if_corrupt(str(error), mode)
        data = self.build_sanitized_jpeg()
        if self._frame_code in SEQUENTIAL_CODES - ARITHMETIC_CODES and self._scan_count == 1:
            data = data[:-2] + LOOKAHEAD_PADDING  # with no end marker, Pillow reports missing rows
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        image.load()
        return image

    def _add_segment(self, code: int, body: bytes) -> None:
        if code == APP14 and body[11:12] != bytes([ADOBE_TRANSFORM_YCBCR]):
            self._has_unusual_transform = True
        if code in FRAME_CODES:
            self._frame_code, self._common_frame = code, COMMON_FRAME_PATTERN.fullmatch(body)
            self._pending_coefficients = {component: set(range(64)) for component in body[6::3]}
        elif code == SOS:
            self._scan_count += 1
            is_progressive = self._frame_code in PROGRESSIVE_CODES
            first, last, approximation_bits = body[-3:] if is_progressive else (0, 63, 0)
            if approximation_bits & 15 == 0:  # no low bits are left for a later scan
                for component in body[1:-3:2]:
                    pending = self._pending_coefficients.get(component, set())
                    pending.difference_update(range(first, last + 1))
            if self._frame_code in SEQUENTIAL_CODES:
                body = body[:-3] + b"\0\x3f\0"  # unused fields, which some cameras set to zero
        elif code == DHT:
            offset = 0
            # A table has an id, 16 code counts, and then its symbols, the most frequent first.
            while table := body[offset : offset + 18]:
                if table[0] == LUMA_AC_TABLE_ID:
                    # Zeros decode to a flat area only if that symbol is end-of-block.
                    self._zeros_decode_to_noise = table[-1] != 0
                offset += 17 + sum(table[1:17])
        elif code == APP0 and body.startswith(b"JFIF\0"):
            body = b"JFIF\0\1\1\0\0\1\0\1\0\0"  # only the segment's presence affects the colors
        elif code >= APP0 and not (code == APP14 and len(body) >= 12):
            if code == APP1 and (key := METADATA_KEYS.get(body[:5])):
                self.metadata.setdefault(key, body)
            return
        self._segments.append(bytes([0xFF, code]) + (len(body) + 2).to_bytes(2) + body)

    def _drop_zero_padding(self) -> None:
        """Drop the zeros after the last scan, which libjpeg would decode as pixel data."""
        scan = self._segments[self._last_scan_index]
        length = len(scan.rstrip(b"\0")) + 2  # up to two of the zeros may be real data
        self._segments[self._last_scan_index] = scan[:length]

    def _decode_strictly(self, mode: str) -> Image.Image:
        if self._frame_code in ARITHMETIC_CODES and not self._has_end_marker:
            raise EOFError  # arithmetic-coded data may end early, so libjpeg never warns
        pixels = simplejpeg.decode_jpeg(self.build_sanitized_jpeg(), COLOR_SPACES.get(mode, mode))
        height, width, _ = pixels.shape
        if mode == "RGB":  # RGBX is Pillow's internal layout, so this needs no copy
            return Image.fromarrow(pa.array(pixels.view("u4").ravel()), mode, (width, height))
        raw_mode = "CMYK;I" if mode == "CMYK" else mode  # inverted, as Adobe writes it
        return Image.frombytes(mode, (width, height), pixels.data, "raw", raw_mode)

    def _raise_if_corrupt(self, message: str, mode: str) -> None:
        """Raise EOFError or ValueError, unless libjpeg's `message` is a benign warning."""
        if "premature end" in message.lower() or "0xd9 instead of RST" in message:
            raise EOFError
        if not self._has_end_marker:  # libjpeg stopped before it could verify the last pixel
            raise EOFError
        extraneous = re.search(r"(\d+) extraneous bytes before marker 0x(..)", message)
        if not extraneous:
            if message.startswith(("Corrupt", "Inconsistent")):
                raise ValueError(message)
            return
        # Cameras write extraneous bytes, but they also remain when lost data is decoded as pixels.
        scan = self._segments[self._last_scan_index]
        self._drop_zero_padding()
        if self._segments[self._last_scan_index] != scan:
            try:
                self._decode_strictly(mode)
            except ValueError as error:
                self._raise_if_corrupt(str(error), mode)
            return
        is_tolerable = int(extraneous[2], 16) == EOI or int(extraneous[1]) <= MAX_EXTRANEOUS_BYTES
        restarts_are_ordered = all(
            ord(code) % 8 == index % 8
            for index, code in enumerate(RESTART_MARKER_PATTERN.findall(scan))
        )
        if ZERO_RUN in scan or not (is_tolerable and restarts_are_ordered):
            raise ValueError(message)
