"""Which exceptions of a worker are recovered from, and which are reported as bugs."""

import importlib

import pyarrow as pa
import pytest
import torch

from scanner.errors import OutageError, RefusedError, StorageError, WorkerError
from scanner.execution.failures import Failure, FailureKind


def classify_exception_of(function):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        function()
    return Failure.from_exception(raised.value).kind


@pytest.mark.parametrize(
    ("error", "expected_kind"),
    [
        (RefusedError("invalid model"), FailureKind.FATAL),
        (StorageError("disk full"), FailureKind.RETRYABLE),
        (OutageError("no response"), FailureKind.RETRYABLE),
        (torch.OutOfMemoryError("CUDA out of memory"), FailureKind.RETRYABLE),
        (MemoryError(), FailureKind.CRASH),
        (pa.ArrowMemoryError("malloc failed"), FailureKind.CRASH),
        (ChildProcessError("a loader process died"), FailureKind.CRASH),
        (TimeoutError(), FailureKind.CRASH),
        (OSError("libcudnn.so.9: cannot open shared object file"), FailureKind.CRASH),
        (ModuleNotFoundError(name="faiss"), FailureKind.CRASH),
        (torch.AcceleratorError("an illegal memory access"), FailureKind.CRASH),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), FailureKind.CRASH),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), FailureKind.CRASH),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), FailureKind.CRASH),
        (RuntimeError("can't start new thread"), FailureKind.CRASH),
        (KeyError("width"), FailureKind.BUG),
        (KeyError("CUDA"), FailureKind.BUG),
        (AssertionError(), FailureKind.BUG),
        (pa.ArrowInvalid("schemas differ"), FailureKind.BUG),
        (RuntimeError("found at least two devices, cuda:0 and cpu!"), FailureKind.BUG),
        (ImportError(name="scanner.schema"), FailureKind.BUG),
    ],
    ids=repr,
)
def test_exception_is_classified(error, expected_kind):
    assert Failure.from_exception(error).kind is expected_kind


def test_torch_allocation_failure_is_a_crash_and_shape_mismatch_is_a_bug():
    assert classify_exception_of(lambda: torch.empty(2**58)) is FailureKind.CRASH
    assert classify_exception_of(lambda: torch.ones(2) @ torch.ones(3)) is FailureKind.BUG


def test_wrapped_memory_error_is_a_crash():
    error = ValueError("compilation failed")
    error.__cause__ = MemoryError()
    assert Failure.from_exception(error).kind is FailureKind.CRASH


def test_any_exception_from_importing_a_library_is_a_crash(tmp_path, monkeypatch):
    (tmp_path / "broken_library.py").write_text("raise ValueError('binary incompatibility')")
    monkeypatch.syspath_prepend(tmp_path)
    kind = classify_exception_of(lambda: importlib.import_module("broken_library"))
    assert kind is FailureKind.CRASH


def test_bug_in_a_loader_process_keeps_its_traceback():
    failure = Failure.from_exception(WorkerError("KeyError: 'width'", "the loader's traceback"))
    assert failure == Failure(FailureKind.BUG, "KeyError: 'width'", "the loader's traceback")
