"""Log handlers: standard error in the driver, and a warning buffer in a worker.

Each module logs to `logging.getLogger(__name__)`. The handlers attach to the package's logger.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tqdm import tqdm

from scanner.utils.text import sanitize_for_terminal

# Pass as `extra=` to print a warning even if the same text was already printed.
ALLOW_REPEAT = {"allow_repeat": True}

_package_logger = logging.getLogger("scanner")

# tqdm's default lock starts a resource tracker process, which prints a warning after a crash.
tqdm.set_lock(threading.RLock())


class _StderrHandler(logging.Handler):
    """Prints sanitized records above the progress bar while any command is running."""

    def __init__(self) -> None:
        super().__init__()
        self._scope_lock = threading.Lock()
        self._quiet_flags: list[bool] = []  # one for each open `log_to_stderr` block
        self._printed_warnings: set[str] = set()
        self._saved_level, self._saved_propagate = logging.NOTSET, True

    @property
    def is_verbose(self) -> bool:
        return bool(self._quiet_flags) and not any(self._quiet_flags)

    def enter_scope(self, quiet: bool) -> None:
        with self._scope_lock:
            if not self._quiet_flags:
                self._printed_warnings.clear()
                self._saved_level = _package_logger.level
                self._saved_propagate = _package_logger.propagate
                _package_logger.setLevel(min(_package_logger.getEffectiveLevel(), logging.INFO))
                _package_logger.propagate = False  # see `_forward_to_root`
                _package_logger.addHandler(self)
            self._quiet_flags.append(quiet)

    def exit_scope(self, quiet: bool) -> None:
        with self._scope_lock:
            self._quiet_flags.remove(quiet)
            if not self._quiet_flags:
                _package_logger.removeHandler(self)
                _package_logger.setLevel(self._saved_level)
                _package_logger.propagate = self._saved_propagate

    def emit(self, record: logging.LogRecord) -> None:
        if self._saved_propagate:
            _forward_to_root(record)
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            if message in self._printed_warnings and not getattr(record, "allow_repeat", False):
                return
            self._printed_warnings.add(message)
            message = f"Warning: {message}"
        elif record.levelno < logging.INFO or not self.is_verbose:
            return
        tqdm.write(sanitize_for_terminal(message), file=sys.stderr)


def _forward_to_root(record: logging.LogRecord) -> None:
    """Propagate `record` to the application's handlers, except those that write to the console.

    Any library that calls `logging.info` installs such a handler on the root logger. It would
    print each record a second time, unredacted, and in quiet mode too.
    """
    console_streams = (sys.stderr, sys.__stderr__, sys.stdout, sys.__stdout__)
    for handler in logging.getLogger().handlers:
        is_console = getattr(handler, "stream", handler) in console_streams
        if not is_console and record.levelno >= handler.level:
            handler.handle(record)


_stderr_handler = _StderrHandler()


@contextmanager
def log_to_stderr(*, quiet: bool = False) -> Iterator[None]:
    """Print the package's log records to standard error for the duration of the block.

    Credentials are redacted. Each distinct warning is printed once per outermost block, with the
    prefix "Warning: ". Blocks may nest, as when one command calls another.

    Args:
        quiet: Hide INFO records and progress. A nested block cannot undo this.
    """
    _stderr_handler.enter_scope(quiet)
    try:
        yield
    finally:
        _stderr_handler.exit_scope(quiet)


def is_verbose() -> bool:
    """Return whether a `log_to_stderr` block is open and none of the open blocks is quiet."""
    return _stderr_handler.is_verbose


class WarningCollector(logging.Handler):
    """Buffers the package's warnings in a worker, which returns them for the driver to log.

    Use it as a context manager, or call `install` to attach it for the life of the process.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: dict[str, None] = {}  # an ordered set
        self._messages_lock = threading.Lock()
        self._saved_propagate = True

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, *_: object) -> None:
        _package_logger.removeHandler(self)
        _package_logger.propagate = self._saved_propagate

    def install(self) -> Self:
        """Attach this handler to the package's logger, in place of the root logger's handlers."""
        self._saved_propagate, _package_logger.propagate = _package_logger.propagate, False
        _package_logger.addHandler(self)
        return self

    def emit(self, record: logging.LogRecord) -> None:
        with self._messages_lock:
            self._messages[record.getMessage()] = None

    def drain(self) -> list[str]:
        """Return the distinct messages logged since the previous call, oldest first."""
        with self._messages_lock:
            messages, self._messages = self._messages, {}
        return list(messages)
