"""Trains the corner network on synthetic marks, with a label for each cell."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits
from torch.nn.utils import fuse_conv_bn_eval

from scanner.checks.corruptions.image import reencode_jpeg
from scanner.data.decoding.decoder import decode_image
from scanner.models.clip.preprocessing import extract_corners
from scanner.scorers.corner_network import CELL_SIZE, CornerNetwork, pool_logits
from scripts.train_scorers import overlays
from scripts.train_scorers.regression import fit_threshold
from scripts.train_scorers.sources import PICTORIAL_TYPES, read_source
from scripts.train_scorers.variants import CROP_SIZE, resize_shorter_side

# Each kind of mark, and its target. A few percent of everyday photos have a small signature, so a
# low target ranks those below prominent marks, which can then be flagged at a low rate.
MARKS: list[tuple[Callable[[Image.Image, Random], Image.Image], float]] = [
    (partial(overlays.draw_corner_mark, scale=0.4), 0.25),
    (partial(overlays.draw_corner_mark, scale=0.5), 0.35),
    (partial(overlays.draw_corner_mark, scale=1.0), 0.95),
    (partial(overlays.draw_corner_mark, scale=1.2), 1.0),
    (partial(overlays.draw_corner_mark, scale=1.5), 1.0),
    (overlays.draw_footer, 1.0),
]
MIN_VISIBLE_DIFFERENCE = 24  # in 8-bit levels
MIN_CELL_COVERAGE = 0.05
MIN_MARK_CELL_COUNT = 2
FLAGGED_FRACTION = 0.007  # of photos not known to have a watermark, though most of these have one
EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE = 8, 64, 4e-3
CELL_LOSS_WEIGHT = 8
BACKGROUND_COUNT = 6_000


def train_corner_network(directory: Path) -> CornerNetwork:
    """Return a calibrated network, from the pictures in `directory` with no known watermark."""
    rows = [
        row
        for path in sorted(directory.glob("*.parquet"))
        for row in read_source(path)
        if row["is_watermarked"] is False and row["content_type"] in PICTORIAL_TYPES
    ]
    files = [row["image"] for row in Random(0).sample(rows, len(rows))]
    network = train_network(*render_examples([*islice(cycle(files), BACKGROUND_COUNT)]))
    photos = (row for row in rows if (row["content_type"], row["generator"]) == ("photo", "none"))
    calibrate_network(network, [row["image"] for row in photos])
    return network


def calibrate_network(network: CornerNetwork, files: Sequence[bytes]) -> None:
    """Scale and shift the last layer, so that `FLAGGED_FRACTION` of the photos exceed 0."""
    images = (image for image in map(decode_image, files) if isinstance(image, Image.Image))
    corners_NHWC = torch.from_numpy(np.stack([*map(get_corners, images)]))
    scale, offset = fit_threshold(network.compute_log_odds(corners_NHWC), FLAGGED_FRACTION)
    weight, bias = network.layers[-1].parameters()
    weight.mul_(scale)
    bias.mul_(scale).add_(offset)


def render_examples(files: Sequence[bytes]) -> tuple[Tensor, Tensor]:
    """Return a clean and a marked example of each image: their corners, and their cell labels."""
    examples = []
    for index, file in enumerate(files):
        image, rng = decode_image(file), Random(index)
        if isinstance(image, Image.Image):
            image = resize_shorter_side(image, rng.randint(260, 400))
            clean, background = _crop_randomly(image, rng), _crop_randomly(image, rng)
            draw_mark, target = rng.choice(MARKS)
            for pair in ((clean, clean), (background, draw_mark(background, rng))):
                corners, has_mark = _render_example(*pair, rng)
                # A mark that is invisible against its background would be a wrong label.
                if has_mark.sum() >= MIN_MARK_CELL_COUNT or pair[0] is pair[1]:
                    examples.append((corners, target * has_mark))
    corners_list, labels_list = zip(*examples, strict=True)
    return torch.stack(corners_list), torch.stack(labels_list)


def train_network(corners_NHWC: Tensor, labels_NHW: Tensor) -> CornerNetwork:
    """Return a network that is trained on the result of `render_examples`."""
    torch.manual_seed(0)
    network = CornerNetwork(has_batch_norm=True)
    batch_count = len(corners_NHWC) // BATCH_SIZE
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, EPOCH_COUNT * batch_count, pct_start=0.15
    )
    for epoch in range(EPOCH_COUNT):
        total_loss = 0.0
        for indices in torch.randperm(len(corners_NHWC)).split(BATCH_SIZE)[:batch_count]:
            corners, labels = corners_NHWC[indices], labels_NHW[indices]
            if torch.rand(()) < 0.5:  # exchanges the left and the right corners
                corners, labels = (x.roll(x.shape[2] // 2, 2) for x in (corners, labels))
            logits = network(corners[..., torch.randperm(3)].contiguous())
            loss = CELL_LOSS_WEIGHT * binary_cross_entropy_with_logits(logits, labels)
            image_logits = pool_logits(logits, MIN_MARK_CELL_COUNT)
            loss += binary_cross_entropy_with_logits(image_logits, labels.amax((1, 2)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        print(f"Corner network, epoch {epoch + 1}: loss {total_loss / batch_count:.3f}", flush=True)
    return fold_batch_norm(network.eval())


def fold_batch_norm(network: CornerNetwork) -> CornerNetwork:
    """Return an equivalent network without batch normalization."""
    folded = CornerNetwork()
    for index, layer in enumerate(network.layers):
        convolution = network.layers[index - 1]
        if isinstance(convolution, torch.nn.Conv2d) and isinstance(layer, torch.nn.BatchNorm2d):
            folded.layers[index - 1] = fuse_conv_bn_eval(convolution, layer)
    folded.layers[-1] = network.layers[-1]
    return folded.requires_grad_(False)


def get_corners(image: Image.Image) -> NDArray[np.uint8]:
    """Return the corners of `image`, as a scan computes them."""
    resized_HWC = np.asarray(resize_shorter_side(image, CROP_SIZE))
    return extract_corners(resized_HWC, (CROP_SIZE, CROP_SIZE))


def _crop_randomly(image: Image.Image, rng: Random) -> Image.Image:
    """Crop, mostly away from the image's own corners, where it may have a real watermark."""
    left, top, right, bottom = (rng.uniform(0, 0.14) * length for length in image.size * 2)
    image = image.crop((left, top, image.width - right, image.height * 0.94 - bottom))
    if rng.random() < 0.12:  # a frame or a letterbox is no footer
        margins = [rng.choice([0, rng.randint(4, 60)]) for _ in range(2)]
        size = image.width + 2 * margins[0], image.height + 2 * margins[1]
        canvas = Image.new("RGB", size, rng.choice(["white", "black"]))
        canvas.paste(image, (margins[0], margins[1]))
        return canvas
    return image


def _render_example(clean: Image.Image, marked: Image.Image, rng: Random) -> tuple[Tensor, Tensor]:
    corners = torch.from_numpy(get_corners(reencode_jpeg(marked, rng.randint(55, 95))))
    differences = torch.zeros(corners.shape)
    if marked is not clean:
        differences = torch.from_numpy(get_corners(marked).astype(np.float32) - get_corners(clean))
    is_changed = differences.abs().amax(2) > MIN_VISIBLE_DIFFERENCE
    # Only edges count, since the plain part of a footer looks like a letterbox.
    gradients = (corners.int() - corners.roll(1, 1)).abs().amax(2)
    is_edge = is_changed & (gradients > MIN_VISIBLE_DIFFERENCE // 2)
    return corners, avg_pool2d(is_edge[None].float(), CELL_SIZE)[0] > MIN_CELL_COVERAGE
