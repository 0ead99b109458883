"""Synthetic image corruptions of random strength.

Each takes an RGB image and a random number generator, and returns a new RGB image. Lengths are
fractions of the shorter side. The order of the random draws determines a fit's fingerprint.
"""

import io
import string
from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

ImageCorruption = Callable[[Image.Image, Random], Image.Image]

BRAND_SUFFIXES = (
    "photo",
    "images",
    "pix",
    "studio",
    "media",
    "art",
    "bank",
    "gallery",
    "press",
    "shots",
)
WATERMARK_TEMPLATES = (
    "© {}",
    "{}.com",
    "www.{}.net",
    "{}",
    "{}",
    "PROOF",
    "DRAFT",
    "copyright {}",
    "watermark",
)
PLACEHOLDER_MESSAGES = (
    "No image",
    "Picture unavailable",
    "This photo was removed",
    "Loading...",
    "Access denied",
    "Error 403",
    "Thumbnail missing",
    "Awaiting product image",
    "Hotlinking is not allowed",
    "640 x 480",
    "?",
)


def apply_defocus_blur(image: Image.Image, rng: Random) -> Image.Image:
    """Apply a box blur or a Gaussian blur."""
    radius = min(image.size) * rng.uniform(0.005, 0.022)
    if rng.random() < 0.3:
        return image.filter(ImageFilter.BoxBlur(radius * 1.5))
    return image.filter(ImageFilter.GaussianBlur(radius))


def apply_motion_blur(image: Image.Image, rng: Random) -> Image.Image:
    """Blur along one direction."""
    magnitude = min(image.size) * rng.uniform(0.015, 0.045)
    angle = rng.choice([0, 0, 90, rng.uniform(0, 180), rng.uniform(0, 180)])
    margin = max(image.size) // 2
    padded = np.pad(np.asarray(image), ((margin, margin), (margin, margin), (0, 0)), "symmetric")
    blurred = Image.fromarray(padded).rotate(angle, Image.Resampling.BILINEAR)
    blurred = blurred.filter(ImageFilter.BoxBlur((magnitude, 0)))
    box = (margin, margin, margin + image.width, margin + image.height)
    return blurred.rotate(-angle, Image.Resampling.BILINEAR).crop(box)


def add_gaussian_noise(image: Image.Image, rng: Random) -> Image.Image:
    """Add luminance noise or color noise."""
    pixels = np.asarray(image, np.float32)
    shape = (*pixels.shape[:2], rng.choice([1, 3, 3]))
    noise = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, np.float32)
    if rng.random() < 0.3:  # shot noise grows with the intensity
        noise = noise * np.sqrt(pixels / 110)
    return convert_to_image(pixels + noise * rng.uniform(14, 70))


def add_impulse_noise(image: Image.Image, rng: Random) -> Image.Image:
    """Add salt-and-pepper noise, per pixel or per channel."""
    pixels = np.array(image)
    generator = np.random.default_rng(rng.getrandbits(32))
    mask = generator.random(pixels.shape[: rng.choice([2, 3])]) < rng.uniform(0.02, 0.15)
    pixels[mask] = 255 * generator.integers(0, 2, (mask.sum(), 1)[: 4 - mask.ndim])
    return Image.fromarray(pixels)


def add_jpeg_artifacts(image: Image.Image, rng: Random) -> Image.Image:
    """Re-encode as JPEG at a very low quality."""
    return reencode_jpeg(image, rng.randint(2, 14))


def downscale_and_interpolate(image: Image.Image, rng: Random) -> Image.Image:
    """Downscale, and upscale again with a smooth filter."""
    filters = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
    return _downscale_image(image, rng).resize(image.size, rng.choice(filters))


def pixelate_image(image: Image.Image, rng: Random) -> Image.Image:
    """Downscale, and upscale again with nearest-neighbor sampling."""
    return _downscale_image(image, rng).resize(image.size, Image.Resampling.NEAREST)


def _downscale_image(image: Image.Image, rng: Random) -> Image.Image:
    scale = min(rng.uniform(28, 85) / min(image.size), 0.5)
    width, height = (max(round(side * scale), 1) for side in image.size)
    filters = [Image.Resampling.BOX, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
    return image.resize((width, height), rng.choice(filters))


def underexpose_image(image: Image.Image, rng: Random) -> Image.Image:
    """Darken with a gain and a gamma curve."""
    gain, gamma = rng.uniform(0.04, 0.25), rng.choice([1, rng.uniform(1, 2)])
    return image.point(lambda level: round(255 * gain * (level / 255) ** gamma))


def overexpose_image(image: Image.Image, rng: Random) -> Image.Image:
    """Brighten until the highlights clip."""
    gain, offset = rng.uniform(2.2, 6), rng.choice([0, rng.uniform(0, 90)])
    return image.point(lambda level: min(round(level * gain + offset), 255))


def reduce_contrast(image: Image.Image, rng: Random) -> Image.Image:
    """Scale the contrast down, or blend with a light gray."""
    if rng.random() < 0.4:
        return ImageEnhance.Contrast(image).enhance(rng.uniform(0.1, 0.3))
    overlay = Image.new("RGB", image.size, (rng.randint(190, 255),) * 3)
    return Image.blend(image, overlay, rng.uniform(0.6, 0.88))


def add_watermark(image: Image.Image, rng: Random) -> Image.Image:
    """Overlay one large text watermark, sometimes on a translucent band."""
    text_mask = Image.new("L", image.size)
    draw, text = ImageDraw.Draw(text_mask), _generate_watermark_text(rng)
    size = min(image.size) * rng.uniform(0.9, 1.7) / max(len(text), 7)
    center = (image.width * rng.uniform(0.4, 0.6), image.height * rng.uniform(0.15, 0.9))
    if rng.random() < 0.25:
        draw.rectangle((0, center[1] - size, image.width, center[1] + size), 90)
    _draw_centered_text(draw, center, text, size, 255, rng.random() < 0.4)
    return _composite_watermark(
        image, text_mask.rotate(_sample_watermark_angle(rng), Image.Resampling.BILINEAR), rng
    )


def add_tiled_watermark(image: Image.Image, rng: Random) -> Image.Image:
    """Overlay a repeating text watermark, as stock image providers do."""
    canvas_size, text = 2 * max(image.size), _generate_watermark_text(rng)
    size = max(min(image.size) * rng.uniform(0.05, 0.12), 4)
    cell = Image.new(
        "L",
        (round(size * len(text) * rng.uniform(0.7, 1.3)), round(size * rng.uniform(2, 5))),
    )
    center = (cell.width / 2, cell.height / 2)
    _draw_centered_text(ImageDraw.Draw(cell), center, text, size, 255, rng.random() < 0.3)
    text_mask = Image.new("L", (canvas_size, canvas_size))
    for top in range(0, canvas_size, cell.height):
        for left in range(-rng.randrange(cell.width), canvas_size, cell.width):
            text_mask.paste(cell, (left, top))
    left, top = (canvas_size - image.width) // 2, (canvas_size - image.height) // 2
    text_mask = text_mask.rotate(_sample_watermark_angle(rng), Image.Resampling.BILINEAR)
    return _composite_watermark(
        image, text_mask.crop((left, top, left + image.width, top + image.height)), rng
    )


def _generate_watermark_text(rng: Random) -> str:
    name = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 6)))
    text = rng.choice(WATERMARK_TEMPLATES).format(
        name + rng.choice(["", " "]) + rng.choice(BRAND_SUFFIXES)
    )
    return rng.choice([text, text, text.upper(), text.title()])


def _sample_watermark_angle(rng: Random) -> float:
    return rng.choice([0, rng.uniform(-45, 45)])


def _composite_watermark(image: Image.Image, text_mask: Image.Image, rng: Random) -> Image.Image:
    color = rng.choice(["white"] * 5 + ["silver", "grey", "black", "red"])
    opacity = rng.uniform(0.35, 0.9)
    mask = text_mask.point(lambda level: round(level * opacity))
    return Image.composite(Image.new("RGB", image.size, color), image, mask)


def render_placeholder(image: Image.Image, rng: Random) -> Image.Image:
    """Replace the image with a solid color, optionally with a message, an icon or both."""
    gray_level = rng.choice([rng.randint(190, 255)] * 3 + [rng.randint(0, 255)])
    tint = tuple(min(max(gray_level + rng.randint(-12, 12), 0), 255) for _ in range(3))
    placeholder = Image.new("RGB", image.size, rng.choice([(gray_level,) * 3, tint]))
    draw, icon_size = ImageDraw.Draw(placeholder), min(image.size) * rng.uniform(0.1, 0.22)
    color = ((gray_level + rng.randint(100, 190)) % 256,) * 3
    x, y = image.width / 2, image.height / 2
    if rng.random() < 0.45:
        icon_box = (x - icon_size, y - 1.3 * icon_size, x + icon_size, y + 0.3 * icon_size)
        line_width = round(icon_size / 10)
        rng.choice([draw.rectangle, draw.ellipse])(icon_box, None, color, line_width)
        if rng.random() < 0.5:
            draw.line(icon_box, color, line_width)
        else:
            draw.polygon(
                [(x - icon_size / 2, y), (x, y - 0.8 * icon_size), (x + icon_size / 2, y)], color
            )
        y += icon_size
    if rng.random() < 0.8:
        message = rng.choice(PLACEHOLDER_MESSAGES)
        text = rng.choice([message, message.upper()])
        _draw_centered_text(
            draw, (x, y), text, icon_size * rng.uniform(0.35, 0.6), color, rng.random() < 0.3
        )
    return placeholder


def _draw_centered_text(
    draw: ImageDraw.ImageDraw,
    center: tuple[float, float],
    text: str,
    size: float,
    color: int | tuple[int, ...],
    is_bold: bool,
) -> None:
    font = ImageFont.load_default(max(size, 4))
    draw.text(center, text, color, font, "mm", stroke_width=is_bold * size / 30)


def rotate_sideways(image: Image.Image, rng: Random) -> Image.Image:
    """Rotate by 90 or 270 degrees."""
    return image.rotate(rng.choice([90, 270]), expand=True)


def swap_channels(image: Image.Image, rng: Random) -> Image.Image:
    """Permute the color channels, most often to BGR."""
    order = rng.choice([(2, 1, 0), (2, 1, 0), (1, 2, 0), (2, 0, 1), (0, 2, 1), (1, 0, 2)])
    return Image.merge("RGB", [image.getchannel(channel) for channel in order])


def invert_levels(image: Image.Image, rng: Random) -> Image.Image:
    """Invert all levels, as a misdecoded CMYK file does, or only the bright ones."""
    return ImageOps.solarize(image, rng.choice([0, 0, rng.randint(60, 160)]))


def flip_upside_down(image: Image.Image, rng: Random) -> Image.Image:
    """Rotate by 180 degrees."""
    return image.rotate(180)


def warp_image(image: Image.Image, rng: Random) -> Image.Image:
    """Displace pixels with a smooth random field, or in horizontal strips."""
    pixels, generator = np.asarray(image), np.random.default_rng(rng.getrandbits(32))
    grid_shape = rng.choice([(rng.randint(4, 14),) * 2, (rng.randint(8, 60), 1)])
    resampling = Image.Resampling.BICUBIC if grid_shape[1] > 1 else Image.Resampling.NEAREST
    magnitude = min(image.size) * rng.uniform(0.02, 0.07)
    coordinates = []
    for axis_indices, size in zip(np.indices(pixels.shape[:2]), pixels.shape, strict=False):
        displacement = Image.fromarray(
            generator.standard_normal(grid_shape, np.float32) * magnitude
        )
        offsets = np.asarray(displacement.resize(image.size, resampling))
        coordinates.append((axis_indices + offsets).clip(0, size - 1).astype(int))
    return Image.fromarray(pixels[coordinates[0], coordinates[1]])


def paste_patches(image: Image.Image, rng: Random) -> Image.Image:
    """Cover rectangles with a solid color, or with other regions of the image."""
    patched, is_solid, patch_count = image.copy(), rng.random() < 0.5, rng.randint(1, 6)
    for _ in range(patch_count):
        width, height = (
            round(side * rng.uniform(0.35, 0.9) / patch_count**0.5) for side in image.size
        )
        (x, y), corner = (
            (rng.randint(0, image.width - width), rng.randint(0, image.height - height))
            for _ in range(2)
        )
        patch = image.crop((x, y, x + width, y + height))
        if is_solid:
            color = rng.choice([(0, 0, 0), (255,) * 3, (128,) * 3, tuple(rng.randbytes(3))])
            patch = Image.new("RGB", patch.size, color)
        patched.paste(patch, corner)
    return patched


def reencode_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Encode as JPEG at `quality`, and decode again."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def convert_to_image(pixels: np.ndarray) -> Image.Image:
    """Convert floating-point levels to an image, clipping them to the range 0 to 255."""
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


# Each corruption gets its own direction. The order determines which rows it is applied to.
IMAGE_CORRUPTIONS_BY_REASON: dict[str, tuple[ImageCorruption, ...]] = {
    "image_blurred": (apply_defocus_blur, apply_motion_blur),
    "image_noisy": (add_gaussian_noise, add_impulse_noise),
    "image_blocky": (add_jpeg_artifacts,),
    "image_upscaled": (downscale_and_interpolate, pixelate_image),
    "image_too_dark": (underexpose_image,),
    "image_washed_out": (overexpose_image, reduce_contrast),
    "image_watermarked": (add_watermark, add_tiled_watermark),
    "image_placeholder": (render_placeholder,),
    "image_sideways": (rotate_sideways,),
    "image_upside_down": (flip_upside_down,),
    "image_false_colours": (swap_channels, invert_levels),
    "image_altered": (warp_image, paste_patches),
}
