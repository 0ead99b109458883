"""Image decoding: the pixels that a viewer displays, or a status for an unusable file."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from scanner.data.decoding import color
from scanner.data.decoding.decoder import decode_image, has_image_signature
from scanner.schema import Status
from tests.support import encode_image, make_image

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL\..*")

IMAGE = make_image(3).resize((48, 32))
NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))
GRAY_LEVELS = np.asarray(IMAGE.convert("L"))
ROTATED_IMAGE = IMAGE.transpose(Image.Transpose.ROTATE_270)
MAIN_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]
ENCODINGS = {
    image_format: (image_format, {}) for image_format in [*MAIN_FORMATS, "JPEG2000", "PPM", "ICO"]
} | {
    "progressive": ("JPEG", {"progressive": True}),
    "restarts": ("JPEG", {"restart_marker_rows": 1}),
    "lossless": ("WEBP", {"lossless": True}),
    "lzw": ("TIFF", {"compression": "tiff_lzw"}),
    "disposed": ("GIF", {"disposal": 2}),
}
JPEG_END_MARKER = b"\xff\xd9"
OVERSIZED_DIMENSIONS = (14_200, 14_100)  # just above MAX_PIXELS


def encode_as(name, image=IMAGE):
    image_format, options = ENCODINGS[name]
    return encode_image(image, image_format, **options)


def assert_decodes_to(data, expected, tolerance=0):
    decoded = decode_image(data)
    assert not isinstance(decoded, Status), decoded
    expected = Image.fromarray(expected) if isinstance(expected, np.ndarray) else expected
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(decoded, int) - expected.convert("RGB")).mean() <= tolerance


def open_with_pillow(data):
    return Image.open(io.BytesIO(data))


def overwrite_bytes(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def build_png_chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def build_png(size, rows, bit_depth=8, color_type=0, extra=b""):
    header = build_png_chunk(b"IHDR", struct.pack(">IIBB3x", *size, bit_depth, color_type))
    pixels = build_png_chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + build_png_chunk(b"IEND", b"")


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def build_exif(*fields, tail=b""):
    entries = b"".join(struct.pack("<HHI4s", *field) for field in fields)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(fields)) + entries + bytes(4) + tail


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", ["JPEG", "progressive", "restarts", "PNG"])
def test_valid_files_match_pillow_exactly(name, mode):
    data = encode_as(name, NOISE_IMAGE.crop((0, 0, 75, 53)).convert(mode))
    assert_decodes_to(data, open_with_pillow(data))


@pytest.mark.parametrize("size", [(1, 1), (900, 1), (1, 900)])
@pytest.mark.parametrize("image_format", MAIN_FORMATS)
def test_images_one_pixel_wide_or_high_decode(image_format, size):
    image = Image.new("RGB", size, (9, 99, 199))
    assert_decodes_to(encode_image(image, image_format), image, 3)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("JPEG", {"optimize": True}),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True, "method": 0, "quality": 0}),
    ],
)
def test_flat_areas_encoded_as_zeros_are_not_reported_as_corrupt(image_format, options):
    padded_image = Image.new("RGB", (640, 480), "gray")
    padded_image.paste(IMAGE)
    data = encode_image(padded_image, image_format, **options)
    assert_decodes_to(data, open_with_pillow(data))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_applied_exactly_once(image_format, orientation):
    tagged_image = IMAGE.copy()
    tagged_image.info["exif"] = block = build_exif((274, 3, 1, bytes([orientation])))
    options = {} if image_format == "TIFF" else {"quality": 90}
    assert_decodes_to(
        encode_image(IMAGE, image_format, exif=block, **options),
        ImageOps.exif_transpose(tagged_image),
        8,
    )


@pytest.mark.parametrize(
    "metadata",
    [
        {"exif": build_exif((274, 4, 1, b"\6"))},
        {"exif": build_exif((274, 1, 1, b"\6"))},
        {"exif": build_exif((274, 2, 2, b"6"))},
        {"exif": build_exif((274, 5, 1, b"\x1a"), tail=struct.pack("<II", 12, 2))},
        {"exif": build_exif((271, 2, 99, b"\xff\xff"), (274, 3, 1, b"\6"))},
        {"exif": build_exif((274, 3, 1, b"\6"), (282, 2, 3, b"72"))[:-9]},
        {"exif": b"Exif\0\0junk", "xmp": b"<x tiff:Orientation='6'/>"},
        {"exif": build_exif((274, 3, 1, b"\6")), "xmp": b'<x tiff:Orientation="3"/>'},
    ],
)
def test_orientation_is_read_from_malformed_metadata(metadata):
    assert_decodes_to(encode_image(IMAGE, quality=95, **metadata), ROTATED_IMAGE, 6)


def test_orientation_is_read_from_png_text_and_from_avif_with_corrupt_exif():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>", zip=True)
    assert_decodes_to(encode_image(IMAGE, "PNG", pnginfo=text), ROTATED_IMAGE)
    avif = encode_image(
        IMAGE, "AVIF", quality=90, exif=build_exif((271, 2, 2, b"a"), (274, 3, 1, b"\6"))
    )
    assert b"II*\0" in avif
    assert_decodes_to(avif.replace(b"II*\0", b"junk"), ROTATED_IMAGE, 6)


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [(image_format, "RGBA") for image_format in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF")]
    + [("PNG", "LA"), ("TIFF", "PA")],
)
def test_transparency_is_composited_on_white(image_format, mode, monkeypatch):
    monkeypatch.setattr(color, "STRIP_PIXELS", 5 * IMAGE.width)
    transparent_image = (IMAGE.quantize() if mode == "PA" else IMAGE).convert(mode)
    transparent_image.putalpha(Image.linear_gradient("L").resize(IMAGE.size))
    expected = Image.alpha_composite(
        Image.new("RGBA", IMAGE.size, "white"), transparent_image.convert("RGBA")
    )
    assert_decodes_to(
        encode_image(transparent_image, image_format),
        expected,
        1 if image_format in ("PNG", "TIFF") else 6,
    )


def test_premultiplied_and_unused_alpha():
    half_transparent = np.array([[[50, 128]]], np.uint8)
    data = encode_tiff(half_transparent, photometric="minisblack", extrasamples=["assocalpha"])
    assert_decodes_to(data, Image.new("L", (1, 1), 177), 1)
    masks = (0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    header = struct.pack("<2s8xIIiiHHI20x4I52x", b"BM", 122, 108, 1, 1, 1, 32, 3, *masks)
    assert_decodes_to(header + bytes([1, 2, 3, 0]), Image.new("RGB", (1, 1), (1, 2, 3)))


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3)])
def test_transparency_key_of_16_bit_png_becomes_white(color_type, channels):
    key, other = b"\x40\x01" * channels, b"\x01\x02" * channels
    data = build_png((2, 1), b"\0" + key + other, 16, color_type, build_png_chunk(b"tRNS", key))
    assert_decodes_to(data, np.array([[255, 1]], np.uint8))


@pytest.mark.parametrize(
    ("dtype", "scale", "options"),
    [
        ("u2", 257, {}),
        ("u2", 257, {"byteorder": ">"}),
        ("u2", 16, {"extratags": [(281, "H", 1, 4095)]}),
        ("i2", 128, {}),
        ("i4", 257, {}),
        ("u4", 0x1010101, {}),
        ("f4", 1 / 255, {}),
        ("f4", 1, {}),
    ],
)
def test_high_bit_depth_grayscale_is_rescaled(dtype, scale, options):
    assert_decodes_to(encode_tiff(GRAY_LEVELS.astype(dtype) * scale, **options), GRAY_LEVELS, 1)


def test_other_bit_depths_and_color_spaces_convert_to_rgb():
    levels_16_bit = GRAY_LEVELS.astype(np.uint16) * 257
    assert_decodes_to(encode_image(Image.fromarray(levels_16_bit), "PNG"), GRAY_LEVELS)
    assert_decodes_to(encode_tiff(~levels_16_bit, photometric="miniswhite"), GRAY_LEVELS)
    assert_decodes_to(encode_image(IMAGE.convert("LAB"), "TIFF"), IMAGE, 2)
    assert_decodes_to(
        encode_image(IMAGE.convert("CMYK"), quality=95, icc_profile=b"junk"), IMAGE, 3
    )
    pillow_heif.from_bytes("I;16", IMAGE.size, levels_16_bit.tobytes()).save(
        heif_buffer := io.BytesIO()
    )
    assert_decodes_to(heif_buffer.getvalue(), GRAY_LEVELS, 4)


def test_cmyk_conversion_uses_icc_profile():
    # A printer profile that maps cyan to a neutral gray: L* 50, or 119 in sRGB.
    corners = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), icc_profile=profile)
    assert_decodes_to(data, Image.new("L", (8, 8), 119), 2)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_animation_decodes_to_first_frame_even_if_later_frames_are_truncated(image_format):
    data = encode_image(
        IMAGE, image_format, save_all=True, append_images=[NOISE_IMAGE.resize(IMAGE.size)]
    )
    assert_decodes_to(data, IMAGE, 8)
    assert_decodes_to(data[:-100], decode_image(data))


def test_apng_fallback_image_is_skipped():
    frames = {"save_all": True, "append_images": [IMAGE, ImageOps.flip(IMAGE)]}
    assert_decodes_to(
        encode_image(Image.new("RGB", IMAGE.size), "PNG", default_image=True, **frames), IMAGE
    )


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_prefix_is_truncated_or_decodes_completely(name, capfd):
    data = encode_as(name)
    expected = np.asarray(decode_image(data))
    assert expected.ndim == 3
    assert has_image_signature(data[:64])
    for length in [*range(12, 200), *range(200, len(data), 13)]:
        decoded = decode_image(data[:length])
        assert decoded is Status.TRUNCATED or np.array_equal(decoded, expected), length
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["JPEG", "progressive", "PNG", "WEBP", "lossless", "AVIF", "HEIF"])
def test_zero_padded_partial_download_is_truncated(name):
    data = encode_as(name, NOISE_IMAGE)
    assert decode_image(data[: len(data) // 2].ljust(len(data), b"\0")) is Status.TRUNCATED


@pytest.mark.parametrize("name", ["JPEG", "progressive", "restarts"])
def test_jpeg_with_missing_data_is_rejected(name):
    data = encode_as(name, NOISE_IMAGE)
    first_half = data[: len(data) // 2]
    for tail in (JPEG_END_MARKER, bytes(50_000) + JPEG_END_MARKER, b"<p>Bad gateway</p>" * 3000):
        assert decode_image(first_half + tail) is Status.TRUNCATED
    for middle in (b"", bytes(700)):
        assert decode_image(first_half + middle + data[len(first_half) + 700 :]) in (
            Status.TRUNCATED,
            Status.CORRUPT,
        )


def test_progressive_jpeg_missing_a_scan_is_truncated():
    data = encode_as("progressive")
    assert decode_image(data[: data.rindex(b"\xff\xc4")] + JPEG_END_MARKER) is Status.TRUNCATED


def test_truncation_is_detected_with_uncommon_subsampling():
    # A chroma component has the highest sampling factors: valid, but unsupported by simplejpeg.
    data = encode_image(NOISE_IMAGE, subsampling=2)
    data = overwrite_bytes(data, data.index(b"\xff\xc0") + 11, b"\x11\0\2\x11\1\3\x22")
    data = overwrite_bytes(data, data.index(b"\xff\xc0") + 5, struct.pack(">HH", 32, 32))
    assert_decodes_to(data, open_with_pillow(data))
    assert decode_image(data[: data.index(b"\xff\xda") + 60] + JPEG_END_MARKER) is Status.TRUNCATED


def test_malformed_files_with_complete_pixel_data_decode():
    data = encode_as("JPEG")
    tables_offset = data.index(b"\xff\xdb")
    for malformed in (
        data[:-2],
        data[:-2] + bytes(500),
        data[:-2] + bytes(500) + JPEG_END_MARKER,
        data[:-2] + b"spare" * 40 + JPEG_END_MARKER,
        data + b"a video",
        data[:tables_offset] + b"junk" + data[tables_offset:],
        data[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + data[2:],
    ):
        assert_decodes_to(malformed, open_with_pillow(data))
    data = encode_as("PNG")
    assert_decodes_to(data[:-12], IMAGE)
    assert_decodes_to(
        data[:33] + build_png_chunk(b"tEXt", b"a\0b")[:-4] + b"oops" + data[33:], IMAGE
    )


def test_corrupt_png_and_tiff_are_rejected_silently(capfd):
    assert (
        decode_image(build_png((4, 4), b"\0abcd" * 2)) is Status.TRUNCATED
    )  # the stream ends cleanly
    for name in ("PNG", "lzw"):
        assert decode_image(overwrite_bytes(encode_as(name), 60, b"\xff" * 40)) is Status.CORRUPT
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "anchor", "offset", "struct_format"),
    [
        ("JPEG", b"\xff\xc0", 5, ">HH"),
        ("PNG", b"IHDR", 4, ">II"),
        ("ICO", b"IHDR", 4, ">II"),
        ("GIF", b"GIF", 6, "<HH"),
        ("disposed", b",\0\0\0\0", 5, "<HH"),
        ("BMP", b"BM", 18, "<II"),
        ("WEBP", b"\x9d\x01\x2a", 3, "<HH"),
        ("AVIF", b"ispe", 8, ">II"),
        ("HEIF", b"ispe", 8, ">II"),
    ],
)
def test_oversized_image_is_rejected_before_allocation(
    name, anchor, offset, struct_format, monkeypatch
):
    data = encode_as(name)
    data = overwrite_bytes(
        data, data.index(anchor) + offset, struct.pack(struct_format, *OVERSIZED_DIMENSIONS)
    )
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", None)
    monkeypatch.setattr(Image.core, "fill", None)
    assert decode_image(data) is Status.TOO_LARGE


@pytest.mark.parametrize(
    "data",
    [
        b"<!DOCTYPE html><h1>404</h1>",
        b"BMW parked in a street",
        b"P1 is a racing car",
        b"\0\0\0\x10ftypmp42\0\0\0\0",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n",
    ],
)
def test_other_files_are_not_images(data):
    assert (decode_image(data), has_image_signature(data)) == (Status.NOT_AN_IMAGE, False)


def test_null_and_empty_values():
    assert (decode_image(None), decode_image(b"")) == (Status.MISSING, Status.EMPTY)
