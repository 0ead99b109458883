"""Helpers for fitted parameters: one flat dictionary with dotted keys, as safetensors stores it.

Importing this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.schema import SCORE_DECIMALS

if TYPE_CHECKING:
    import torch
    from torch import Tensor

type TensorDict = dict[str, Tensor]

# The first components of the keys that belong to no check. Any other is a `Check.name`.
RESERVED_PREFIXES = frozenset(
    {
        "denoisers",
        "label_model",
        "omitted",
        "p_values",
        "signature",
        "tails",
        "whitening",
        "zero_shot",
    }
)


def select_by_prefix(tensors: TensorDict, prefix: str) -> TensorDict:
    """Return the tensors whose keys start with `prefix` and a dot, with both removed."""
    start = f"{prefix}."
    return {key[len(start) :]: tensor for key, tensor in tensors.items() if key.startswith(start)}


def add_prefix(prefix: str, tensors: TensorDict) -> TensorDict:
    """Return `tensors` with `prefix` and a dot before each key."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


def to_float64(tensors: TensorDict) -> TensorDict:
    """Cast the floating-point tensors to float64. Large ones are stored as float16."""
    return {
        key: tensor.double() if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
    }


def to_arrays(tensors: TensorDict) -> dict[str, NDArray[Any]]:
    """Convert CPU tensors to contiguous arrays of the same dtypes."""
    return {key: tensor.contiguous().numpy() for key, tensor in tensors.items()}


def from_arrays(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> TensorDict:
    """Copy `arrays` to `device`, with floating-point values as float64."""
    import torch

    return to_float64({key: torch.tensor(array, device=device) for key, array in arrays.items()})


def to_float_column(values_N: Tensor, decimals: int | None = SCORE_DECIMALS) -> pa.Array:
    """Return a float64 column, rounded to `decimals`, with NULL where a value is not finite."""
    values = values_N.double().cpu().numpy()
    return pa.array(values.round(decimals) if decimals else values, mask=~np.isfinite(values))
