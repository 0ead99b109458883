"""Converts pixels of any mode and bit depth to 8-bit RGB on a white background."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

STRIP_PIXELS = 1 << 20  # converting in horizontal strips avoids full copies of a large image
STRAIGHT_ALPHA_MODES = {"La": "LA", "RGBa": "RGBA"}  # keyed by the premultiplied mode
COMMON_WHITE_LEVELS = (1, 255, 4095, 65535, 2**24, 2**31, 2**32)
Tag = ExifTags.Base


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB, composited on white. An opaque RGB image is not copied."""
    if image.format == "BMP" and image.mode == "RGBA" and not image.getbbox():
        return image.convert("RGB")  # an alpha channel that is zero throughout is unused
    if image.mode in ("RGB", "L") and not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    convert_to_8_bit = _select_converter(image)
    background = Image.new("RGB", image.size, "white")
    for top, strip in _iter_strips(image):
        rgba = convert_to_8_bit(strip).convert("RGBA")
        background.paste(rgba, (0, top), mask=rgba)
    return background


def _iter_strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    strip_height = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, strip_height):
        yield top, image.crop((0, top, image.width, min(top + strip_height, image.height)))


def _select_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return the function that converts a strip of `image` to 8 bits with straight alpha."""
    if image.mode.startswith(("I", "F")):  # high-bit-depth gray, which Pillow would clip to white
        tags = dict(getattr(image, "tag_v2", {}))
        is_unsigned = tags.get(Tag.SampleFormat, (1,))[0] == 1 and image.mode == "I"
        read_levels = partial(_read_levels, is_unsigned=is_unsigned)
        white_level = _find_white_level(image, tags, read_levels)
        is_inverted = tags.get(Tag.PhotometricInterpretation) == 0
        return lambda strip: _quantize_levels(
            read_levels(strip), white_level, is_inverted, strip.info.get("transparency")
        )
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # fall back to the profile-free formula
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply
    if image.mode in STRAIGHT_ALPHA_MODES:
        return lambda strip: strip.convert(STRAIGHT_ALPHA_MODES[strip.mode])
    return lambda strip: strip


def _read_levels(strip: Image.Image, is_unsigned: bool) -> NDArray[np.float32]:
    samples = np.asarray(strip)
    levels = (samples.view(np.uint32) if is_unsigned else samples).astype(np.float32)
    return np.nan_to_num(levels, posinf=0, neginf=0)


def _find_white_level(
    image: Image.Image,
    tags: dict[int, tuple[int, ...]],
    read_levels: Callable[[Image.Image], NDArray[np.float32]],
) -> float:
    bit_depth = tags.get(Tag.BitsPerSample, (32 if image.mode == "F" else 16,))[0]
    max_level = max(float(read_levels(strip).max()) for _, strip in _iter_strips(image))
    if bit_depth <= 16:
        is_signed = tags.get(Tag.SampleFormat, (1,))[0] == 2
        declared_max = tags.get(Tag.MaxSampleValue, (0,))[0]
        if declared_max >= max(max_level, 1):
            return declared_max
        return (1 << (bit_depth - is_signed)) - 1
    # Floats and 32-bit integers declare no range. Use the first common one, allowing overshoot.
    return next((level for level in COMMON_WHITE_LEVELS if max_level <= 1.5 * level), max_level)


def _quantize_levels(
    levels: NDArray[np.float32],
    white_level: float,
    is_inverted: bool,
    transparent_level: int | None,
) -> Image.Image:
    scale = 256 / (white_level + white_level / 65535)  # for 16 bits, this selects the high byte
    gray = (levels.clip(0, white_level) * scale).astype(np.uint8)
    if transparent_level is not None:
        gray[levels == transparent_level] = 255
    return Image.fromarray(~gray if is_inverted else gray)
