"""A linear or MLP head on CLIP's image embedding, in NumPy.

Shape suffixes: N rows, D embedding dimensions, I and O a layer's inputs and outputs.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

type Float32Array = NDArray[np.float32]

_SETTINGS_KEY = "settings"  # a tensor, because safetensors writes metadata in a random order


def _apply_sigmoid(values: Float32Array) -> Float32Array:
    return (1 + np.tanh(values / 2)) / 2


def _apply_gelu(values: Float32Array) -> Float32Array:
    from scipy.special import ndtr  # slow to import

    return np.asarray(values * ndtr(values))


ACTIVATIONS: dict[str, Callable[[Float32Array], Float32Array]] = {
    "relu": lambda values: np.maximum(values, 0),
    "gelu": _apply_gelu,
    "silu": lambda values: values * _apply_sigmoid(values),
    "tanh": np.tanh,
    "sigmoid": _apply_sigmoid,
    "none": lambda values: values,
}


class Layer(NamedTuple):
    """An affine map, in the layout of `torch.nn.Linear`."""

    weight_OI: Float32Array
    bias_O: Float32Array

    @classmethod
    def create(cls, weight: NDArray[Any], bias: NDArray[Any] | float = 0) -> Self:
        """Convert arrays of any type. A vector is the weight of a single output."""
        weight_OI = np.ascontiguousarray(np.atleast_2d(weight), np.float32)
        return cls(weight_OI, np.full(len(weight_OI), np.ravel(bias), np.float32))

    def compose(self, next_layer: "Layer") -> Self:
        """Return the single layer that equals this one followed by `next_layer`."""
        weight_OI, bias_O = next_layer
        return self.create(weight_OI @ self.weight_OI, weight_OI @ self.bias_O + bias_O)


@dataclass(frozen=True, eq=False)
class Head:
    """A sequence of layers.

    Attributes:
        activation: The key in ACTIVATIONS of the function between two layers.
        output_activation: That of the function after the last layer.
        normalizes_input: Whether the first layer takes the embedding scaled to unit length.
    """

    layers: tuple[Layer, ...]
    activation: str = "none"
    output_activation: str = "none"
    normalizes_input: bool = True

    @property
    def output_count(self) -> int:
        """The width of the last layer."""
        return len(self.layers[-1].bias_O)

    def rotate_input(self, rotation_DD: NDArray[Any]) -> Self:
        """Return the head that takes `embeddings @ rotation_DD`, for an orthogonal matrix."""
        first_layer, *other_layers = self.layers
        rotated_layer = Layer.create(first_layer.weight_OI @ rotation_DD, first_layer.bias_O)
        return replace(self, layers=(rotated_layer, *other_layers))

    def compute_outputs(self, embeddings_ND: Float32Array, norms_N: Float32Array) -> Float32Array:
        """Return the (N, output_count) outputs for raw embeddings, whose lengths are `norms_N`."""
        first_layer, *other_layers = self.layers
        values_NO = embeddings_ND @ first_layer.weight_OI.T
        if self.normalizes_input:
            values_NO /= norms_N[:, None]
        values_NO += first_layer.bias_O
        for weight_OI, bias_O in other_layers:
            values_NO = ACTIVATIONS[self.activation](values_NO) @ weight_OI.T + bias_O
        return ACTIVATIONS[self.output_activation](values_NO)

    def to_bytes(self) -> bytes:
        """Return the content of a safetensors file, which is the same for equal heads."""
        settings = {name: value for name, value in vars(self).items() if name != "layers"}
        tensors: dict[str, NDArray[Any]] = {
            _SETTINGS_KEY: np.frombuffer(json.dumps(settings).encode(), np.uint8)
        }
        for index, (weight_OI, bias_O) in enumerate(self.layers):
            tensors |= {f"{index}.weight": weight_OI, f"{index}.bias": bias_O}
        return safetensors.numpy.save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Invert `to_bytes`."""
        tensors = safetensors.numpy.load(content)
        settings = json.loads(tensors.pop(_SETTINGS_KEY).tobytes())
        layers = tuple(
            Layer(tensors[f"{index}.weight"], tensors[f"{index}.bias"])
            for index in range(len(tensors) // 2)
        )
        return cls(layers, **settings)
