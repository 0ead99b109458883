"""Draws synthetic watermarks and placeholders, with the installed fonts."""

import string
from functools import cache
from pathlib import Path
from random import Random

from matplotlib.font_manager import findSystemFonts
from PIL import Image, ImageDraw, ImageFont

WORDS = [
    "stock",
    "photo",
    "images",
    "pixel",
    "studio",
    "media",
    "archive",
    "picture",
    "press",
    "gallery",
    "design",
    "travel",
    "shop",
    "visual",
    "frame",
    "light",
    "lens",
    "preview",
    "sample",
    "proof",
    "world",
    "daily",
    "news",
    "art",
    "nature",
    "home",
    "style",
]
PLACEHOLDER_TEXTS = (
    *("No image", "NO IMAGE\nAVAILABLE", "Photo unavailable", "Image\ncoming soon", "No preview"),
    *("This image was removed", "Awaiting image", "404", "Sorry, no picture", "600 × 400", ""),
    *("Image not found", "Kein Bild", "Sin imagen", "Hotlinking is\nnot allowed", "Placeholder"),
)
Color = tuple[int, int, int]


def draw_tiled_mark(image: Image.Image, rng: Random) -> Image.Image:
    """Repeat a translucent mark across the image, as a stock agency's preview does."""
    side = min(image.size)
    mark = _render_mark(rng, side * rng.uniform(0.04, 0.1), _choose_color(rng, 0.85))
    mark = mark.rotate(rng.choice([0, 0, 20, 30, 45, -30]), Image.Resampling.BICUBIC, expand=True)
    layer = Image.new("RGBA", image.size)
    step_x, step_y = (int(length + side * rng.uniform(0.06, 0.3)) for length in mark.size)
    for index, top in enumerate(range(-rng.randrange(step_y), image.height, step_y)):
        for left in range(-(index % 2) * step_x // 2, image.width, step_x):
            layer.paste(mark, (left, top))
    if rng.random() < 0.25:
        draw = ImageDraw.Draw(layer)
        for left in range(-image.height, image.width, max(step_x, side // 3)):
            draw.line([left, 0, left + image.height, image.height], "white")
            draw.line([left + image.height, 0, left, image.height], "white")
    return _composite(image, layer, rng.uniform(0.3, 0.7))


def draw_central_mark(image: Image.Image, rng: Random) -> Image.Image:
    """Draw one large translucent mark, or a band with a credit, near the center."""
    side, layer = min(image.size), Image.new("RGBA", image.size)
    mark = _render_mark(rng, side * rng.uniform(0.06, 0.16), _choose_color(rng, 0.85))
    mark.thumbnail((side, side))
    left = int((image.width - mark.width) * rng.uniform(0.35, 0.65))
    top = int((image.height - mark.height) / 2 + side * rng.uniform(-0.2, 0.35))
    if rng.random() < 0.25:
        box = [left - 10, top - 6, image.width, top + mark.height + 6]
        ImageDraw.Draw(layer).rectangle(box, (60, 60, 60, 190))
    layer.alpha_composite(mark, (left, top))
    return _composite(image, layer, rng.uniform(0.35, 0.85))


def draw_corner_mark(image: Image.Image, rng: Random, scale: float = 1) -> Image.Image:
    """Draw a signature or a logo in a corner. `scale` multiplies its font size."""
    side, layer = min(image.size), Image.new("RGBA", image.size)
    mark = _render_mark(rng, side * scale * rng.uniform(0.03, 0.085), _choose_color(rng, 0.6))
    mark.thumbnail((int(side * rng.uniform(0.35, 0.6)), side // 5))
    left, top = (int(side * rng.uniform(0.005, 0.06)) for _ in range(2))
    if rng.random() < 0.6:
        left = image.width - mark.width - left
    if rng.random() < 0.7:
        top = image.height - mark.height - top
    layer.paste(mark, (left, top))
    return _composite(image, layer, rng.uniform(0.55, 1.0))


def draw_footer(image: Image.Image, rng: Random) -> Image.Image:
    """Cover the bottom with a bar that has an agency's name and an image id."""
    height = max(8, int(min(image.size) * rng.uniform(0.05, 0.12)))
    background = rng.choice([(0, 0, 0), (255, 255, 255), (35, 45, 60), _choose_color(rng, 0)])
    color = (40, 40, 40) if sum(background) > 450 else (255, 255, 255)
    bar = Image.new("RGBA", (image.width, height), background)
    mark = _render_mark(rng, height * rng.uniform(0.45, 0.7), color)
    mark.thumbnail((image.width * 2 // 3, height))
    position = rng.choice([0.03, 0.03, 0.5, 0.97])
    left = int((image.width - mark.width) * position)
    bar.alpha_composite(mark, (left, (height - mark.height) // 2))
    if position < 0.5 and rng.random() < 0.7:
        font, text = _choose_font(rng, height * 0.35), f"ID {rng.getrandbits(30)}"
        ImageDraw.Draw(bar).text((image.width - 6, height / 2), text, color, font, "rm")
    layer = Image.new("RGBA", image.size)
    layer.paste(bar, (0, image.height - height))
    return _composite(image, layer, rng.choice([1, 1, 0.7]))


def draw_placeholder(image: Image.Image, rng: Random) -> Image.Image:
    """Return a plain card of the size of `image`, with an optional icon and notice."""
    level = rng.choice([255, 0, *(rng.randint(170, 250) for _ in range(5)), rng.randint(30, 170)])
    background = _choose_color(rng, 0) if rng.random() < 0.08 else (level,) * 3
    card, side = Image.new("RGB", image.size, background), min(image.size)
    color = (level + rng.randint(45, 130) * (-1 if level > 128 else 1),) * 3
    draw, x, y = ImageDraw.Draw(card), card.width / 2, card.height / 2
    if rng.random() < 0.55:
        radius = side * rng.uniform(0.1, 0.2)
        _draw_icon(draw, rng, x, y - radius / 2, radius, color)
        y += radius + side * 0.08
    font = _choose_font(rng, side * rng.uniform(0.05, 0.1))
    draw.text((x, y), rng.choice(PLACEHOLDER_TEXTS), color, font, "mm", align="center")
    return card


def _draw_icon(
    draw: ImageDraw.ImageDraw, rng: Random, x: float, y: float, radius: float, color: Color
) -> None:
    def get_points(*offsets: float) -> list[float]:
        return [(y if index % 2 else x) + radius * offset for index, offset in enumerate(offsets)]

    width, kind = max(1, int(radius / 7)), rng.randrange(5)
    if kind == 0:  # a landscape in a frame
        draw.rectangle(get_points(-1, -0.8, 1, 0.8), None, color, width)
        draw.polygon(get_points(-0.8, 0.6, -0.3, -0.2, 0.1, 0.3, 0.4, 0, 0.8, 0.6), color)
        draw.ellipse(get_points(0.3, -0.55, 0.6, -0.25), color)
    elif kind == 1:  # a camera
        draw.rounded_rectangle(get_points(-1, -0.6, 1, 0.8), radius / 5, None, color, width)
        draw.ellipse(get_points(-0.4, -0.3, 0.4, 0.5), None, color, width)
        draw.rectangle(get_points(-0.4, -0.85, 0.4, -0.6), color)
    elif kind == 2:  # an avatar
        draw.ellipse(get_points(-0.45, -1, 0.45, -0.1), color)
        draw.pieslice(get_points(-0.9, 0, 0.9, 2), 180, 360, color)
    elif kind == 3:
        draw.ellipse(get_points(-1, -1, 1, 1), None, color, width)
        draw.line(get_points(-0.7, -0.7, 0.7, 0.7), color, width)
    else:
        draw.regular_polygon((x, y, radius), rng.randint(3, 8), rng.randrange(90), color)


def _render_mark(rng: Random, font_size: float, color: Color) -> Image.Image:
    """Return a name, with an optional icon, outline or plate, on a transparent background."""
    name = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))).title()
    first, second = rng.sample(WORDS, 2)
    text = rng.choice(
        [
            *(first + second, f"{first} {second}", f"www.{name.lower()}{first}.com", name),
            *(f"© {name} {first.title()}", f"{name} Photography", f"@{name}_{first}"),
            *(f"©{rng.randint(2005, 2025)} {name}", f"{name}.com", f"{name}\n{first}"),
        ]
    )
    text = text.upper() if rng.random() < 0.25 else text
    font, size = _choose_font(rng, font_size), max(int(font_size), 6)
    mark = Image.new("RGBA", (size * 24, size * 4), (*color, 0))
    draw, inverse = ImageDraw.Draw(mark), tuple(255 * (sum(color) < 380) for _ in color)
    position, has_outline = (size * 2.4, size * 2), rng.random() < 0.25
    if rng.random() < 0.12:
        left, top, right, bottom = draw.textbbox(position, text, font, "lm")
        draw.rounded_rectangle([left - 4, top - 4, right + 4, bottom + 4], 3, inverse)
    draw.text(position, text, color, font, "lm", stroke_width=has_outline, stroke_fill=inverse)
    if rng.random() < 0.35:
        icon_color = _choose_color(rng, 0) if rng.random() < 0.3 else color
        _draw_icon(draw, rng, size * 1.2, size * 2, size * rng.uniform(0.5, 1), icon_color)
    return mark.crop(mark.getbbox())


def _choose_color(rng: Random, white_probability: float) -> Color:
    if rng.random() < white_probability:
        return (255, 255, 255)
    if white_probability and rng.random() < 0.5:
        level = rng.randint(0, 140)
        return (level, level, level)
    return (rng.randrange(256), rng.randrange(256), rng.randrange(256))


def _choose_font(rng: Random, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(rng.choice(rng.choice(_list_font_families())), max(size, 6))


@cache
def _list_font_families() -> list[list[str]]:
    """Return the font files that have Latin letters, grouped by directory."""
    families: dict[Path, list[str]] = {}
    for path in sorted(findSystemFonts()):
        try:
            font = ImageFont.truetype(path, 20)
        except OSError:  # a bitmap font has only fixed sizes
            continue
        if font.getlength("i") < font.getlength("W") and "Symbol" not in path:
            families.setdefault(Path(path).parent, []).append(path)
    return [*families.values()]


def _composite(image: Image.Image, layer: Image.Image, opacity: float) -> Image.Image:
    mask = layer.getchannel("A").point(lambda alpha: alpha * opacity)
    return Image.composite(layer.convert("RGB"), image, mask)
