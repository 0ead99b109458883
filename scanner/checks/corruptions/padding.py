"""Adds and detects padding: equal bars of one color on two opposite sides of an image.

Downloaders such as img2dataset pad every image to a square, so padding is no defect.
"""

from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

MAX_BAR_DEVIATION = 4  # in levels, which allows for JPEG artifacts
MIN_BAR_FRACTION = 0.02  # of the side that is padded
EDGE_WIDTH = 2  # in pixels: resampling blends the bar into the content


def find_content_box(image: Image.Image) -> tuple[int, int, int, int] | None:
    """Return the box between the bars, or None if the image is not padded."""
    levels_HW = np.asarray(image.convert("L"), np.int16)
    deviations_HW = np.abs(levels_HW - levels_HW[0, 0])
    if top := _measure_bar(deviations_HW):
        return 0, top, image.width, image.height - top
    if left := _measure_bar(deviations_HW.T):
        return left, 0, image.width - left, image.height
    return None


def _measure_bar(deviations_HW: NDArray[np.int16]) -> int:
    """Return the height of the top and bottom bars, or 0 if there are none."""
    is_content_H = deviations_HW.mean(1) > MAX_BAR_DEVIATION
    height = len(is_content_H)
    bar_height = int(min(is_content_H.argmax(), is_content_H[::-1].argmax()))
    if not MIN_BAR_FRACTION * height <= bar_height < height / 2 - EDGE_WIDTH:
        return 0
    # An object on a plain background has margins too, but no edge that spans the image.
    edges_2W = deviations_HW[[bar_height + EDGE_WIDTH, -1 - bar_height - EDGE_WIDTH]]
    return bar_height if (edges_2W > MAX_BAR_DEVIATION).mean() > 0.45 else 0


def add_padding(image: Image.Image, rng: Random) -> Image.Image:
    """Pad with white or black to a square, after cropping to a random aspect ratio."""
    content = image.crop(find_content_box(image))
    side, aspect_ratio = min(image.size), rng.uniform(1.15, 1.9)
    short_side = round(side / aspect_ratio)
    size = rng.choice([(side, short_side), (short_side, side)])
    color = rng.choice(["white", "black"])
    return ImageOps.pad(ImageOps.fit(content, size), (side, side), color=color)
