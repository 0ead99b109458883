"""An fsspec filesystem for DuckDB that delegates to `Location`, so that queries retry outages."""

import glob
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.utils import glob_translate

from scanner.errors import StorageError
from scanner.storage.filesystem import RangeFile
from scanner.storage.location import FileVersion, Location
from scanner.utils.hashing import compute_digest

MAX_CACHED_BYTES = 256 << 20
_ESCAPED_WILDCARD = re.compile(r"\[([*?[])\]")
# Group 1 is the longest directory that has no unescaped wildcard, and group 2 is the remainder.
_DIRECTORY_AND_PATTERN = re.compile(r"((?:[^*?[]|\[[*?[]\])*)/(.*)")


class DuckDbFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The part of fsspec's interface that DuckDB calls, for one remote protocol.

    Attributes:
        last_error: The most recent storage error. DuckDB converts a Python exception to text, so
            the caller raises this one instead.
    """

    cachable = False

    def __init__(self, protocol: str) -> None:
        super().__init__()
        self.protocol = protocol
        self.last_error: StorageError | None = None
        self._versions: dict[str, FileVersion] = {}
        # Without this cache, DuckDB makes several requests for a small file in every query.
        self._small_files: dict[str, bytes] = {}
        self._cached_byte_count = 0

    def glob(self, path: str) -> list[str]:
        """Expand wildcards. DuckDB calls this for every path, so a literal one makes no request."""
        match = _DIRECTORY_AND_PATTERN.fullmatch(path)
        if not match or not glob.has_magic(_ESCAPED_WILDCARD.sub("", path)):
            return [_ESCAPED_WILDCARD.sub(r"\1", path)]
        pattern = match[2]
        with self._access_path(_ESCAPED_WILDCARD.sub(r"\1", match[1]), "list") as directory:
            names = directory.list_files(recursive="/" in pattern or "**" in pattern)
        return [(directory / name).url for name in names if re.match(glob_translate(pattern), name)]

    def size(self, path: str) -> int:
        """Return the file's size in bytes."""
        return self._get_version(path).size

    def modified(self, path: str) -> datetime:
        """Return a synthetic past time that changes with the file, as DuckDB's cache requires."""
        return datetime.fromtimestamp(zlib.crc32(repr(self._get_version(path)).encode()) >> 2, UTC)

    def info(self, path: str) -> dict[str, Any]:
        """Return the entry's `name` and `type`, which is None if it does not exist."""
        with self._access_path(path, "reach") as location:
            return {"name": path, "type": location.get_entry_type()}

    def exists(self, path: str) -> bool:
        """Return whether `path` is a file or a directory."""
        return self.info(path)["type"] is not None

    def open(self, path: str, mode: str = "rb") -> IO[bytes] | io.RawIOBase:
        """Open a file in a binary mode. Only reads are retried."""
        if mode != "rb":
            self._evict_file(path)
            with self._access_path(path, "write") as location:
                output_file: IO[bytes] = location.filesystem.open(path, mode)
                return output_file
        self._get_version(path)  # caches the content of a small file
        if path in self._small_files:
            return io.BytesIO(self._small_files[path])
        with self._access_path(path, "read") as location:
            file = location.open()

        def fetch_range(start: int, stop: int) -> bytes:
            with self._access_path(path, "read"):
                file.seek(start)
                return file.read(stop - start)

        return RangeFile(file.seek(0, io.SEEK_END), fetch_range)

    def mkdir(self, path: str) -> None:
        """Do nothing, because object stores have no directories."""

    def mv(self, source: str, target: str) -> None:
        """Copy `source` to `target`, and then delete `source`."""
        self._evict_file(target)
        with self._access_path(target, "write") as location:
            location.filesystem.cp_file(source, target)
        self.rm(source)

    def rm(self, path: str) -> None:
        """Delete a file."""
        self._evict_file(path)
        with self._access_path(path, "remove") as location:
            location.parent.remove_files([location.name])

    def _get_version(self, path: str) -> FileVersion:
        if path not in self._versions:
            has_capacity = self._cached_byte_count < MAX_CACHED_BYTES
            with self._access_path(path, "read") as location:
                content = location.read_if_small() if has_capacity else None
                if content is None:
                    self._versions[path] = location.get_version()
                else:
                    self._small_files[path] = content
                    self._cached_byte_count += len(content)
                    self._versions[path] = FileVersion(len(content), compute_digest(content))
        return self._versions[path]

    def _evict_file(self, path: str) -> None:
        self._versions.pop(path, None)
        self._small_files.pop(path, None)

    @contextmanager
    def _access_path(self, path: str, action: str) -> Iterator[Location]:
        """Yield the path's Location, and record any storage error in `last_error`."""
        location = Location(path)
        try:
            with location.translate_errors(action):
                yield location
        except StorageError as error:
            self.last_error = error
            raise
