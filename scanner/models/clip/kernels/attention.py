"""Self-attention over short sequences, with an online softmax as in FlashAttention (Dao, 2022).

An image has one class token and a square number of patches, such as 1 + 256, which a library
kernel pads to a further tile of keys. Here the first key initializes the softmax instead, and a
last tile of at most `MIN_TILE` queries is computed at that size.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

HEAD_WIDTH, MIN_TILE = tl.constexpr(64), tl.constexpr(16)
LOGIT_SCALE = tl.constexpr(64**-0.5 * 1.4426950408889634)  # includes log₂ e, for exp2


class TileConfig(NamedTuple):
    queries: int
    keys: int
    warp_count: int
    stage_count: int


TILE = TileConfig(64, 64, 4, 3)


def apply_attention(
    qkv: Tensor, length: int, causal: bool, dtype: torch.dtype, output_scale: float
) -> Tensor:
    """Return the heads' outputs times `output_scale`, as `dtype`.

    Args:
        qkv: Each token's queries, keys and values in float16, with sequences end to end.
        length: The number of tokens in each sequence.
        causal: Whether a token attends only to itself and earlier ones.
        dtype: float16 or FP8.
        output_scale: A factor applied before the cast.
    """
    width = qkv.shape[1] // 3
    output = qkv.new_empty(len(qkv), width, dtype=dtype)
    key_count = min(TILE.keys, max(triton.next_power_of_2(length - 1), MIN_TILE.value))
    grid = triton.cdiv(length, TILE.queries), width // HEAD_WIDTH.value, len(qkv) // length
    constants = width, length, causal, TILE.queries, key_count
    _attention_kernel[grid](
        qkv,
        output,
        output_scale,
        *constants,
        num_warps=TILE.warp_count,
        enable_fp_fusion=True,
        num_stages=TILE.stage_count,
    )
    return output


@triton.jit  # type: ignore[untyped-decorator]
def _attention_kernel(
    qkv: tl.tensor,
    output: tl.tensor,
    output_scale: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Each program computes one tile of queries, for one head of one sequence."""
    start, head, sequence = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    qkv += sequence.to(tl.int64) * (LENGTH * 3 * WIDTH) + head * HEAD_WIDTH
    output += sequence.to(tl.int64) * (LENGTH * WIDTH) + head * HEAD_WIDTH
    if LENGTH - start <= MIN_TILE:
        _attend(qkv, output, output_scale, start, WIDTH, LENGTH, CAUSAL, MIN_TILE, KEYS)
    else:
        _attend(qkv, output, output_scale, start, WIDTH, LENGTH, CAUSAL, QUERIES, KEYS)


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    qkv: tl.tensor,
    output: tl.tensor,
    output_scale: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    queries, channels = start + tl.arange(0, QUERIES)[:, None], tl.arange(0, HEAD_WIDTH)[None, :]
    q = tl.load(qkv + queries * (3 * WIDTH) + channels, queries < LENGTH, 0.0)
    first_key = tl.load(qkv + WIDTH + channels).to(tl.float32)
    peak = tl.sum(q.to(tl.float32) * first_key, 1) * LOGIT_SCALE
    total = tl.full((QUERIES,), 1.0, tl.float32)
    mixed = tl.zeros(q.shape, tl.float32) + tl.load(qkv + 2 * WIDTH + channels).to(tl.float32)
    for key_start in range(1, LENGTH, KEYS):
        keys = key_start + tl.arange(0, KEYS)
        offsets = tl.minimum(keys, LENGTH - 1)[:, None] * (3 * WIDTH) + channels
        logits = tl.dot(q, tl.trans(tl.load(qkv + WIDTH + offsets)))
        if CAUSAL:
            logits = tl.where(keys[None, :] <= queries, logits, -float("inf"))
        elif (LENGTH - 1) % KEYS:
            logits = tl.where(keys[None, :] < LENGTH, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1) * LOGIT_SCALE)
        weights, decay = tl.exp2(logits * LOGIT_SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        values = tl.load(qkv + 2 * WIDTH + offsets)
        mixed = tl.dot(weights.to(tl.float16), values, mixed * decay[:, None])
    mixed = (mixed * (output_scale / total)[:, None]).to(output.dtype.element_ty)
    tl.store(output + queries * WIDTH + channels, mixed, queries < LENGTH)
