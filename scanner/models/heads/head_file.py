"""Reads the weights of `--head`: safetensors, a PyTorch state dict, or a NumPy archive.

No format runs code: torch loads with `weights_only`, and NumPy without `allow_pickle`.
"""

import io
import logging
import re
import warnings
from collections.abc import Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanner.errors import RefusedError
from scanner.models.heads.head import ACTIVATIONS, Head, Layer
from scanner.storage.location import Location

logger = logging.getLogger(__name__)

MAX_HEAD_FILE_BYTES = 64 << 20
MAX_OUTPUT_COUNT = 100
DEFAULT_ACTIVATION = "relu"
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
SAFETENSORS_HEADER_OFFSET = 8  # the length of its JSON header comes first
_TENSOR_NAME_PATTERN = re.compile(r"(?P<layer>.*?)[._]?(?P<kind>weight|bias)")

type Tensors = Mapping[str, NDArray[Any]]


class _HeadFileError(ValueError):
    """The message completes a sentence whose subject is the file."""


def read_head_bytes(file: Location, option: str) -> bytes:
    """Return the content of the file that `option` names.

    Raises:
        RefusedError: It is not a file, or is larger than MAX_HEAD_FILE_BYTES.
    """
    if file.get_entry_type() != "file":
        raise RefusedError(f"{option}: {file} is not a file.")
    if file.get_version().size > MAX_HEAD_FILE_BYTES:
        raise RefusedError(f"{option}: {file} is larger than {MAX_HEAD_FILE_BYTES >> 20} MiB.")
    return file.read_bytes()


def parse_head(
    content: bytes, option: str, input_size: int, *, activation: str | None, normalize: bool
) -> Head:
    """Build a head from the `weight` and `bias` tensors of its linear layers.

    Args:
        content: The file.
        option: The option with its value, for messages.
        input_size: The length of the run's embeddings.
        activation: The value of `--activation`, which a file of weights does not record.
        normalize: Whether the head takes embeddings of unit length.

    Raises:
        RefusedError: The file has anything else, its layers do not fit together, or `activation`
            is None and the layers' names contradict the default.
    """
    try:
        layers = _order_layers(_group_layers(_load_tensors(content)), input_size)
        if activation is None and len(layers) > 1:
            _validate_default_activation([*layers])
            logger.warning(
                f"{option} has {len(layers)} layers, and its file does not say what is between "
                f"them. Assuming --activation {DEFAULT_ACTIVATION}."
            )
    except _HeadFileError as error:
        raise RefusedError(f"{option} {error}.") from None
    head_layers = (*layers.values(),)
    if activation == "none":
        head_layers = (reduce(Layer.compose, head_layers),)
    return Head(head_layers, activation or DEFAULT_ACTIVATION, normalizes_input=normalize)


def validate_activation(activation: str | None) -> None:
    """Raise RefusedError unless `activation` is None or a key of ACTIVATIONS."""
    if activation is not None and activation not in ACTIVATIONS:
        names = ", ".join(ACTIVATIONS)
        raise RefusedError(f"--activation must be one of {names}, not {activation!r}.")


def _load_tensors(content: bytes) -> Tensors:
    try:
        if content.startswith(b"{", SAFETENSORS_HEADER_OFFSET):
            return _load_safetensors(content)
        if content.startswith(b"PK") and b".npy" in content[:512]:  # the first member's name
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                return dict(archive)
        return _load_state_dict(content)
    except Exception:  # each parser raises types of its own, and torch's message advises unpickling
        raise _HeadFileError(
            "is not a safetensors file, an .npz archive, or a PyTorch state dict of plain tensors. "
            "A pickled model is never loaded: save its state_dict() instead"
        ) from None


def _load_safetensors(content: bytes) -> Tensors:
    import safetensors.numpy

    try:
        return safetensors.numpy.load(content)
    except (KeyError, TypeError):  # NumPy has no bfloat16
        import safetensors.torch

        return _convert_tensors(safetensors.torch.load(content))


def _load_state_dict(content: bytes) -> Tensors:
    import torch

    with warnings.catch_warnings(action="ignore"):  # about the pickle protocol of other files
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    return _convert_tensors(next((state[key] for key in CHECKPOINT_KEYS if key in state), state))


def _convert_tensors(tensors: Mapping[str, Any]) -> Tensors:
    return {str(name): tensor.detach().float().numpy() for name, tensor in tensors.items()}


def _group_layers(tensors: Tensors) -> dict[str, Layer]:
    """Return the layers by name, with the numbers in the names in ascending order."""
    arrays: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in tensors.items():
        if not (match := _TENSOR_NAME_PATTERN.fullmatch(name)):
            raise _HeadFileError(f"has the tensor {name!r}, which is no layer's weight or bias")
        if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
            raise _HeadFileError(f"has a value in {name!r} that is not a finite number")
        arrays.setdefault(match["layer"], {})[match["kind"]] = array
    layers = {}
    for name in sorted(arrays, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(9), name)):
        weight, bias = arrays[name].get("weight", np.empty(0)), arrays[name].get("bias")
        output_count = len(weight) if weight.ndim == 2 else 1
        is_matrix = weight.ndim == 2 or (weight.ndim == 1 and len(arrays) == 1)
        if not (is_matrix and weight.size) or (bias is not None and bias.size != output_count):
            raise _HeadFileError(
                f"has the layer {name!r}, which is not a linear layer with a weight of shape "
                "(outputs, inputs)"
            )
        layers[name] = Layer.create(weight, 0 if bias is None else bias)
    if not layers:
        raise _HeadFileError("has no tensors")
    return layers


def _order_layers(layers: dict[str, Layer], input_size: int) -> dict[str, Layer]:
    """Keep the order of the names if the shapes allow it, and otherwise chain the shapes."""
    shapes = {name: layer.weight_OI.shape for name, layer in layers.items()}
    widths = [input_size, *(shape[0] for shape in shapes.values())]
    names, width = [*layers], widths[-1]
    if [shape[1] for shape in shapes.values()] != widths[:-1]:
        names, width = [], input_size
        while candidates := [
            name for name in shapes if name not in names and shapes[name][1] == width
        ]:
            names.append(min(candidates, key=lambda name: shapes[name][0] != shapes[name][1]))
            width = shapes[names[-1]][0]
    if len(names) < len(layers):
        description = ", ".join(f"{inputs} to {outputs}" for outputs, inputs in shapes.values())
        raise _HeadFileError(
            f"has layers that map {description}, but the run's embeddings have {input_size} "
            "dimensions. A head fits only the model that it was trained on"
        )
    if width > MAX_OUTPUT_COUNT:
        raise _HeadFileError(f"has {width:,} outputs, and the limit is {MAX_OUTPUT_COUNT}")
    return {name: layers[name] for name in names}


def _validate_default_activation(layer_names: list[str]) -> None:
    """`nn.Sequential` numbers all modules, so there is none between consecutive numbers."""
    numbers = [name.rpartition(".")[2] for name in layer_names]
    if all(map(str.isdecimal, numbers)):
        steps = {second - first for first, second in pairwise(map(int, numbers))}
        if 1 in steps and len(steps) > 1:
            raise _HeadFileError(
                f"has the layers {', '.join(layer_names)}, of which some have nothing between "
                "them. If the others have only dropout, pass --activation none"
            )
