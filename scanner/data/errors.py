"""Errors raised while discovering and reading shards."""

from collections.abc import Iterator
from contextlib import contextmanager

from scanner.errors import OutageError, RefusedError, ShardscanError, StorageError, describe_error
from scanner.storage.system_errors import raise_if_system_error

FILE_CHANGED_MESSAGE = "the file changed during the scan"


class ShardError(ShardscanError):
    """A shard, or part of it, cannot be read. The message is its status in the `shards` view."""


class IndexWriteError(StorageError):
    """An index cannot be written. This is an error of the output storage, not of the shard."""


class AmbiguousColumnError(RefusedError):
    """A column cannot be selected unless the user names it.

    Attributes:
        has_images: False if the table is known to have no image column, and so may not be a shard.
    """

    has_images = True


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert the errors from reading and parsing an input file to `ShardError`.

    pyarrow, tarfile, the decompressors and the fsspec clients raise arbitrary exception types on
    corrupt or inaccessible files, and one such file must not stop the scan. Storage outages,
    memory exhaustion and this module's own errors propagate unchanged.

    Raises:
        OutageError: Also for an OS error that concerns the whole node or mount.
        ShardError: The block raised any other exception, which becomes the `__cause__`.
    """
    try:
        yield
    except (ShardError, IndexWriteError, AmbiguousColumnError, OutageError, MemoryError):
        raise
    except Exception as error:
        raise_if_system_error(error)
        raise ShardError(describe_error(error)) from error


def validate_file_header(header: bytes) -> None:
    """Check that a file is not the placeholder that a failed download leaves.

    Args:
        header: The first bytes of the file.

    Raises:
        ShardError: The file is empty, a Git LFS pointer or a web page.
    """
    if not header:
        raise ShardError("the file is empty")
    if header.startswith(b"version https://git-lfs"):
        raise ShardError("a Git LFS pointer, not the data: run git lfs pull")
    if header.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ShardError("a web page, not the data: download it again")
