"""The transformations that turn a source image into a training example."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy.signal import fftconvolve

from scanner.checks.corruptions.image import reencode_jpeg
from scripts.train_scorers import overlays

CROP_SIZE = 224
MIN_MARKED_SIDE = 320


class Variant(NamedTuple):
    """A transformation.

    Attributes:
        transform: Returns the example's image.
        labels: The labels that it overrides. None makes a label unknown.
        fraction: The fraction of each eligible source's rows that it is applied to.
        is_marked: Whether `transform` draws a mark, which the model must see all of.
    """

    transform: Callable[[Image.Image, Random], Image.Image]
    labels: dict[str, object]
    fraction: float
    is_marked: bool = False


def simulate_storage(image: Image.Image, rng: Random) -> Image.Image:
    """Resize, pad and compress at random, so that no head learns how a source was stored."""
    side = rng.choice([rng.randint(128, 224), 224, 256, *(rng.randint(224, 480) for _ in range(3))])
    if rng.random() < 0.8 and side < min(image.size):
        image = resize_shorter_side(image, side, Image.Resampling(rng.choice([1, 2, 3, 4])))
    if rng.random() < 0.06:
        color = rng.choice(["white", "white", "black"])
        image = ImageOps.pad(image, (max(image.size),) * 2, color=color)
    return reencode_jpeg(image, rng.randint(60, 95)) if rng.random() < 0.85 else image


def resize_shorter_side(
    image: Image.Image, side: int, resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Return `image` with a shorter side of `side` pixels."""
    scale = side / min(image.size)
    return image.resize((round(image.width * scale), round(image.height * scale)), resample)


def prepare_for_mark(image: Image.Image, *, is_center_crop: bool) -> Image.Image:
    """Enlarge a small image, and crop it to the square that a model with a center crop sees.

    Another model would learn that only a marked image is never squashed, so it gets no crop.
    """
    side = max(min(image.size), MIN_MARKED_SIDE)
    return ImageOps.fit(image, (side, side)) if is_center_crop else resize_shorter_side(image, side)


def _add_watermark(image: Image.Image, rng: Random) -> Image.Image:
    draw = rng.choice(
        [overlays.draw_tiled_mark, overlays.draw_central_mark, overlays.draw_corner_mark] * 2
        + [overlays.draw_footer]
    )
    return simulate_storage(draw(image, rng), rng)


def _add_blur(image: Image.Image, rng: Random) -> Image.Image:
    image = resize_shorter_side(image, CROP_SIZE)
    kind, kernel = rng.randrange(3), Image.new("L", (25, 25))
    if kind == 0:
        blurred = image.filter(ImageFilter.GaussianBlur(rng.uniform(1.3, 3.5)))
        return reencode_jpeg(blurred, rng.randint(70, 95))
    if kind == 1:  # defocus
        ImageDraw.Draw(kernel).circle((12, 12), rng.uniform(2, 6), 255)
    else:  # shake, along a bent line
        length, angle = rng.uniform(3.5, 10), rng.uniform(0, np.pi)
        x, y = length * np.cos(angle), length * np.sin(angle)
        middle = 12 + rng.uniform(-2, 2), 12 + rng.uniform(-2, 2)
        ImageDraw.Draw(kernel).line([(12 - x, 12 - y), middle, (12 + x, 12 + y)], 255)
    weights = np.asarray(kernel, np.float32)[..., None]
    pixels = np.pad(np.asarray(image, np.float32), [(12, 12), (12, 12), (0, 0)], "reflect")
    pixels = fftconvolve(pixels, weights / weights.sum(), "valid", axes=(0, 1))
    blurred = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    return reencode_jpeg(blurred, rng.randint(70, 95))


def _shrink_to_thumbnail(image: Image.Image, rng: Random) -> Image.Image:
    return reencode_jpeg(resize_shorter_side(image, rng.choice([32, 32, 48, 64, 96])), 92)


def _replace_with_placeholder(image: Image.Image, rng: Random) -> Image.Image:
    return simulate_storage(overlays.draw_placeholder(resize_shorter_side(image, 320), rng), rng)


PLACEHOLDER_LABELS: dict[str, object] = {
    "content_type": "placeholder",
    "generator": "none",
    "is_blurred": False,
    "is_watermarked": False,
}
VARIANTS = {
    "plain": Variant(simulate_storage, {}, 1.0),
    "watermarked": Variant(_add_watermark, {"is_watermarked": True}, 0.2, is_marked=True),
    "blurred": Variant(_add_blur, {"is_blurred": True, "is_watermarked": None}, 0.07),
    "thumbnail": Variant(_shrink_to_thumbnail, {"is_blurred": None, "is_watermarked": None}, 0.04),
    "placeholder": Variant(_replace_with_placeholder, PLACEHOLDER_LABELS, 0.025),
}
