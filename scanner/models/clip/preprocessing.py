"""Resizes and crops an image to a model's input size, as uint8 pixels.

The *views* of an image are stacked in one array, and all have the width of the first:

- Its center crop, or for SigLIP the whole image, scaled to a square.
- Its *corners*, which the crop may cut off: the resized image without its middle rows and columns.
- Its *overview*: the whole image, scaled to `OVERVIEW_HEIGHT` rows regardless of its aspect ratio.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import open_clip
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.dlpack import from_dlpack

# A more elongated image is center-cropped to this ratio first, since resizing all of it could
# exhaust memory.
MAX_ASPECT_RATIO = 16
OVERVIEW_HEIGHT = 32
MAX_STRIP_LENGTH = 4_096  # the overview of a more elongated image starts from this many pixels


def get_corners_height(crop_height: int) -> int:
    """Return the height of the top and bottom corners together: 96 for a crop of 224."""
    return 2 * (crop_height * 3 // 14)


def extract_corners(resized_HWC: NDArray[np.uint8], crop_shape: Sequence[int]) -> NDArray[np.uint8]:
    """Return the corners of an image that is resized for a crop of `crop_shape`."""
    half_height, width = get_corners_height(crop_shape[0]) // 2, crop_shape[1]
    rows = np.concatenate([resized_HWC[:half_height], resized_HWC[-half_height:]])
    return np.concatenate([rows[:, : width // 2], rows[:, width // 2 - width :]], axis=1)


def is_overview_vertical_first(width: int, height: int, crop_width: int) -> bool:
    """Return whether scaling the rows first gives the smaller intermediate image."""
    return width * OVERVIEW_HEIGHT <= crop_width * height


def _limit_aspect_ratio(image: Image.Image) -> Image.Image:
    """Crop the center of an image that is more elongated than `MAX_ASPECT_RATIO`."""
    if max(image.size) <= (max_length := MAX_ASPECT_RATIO * min(image.size)):
        return image
    left, top = (max(length - max_length, 0) // 2 for length in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def _shorten_strip(image: Image.Image) -> Image.Image:
    """Reduce an image that is more elongated than `MAX_ASPECT_RATIO`, to bound memory."""
    if max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
        return image
    x_factor, y_factor = (max(length // MAX_STRIP_LENGTH, 1) for length in image.size)
    return image.reduce((x_factor, y_factor))


class ResizeCrop:
    """The steps of open_clip's transform that precede the conversion to floats.

    Args:
        model: open_clip's model.
        transform: open_clip's inference transform for `model`.

    Attributes:
        shape: The height, width and channel count of a crop.
        view_heights: The heights of the crop, the corners and the overview.
        views_shape: The shape of the stacked views.
    """

    def __init__(self, model: Any, transform: Any) -> None:
        config = open_clip.get_model_preprocess_cfg(model)
        size = config["size"]
        self.shape: tuple[int, ...] = (size, size, 3) if isinstance(size, int) else (*size, 3)
        self.view_heights = [self.shape[0], get_corners_height(self.shape[0]), OVERVIEW_HEIGHT]
        self.views_shape = (sum(self.view_heights), *self.shape[1:])
        self._is_center_crop = config["resize_mode"] == "shortest"
        # The last three steps convert to RGB, convert to a tensor and normalize. The one before
        # them is the center crop, if there is one.
        self._resize_steps: list[Callable[[Image.Image], Image.Image]] = transform.transforms[
            : -3 - self._is_center_crop
        ]

    def __call__(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return the crop of an RGB `image`, as an array of `shape`."""
        return self.extract_views(image)[: self.shape[0]]

    def extract_views(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return the views of an RGB `image`, as an array of `views_shape`."""
        overview_HWC = self._extract_overview(image)
        if self._is_center_crop:
            image = _limit_aspect_ratio(image)
        resized_HWC, (height, width, _) = self._resize(image), self.shape
        top = round((resized_HWC.shape[0] - height) / 2)
        left = round((resized_HWC.shape[1] - width) / 2)
        crop_HWC = resized_HWC[top : top + height, left : left + width]
        return np.concatenate([crop_HWC, extract_corners(resized_HWC, self.shape), overview_HWC])

    def _extract_overview(self, image: Image.Image) -> NDArray[np.uint8]:
        image = _shorten_strip(image)
        width, first_size = self.shape[1], (self.shape[1], image.height)
        if is_overview_vertical_first(*image.size, width):
            first_size = image.width, OVERVIEW_HEIGHT
        return self._resize_bicubic(image, [first_size, (width, OVERVIEW_HEIGHT)])

    def _resize_bicubic(
        self, image: Image.Image, sizes: Sequence[tuple[int, int]]
    ) -> NDArray[np.uint8]:
        """Resize `image` to each width and height in turn."""
        for size in sizes:
            image = image.resize(size, Image.Resampling.BICUBIC)
        return np.asarray(image)

    def _resize(self, image: Image.Image) -> NDArray[np.uint8]:
        for step in self._resize_steps:
            image = step(image)
        return np.asarray(image)


class CropGeometry(NamedTuple):
    """The size of a resized image, and the offset of the center crop in it, in pixels."""

    width: int
    height: int
    left: int
    top: int
    # Each pass rounds, so the order matters. Pillow resizes a tall image vertically first.
    is_vertical_first: bool


def compute_crop_geometry(width: int, height: int, crop_size: int) -> CropGeometry:
    """Return the geometry that scales the shorter side to `crop_size` and crops a square."""
    new_width, new_height = (crop_size * length // min(width, height) for length in (width, height))
    left, top = round((new_width - crop_size) / 2), round((new_height - crop_size) / 2)
    is_vertical_first = height - new_height > max(2 * (width - new_width), 0)
    return CropGeometry(new_width, new_height, left, top, is_vertical_first)


class TorchResizeCrop(ResizeCrop):
    """OpenAI's bicubic resize and center crop, on torch's vectorized uint8 kernel.

    It is several times as fast as Pillow's. A few values in a thousand differ by one level.
    """

    def _resize(self, image: Image.Image) -> NDArray[np.uint8]:
        width, height, *_, is_vertical_first = compute_crop_geometry(*image.size, self.shape[0])
        first_sizes = [(image.width, height)] if is_vertical_first else []
        return self._resize_bicubic(image, [*first_sizes, (width, height)])

    def _resize_bicubic(
        self, image: Image.Image, sizes: Sequence[tuple[int, int]]
    ) -> NDArray[np.uint8]:
        # Arrow exposes Pillow's buffer without a copy. It has four bytes for each pixel.
        pixels_1HWC = from_dlpack(pa.array(image).values).view(1, image.height, image.width, 4)
        resized = pixels_1HWC.permute(0, 3, 1, 2)
        for width, height in sizes:
            resized = interpolate(resized, (height, width), mode="bicubic", antialias=True)
        return np.stack([*resized[0, :3].numpy()], axis=2)


class SquareResize(ResizeCrop):
    """SigLIP's resize of the whole image to a square.

    The corners keep the image's aspect ratio, which the corner network was trained on.
    """

    def __call__(self, image: Image.Image) -> NDArray[np.uint8]:
        return self._resize(_shorten_strip(image))

    def extract_views(self, image: Image.Image) -> NDArray[np.uint8]:
        center = _limit_aspect_ratio(image)
        width, height, *_ = compute_crop_geometry(*center.size, max(self.shape))
        corners_HWC = extract_corners(self._resize_bicubic(center, [(width, height)]), self.shape)
        return np.concatenate([self(image), corners_HWC, self._extract_overview(image)])


def create_cropper(model: Any, transform: Any, *, approximate: bool) -> ResizeCrop:
    """Return a `TorchResizeCrop` if `approximate`, and otherwise open_clip's exact transform."""
    if approximate:
        return TorchResizeCrop(model, transform)
    is_squashed = open_clip.get_model_preprocess_cfg(model)["resize_mode"] == "squash"
    is_siglip = getattr(model, "logit_bias", None) is not None
    return (SquareResize if is_squashed and is_siglip else ResizeCrop)(model, transform)
