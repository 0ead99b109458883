"""Kinds of defect that no check was built for. Keep them out of `checks/corruptions`."""

import io
import json
from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageDraw

LATIN = "lorem ipsum dolor sit amet consectetur adipiscing elit sed do eiusmod tempor ut labore"


def _wrap_array_transform(
    transform: Callable[[np.ndarray, Random], np.ndarray],
) -> Callable[[Image.Image, Random], Image.Image]:
    def corrupt(image: Image.Image, random: Random) -> Image.Image:
        transformed = transform(np.asarray(image, np.float32), random)
        return Image.fromarray(transformed.clip(0, 255).astype(np.uint8))

    return corrupt


def _apply_wrong_stride(pixels: np.ndarray, random: Random) -> np.ndarray:
    height, width = pixels.shape[0], pixels.shape[1] - random.randint(1, 3)
    return pixels.reshape(-1, 3)[: height * width].reshape(height, width, 3)


def _shift_channels(pixels: np.ndarray, random: Random) -> np.ndarray:
    shift = random.randint(5, 12)
    return np.stack([np.roll(pixels[..., c], (c - 1) * shift, 1) for c in range(3)], axis=-1)


def _shift_odd_rows(pixels: np.ndarray, random: Random) -> np.ndarray:
    odd = np.arange(len(pixels))[:, None, None] // 2 % 2
    return np.where(odd, np.roll(pixels, random.randint(8, 20), 1), pixels)


def _add_moire(pixels: np.ndarray, random: Random) -> np.ndarray:
    y, x = np.indices(pixels.shape[:2])
    waves = np.sin(np.hypot(x + random.randint(0, 300), y) * random.uniform(0.4, 0.9))
    return np.asarray(pixels + 45 * np.expand_dims(waves, -1))


def _mirror_quadrant(pixels: np.ndarray, random: Random) -> np.ndarray:
    height, width = (length // 2 for length in pixels.shape[:2])
    return np.pad(pixels[:height, :width], ((0, height), (0, width), (0, 0)), "symmetric")


def _apply_circular_mask(pixels: np.ndarray, random: Random) -> np.ndarray:
    y, x = np.indices(pixels.shape[:2])
    distance = np.hypot(x - x.mean(), y - y.mean()) / min(pixels.shape[:2])
    return np.asarray(pixels * ((random.uniform(0.3, 0.45) - distance) * 12).clip(0, 1)[..., None])


def _overflow_uint8(pixels: np.ndarray, random: Random) -> np.ndarray:
    return np.asarray(pixels * random.uniform(1.6, 3) % 256)


def _tile_thumbnails(image: Image.Image, random: Random) -> Image.Image:
    tiles_per_side = random.randint(3, 5)
    return Image.fromarray(
        np.tile(np.asarray(image.reduce(tiles_per_side)), (tiles_per_side, tiles_per_side, 1))
    )


def _draw_random_lines(image: Image.Image, random: Random) -> Image.Image:
    draw = ImageDraw.Draw(marked := image.copy())
    points = [(random.randrange(image.width), random.randrange(image.height)) for _ in range(14)]
    draw.line(points, random.choice(["red", "blue", "yellow"]), random.randint(2, 5))
    return marked


def _render_text_page(image: Image.Image, random: Random) -> Image.Image:
    draw = ImageDraw.Draw(page := Image.new("RGB", image.size, "white"))
    for top in range(8, page.height, 14):
        draw.text((8, top), " ".join(random.choices(LATIN.split(), k=12)), "black")
    return page


def _render_bar_chart(image: Image.Image, random: Random) -> Image.Image:
    draw = ImageDraw.Draw(chart := Image.new("RGB", image.size, "white"))
    color, baseline_y = tuple(random.randbytes(3)), chart.height - 20
    for left in range(20, chart.width - 30, 30):
        draw.rectangle((left, random.randrange(baseline_y), left + 20, baseline_y), color)
    return chart


def _corrupt_jpeg_bytes(image: Image.Image, random: Random) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG")
    data = bytearray(file.getvalue())
    for offset in random.sample(range(700, len(data) - 2), 25):
        if 0xFF not in data[offset - 1 : offset + 1]:
            data[offset] = random.randrange(0xFF)
    return Image.open(io.BytesIO(data)).convert("RGB")


IMAGE_CORRUPTIONS: dict[str, Callable[[Image.Image, Random], Image.Image]] = {
    "dithered": lambda image, _: image.convert("1").convert("RGB"),
    "wrapped_around": lambda image, _: ImageChops.offset(image, *(s // 2 for s in image.size)),
    "wrong_stride": _wrap_array_transform(_apply_wrong_stride),
    "split_channels": _wrap_array_transform(_shift_channels),
    "interlaced": _wrap_array_transform(_shift_odd_rows),
    "moire": _wrap_array_transform(_add_moire),
    "kaleidoscope": _wrap_array_transform(_mirror_quadrant),
    "keyhole": _wrap_array_transform(_apply_circular_mask),
    "overflowed": _wrap_array_transform(_overflow_uint8),
    "contact_sheet": _tile_thumbnails,
    "scribbled": _draw_random_lines,
    "page_of_text": _render_text_page,
    "bar_chart": _render_bar_chart,
    "flipped_bits": _corrupt_jpeg_bytes,
}
CAPTION_CORRUPTIONS: dict[str, Callable[[str, Random], str]] = {
    "lorem_ipsum": lambda _, random: " ".join(random.sample(LATIN.split(), 9)).capitalize(),
    "wrong_encoding": lambda text, _: text.encode().decode("utf-16-le", "ignore"),
    "json": lambda text, random: json.dumps({"id": random.getrandbits(20), "alt": text[:20]}),
    "stock_number": lambda _, random: f"SKU {random.getrandbits(24)}-{random.randrange(99)} 12 pcs",
    "stutter": lambda text, _: " ".join(f"{word} {word}" for word in text.split()),
    "no_vowels": lambda text, _: text.translate(str.maketrans("", "", "aeiou")),
    "bad_ocr": lambda text, _: text.translate(str.maketrans("oeis", "0c15")),
}
