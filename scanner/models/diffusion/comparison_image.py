"""Renders an image, its reconstruction and its error map side by side."""

import io

from PIL import Image, ImageOps
from torch import Tensor

MIN_PANEL_SIZE = 256


def render_comparison(input_CHW: Tensor, reconstruction_CHW: Tensor, errors_HW: Tensor) -> bytes:
    """Return a PNG file with three square panels.

    Args:
        input_CHW: The image, with values from −1 to 1.
        reconstruction_CHW: The denoiser's output, with the same range.
        errors_HW: The squared errors, at any resolution. The map saturates at 1.
    """
    intensity = _to_image(2 * errors_HW[None].sqrt() - 1)
    heatmap = ImageOps.colorize(intensity, "black", "white", "orangered")
    size = max(input_CHW.shape[-1], MIN_PANEL_SIZE)
    canvas = Image.new("RGB", (3 * size, size))
    for index, panel in enumerate((_to_image(input_CHW), _to_image(reconstruction_CHW), heatmap)):
        canvas.paste(panel.resize((size, size), Image.Resampling.NEAREST), (index * size, 0))
    canvas.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def to_uint8(values: Tensor) -> Tensor:
    """Convert values from −1 to 1 to 8-bit levels."""
    return ((values.float().nan_to_num() + 1) * 127.5).round().clamp(0, 255).byte()


def _to_image(values_CHW: Tensor) -> Image.Image:
    return Image.fromarray(to_uint8(values_CHW).permute(1, 2, 0).squeeze(2).cpu().numpy())
