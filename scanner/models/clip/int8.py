"""Rewrites a LayerNorm and the linear layer after it so that both operands round well to INT8.

With a the LayerNorm's output, m and s its channels' mean and standard deviation, and c the norms
of the weight's columns:

    k = √(s / c)        a·Wᵀ + b = ((a − m) / k · H) · (W·k · H)ᵀ + (b + m·Wᵀ)

k balances the two operands' channels, as in SmoothQuant (Xiao et al., 2023). H is a block-diagonal
Hadamard matrix, which spreads the remaining outliers, as in QuaRot (Ashkboos et al., 2024). The
identity is exact for any m and s, so they only affect the size of the rounding error.
Activations are then scaled per token, and weights per output.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from scanner.models.weights import ModelSpec

ROTATION_WIDTH = 64
INT8_MAX = 127


class NormLinear(NamedTuple):
    """The parameters of a LayerNorm and of the linear layer that it feeds."""

    gain: Tensor
    shift: Tensor
    weight: Tensor
    bias: Tensor


def get_norm_linears(block: Any) -> tuple[NormLinear, NormLinear]:
    """Return the inputs of an open_clip block's attention and of its MLP."""
    attention, up = block.attn, block.mlp.c_fc
    return (
        NormLinear(
            block.ln_1.weight, block.ln_1.bias, attention.in_proj_weight, attention.in_proj_bias
        ),
        NormLinear(block.ln_2.weight, block.ln_2.bias, up.weight, up.bias),
    )


def get_calibration_path(spec: ModelSpec) -> Path:
    """Return the file that `scripts/calibrate_int8.py` writes for a pinned model."""
    return Path(__file__).with_name("int8_calibration") / f"{spec.name}.safetensors"


def load_calibration(spec: ModelSpec) -> Tensor:
    """Return m and s, indexed by block, LayerNorm, statistic and channel."""
    statistics: Tensor = safetensors.torch.load_file(get_calibration_path(spec))["statistics"]
    return statistics


def build_rotation(device: torch.device) -> Tensor:
    """Return one block of H, in float64. It is symmetric and orthogonal."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < ROTATION_WIDTH:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.div(math.sqrt(ROTATION_WIDTH)).to(device)


def rotate_channels(x_NW: Tensor, rotation: Tensor) -> Tensor:
    """Return `x_NW`·H."""
    return (x_NW.reshape(-1, ROTATION_WIDTH) @ rotation).view(x_NW.shape)


def condition_for_int8(layer: NormLinear, statistics_2W: Tensor) -> NormLinear:
    """Return float64 parameters that give `layer`'s output if H is applied between the two."""
    gain, shift, weight, bias = (parameter.double() for parameter in layer)
    mean, std = statistics_2W.to(weight)
    divisor = (std.clamp(min=1e-4) / weight.norm(dim=0).clamp(min=1e-4)).sqrt()
    rotated = rotate_channels(weight * divisor, build_rotation(weight.device))
    return NormLinear(gain / divisor, (shift - mean) / divisor, rotated, bias + weight @ mean)
