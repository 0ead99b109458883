"""Exit codes, and the exceptions that shardscan reports to the user."""

import traceback
from collections.abc import Iterator
from enum import IntEnum
from typing import Self

from scanner.utils.redaction import redact_credentials


class ExitCode(IntEnum):
    """The exit codes of the `shardscan` command."""

    SUCCESS = 0
    POLICY_FAILED = 1
    REFUSED = 2
    UNREADABLE_SHARDS = 3
    STOPPED = 4
    INTERNAL_ERROR = 70  # EX_SOFTWARE. Python's default of 1 would mean POLICY_FAILED.
    INTERRUPTED = 130


class ShardscanError(Exception):
    """The base class of shardscan's errors. Credentials in the message are redacted.

    Attributes:
        exit_code: The exit code of a command that ends with this error.
    """

    exit_code = ExitCode.REFUSED

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class RefusedError(ShardscanError):
    """The request is invalid or cannot be carried out. No row was scanned."""


class StorageError(ShardscanError):
    """A file or directory could not be read, written or listed."""


class OutageError(StorageError):
    """The storage as a whole is unavailable. This implies nothing about the requested file."""

    exit_code = ExitCode.STOPPED


class UnreachableError(OutageError):
    """The storage has never served this process, or the OS cannot use it. Waiting is futile."""

    exit_code = ExitCode.REFUSED


class DamagedRunError(RefusedError, StorageError):
    """A file of a run or snapshot is missing or truncated. The message says how to rebuild it."""


class StoppedError(ShardscanError):
    """The command stopped partway. Completed work is kept, and the same command resumes it."""

    exit_code = ExitCode.STOPPED

    @classmethod
    def with_resume_hint(cls, cause: Exception) -> "StoppedError":
        """Return an error that has the message of `cause`, and says how to resume."""
        return cls(f"{cause}\nFinished work is kept. Run the same command again to resume.")


class WorkerError(ShardscanError):
    """A worker raised an unexpected exception, which indicates a bug and is not retried.

    The message consists of the summary followed by the worker's traceback.

    Attributes:
        summary: A one-line description of the exception.
        traceback_text: The formatted traceback from the worker process.
    """

    exit_code = ExitCode.INTERNAL_ERROR

    def __init__(self, message: str, traceback_text: str) -> None:
        self.summary = redact_credentials(message)
        self.traceback_text = redact_credentials(traceback_text)
        super().__init__(
            f"Internal error in a worker: {self.summary}\n{self.traceback_text.rstrip()}"
        )

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.summary, self.traceback_text)

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Capture `error` as text, since the exception itself may not be picklable."""
        return cls(describe_error(error), format_traceback(error))


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then each exception in its `__cause__` chain."""
    while error:
        yield error
        error = error.__cause__


def describe_error(error: BaseException) -> str:
    """Return a redacted one-line description of `error`.

    It starts with the exception's type, except for a ShardscanError or an OSError.
    """
    if isinstance(error, WorkerError):
        return error.summary
    os_message = error.strerror if isinstance(error, OSError) else None
    message = " ".join(redact_credentials(str(os_message or error)).split())
    if isinstance(error, ShardscanError | OSError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def format_traceback(error: BaseException) -> str:
    """Return the traceback of `error` as Python prints it, with credentials redacted."""
    return redact_credentials("".join(traceback.format_exception(error)))
