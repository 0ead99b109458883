"""What the HTML pages of `report` and `gallery` share: templates, text and embedded images."""

import base64
import io

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from scanner.utils.text import format_count, sanitize_for_terminal

JPEG_QUALITY = 75


def create_environment() -> Environment:
    """Return an environment that escapes HTML. Template names are relative to this package."""
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_integer": "{:,}".format,
        "format_text": format_text,
    }
    return environment


def format_text(text: str, max_length: int = 200) -> str:
    """Escape control and invisible characters, such as bidi overrides, and truncate."""
    escaped = sanitize_for_terminal(text[: 10 * max_length])
    return escaped if len(escaped) <= max_length else f"{escaped[: max_length - 1]}…"


def encode_data_url(image: Image.Image, max_bytes: int) -> str:
    """Encode `image` as JPEG, downscaling it by a fifth until it fits `max_bytes`."""
    image.info.clear()  # Pillow would copy the source JPEG's comment.
    while True:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=JPEG_QUALITY, optimize=True)
        if buffer.tell() <= max_bytes:
            return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        image = image.resize(((image.width * 4 + 4) // 5, (image.height * 4 + 4) // 5))
