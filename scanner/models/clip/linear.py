"""Linear layers fused with the next operation: an activation, or a residual addition."""

from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["none", "gelu", "tanh_gelu", "quick_gelu"]
GELU_APPROXIMATIONS = {"gelu": "none", "tanh_gelu": "tanh"}
QUICK_GELU_SLOPE = 1.702
TYPICAL_TOKEN_COUNT = 512
MIN_BLAS_ROWS = 8  # fewer rows select another kernel, which rounds differently
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
MIN_PEAK = 1e-4  # prevents a division by zero for a row of zeros, in float16 too


class FusedLinear(nn.Module):
    """The portable layer, in the data type of its weights. `torch.compile` fuses it on a GPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none"):
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self._apply_weights(x)
        if self.activation in GELU_APPROXIMATIONS:
            x = functional.gelu(x, approximate=GELU_APPROXIMATIONS[self.activation])
        elif self.activation == "quick_gelu":
            x = x * torch.sigmoid(QUICK_GELU_SLOPE * x)
        return x if residual is None else x + residual

    @classmethod
    def build_mlp(cls, up: nn.Linear, activation: Activation, down: nn.Linear) -> list[nn.Module]:
        """Return the two layers of a block's MLP."""
        return [cls(up.weight, up.bias, activation), cls(down.weight, down.bias)]

    def _apply_weights(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Fp8Linear(FusedLinear):
    """Multiplies in FP8, with a scale for each token and each output channel.

    A row's scores are therefore independent of its batch, and no scale needs calibration.
    """

    peaks: Tensor
    fp8_max: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none"):
        rounded, peaks = _to_fp8(weight)
        # Stored as integers, since casting a block to float16 casts all of its float tensors.
        super().__init__(rounded.view(torch.uint8), bias, activation)
        self.register_buffer("peaks", peaks.T)
        self.register_buffer("fp8_max", torch.tensor(int(FP8_MAX)))

    def _apply_weights(self, x: Tensor) -> Tensor:
        rounded, peaks = _to_fp8(x)
        scale = self.fp8_max.float().reciprocal()  # keeps the sums within float16's range
        sums = torch._scaled_mm(rounded, self.weight.view(FP8).T, scale, scale, out_dtype=x.dtype)
        x = (sums * peaks * self.peaks).to(x.dtype)
        return x if self.bias is None else x + self.bias


def _to_fp8(x_NW: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row scaled to FP8's range, and its largest absolute value before scaling."""
    peaks_N1 = x_NW.abs().amax(1, keepdim=True).float().clamp(min=MIN_PEAK)
    return (x_NW * (FP8_MAX / peaks_N1)).to(FP8), peaks_N1


class BlasLinear(nn.Module):
    """The float32 layer for a CPU, on torch's BLAS, with an in-place activation or residual."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__()
        self._weight, self._bias, self._activation = weight, bias, activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if (row_count := len(x)) < MIN_BLAS_ROWS:
            x = functional.pad(x, (0, 0, 0, MIN_BLAS_ROWS - row_count))
        x = functional.linear(x, self._weight, self._bias)[:row_count]
        if self._activation in GELU_APPROXIMATIONS:
            return functional.gelu(x, approximate=GELU_APPROXIMATIONS[self._activation])
        if self._activation == "swish":
            return functional.silu(x, inplace=True)
        return x if residual is None else x.add_(residual)

    @classmethod
    def build_mlp(cls, up: nn.Linear, activation: Activation, down: nn.Linear) -> list[nn.Module]:
        """Return the two layers of a block's MLP."""
        if activation != "quick_gelu":
            return [cls(up.weight, up.bias, activation), cls(down.weight, down.bias)]
        # x·σ(kx) = swish(kx) / k, and swish needs only one pass over memory.
        k = QUICK_GELU_SLOPE
        return [cls(up.weight * k, up.bias * k, "swish"), cls(down.weight / k, down.bias)]


class PackedLinear(BlasLinear):
    """The float32 layer on oneDNN, with prepacked weights and a fused activation or residual."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_TOKEN_COUNT)
        super().__init__(packed, None if bias is None else bias.clone(), activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        if residual is not None:
            return cast(Tensor, linear.binary(x, residual, self._weight, self._bias, "add"))
        variant = GELU_APPROXIMATIONS.get(self._activation, "")
        activation = "gelu" if variant else self._activation
        return cast(Tensor, linear(x, self._weight, self._bias, activation, [], variant))


class Bfloat16Linear(PackedLinear):
    """Multiplies in bfloat16, at twice the speed. Sums, bias and residual stay in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> None:
        super().__init__(weight.bfloat16(), bias, activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = super().forward(x.bfloat16())
        if self._activation != "none":
            return x  # the next layer would only round it again
        return x.float() if residual is None else x.float().add_(residual)


LinearType = type[FusedLinear] | type[BlasLinear]


def select_float32_linear() -> type[BlasLinear]:
    """Return the fastest float32 layer for this processor."""
    # torch's BLAS does not use AVX-512 on AMD cores. Without AVX-512, oneDNN is slower than BLAS.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return PackedLinear if has_avx512 and torch.backends.mkldnn.is_available() else BlasLinear


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 natively. Emulation is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
