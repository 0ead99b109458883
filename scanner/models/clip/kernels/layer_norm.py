"""LayerNorm, an optional block Hadamard rotation and quantization, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scanner.models.clip.int8 import INT8_MAX, ROTATION_WIDTH
from scanner.models.clip.linear import FP8, FP8_MAX, MIN_PEAK

ROWS_PER_PROGRAM, WARP_COUNT = 4, 4
QUANTIZED_MAX = {torch.int8: float(INT8_MAX), FP8: FP8_MAX}


def apply_layer_norm(
    x_NW: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    rotation: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """Return the normalized rows as `dtype`, and each row's scale if that is an 8-bit type.

    `rotation` is one float16 block of a block-diagonal matrix to apply before quantizing.
    """
    row_count, width = x_NW.shape
    output = torch.empty_like(x_NW, dtype=dtype)
    scales = torch.empty(row_count, device=x_NW.device) if dtype in QUANTIZED_MAX else None
    _layer_norm_kernel[(triton.cdiv(row_count, ROWS_PER_PROGRAM),)](
        x_NW, gain, shift, rotation, output, scales, row_count, eps,
        WIDTH=width,
        ROWS=ROWS_PER_PROGRAM,
        GROUPS=triton.next_power_of_2(triton.cdiv(width, ROTATION_WIDTH)),
        GROUP_WIDTH=ROTATION_WIDTH,
        MIN_PEAK=MIN_PEAK,
        QUANTIZED_MAX=QUANTIZED_MAX.get(dtype, 0.0),
        num_warps=WARP_COUNT,
        enable_fp_fusion=True,
    )  # fmt: skip
    return output, scales


@triton.jit(do_not_specialize=["row_count"])  # type: ignore[untyped-decorator]
def _layer_norm_kernel(
    inputs: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    rotation: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    MIN_PEAK: tl.constexpr,
    QUANTIZED_MAX: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, GROUPS * GROUP_WIDTH)[None, :]
    in_width = columns < WIDTH
    offsets, mask = rows[:, None] * WIDTH + columns, (rows[:, None] < row_count) & in_width
    x = tl.load(inputs + offsets, mask, 0.0).to(tl.float32)
    x = tl.where(in_width, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    x = x * tl.load(gain + columns, in_width, 0.0) + tl.load(shift + columns, in_width, 0.0)
    if rotation is not None:
        lanes = tl.arange(0, GROUP_WIDTH)
        matrix = tl.load(rotation + lanes[:, None] * GROUP_WIDTH + lanes[None, :])
        groups = tl.reshape(x.to(tl.float16), (ROWS * GROUPS, GROUP_WIDTH))
        x = tl.reshape(tl.dot(groups, matrix).to(tl.float16), x.shape).to(tl.float32)
    if QUANTIZED_MAX > 0:
        scale = tl.maximum(tl.max(tl.abs(x), 1), MIN_PEAK) / QUANTIZED_MAX
        tl.store(scales + rows, scale, rows < row_count)
        x *= (1.0 / scale)[:, None]
        if outputs.dtype.element_ty == tl.int8:
            # Adding 1.5 * 2**23 rounds to nearest, and leaves the integer in the low bits.
            x = (x + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(outputs + offsets, x.to(outputs.dtype.element_ty), mask)
