"""Helpers for starting and tuning Python processes."""

import gc
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def start_python_process(
    entry_point: Callable[[], None], **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Run `entry_point` in a new interpreter.

    The child gets this process's `sys.path`. The working directory is not added to it, because
    a file there could shadow a module.

    Args:
        entry_point: A module-level function, which the child imports by name.
        **popen_options: Passed to `subprocess.Popen`.
    """
    module, name = entry_point.__module__, entry_point.__name__
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import {name}; {name}()"
    return subprocess.Popen([sys.executable, "-c", program, *sys.path], **popen_options)


def describe_exit_code(exit_code: int) -> str:
    """Return "exit code 1" or, for a negative `exit_code`, "signal 9 (Killed)"."""
    if exit_code < 0:
        return f"signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exit code {exit_code}"


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector for the duration of the block.

    Use it around code that creates millions of long-lived objects, such as importing torch. The
    collector would traverse them repeatedly and free nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
