"""The interface of `CpuEncoder`, `CudaEncoder` and `OpenClipEncoder`."""

from typing import Protocol

from torch import Tensor

from scanner.models.cuda import TensorFuture


class Encoder(Protocol):
    """Runs a CLIP model on batches of at least one row.

    The methods return before the computation ends where they can, so that batches overlap. Each
    row of a result is the raw float32 embedding followed by any hidden features, on the device.
    Several threads may call them, if on a GPU all use the same stream.
    """

    def encode_images(self, pixels_BHWC: Tensor) -> TensorFuture:
        """Start encoding uint8 crops, which are on the CPU or on the model's device."""

    def encode_captions(self, tokens_BT: Tensor) -> TensorFuture:
        """Start encoding token ids, which are on the CPU."""
