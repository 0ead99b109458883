"""Padding is detected, is kept out of the synthetic defects, and counts as benign."""

from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from scanner.checks.corruptions.image import reencode_jpeg
from scanner.checks.corruptions.padding import add_padding, find_content_box
from scanner.checks.corruptions.selection import (
    BENIGN_REASON,
    CORRUPTION_REASONS,
    IMAGE_CORRUPTIONS,
    corrupt_image,
    select_corruption_index,
)
from tests.support import make_image


def make_padded_image(size, color):
    content = make_image(0).resize(size).point(lambda level: 40 + level * 2 // 3)
    return ImageOps.pad(content, (256, 256), color=color)


@pytest.mark.parametrize("color", ["white", "black"])
@pytest.mark.parametrize(
    ("size", "expected_box"), [((256, 170), (0, 43, 256, 213)), ((192, 256), (32, 0, 224, 256))]
)
def test_content_box_is_found_after_jpeg_encoding(size, expected_box, color):
    image = reencode_jpeg(make_padded_image(size, color), 95)
    assert find_content_box(image) == pytest.approx(expected_box, abs=2)


def test_plain_background_is_not_padding():
    image = Image.new("RGB", (256, 256), "white")
    assert find_content_box(image) is None
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), "brown")
    assert find_content_box(image) is None
    assert find_content_box(make_image(0)) is None


def test_defects_leave_the_bars_unchanged():
    image = make_padded_image((256, 170), "white")
    row_by_index = {select_corruption_index("image", "a", row): row for row in range(300)}
    for index, row in row_by_index.items():
        if CORRUPTION_REASONS["image"][index] != BENIGN_REASON:
            pixels = np.asarray(corrupt_image(image, "a", row))
            assert (pixels[:43] == 255).all(), IMAGE_CORRUPTIONS[index].__name__


def test_padding_is_a_benign_augmentation():
    assert CORRUPTION_REASONS["image"][IMAGE_CORRUPTIONS.index(add_padding)] == BENIGN_REASON
    image = make_padded_image((256, 170), "white")
    outputs = [add_padding(image, Random(seed)) for seed in range(20)]
    assert {output.getpixel((0, 0)) for output in outputs} == {(0, 0, 0), (255, 255, 255)}
    assert {find_content_box(output)[0] > 0 for output in outputs} == {False, True}
