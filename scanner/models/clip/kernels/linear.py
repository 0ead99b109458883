"""A matrix product whose epilogue applies the scales, the bias, the activation and the residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scanner.models.clip.linear import QUICK_GELU_SLOPE, Activation

TILE_DEPTH_BYTES = 128
HALF_SLOPE = tl.constexpr(QUICK_GELU_SLOPE / 2)


class TileConfig(NamedTuple):
    """A persistent kernel has one program for each multiprocessor, which loops over tiles."""

    rows: int
    columns: int
    warp_count: int
    stage_count: int
    is_persistent: bool


TILE = TileConfig(128, 256, 8, 4, True)


def apply_linear(
    x_NK: Tensor,
    weight_WK: Tensor,
    bias_W: Tensor,
    output_NW: Tensor,
    *,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
    activation: Activation = "none",
    output_scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """Write activation(x · weightᵀ * scales + bias) to `output_NW`.

    Args:
        x_NK: float16, FP8 or INT8.
        weight_WK: Of the same type. W is a multiple of 256.
        bias_W: float32.
        output_NW: float16 or FP8.
        row_scales: The float32 scale of each row of `x_NK`.
        column_scales: The float32 scale of each row of `weight_WK`.
        activation: The function to apply.
        output_scale: A factor on the result of an activation.
        accumulate: Add to `output_NW` instead of overwriting it.
    """
    (row_count, depth), width = x_NK.shape, len(weight_WK)
    tile_depth = TILE_DEPTH_BYTES // x_NK.element_size()
    program_count = triton.cdiv(row_count, TILE.rows) * (width // TILE.columns)
    if TILE.is_persistent:
        multiprocessor_count = torch.cuda.get_device_properties(x_NK.device).multi_processor_count
        program_count = min(program_count, multiprocessor_count)
    _linear_kernel[(program_count,)](
        TensorDescriptor.from_tensor(x_NK, [TILE.rows, tile_depth]),
        TensorDescriptor.from_tensor(weight_WK, [TILE.columns, tile_depth]),
        TensorDescriptor.from_tensor(output_NW, [TILE.rows, TILE.columns // 2]),
        *(row_scales, column_scales, bias_W, output_scale, row_count),
        *(width, depth, activation, accumulate, TILE.is_persistent),
        num_warps=TILE.warp_count,
        enable_fp_fusion=True,
        num_stages=TILE.stage_count,
    )


@triton.jit(do_not_specialize=["row_count"])  # type: ignore[untyped-decorator]
def _linear_kernel(
    inputs: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    outputs: tl.tensor_descriptor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    output_scale: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = inputs.block_shape[0]
    COLUMNS: tl.constexpr = weights.block_shape[0]
    TILE_DEPTH: tl.constexpr = inputs.block_shape[1]
    tile_count = tl.cdiv(row_count, ROWS) * (WIDTH // COLUMNS)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=PERSISTENT):
        row, column = tile // (WIDTH // COLUMNS) * ROWS, tile % (WIDTH // COLUMNS) * COLUMNS
        sums = tl.zeros((ROWS, COLUMNS), tl.int32 if inputs.dtype == tl.int8 else tl.float32)
        for k in range(0, DEPTH, TILE_DEPTH):
            x, weight = inputs.load([row, k]), weights.load([column, k])
            sums = tl.dot(x, weight.T, sums, out_dtype=sums.dtype)
        # Storing half a tile at a time leaves shared memory for one more pipeline stage.
        halves = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            y, start = halves[half].to(tl.float32), column + half * (COLUMNS // 2)
            rows, columns = row + tl.arange(0, ROWS), start + tl.arange(0, COLUMNS // 2)
            if row_scales is not None:
                y *= tl.load(row_scales + rows, rows < row_count, 0.0)[:, None]
            if column_scales is not None:
                y *= tl.load(column_scales + columns)[None, :]
            y = _activate(y + tl.load(bias + columns)[None, :], output_scale, ACTIVATION)
            if ACCUMULATE:  # the copy engine adds, so the residual is never loaded
                outputs.atomic_add([row, start], y.to(outputs.dtype))
            else:
                outputs.store([row, start], y.to(outputs.dtype))


@triton.jit  # type: ignore[untyped-decorator]
def _activate(x: tl.tensor, scale: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "quick_gelu":  # σ(2z) = (1 + tanh z) / 2, and tanh is one instruction
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [HALF_SLOPE * x], tl.float32, is_pure=True, pack=1
        )
        x *= 0.5 * scale
        x += x * tanh
    elif ACTIVATION == "gelu":
        x *= 0.5 * scale * (1 + tl.erf(0.7071067811865476 * x))
    return x
