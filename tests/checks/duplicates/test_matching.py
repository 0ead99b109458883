"""The test that decides whether two images are duplicates, on real photos and drawn graphics."""

from itertools import combinations
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from skimage import data

from benchmarks.duplicates import crop_randomly
from scanner.checks.corruptions.image import reencode_jpeg
from scanner.checks.duplicates.matching import compute_similarities
from scanner.checks.duplicates.signatures import build_descriptors
from scanner.pipeline.loading.pixel_stats import CROP_STATS_WIDTH, compute_pixel_stats
from scanner.schema import DEFAULT_DUPLICATE_THRESHOLD, MIN_DUPLICATE_THRESHOLD

PHOTOS = [Image.fromarray(load()) for load in (data.astronaut, data.chelsea, data.coffee)]


def describe_images(images):
    overviews = torch.from_numpy(np.stack([image.resize((224, 32)) for image in images]))
    thumbnails = compute_pixel_stats(overviews, overviews)[:, CROP_STATS_WIDTH:].numpy()
    return build_descriptors(thumbnails, np.array([min(image.size) for image in images]))


def compare_all(images):
    pairs = np.array([*combinations(range(len(images)), 2)])
    return compute_similarities(describe_images(images), pairs)


def draw_text(image, text, size, color="white"):
    image = image.copy()
    ImageDraw.Draw(image).text((10, image.height - 2 * size), text, color, font_size=size)
    return image


def draw_chart(heights):
    image = Image.new("RGB", (400, 300), "white")
    for index, height in enumerate(heights):
        box = 40 + 43 * index, 270 - height, 72 + 43 * index, 270
        ImageDraw.Draw(image).rectangle(box, (40, 110, 220))
    return image


EDITS = {
    "shrunk": lambda image: reencode_jpeg(image.reduce(3), 30),
    "squashed": lambda image: image.resize((300, 150)),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: crop_randomly(image, Random(0)),
    "cropped and mirrored": lambda image: ImageOps.mirror(crop_randomly(image, Random(1))),
    "framed": lambda image: ImageOps.expand(image, 30, "red"),
    "padded": lambda image: ImageOps.pad(image, (400, 400), color="white"),
    "watermarked": lambda image: draw_text(image, "(c) example stock", 30),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "gray": lambda image: image.convert("L").convert("RGB"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_photo_matches_in_either_order(edit):
    for photo in PHOTOS:
        descriptors = describe_images([photo, EDITS[edit](photo)])
        similarities = compute_similarities(descriptors, np.array([[0, 1], [1, 0]]))
        assert similarities.min() >= DEFAULT_DUPLICATE_THRESHOLD


def test_distinct_photos_and_distinct_parts_of_one_do_not_match():
    halves = [PHOTOS[0].crop((0, top, 512, top + 256)) for top in (0, 256)]
    assert compare_all([*halves, *PHOTOS[1:]]).max() < MIN_DUPLICATE_THRESHOLD


def test_charts_of_one_template_differ_but_match_their_copies():
    rng = np.random.default_rng(0)
    charts = [draw_chart(np.sort(rng.integers(120, 240, 8))) for _ in range(30)]
    assert compare_all(charts).max() < DEFAULT_DUPLICATE_THRESHOLD
    for chart in charts[:5]:
        assert (
            compare_all([chart, reencode_jpeg(chart.reduce(2), 60)]) >= DEFAULT_DUPLICATE_THRESHOLD
        )


def test_pages_with_little_text_differ():
    page = Image.new("RGB", (800, 800), "white")
    pages = [draw_text(page, text, 14, "black") for text in ("total 41.90", "see overleaf", "")]
    assert compare_all(pages).max() < DEFAULT_DUPLICATE_THRESHOLD


def test_uniform_images_match_only_in_the_same_color():
    images = [Image.new("RGB", (100, 100), color) for color in ("white", "black", "red", "#808080")]
    assert compare_all(images).max() < MIN_DUPLICATE_THRESHOLD
    assert compare_all([images[2], images[2].resize((70, 200))]) == 1


def test_product_in_another_color_is_no_duplicate():
    gray = PHOTOS[1].convert("L").resize((200, 200))
    products = []
    for color in ("#c03030", "#3060e0"):
        products.append(product := Image.new("RGB", (320, 320), "white"))
        mask = Image.new("L", gray.size)
        ImageDraw.Draw(mask).ellipse((0, 0, 200, 200), 255)
        product.paste(ImageOps.colorize(gray, "black", "white", color), (60, 60), mask)
    assert compare_all(products) < DEFAULT_DUPLICATE_THRESHOLD
    shifted = products[0].crop((20, 10, 310, 300))
    assert compare_all([products[0], shifted]) >= DEFAULT_DUPLICATE_THRESHOLD


def test_images_of_text_match_only_pixel_by_pixel():
    memes = [draw_text(PHOTOS[0], text, 40) for text in ("WHEN IT BUILDS", "ONE MORE TEST")]
    descriptors = describe_images([*memes, reencode_jpeg(memes[0], 50)])
    pairs = np.array([[0, 1], [0, 2]])
    assert compute_similarities(descriptors, pairs).min() >= DEFAULT_DUPLICATE_THRESHOLD
    descriptors["has_text"] = True
    other_text, copy = compute_similarities(descriptors, pairs)
    assert other_text < MIN_DUPLICATE_THRESHOLD < DEFAULT_DUPLICATE_THRESHOLD <= copy
