"""The statistics of an image that the checks need beside the model's features."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from scanner.checks.duplicates.format import (
    CHROMA_SIDE,
    LUMA_SIDE,
    NEUTRAL_CHROMA,
    WHOLE_THUMBNAIL_BYTES,
)
from scanner.schema import THUMBNAIL_SIDE, to_binary_column, to_nullable_column

EXTREME_FRACTION = 0.005  # of pixels, excluded at each end of the histogram
RED, GREEN, BLUE = 0.299, 0.587, 0.114  # luma weights of ITU-R BT.601
CROP_STATS_WIDTH = 2 + THUMBNAIL_SIDE**2
STATS_WIDTH = CROP_STATS_WIDTH + WHOLE_THUMBNAIL_BYTES
STATS_BATCH_SIZE = 256


def compute_pixel_stats(pixels_BHWC: Tensor, overviews_BHWC: Tensor) -> Tensor:
    """Return one uint8 row for each image.

    It has the darkest level, the brightest level and a gray thumbnail of the center crop, and then
    a color thumbnail of the overview.
    """
    crop_stats = map(_compute_crop_stats, pixels_BHWC.split(STATS_BATCH_SIZE))
    thumbnails = map(_compute_whole_thumbnails, overviews_BHWC.split(STATS_BATCH_SIZE))
    return torch.cat([torch.cat([*crop_stats]), torch.cat([*thumbnails])], 1)


def build_stats_columns(
    stats_MW: NDArray[np.uint8], present_N: NDArray[np.bool_]
) -> dict[str, pa.Array]:
    """Return the columns of `FEATURES` that hold the pixel statistics.

    Args:
        stats_MW: The result of `compute_pixel_stats`.
        present_N: True for the M rows that have statistics. The others are null.
    """
    return {
        "darkest": to_nullable_column(stats_MW[:, 0], present_N),
        "brightest": to_nullable_column(stats_MW[:, 1], present_N),
        "thumbnail": to_binary_column(stats_MW[:, 2:CROP_STATS_WIDTH], present_N),
        "whole_thumbnail": to_binary_column(stats_MW[:, CROP_STATS_WIDTH:], present_N),
    }


def _compute_luma(pixels_BHWC: Tensor) -> Tensor:
    red, green, blue = pixels_BHWC.unbind(3)
    return (red * RED).add_(green, alpha=GREEN).add_(blue, alpha=BLUE)


def _compute_whole_thumbnails(overviews_BHWC: Tensor) -> Tensor:
    """Return the `luma` and `chroma` of `DESCRIPTOR_DTYPE`, which are JPEG's Y, Cb and Cr."""
    luma_B1HW = _compute_luma(overviews_BHWC)[:, None]
    red, _, blue = overviews_BHWC.unbind(3)
    chroma_B2HW = adaptive_avg_pool2d(torch.stack([blue, red], 1) - luma_B1HW, CHROMA_SIDE)
    chroma_B2HW[:, 0] /= 2 * (1 - BLUE)
    chroma_B2HW[:, 1] /= 2 * (1 - RED)
    luma_B1HW = interpolate(luma_B1HW, LUMA_SIDE, mode="bicubic", antialias=True)
    levels_BW = torch.cat([luma_B1HW.flatten(1), chroma_B2HW.flatten(1) + NEUTRAL_CHROMA], 1)
    return levels_BW.round_().clamp_(0, 255).byte()


def _compute_crop_stats(pixels_BHWC: Tensor) -> Tensor:
    gray_BHW = _compute_luma(pixels_BHWC).round_()
    levels_BP = gray_BHW.flatten(1).long()
    counts = levels_BP.new_zeros(len(levels_BP), 256, dtype=torch.int32)
    counts.scatter_add_(1, levels_BP, counts.new_ones(1).expand_as(levels_BP))
    cumulative_counts = counts.cumsum(1)
    extremes = [
        (cumulative_counts < fraction * levels_BP.shape[1]).sum(1, keepdim=True)
        for fraction in (EXTREME_FRACTION, 1 - EXTREME_FRACTION)
    ]
    thumbnails = adaptive_avg_pool2d(gray_BHW[:, None], THUMBNAIL_SIDE).round_().flatten(1)
    return torch.cat([*extremes, thumbnails], 1).byte()
