"""The errors after which a worker continues on a slower path."""

import subprocess
import sys


def get_compile_errors() -> tuple[type[Exception], ...]:
    """Return what compiling or launching a kernel raises on a node that cannot run it.

    torch, TorchDynamo and Triton's search for a C compiler raise `RuntimeError`. A missing library
    raises `ImportError` or `OSError`, and a failed C compiler `SubprocessError`.
    """
    triton_errors = sys.modules.get("triton.errors")
    errors = RuntimeError, ImportError, OSError, subprocess.SubprocessError
    return (*errors, triton_errors.TritonError) if triton_errors else errors
