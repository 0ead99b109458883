"""Augmentations that are not defects: padding, and the effects of resizing and JPEG encoding.

The model's hidden layers are so sensitive to them that, unless the whitening discounts them, every
image stored at a different resolution than the reference's would be flagged.
"""

from random import Random

import numpy as np
from PIL import Image, ImageFilter

from scanner.checks.corruptions.image import ImageCorruption, convert_to_image, reencode_jpeg
from scanner.checks.corruptions.padding import add_padding

RESAMPLING_FILTERS = [Image.Resampling[name] for name in ("BOX", "BILINEAR", "BICUBIC", "LANCZOS")]


def downscale_and_reencode(image: Image.Image, rng: Random) -> Image.Image:
    """Downscale to about the model's input size, and re-encode as JPEG."""
    scale = min(rng.uniform(224, 256) / min(image.size), 1)
    size = (round(image.width * scale), round(image.height * scale))
    return reencode_jpeg(image.resize(size, rng.choice(RESAMPLING_FILTERS)), rng.randint(65, 95))


def sharpen_chroma(image: Image.Image, rng: Random) -> Image.Image:
    """Counteract JPEG's chroma subsampling, which is visible only in a low-resolution file."""
    luma, *chroma = image.convert("YCbCr").split()
    unsharp_mask = ImageFilter.UnsharpMask(rng.uniform(0.7, 1.5), rng.randint(100, 250), 0)
    bands = [luma, *(band.filter(unsharp_mask) for band in chroma)]
    return Image.merge("YCbCr", bands).convert("RGB")


def transfer_luma_detail(image: Image.Image, rng: Random) -> Image.Image:
    """Give the chroma the luma's high frequencies, as before JPEG encoding."""
    luma, blur = image.convert("L"), ImageFilter.GaussianBlur(1)
    sharp, blurred = (np.asarray(band, np.float32) + 8 for band in (luma, luma.filter(blur)))
    return convert_to_image(np.asarray(image.filter(blur)) * (sharp / blurred)[..., None])


BENIGN_AUGMENTATIONS: tuple[ImageCorruption, ...] = (
    downscale_and_reencode,
    sharpen_chroma,
    transfer_luma_detail,
    add_padding,
)
