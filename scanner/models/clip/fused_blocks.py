"""A transformer block as seven Triton kernels, for Hopper GPUs.

LayerNorm + quantize ─ qkv ─ attention ─ out + residual
LayerNorm + quantize ─ up + activation ─ down + residual
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scanner.models.clip.hidden_features import SequenceLayout
from scanner.models.clip.int8 import (
    INT8_MAX,
    NormLinear,
    build_rotation,
    condition_for_int8,
    get_norm_linears,
)
from scanner.models.clip.kernels.attention import apply_attention
from scanner.models.clip.kernels.layer_norm import apply_layer_norm
from scanner.models.clip.kernels.linear import apply_linear
from scanner.models.clip.linear import FP8, FP8_MAX, MIN_PEAK, Activation, Fp8Linear
from scanner.models.clip.towers import PrecisionPolicy, get_activation

# Attention's and the activation's outputs are multiplied by this before they are rounded to FP8,
# which keeps small values out of its subnormal range. The cast saturates.
FP8_ACTIVATION_SCALE = 4.0


@dataclass(frozen=True, kw_only=True)
class FusedPolicy(PrecisionPolicy):
    """Builds `FusedBlock`s on `device`: FP8 if `low_precision_linear` is, INT8 if calibrated."""

    device: torch.device

    def build_block(self, source: Any, index: int, *, is_last: bool, causal: bool) -> nn.Module:
        dtype = FP8 if self.low_precision_linear is Fp8Linear else torch.float16
        dtypes = [dtype] * 4
        statistics = None if self.calibration is None else self.calibration[index]
        if statistics is not None:
            dtypes[0] = dtypes[2] = torch.int8
        if is_last:  # only the pooled token passes these, and their rounding matters most
            dtypes[1:] = [torch.float16] * 3
        return FusedBlock(source, dtypes, statistics, self.device, causal=causal)


class FusedBlock(nn.Module):
    """A `towers.Block` for one group of sequences, which updates its input in place."""

    def __init__(
        self,
        source: Any,
        dtypes: list[torch.dtype],
        statistics: Tensor | None,
        device: torch.device,
        *,
        causal: bool,
    ) -> None:
        """`dtypes` are those of the operands of `qkv`, `out`, `up` and `down`."""
        super().__init__()
        self._causal, self._eps = causal, source.ln_1.eps
        self._activation: Activation = get_activation(source)
        self._qkv, self._up = (
            _NormLinear(NormLinear(*(x.to(device) for x in layer)), dtype, layer_statistics)
            for layer, dtype, layer_statistics in zip(
                get_norm_linears(source),
                dtypes[::2],
                (None, None) if statistics is None else statistics,
                strict=True,
            )
        )
        self._out, self._down = (
            _Linear(layer.weight.to(device), layer.bias.to(device), dtype)
            for layer, dtype in zip(
                (source.attn.out_proj, source.mlp.c_proj), dtypes[1::2], strict=True
            )
        )

    def forward(self, x_NW: Tensor, layout: SequenceLayout, keep_B: Tensor | None = None) -> Tensor:
        ((_, length),) = layout
        qkv = self._qkv.apply(x_NW, self._eps, "none", None)
        out = self._out
        attended_NW = apply_attention(qkv, length, self._causal, out.weight.dtype, out.input_scale)
        if keep_B is not None:
            x_NW, attended_NW = x_NW[keep_B], attended_NW[keep_B]
        out.accumulate(attended_NW, x_NW)
        self._down.accumulate(self._up.apply(x_NW, self._eps, self._activation, self._down), x_NW)
        return x_NW


def _quantize_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return `weight` as `dtype`, and each output's scale if that is an 8-bit type."""
    if dtype == torch.float16:
        return weight.half(), None
    peaks = weight.abs().amax(1).clamp(min=MIN_PEAK)
    scaled = weight * ((limit := FP8_MAX if dtype == FP8 else INT8_MAX) / peaks[:, None])
    return (scaled if dtype == FP8 else scaled.round()).to(dtype), (peaks / limit).float()


class _Linear:
    """A layer whose output is added to the residual stream. Its input has a fixed scale."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.input_scale = FP8_ACTIVATION_SCALE if dtype == FP8 else 1.0
        self.weight, scales = _quantize_weight(weight, dtype)
        self._bias, self._scales = bias, None if scales is None else scales / self.input_scale

    def accumulate(self, x_NK: Tensor, residual_NW: Tensor) -> None:
        apply_linear(
            x_NK, self.weight, self._bias, residual_NW, column_scales=self._scales, accumulate=True
        )


class _NormLinear:
    """A LayerNorm and the layer that it feeds, with a scale for each token if quantized."""

    def __init__(self, layer: NormLinear, dtype: torch.dtype, statistics_2W: Tensor | None) -> None:
        self._rotation = None
        if dtype == torch.int8:
            assert statistics_2W is not None
            layer = condition_for_int8(layer, statistics_2W)
            self._rotation = build_rotation(layer.weight.device).half()
        self._gain, self._shift = layer.gain.float(), layer.shift.float()
        self._weight, self._scales = _quantize_weight(layer.weight, dtype)
        self._bias = layer.bias.float()

    def apply(
        self, x_NW: Tensor, eps: float, activation: Activation, consumer: _Linear | None
    ) -> Tensor:
        """Return the output in the type and scale that `consumer` takes, or else as float16."""
        inputs, row_scales = apply_layer_norm(
            x_NW, self._gain, self._shift, eps, self._rotation, self._weight.dtype
        )
        dtype = consumer.weight.dtype if consumer else torch.float16
        output = x_NW.new_empty(len(x_NW), len(self._weight), dtype=dtype)
        apply_linear(
            inputs,
            self._weight,
            self._bias,
            output,
            row_scales=row_scales,
            column_scales=self._scales,
            activation=activation,
            output_scale=consumer.input_scale if consumer else 1.0,
        )
        return output
