"""OpenAI's resize and center crop, and the other views, on a GPU, for images of many sizes at once.

It follows Pillow: a bicubic filter stretched by the reduction, and rounding after each pass.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from scanner.models.clip.preprocessing import (
    OVERVIEW_HEIGHT,
    compute_crop_geometry,
    get_corners_height,
    is_overview_vertical_first,
)
from scanner.models.cuda import copy_to_device

CHANNELS = 3
VIEW_COUNT = 3
TILE_LANES, TILE_POSITIONS = 32, 32


class _Axis(NamedTuple):
    """The positions of a view along one axis of the resized image."""

    length: int  # of the source
    resized_length: int
    start: int
    view_length: int
    gap: int  # the number of positions that are skipped in the middle of the view


class _Strides(NamedTuple):
    """The layout of one pass, which resizes one view along one axis. Strides are in bytes."""

    line_count: int  # across the axis
    source_stride: int
    source_line_stride: int
    target_stride: int
    target_line_stride: int


# A pass is its `_Axis`, its `_Strides`, and the byte offsets of its source and its target.
FIELD_COUNT = len(_Axis._fields) + len(_Strides._fields) + 2
VIEW_LENGTH_FIELD, LINE_COUNT_FIELD = 3, 5


def extract_views(packed: Tensor, sizes_N2: NDArray[np.int32], crop_size: int) -> Tensor:
    """Return the views of RGB images that are concatenated in `packed`, as `ResizeCrop` does.

    Args:
        packed: The images' uint8 pixels.
        sizes_N2: Each image's width and height.
        crop_size: The model's input size.
    """
    # V views, of all images. Each has two passes.
    passes_V2F = np.concatenate([_plan_passes(*size, crop_size) for size in sizes_N2.tolist()])
    line_counts_V2 = passes_V2F[..., LINE_COUNT_FIELD]
    source_bytes_N = CHANNELS * sizes_N2.prod(1, np.int64)
    target_bytes_V2 = CHANNELS * line_counts_V2 * passes_V2F[..., VIEW_LENGTH_FIELD]
    passes_V2F[..., -1] = target_bytes_V2.cumsum(0) - target_bytes_V2
    passes_V2F[:, 0, -2] = (source_bytes_N.cumsum() - source_bytes_N).repeat(VIEW_COUNT)
    passes_V2F[:, 1, -2] = passes_V2F[:, 0, -1]
    table = copy_to_device(torch.from_numpy(passes_V2F), packed.device)
    intermediate, views = (packed.new_empty(int(size)) for size in target_bytes_V2.sum(0))
    for stage, buffers in enumerate([(packed, intermediate), (intermediate, views)]):
        lane_count = CHANNELS * int(line_counts_V2[:, stage].max())
        grid = (
            triton.cdiv(lane_count, TILE_LANES),
            triton.cdiv(max(crop_size, OVERVIEW_HEIGHT), TILE_POSITIONS),
            len(passes_V2F),
        )
        constants = stage, FIELD_COUNT, CHANNELS, TILE_LANES, TILE_POSITIONS
        _resample[grid](*buffers, table, *constants, enable_fp_fusion=True)
    return views.view(len(sizes_N2), -1, crop_size, CHANNELS)


@lru_cache(1 << 14)
def _plan_passes(width: int, height: int, crop_size: int) -> NDArray[np.int64]:
    new_width, new_height, left, top, is_vertical_first = compute_crop_geometry(
        width, height, crop_size
    )
    corners_height = get_corners_height(crop_size)
    crop = _Axis(width, new_width, left, crop_size, 0), _Axis(height, new_height, top, crop_size, 0)
    corners = (
        _Axis(width, new_width, 0, crop_size, new_width - crop_size),
        _Axis(height, new_height, 0, corners_height, new_height - corners_height),
    )
    overview = (
        _Axis(width, crop_size, 0, crop_size, 0),
        _Axis(height, OVERVIEW_HEIGHT, 0, OVERVIEW_HEIGHT, 0),
    )
    pixel, row, short_row = CHANNELS, width * CHANNELS, crop_size * CHANNELS
    plans = []
    for horizontal, vertical, starts_vertically in (
        (*crop, is_vertical_first),
        (*corners, is_vertical_first),
        (*overview, is_overview_vertical_first(width, height, crop_size)),
    ):
        if starts_vertically:
            first = *vertical, *_Strides(width, row, pixel, row, pixel)
            second = *horizontal, *_Strides(vertical.view_length, pixel, row, pixel, short_row)
        else:
            first = *horizontal, *_Strides(height, pixel, row, pixel, short_row)
            second = *vertical, *_Strides(crop_size, short_row, pixel, short_row, pixel)
        plans.append([(*first, 0, 0), (*second, 0, 0)])
    return np.array(plans)


@triton.jit  # type: ignore[untyped-decorator]
def _resample(
    sources: tl.tensor,
    targets: tl.tensor,
    table: tl.tensor,
    STAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """A lane is one channel of one line. Each program fills a tile of lanes by positions."""
    fields = table + (2 * tl.program_id(2) + STAGE) * FIELDS
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    positions = tl.program_id(1) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    line, channel = lanes // CHANNELS, lanes % CHANNELS
    length, view_length = tl.load(fields).to(tl.int32), tl.load(fields + 3)
    mask = (line < tl.load(fields + 5)) & (positions < view_length)
    scale = length.to(tl.float32) / tl.load(fields + 1).to(tl.float32)
    filter_scale = tl.maximum(scale, 1.0)
    gaps = tl.where(positions < view_length // 2, 0, tl.load(fields + 4))
    center = ((positions + tl.load(fields + 2) + gaps).to(tl.float32) + 0.5) * scale
    source = sources + tl.load(fields + 10) + line * tl.load(fields + 7) + channel
    step = tl.load(fields + 6).to(tl.int32)

    source_index = tl.floor(center - 2 * filter_scale + 0.5).to(tl.int32)
    total, weights = tl.zeros((LANES, POSITIONS), tl.float32), tl.zeros((1, POSITIONS), tl.float32)
    taps_left = tl.where(tl.program_id(1) * POSITIONS < view_length, tl.ceil(4 * filter_scale), 0.0)
    while taps_left > 0:
        x = tl.abs((source_index.to(tl.float32) + 0.5 - center) / filter_scale)
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
        inside = (source_index >= 0) & (source_index < length) & (x < 2)
        weight = tl.where(inside, weight, 0.0)
        total += weight * tl.load(source + source_index * step, mask & inside, 0).to(tl.float32)
        weights += weight
        source_index += 1
        taps_left -= 1

    level = tl.clamp(total / tl.where(positions < view_length, weights, 1.0) + 0.5, 0.0, 255.0)
    target = targets + tl.load(fields + 11) + line * tl.load(fields + 9) + channel
    tl.store(target + positions * tl.load(fields + 8), level.to(tl.uint8), mask)
