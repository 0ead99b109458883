"""INT8 in an image tower's `qkv` and `up` layers, for x86 cores that lack bfloat16."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from scanner.models.clip.int8 import (
    INT8_MAX,
    NormLinear,
    build_rotation,
    condition_for_int8,
    get_norm_linears,
    rotate_channels,
)
from scanner.models.clip.linear import (
    MIN_PEAK,
    QUICK_GELU_SLOPE,
    TYPICAL_TOKEN_COUNT,
    select_float32_linear,
)
from scanner.models.clip.towers import PrecisionPolicy

ZERO_POINT = 128  # oneDNN's activations are unsigned


def has_cpu_int8() -> bool:
    """Return whether oneDNN has vectorized INT8 products on this processor."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


@dataclass(frozen=True, kw_only=True)
class CpuInt8Policy(PrecisionPolicy):
    """For a QuickGELU tower whose sequences have `token_count` tokens, the class token first."""

    token_count: int

    def build_block(self, source: Any, index: int, *, is_last: bool, causal: bool) -> nn.Module:
        assert self.calibration is not None
        block = super().build_block(source, index, is_last=is_last, causal=causal)
        qkv, up = map(condition_for_int8, get_norm_linears(source), self.calibration[index])
        block.attention_norm = nn.Identity()
        block.qkv = Int8NormLinear(qkv, source.ln_1.eps, self.token_count)
        if not is_last:  # the last block's MLP receives only class tokens
            # `BlasLinear.build_mlp` has divided the next layer by the slope.
            up = up._replace(weight=up.weight * QUICK_GELU_SLOPE, bias=up.bias * QUICK_GELU_SLOPE)
            block.mlp_norm = nn.Identity()
            block.up = nn.Sequential(
                Int8NormLinear(up, source.ln_2.eps, self.token_count), nn.SiLU(inplace=True)
            )
        return block


class Int8NormLinear(nn.Module):
    """A conditioned LayerNorm and linear layer.

    Class tokens stay in float32: their errors reach the embedding directly, while attention
    averages those of the others.

    Args:
        layer: The result of `condition_for_int8`.
        eps: The LayerNorm's epsilon.
        token_count: The length of each sequence, whose first token is the class token.
    """

    def __init__(self, layer: NormLinear, eps: float, token_count: int) -> None:
        super().__init__()
        self._gain, self._shift, weight, self._bias = (parameter.float() for parameter in layer)
        self._eps, self._token_count = eps, token_count
        self._rotation = build_rotation(weight.device).float()
        self._class_layer = select_float32_linear()(weight, self._bias)
        # Without VNNI, the sum of two adjacent products saturates at 16 bits. It cannot if each
        # pair of rounded weights sums to at most 128, since 255 * 128 < 2**15.
        pair_sums = weight.unflatten(1, (-1, 2)).sum(2)
        peaks = torch.cat([weight, pair_sums], 1).abs().amax(1).clamp(min=MIN_PEAK)
        self._scales = peaks / INT8_MAX
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)
        rounded = (weight / self._scales[:, None]).round().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(
            rounded, [TYPICAL_TOKEN_COUNT, len(self._gain)]
        )

    def forward(self, x_NW: Tensor) -> Tensor:
        x_NW = functional.layer_norm(x_NW, self._gain.shape, self._gain, self._shift, self._eps)
        x_NW = rotate_channels(x_NW, self._rotation)
        class_outputs = self._class_layer(x_NW[:: self._token_count].contiguous())
        scales_N1 = x_NW.abs().amax(1, keepdim=True).clamp_(min=MIN_PEAK).div_(INT8_MAX)
        rounded = x_NW.div_(scales_N1).add_(ZERO_POINT + 0.5).to(torch.uint8)
        inputs, weights = (
            (rounded, 1.0, ZERO_POINT),
            (self._weight, self._scales, self._zero_points),
        )
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            *inputs, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(self._bias, outputs, scales_N1, out=outputs)
        outputs[:: self._token_count] = class_outputs
        return outputs
