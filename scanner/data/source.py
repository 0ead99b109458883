"""An input file as it was at discovery, which lets a reader detect that it has changed."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from scanner.data.errors import FILE_CHANGED_MESSAGE, ShardError, translate_read_errors
from scanner.storage.location import MAX_SMALL_FILE_BYTES, Location

MAX_PREFETCH_BYTES = 4 << 20


@dataclass(frozen=True)
class SourceFile:
    """A file's identity. It has no modification time, on which nodes' own copies disagree.

    Attributes:
        location: The file.
        size: Its size in bytes.
        digest: The digest of a Parquet file's footer, or of another file's first bytes.
        content: The entire file, if it has been prefetched.
    """

    location: Location
    size: int
    digest: str
    content: bytes | None = None

    def prefetch(self) -> Self:
        """Download the file if it is remote and no larger than `MAX_PREFETCH_BYTES`.

        Returns:
            A copy with `content`, or this object. A read error is ignored, since it recurs and is
            reported when the rows are read.

        Raises:
            OutageError: The storage does not respond.
        """
        if not self.location.is_local and self.size <= MAX_PREFETCH_BYTES:
            with suppress(ShardError), translate_read_errors():
                return replace(self, content=self.location.read_prefix(self.size + 1))
        return self


class OpenSourceFile:
    """A `SourceFile` opened for reading.

    Attributes:
        file: A seekable binary file, which the caller closes.
        size: The current size in bytes, which may differ from the size at discovery.
    """

    def __init__(self, source: SourceFile) -> None:
        self._location = source.location
        self._version = None
        if source.content is None and source.size <= MAX_SMALL_FILE_BYTES:
            source = source.prefetch()
        if source.content is None and source.location.is_local:
            self._version = source.location.get_version()
        self.file = source.location.open() if source.content is None else io.BytesIO(source.content)
        self.size = self.file.seek(0, io.SEEK_END)
        self.file.seek(0)

    def check_unchanged(self) -> None:
        """Raise `ShardError` if the file has changed since it was opened.

        Only a local file needs this check: each read of a remote file verifies its version.
        """
        if self._version and self._location.get_version() != self._version:
            raise ShardError(FILE_CHANGED_MESSAGE)
