"""JPEG files in many encodings, both valid and corrupt."""

import io

import numpy as np
from PIL import ExifTags, Image

from scanner.data.sample_images import SAMPLE_CAPTIONS, read_sample_image
from tests.support import encode_image

SAMPLE_IMAGES = [
    Image.open(io.BytesIO(read_sample_image(name))).convert("RGB") for name in SAMPLE_CAPTIONS
]


def make_jpeg(size=(150, 101), mode="RGB", image_index=0, **options):
    """Encode one of SAMPLE_IMAGES. `options` are passed to `Image.save`."""
    image = SAMPLE_IMAGES[image_index % len(SAMPLE_IMAGES)]
    return encode_image(image.resize(size).convert(mode), **options)


def make_oriented_jpeg(orientation):
    """Return a JPEG with `orientation` in its EXIF."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return make_jpeg(exif=exif)


# The files that `get_baseline_size` accepts, and those that it rejects.
BASELINE_JPEGS = {
    **{name: make_jpeg(subsampling=name) for name in ("4:4:4", "4:2:2", "4:2:0")},
    "grayscale": make_jpeg(mode="L"),
    "optimized tables": make_jpeg(optimize=True),
    "restarts": make_jpeg(restart_marker_rows=1),
    "upright": make_oriented_jpeg(1),
    "bytes after the end": make_jpeg() + b"trailer",
}
NON_BASELINE_JPEGS = {
    "progressive": make_jpeg(progressive=True),
    "CMYK": make_jpeg(mode="CMYK"),
    "RGB": make_jpeg(keep_rgb=True),
    "rotated": make_oriented_jpeg(6),
    "rotated in XMP": make_jpeg(xmp=b'<x tiff:Orientation="3"/>'),
    "no end marker": make_jpeg()[:-2],
    "truncated": make_jpeg()[:-400] + b"\xff\xd9",
    "zeroed range": make_jpeg()[:1500] + bytes(600) + make_jpeg()[2100:],
    "junk between segments": make_jpeg().replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "not a JPEG": b"not an image",
    "empty": b"",
}


def generate_mutated_jpegs(count):
    """Yield `count` baseline files, each with one byte changed or a few bytes deleted."""
    rng, files = np.random.default_rng(0), [*BASELINE_JPEGS.values()]
    for index in range(count):
        data = files[index % len(files)]
        offset = rng.integers(2, 700 if index % 3 else len(data))
        yield data[:offset] + rng.bytes(1) + data[offset + rng.choice([1, 1, 1, 2, 40]) :]
