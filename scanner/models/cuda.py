"""CUDA streams and device support. Each function also accepts the CPU, where it does nothing."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Blocks until a tensor has been computed, and returns it.
TensorFuture = Callable[[], Tensor]


def find_gpu_error() -> str | None:
    """Return why torch cannot run on this process's GPU, or None if it can."""
    if not torch.cuda.is_available():
        return "there is no working driver, or this build of torch has no CUDA"
    major, minor = torch.cuda.get_device_capability()
    targets = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < min(targets, default=0):
        return f"this build of torch has no kernels for compute capability {major}.{minor}"
    return None


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a GPU that multiplies bfloat16 without emulation."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def create_priority_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Return a stream whose kernels do not queue behind the model's batches."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


def use_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    """Make `stream` the calling thread's current stream."""
    return torch.cuda.stream(stream) if stream else nullcontext()


def create_future(tensor: Tensor) -> TensorFuture:
    """Return a function that blocks until the current stream has computed `tensor`.

    The function returns `tensor`, safe to use on the stream of the thread that calls it.
    """
    if not tensor.is_cuda:
        return lambda: tensor
    event = torch.cuda.Event(blocking=True)  # waits without spinning
    event.record()

    def wait_for_tensor() -> Tensor:
        event.synchronize()
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    return wait_for_tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Enqueue a copy of `tensor` to `device`, without waiting for the current stream."""
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
