"""Classifies a worker's exceptions, which decides how the dispatcher recovers."""

import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from scanner.errors import (
    RefusedError,
    ShardscanError,
    StorageError,
    WorkerError,
    describe_error,
    iter_causes,
)
from scanner.storage.system_errors import find_system_error

PACKAGE_NAME = __name__.partition(".")[0]
# cuBLAS, cuDNN, Triton, faiss, oneDNN, torch's CPU allocator and `threading` raise a plain
# RuntimeError for a device error or an exhausted resource, so only the message identifies one.
RESOURCE_ERROR_PATTERN = re.compile(
    r"CUDA|CUBLAS|CUDNN|cuDNN|NVIDIA|NVML|\bcuda[A-Z]|bad_alloc|(can't|Cannot) allocate memory"
    r"|not enough memory|can't start new thread|could not (create|execute) a primitive"
)


class FailureKind(Enum):
    """The cause of a failed request, as far as recovery is concerned."""

    FATAL = auto()  # a refusal, which a retry would repeat
    RETRYABLE = auto()  # storage or GPU memory is unavailable: the task and the worker are valid
    CRASH = auto()  # the process died, timed out or is in an unknown state, so it is replaced
    BUG = auto()  # a programming error, which ends the command without a retry


@dataclass(frozen=True)
class Failure:
    """The reply that replaces an exception, since not every exception can be pickled.

    Attributes:
        kind: Selects the recovery.
        message: The error on one line, redacted.
        traceback_text: The worker's redacted traceback, if `kind` is BUG.
        warnings: What the worker logged since its previous reply.
    """

    kind: FailureKind
    message: str
    traceback_text: str = ""
    warnings: Sequence[str] = ()

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        """Classify `error`. Any exception that has no known external cause is a BUG."""
        message = describe_error(error)
        torch = sys.modules.get("torch")
        # `torch` is only partly initialized while another thread is importing it.
        if isinstance(error, getattr(torch, "OutOfMemoryError", ())):
            return cls(FailureKind.RETRYABLE, f"The GPU has too little free memory: {message}")
        if isinstance(error, RefusedError):
            return cls(FailureKind.FATAL, message)
        if isinstance(error, StorageError) or find_system_error(error):
            return cls(FailureKind.RETRYABLE, message)
        if isinstance(error, WorkerError):
            return cls(FailureKind.BUG, error.summary, error.traceback_text)
        if isinstance(error, ShardscanError) or any(map(_is_environment_error, iter_causes(error))):
            return cls(FailureKind.CRASH, message)
        bug = WorkerError.from_exception(error)
        return cls(FailureKind.BUG, bug.summary, bug.traceback_text)

    def raise_if_bug(self) -> None:
        """Raise WorkerError, with the worker's traceback, if `kind` is BUG."""
        if self.kind is FailureKind.BUG:
            raise WorkerError(self.message, self.traceback_text)


def _is_environment_error(error: BaseException) -> bool:
    """Return whether the node's memory, OS, device or installed libraries caused `error`."""
    if isinstance(error, ImportError):
        return not _is_own_module(error.name or "")
    return (
        isinstance(error, MemoryError | OSError)  # includes the death of a child process
        or _is_device_error(error)
        or _is_from_library_import(error)
    )


def _is_device_error(error: BaseException) -> bool:
    torch, cuda = sys.modules.get("torch"), sys.modules.get("torch.cuda")
    error_types = (
        getattr(torch, "AcceleratorError", ()),
        getattr(torch, "OutOfMemoryError", ()),
        getattr(cuda, "CudaError", ()),
        getattr(cuda, "DeferredCudaCallError", ()),
    )
    return isinstance(error, error_types) or (
        isinstance(error, RuntimeError) and bool(RESOURCE_ERROR_PATTERN.search(str(error)))
    )


def _is_from_library_import(error: BaseException) -> bool:
    """Detect a broken installation, whose import may raise an exception of any type."""
    return any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__spec__") is not None
        and not _is_own_module(frame.f_globals["__spec__"].name)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _is_own_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == PACKAGE_NAME
