"""The two implementations of the resize and crop."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from benchmarks.tiny_model import TINY_CONFIG
from scanner.models.clip.preprocessing import ResizeCrop, TorchResizeCrop
from tests.models.support import load_model
from tests.support import make_image


def test_torch_resize_is_within_two_levels_of_open_clip(tiny_model):
    model, transform = load_model(tiny_model)
    exact_cropper, torch_cropper = ResizeCrop(model, transform), TorchResizeCrop(model, transform)
    generator = np.random.default_rng(0)
    sizes = [(1, 1), (32, 32), (32, 35), (37, 32), (2, 90), (2600, 2000)]
    for size in [*sizes, *generator.integers(3, 400, (60, 2)).tolist()]:
        image = Image.fromarray(generator.integers(0, 256, (24, 24, 3), np.uint8)).resize(size)
        errors = np.abs(
            torch_cropper.extract_views(image).astype(int) - exact_cropper.extract_views(image)
        )
        assert errors.max() <= 2, size
        assert errors.mean() < 0.05, size


@pytest.mark.parametrize("cropper_type", [ResizeCrop, TorchResizeCrop])
def test_extreme_aspect_ratio_is_cropped_before_upscaling(tiny_model, cropper_type):
    image = make_image(0).resize((3_000_000, 1))
    pixels = cropper_type(*load_model(tiny_model))(image)
    size = TINY_CONFIG["vision_cfg"]["image_size"]
    assert pixels.shape == (size, size, 3)
    assert np.abs(pixels - np.array(image.getpixel((1_500_000, 0)))).max() <= 1


@pytest.mark.parametrize("size", [(300, 100), (100, 300), (100, 100)])
def test_views_are_open_clips_crop_the_four_corners_and_the_whole_image(tiny_model, size):
    model, transform = load_model(tiny_model)
    cropper, image = ResizeCrop(model, transform), make_image(0).resize(size)
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]
    for color, (top, left) in zip(
        colors, product((0, size[1] - 20), (0, size[0] - 20)), strict=True
    ):
        image.paste(color, (left, top, left + 20, top + 20))
    views = cropper.extract_views(image)
    crop, corners, overview = np.split(views, np.cumsum(cropper.view_heights)[:-1])
    resize, center_crop = transform.transforms[:2]
    assert views.shape == cropper.views_shape
    assert np.array_equal(crop, center_crop(resize(image)))
    assert [tuple(corners[y, x]) for y, x in product((0, -1), repeat=2)] == colors
    actual_colors = [overview[y, x] for y, x in product((0, -1), repeat=2)]
    np.testing.assert_allclose(actual_colors, colors, atol=5)
