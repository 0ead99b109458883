"""Decodes image bytes to an upright RGB image, as a viewer would display it."""

import contextlib
import ctypes
import io
import logging
import re
import warnings

import pillow_heif
from PIL import Image, PngImagePlugin, _imaging

from scanner.data.decoding import containers, jpeg, png, tiff, webp
from scanner.data.decoding.color import convert_to_rgb
from scanner.data.decoding.orientation import get_orientation_transpose
from scanner.data.decoding.pixel_limit import (
    validate_declared_sizes,
    validate_gif_frame_size,
    validate_size,
)
from scanner.schema import Status
from scanner.storage.system_errors import raise_if_system_error

# Pillow supports more formats, but some run other programs (EPS) or match almost any bytes (TGA).
# Its own signatures for BMP and PPM would also match text that starts with "BMW" or "P1".
SIGNATURES = {
    "JPEG": rb"\xff\xd8(\xff|\Z)",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM(.{12}[\x0c-\x7c]\0\0\0|(?=.*\0).{,15}\Z|.{,3}\Z)",
    "TIFF": rb"(II|MM)([*+]\0|\0[*+])",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1.{4}(.{4}){,11}avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "PPM": rb"P[1-6f]\s+(#|\d+\s+\d|[\d\s]*\Z)",
    "ICO": rb"\0\0\x01\0([^\0]\0|.?\Z)",
}
SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in SIGNATURES.items()),
    re.DOTALL,
)
# Each validates or rewrites a file's bytes before Pillow opens them.
SANITIZERS = {
    "PNG": png.extract_first_frame,
    "WEBP": webp.drop_incomplete_chunks,
    "AVIF": containers.sanitize_heif,
    "HEIF": containers.sanitize_heif,
    "GIF": validate_gif_frame_size,
    "ICO": validate_declared_sizes,
}
# These only classify a failure, since a file may be truncated after its last pixel.
TRUNCATION_TESTS = {
    "AVIF": containers.is_truncated_heif,
    "HEIF": containers.is_truncated_heif,
    "TIFF": tiff.is_truncated,
}
# Pillow has no exception type for truncation.
TRUNCATION_MESSAGE_PATTERN = re.compile("truncated|not enough", re.IGNORECASE)

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors store long edit histories
_imaging.set_use_block_allocator(1)  # a contiguous image can be exported without a copy
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# The row's status reports a failure, so the output of Pillow and libtiff is suppressed.
warnings.filterwarnings("ignore", module=r"PIL\.")
logging.getLogger("PIL").addHandler(logging.NullHandler())
with contextlib.suppress(AttributeError, OSError):  # a static build does not export the symbol
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


class _ShortReadDetector(io.BytesIO):
    """A buffer that records whether a read requested more bytes than remained."""

    had_short_read = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.had_short_read |= len(data) < (size or 0)
        return data


def has_image_signature(prefix: bytes) -> bool:
    """Return whether a file's first bytes are those of a format that `decode_image` supports."""
    return SIGNATURE_PATTERN.match(prefix) is not None


def decode_image(data: bytes | None) -> Image.Image | Status:
    """Decode the first frame of an image file.

    Args:
        data: The file's bytes, which may be corrupt, or None for a NULL cell.

    Returns:
        The image in mode RGB, with its orientation applied and any transparency composited on
        white. If it cannot be decoded in full, the status that says why.

    Raises:
        MemoryError: The machine is out of memory, which is no defect of the row.
    """
    if not data:
        return Status.MISSING if data is None else Status.EMPTY
    if not (signature := SIGNATURE_PATTERN.match(data)):
        return Status.NOT_AN_IMAGE
    try:
        image = _load_first_frame(data, str(signature.lastgroup))
        transpose = get_orientation_transpose(image.format, image.info)
        image = convert_to_rgb(image)
    except Image.DecompressionBombError:
        return Status.TOO_LARGE
    except MemoryError:
        raise
    except Exception as error:  # third-party decoders raise arbitrary types on untrusted bytes
        raise_if_system_error(error, "decode an image")  # Pillow imports its plugins lazily
        is_truncated = isinstance(error, EOFError) or TRUNCATION_MESSAGE_PATTERN.search(str(error))
        return Status.TRUNCATED if is_truncated else Status.CORRUPT
    return image if transpose is None else image.transpose(transpose)


def _load_first_frame(data: bytes, image_format: str) -> Image.Image:
    """Return the frame in its stored mode and orientation. Raise EOFError if pixels are missing."""
    if image_format == "JPEG":
        return jpeg.load_jpeg(data)
    sanitize = SANITIZERS.get(image_format)
    buffer = _ShortReadDetector(sanitize(data) if sanitize else data)
    is_truncated = image_format in TRUNCATION_TESTS and TRUNCATION_TESTS[image_format](data)
    try:
        try:
            image = Image.open(buffer, formats=[image_format])
        finally:
            is_truncated |= buffer.had_short_read  # only the header is read in exact lengths
        validate_size(*image.size)
        # Pillow substitutes a default palette for a truncated one.
        if containers.is_pixel_data_incomplete(image, data) or (is_truncated and image.mode == "P"):
            raise EOFError
        image.load()
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        if is_truncated:
            raise EOFError from error
        raise
    return image
