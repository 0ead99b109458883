"""Recognizes the OS errors that concern a node or a whole mount, and not the file in use."""

import errno

from scanner.errors import UnreachableError, describe_error

# EIO is absent: one bad sector also causes it, and must not stop every scan.
SYSTEM_ERRNO_NAMES = (
    *("ENOSPC", "EDQUOT", "EROFS"),  # a full or read-only disk
    *("EMFILE", "ENFILE", "ENOMEM", "ENOBUFS"),  # an exhausted resource
    *("ESTALE", "ENOTCONN", "ENODEV", "ESHUTDOWN", "ETIMEDOUT"),  # a lost NFS, SMB or FUSE mount
    *("ECONNABORTED", "ECONNREFUSED", "ECONNRESET"),
    *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    *("EKEYEXPIRED", "EKEYREVOKED", "ENOKEY"),  # a mount's Kerberos ticket, on Linux only
)
SYSTEM_ERRNOS = {getattr(errno, name) for name in SYSTEM_ERRNO_NAMES if hasattr(errno, name)}


def find_system_error(error: BaseException | None) -> OSError | None:
    """Return the OSError with an errno in SYSTEM_ERRNOS that is or that led to `error`, if any."""
    while error:
        if isinstance(error, OSError) and error.errno in SYSTEM_ERRNOS:
            return error
        error = error.__cause__ or error.__context__  # tarfile and Pillow wrap an OSError
    return None


def raise_if_system_error(error: BaseException, operation: str = "read the input") -> None:
    """Stop a handler from recording `error` against a row or shard if it is the system's fault.

    Args:
        error: The exception that the caller is handling.
        operation: Completes the message "Cannot <operation>: <cause>".

    Raises:
        UnreachableError: `find_system_error(error)` finds an error.
    """
    if system_error := find_system_error(error):
        raise UnreachableError(f"Cannot {operation}: {describe_error(system_error)}") from None
