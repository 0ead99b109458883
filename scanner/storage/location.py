"""Files on any fsspec storage, using only S3's primitives: whole-object writes and listings."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Self, cast

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.errors import OutageError, StorageError, describe_error
from scanner.storage import filesystem
from scanner.storage.client_errors import FILE_CHANGED_MESSAGE, get_http_status
from scanner.storage.filesystem import NO_RANGE_SUPPORT_MESSAGE, RangeFile
from scanner.storage.retry import get_retry_policy, use_retry_policy
from scanner.storage.system_errors import raise_if_system_error
from scanner.storage.urls import GCS_PROTOCOLS, HTTP_PROTOCOLS, normalize_url
from scanner.utils.concurrency import map_in_threads

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

PathLike = str | os.PathLike[str]
MAX_SMALL_FILE_BYTES = 256 << 10  # transferring this much costs less than one more request
VERSION_FIELDS = (
    *("ETag", "etag", "mtime", "last_modified", "Last-Modified", "created"),
    *("blob_id", "xet_hash"),  # the Hugging Face hub
)
FLAT_LISTING_PROTOCOLS = ("s3", *GCS_PROTOCOLS)  # these list a whole prefix in one pass
RANGE_NOT_SATISFIABLE = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


class FileVersion(NamedTuple):
    """Identifies a file's content without reading it.

    Attributes:
        size: The size in bytes.
        version: The ETag, the modification time or a content hash.
    """

    size: int
    version: str

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        """Extract the version from an fsspec `info` dictionary."""
        value = next((info[field] for field in VERSION_FIELDS if info.get(field) is not None), "")
        # A listing and a request for one file may format the same value differently.
        version = value.timestamp() if isinstance(value, datetime) else value
        return cls(info["size"], str(version).strip('"'))


@dataclass(frozen=True, order=True)
class Location:
    """An absolute local path or an fsspec URL, in which no character is a wildcard.

    Remote requests are retried under the current `RetryPolicy`, and raise OutageError when it
    is exhausted or the credentials are rejected. Other failures raise a StorageError that names
    the location, except in `get_version`, `read_prefix`, `read_if_small` and `open`. Those raise
    the client's error, such as FileNotFoundError, for the caller to inspect or to pass to
    `translate_errors`.
    """

    url: str

    @classmethod
    def parse(cls, path_or_url: PathLike) -> Self:
        """Return the canonical location of a path or URL that a user provided.

        Raises:
            RefusedError: It is malformed or unsupported, or contains credentials.
        """
        return cls(normalize_url(os.fspath(path_or_url)))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        """Whether this is a path on the local file system."""
        return "://" not in self.url

    @property
    def name(self) -> str:
        """The last path component."""
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The directory that contains this location."""
        return type(self)(self.url.rpartition("/")[0] or "/")

    @property
    def protocol(self) -> str:
        """The URL's scheme, or "file" for a local path."""
        return "file" if self.is_local else self.url.partition("://")[0]

    @property
    def filesystem(self) -> Any:
        """The raw fsspec client. It does not retry, and may report an outage as a missing file."""
        return filesystem.get_filesystem(filesystem.get_storage_url(self.url))

    def contains(self, other: "Location") -> bool:
        """Return whether `other` is this location or a descendant of it."""
        return f"{other.url}/".startswith(f"{self.url.rstrip('/')}/")

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Convert the errors of a storage client or a file parser in the block to StorageError.

        Args:
            action: The verb for the message "Cannot <action> <location>: <cause>".

        Raises:
            OutageError: Propagated unchanged, or raised for a failure of the node or of a mount.
            StorageError: The block raised any other exception.
        """
        try:
            yield
        except OutageError:
            raise
        except Exception as error:  # clients and parsers raise arbitrary types
            raise_if_system_error(error, f"{action} {self}")
            message = f"Cannot {action} {self}: {describe_error(error)}"
            if isinstance(error, PermissionError) and not self.is_local:
                message = f"{message.rstrip('.')}. Check the credentials and their permissions."
            # A traceback would print a remote client's error, which may quote credentials.
            raise StorageError(message) from (error if self.is_local else None)

    def discard_cached_metadata(self) -> None:
        """Forget the listings from which the hub's client answers `get_version`."""
        if self.protocol == "hf":
            self.filesystem.invalidate_cache()

    def get_entry_type(self) -> str | None:
        """Return "file", "directory", or None if nothing exists here."""
        with self.translate_errors("reach"), suppress(FileNotFoundError):
            info = self._call_client("info")
            is_index_page = self.protocol in HTTP_PROTOCOLS and info.get("mimetype") == "text/html"
            return "directory" if is_index_page else str(info["type"])
        return None

    def exists(self) -> bool:
        """Return whether a file or directory exists here."""
        return self.get_entry_type() is not None

    def get_version(self) -> FileVersion:
        """Return the file's current size and version."""
        return FileVersion.from_info(self._call_client("info", is_file=True))

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's entries, or [] if it does not exist."""
        return sorted(self._list_entries(flat=False))

    def list_files(self, *, recursive: bool) -> dict[str, FileVersion]:
        """List the files in this directory.

        Symbolic links to files are followed. Symbolic links to directories are skipped.

        Args:
            recursive: Whether to include the files in subdirectories.

        Returns:
            The version of each file by its relative path, in sorted order. Empty if the directory
            does not exist.
        """
        flat = recursive and self.protocol in FLAT_LISTING_PROTOCOLS
        versions = {}
        for name, info in self._list_entries(flat=flat).items():
            if info.get("islink"):
                # A dangling link stays in the listing, and is reported when it is opened.
                with self.translate_errors("list"), suppress(FileNotFoundError):
                    info = (self / name)._call_client("info")
            if info["type"] != "directory":
                versions[name] = FileVersion.from_info(info)
            elif recursive and not flat and not info.get("islink"):
                descendants = (self / name).list_files(recursive=True)
                versions |= {f"{name}/{path}": version for path, version in descendants.items()}
        return dict(sorted(versions.items()))

    def read_prefix(self, size: int) -> bytes:
        """Return the file's first `size` bytes, or the whole file if it is shorter."""
        try:
            return bytes(self._call_client("cat_file", start=0, end=max(size, 1))[:size])
        except Exception as error:  # each client has exception types of its own
            if get_http_status(error) == RANGE_NOT_SATISFIABLE:  # the file is empty
                return b""
            raise

    def read_if_small(self) -> bytes | None:
        """Return the whole file in one request, or None if it exceeds MAX_SMALL_FILE_BYTES."""
        data = self.read_prefix(MAX_SMALL_FILE_BYTES + 1)
        return data if len(data) <= MAX_SMALL_FILE_BYTES else None

    def open(self) -> IO[bytes]:
        """Open the file for a reader that does its own buffering.

        Returns:
            A seekable binary file. Reading a remote file raises OSError if it was replaced after
            this call.
        """
        if self.is_local:
            return cast(IO[bytes], self._call_client("open"))
        read_range: Callable[[int, int], bytes]
        if self.protocol == "s3":
            s3_file = self._call_client("open", is_file=True, cache_type="none")
            size, read_range = s3_file.size, partial(self._read_s3_range, s3_file)
        elif self.protocol in ("hf", *GCS_PROTOCOLS):
            size, read_client_range = self._call_client("open_range_reader", is_file=True)
            read_range = partial(self._send_range_request, read_client_range)
        else:
            version = self.get_version()
            size, read_range = version.size, partial(self._read_verified_range, version)
        policy = get_retry_policy()

        def fetch_range(start: int, stop: int) -> bytes:
            with use_retry_policy(policy):  # Arrow may read on a thread of its own
                return read_range(start, stop)

        return cast(IO[bytes], RangeFile(size, fetch_range))

    def read_bytes(self) -> bytes:
        """Return the whole file."""
        with self.translate_errors("read"):
            return bytes(self._call_client("cat_file"))

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return the bytes from each start to each stop, which must be within the file."""

        def read_range(span: tuple[int, int]) -> bytes:
            return bytes(self._call_client("cat_file", start=span[0], end=span[1]))

        with self.translate_errors("read"):
            if self.is_local:
                with Path(self.url).open("rb", buffering=0) as file:
                    chunks = [
                        os.pread(file.fileno(), stop - start, start) for start, stop in ranges
                    ]
            else:
                chunks = map_in_threads(read_range, ranges)
            if sum(map(len, chunks)) != sum(stop - start for start, stop in ranges):
                raise OSError("the file is truncated")
            return chunks

    def read_json(self) -> Any:
        """Parse the file as JSON, without validation."""
        data = self.read_bytes()
        with self.translate_errors("parse"):
            return json.loads(data)

    def read_model[Model](self, model_type: type[Model]) -> Model:
        """Parse the file as JSON, and validate it.

        Args:
            model_type: A pydantic model, or any other type that pydantic validates.

        Raises:
            StorageError: The file cannot be read, or does not match `model_type`.
        """
        from pydantic import TypeAdapter, ValidationError  # lazy, to keep process startup fast

        try:
            # Not `validate_json`, which rejects the lone surrogates of a non-UTF-8 path.
            return TypeAdapter(model_type).validate_python(self.read_json())
        except ValidationError as error:
            raise StorageError(f"Cannot parse {self}: {describe_validation_error(error)}") from None

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        """Read a Parquet file. If `columns` is given, a large file is fetched only in part."""
        with self.translate_errors("read"):
            data = self._call_client("cat_file") if columns is None else self.read_if_small()
            with self.open() if data is None else pa.BufferReader(data) as file:
                return pq.ParquetFile(file).read(columns, use_threads=False)

    def write_bytes(self, data: bytes) -> None:
        """Create or replace the file atomically, creating its parent directories."""
        with self.translate_errors("write"):
            if self.is_local:
                _write_local_file_atomically(Path(self.url), data)
            elif self.protocol in HTTP_PROTOCOLS:
                raise OSError("HTTP locations are read-only")
            else:
                self._call_client("pipe_file", data)

    def upload_file(self, path: Path) -> None:
        """Create or replace the file with a copy of a local one, which need not fit in memory."""
        with self.translate_errors("write"):
            if self.is_local:
                self.filesystem.makedirs(self.parent.url, exist_ok=True)
            filesystem.send_request(self.url, lambda: self.filesystem.put_file(str(path), self.url))

    def write_json(self, value: object) -> None:
        """Write `value` atomically as indented JSON."""
        self.write_bytes(json.dumps(value, indent=2).encode() + b"\n")

    def write_model(self, model: "BaseModel") -> None:
        """Write `model` atomically as indented JSON, with its aliases as the keys."""
        self.write_json(model.model_dump(mode="json", by_alias=True))

    def write_table(self, table: pa.Table, **options: object) -> None:
        """Write `table` atomically as Parquet. `options` are those of `serialize_parquet`."""
        self.write_bytes(serialize_parquet(table, **options))

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove the named files from this directory, ignoring those that do not exist."""

        def remove_file(name: str) -> None:
            with suppress(FileNotFoundError):
                (self / name)._call_client("rm_file")

        with self.translate_errors("remove files from"):
            map_in_threads(remove_file, names)

    def remove_if_empty(self) -> None:
        """Remove this directory if it is empty. An object store does so implicitly."""
        if self.is_local:
            with suppress(OSError):
                Path(self.url).rmdir()

    def _call_client(
        self, method_name: str, *args: object, is_file: bool = False, **kwargs: object
    ) -> Any:
        return filesystem.send_request(
            self.url,
            lambda: getattr(self.filesystem, method_name)(self.url, *args, **kwargs),
            is_file=is_file or method_name == "cat_file",
        )

    def _list_entries(self, *, flat: bool) -> dict[str, dict[str, Any]]:
        # fsspec's generic `find` and `walk` silently skip what they cannot list. `ls` raises, and
        # so does the `find` of FLAT_LISTING_PROTOCOLS.
        with self.translate_errors("list"), suppress(FileNotFoundError):
            if self.protocol in HTTP_PROTOCOLS:
                raise OSError("HTTP locations cannot be listed or written. Pass each file's URL")
            listing = self._call_client("find" if flat else "ls", detail=True)
            prefix = self.filesystem._strip_protocol(self.url).rstrip("/") + "/"
            return {
                name: info
                for info in (listing.values() if flat else listing)
                if info["name"].startswith(prefix)
                and (name := info["name"].removeprefix(prefix).rstrip("/"))
                # Web consoles mark a directory with an empty object whose key ends in a slash.
                and (info["type"] == "directory" or not info["name"].endswith("/"))
            }
        return {}

    def _read_s3_range(self, s3_file: Any, start: int, stop: int) -> bytes:
        """s3fs sends the ETag that it saw on opening, so the server detects a replaced object."""

        def read_range(start: int, stop: int) -> bytes:
            s3_file.seek(start)
            return bytes(s3_file.read(stop - start))

        return self._send_range_request(read_range, start, stop)

    def _send_range_request(
        self, read_range: Callable[[int, int], bytes], start: int, stop: int
    ) -> bytes:
        try:
            return filesystem.send_request(self.url, partial(read_range, start, stop))
        except OSError as error:
            if get_http_status(error) in (HTTPStatus.PRECONDITION_FAILED, RANGE_NOT_SATISFIABLE):
                raise OSError(FILE_CHANGED_MESSAGE) from None
            raise

    def _read_verified_range(self, expected_version: FileVersion, start: int, stop: int) -> bytes:
        options: dict[str, Any] = {}
        if self.protocol in HTTP_PROTOCOLS and stop - start < expected_version.size:
            options["raise_for_status"] = _reject_full_response  # aiohttp's response hook
        data = bytes(self._call_client("cat_file", start=start, end=stop, **options))
        if self.get_version() != expected_version:
            raise OSError(FILE_CHANGED_MESSAGE)
        return data


def serialize_parquet(table: pa.Table, **options: object) -> bytes:
    """Return `table` as the bytes of a Parquet file.

    Args:
        table: The table to serialize.
        **options: Passed to `pyarrow.parquet.write_table`. Compression defaults to zstd.
    """
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **({"compression": "zstd"} | options))
    return bytes(sink.getvalue())


def describe_validation_error(error: "ValidationError") -> str:
    """Return the first problem in `error` as "<field path>: <message>", without the input value."""
    problem = error.errors()[0]
    field_path = ".".join(map(str, problem["loc"]))
    return f"{field_path}: {problem['msg']}" if field_path else problem["msg"]


async def _reject_full_response(response: Any) -> None:
    """Raise if a server ignored the Range header. fsspec would fetch the whole file each time."""
    if response.status == HTTPStatus.OK:
        response.close()
        raise OSError(NO_RANGE_SUPPORT_MESSAGE)


def _write_local_file_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # DuckDB's globs match hidden files, so the name must not end in ".parquet".
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
