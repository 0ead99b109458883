"""Detects missing and truncated Parquet files by comparing a listing with their recorded sizes.

The sizes are a cache. A file that has no recorded size, or another one, is opened to decide whether
it is intact, so a run without `sizes.parquet` is verified once.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.errors import OutageError, StorageError
from scanner.storage.location import MAX_SMALL_FILE_BYTES, FileVersion, Location
from scanner.utils.concurrency import map_in_threads
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

INVENTORY_SCHEMA = pa.schema(
    [("directory", pa.string()), ("file", pa.string()), ("size", pa.int64())]
)
PARQUET_TRAILER_BYTES = 8  # the footer's length as a little-endian uint32, then b"PAR1"
PARQUET_ERRORS = (pa.ArrowInvalid, OSError)  # Arrow reports invalid Thrift data as OSError


class FileInventory:
    """The files that should exist in a run's directories, and their sizes.

    Args:
        file: Stores the inventory. With None, it exists only in memory.
    """

    def __init__(self, file: Location | None = None) -> None:
        self._file = file
        self._is_modified = False

    def list_names(self, directory: Location) -> Collection[str]:
        """Return the names of the files that should exist in `directory`."""
        return self._get_sizes(directory).keys()

    def add_names(self, directory: Location, names: Iterable[str]) -> None:
        """Record that the named files should exist in `directory`, without verifying them."""
        sizes = self._get_sizes(directory)
        sizes |= {name: None for name in names if name not in sizes}

    def record_size(self, directory: Location, name: str, size: int) -> None:
        """Record the size in bytes of an intact file."""
        self._get_sizes(directory)[name] = size
        self._is_modified = True

    def retain_names(self, directory: Location, is_retained: Callable[[str], bool]) -> None:
        """Remove the entries of `directory` for whose name `is_retained` returns False."""
        sizes = self._get_sizes(directory)
        for name in [name for name in sizes if not is_retained(name)]:
            del sizes[name]
            self._is_modified = True

    def find_damaged_names(
        self,
        directory: Location,
        row_counts: Mapping[str, int | None],
        listing: Mapping[str, FileVersion] | None = None,
    ) -> set[str]:
        """Verify files, and record the sizes of those that are intact.

        Args:
            directory: The directory that should contain the files.
            row_counts: The expected row count for each file name, or None to accept any.
            listing: The files in `directory`, if the caller has already listed them.

        Returns:
            The names of the files that are missing or invalid, or have another row count.

        Raises:
            StorageError: A file exists but cannot be read, which implies nothing about its content.
        """
        if not row_counts:
            return set()
        files = directory.list_files(recursive=False) if listing is None else listing
        sizes = self._get_sizes(directory)
        damaged_names = {name for name in row_counts if name not in files}
        unverified_names = [
            name for name in row_counts if name in files and files[name].size != sizes.get(name)
        ]

        def count_rows(name: str) -> int | None:
            if sizes.get(name) is None and files[name].size > MAX_SMALL_FILE_BYTES:
                return _read_footer_row_count(directory / name, files[name].size)
            table = read_table_if_intact(directory / name)
            return None if table is None else len(table)

        actual_counts = map_in_threads(count_rows, unverified_names)
        for name, row_count in zip(unverified_names, actual_counts, strict=True):
            if row_count is not None and row_counts[name] in (None, row_count):
                self.record_size(directory, name, files[name].size)
            else:
                damaged_names.add(name)
        return damaged_names

    def save(self) -> None:
        """Write the inventory, unless it is unchanged. The caller holds the run's lease."""
        if self._file and self._is_modified:
            entries = [
                {"directory": directory_name, "file": name, "size": size}
                for directory_name, sizes in self._sizes_by_directory.items()
                for name, size in sizes.items()
            ]
            self._file.write_table(pa.Table.from_pylist(entries, INVENTORY_SCHEMA))
            self._is_modified = False

    @cached_property
    def _sizes_by_directory(self) -> dict[str, dict[str, int | None]]:
        sizes: dict[str, dict[str, int | None]] = {}
        if self._file and (table := read_table_if_intact(self._file)) is not None:
            for entry in table.to_pylist():
                sizes.setdefault(entry["directory"], {})[entry["file"]] = entry["size"]
        return sizes

    def _get_sizes(self, directory: Location) -> dict[str, int | None]:
        return self._sizes_by_directory.setdefault(directory.name, {})


def read_bytes_if_present(file: Location) -> bytes:
    """Return the content of `file`, or b"" if it does not exist.

    Raises:
        StorageError: The file exists but cannot be read.
    """
    try:
        return file.read_bytes()
    except StorageError as error:
        if isinstance(error, OutageError) or file.exists():
            raise
        return b""


def read_table_if_intact(file: Location) -> pa.Table | None:
    """Read a Parquet file, or return None if it is missing or invalid.

    Raises:
        StorageError: The file exists but cannot be read.
    """
    content = read_bytes_if_present(file)
    try:
        return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except PARQUET_ERRORS:
        return None


def describe_damaged_files(files: Collection[Location]) -> str:
    """Return a clause that counts `files` and names one of them."""
    if len(files) == 1:
        return f"{min(files)} is missing or truncated"
    return f"{format_count(len(files), 'file')} are missing or truncated, such as {min(files)}"


def log_damaged_files(files: Collection[Location]) -> None:
    """Log a warning that `files` will be rebuilt, unless there are none."""
    if files:
        logger.warning("Repairing damaged output: %s.", describe_damaged_files(files))


def _read_footer_row_count(file: Location, size: int) -> int | None:
    """Return the row count in the footer of a Parquet file, or None if it has no valid footer."""
    with file.translate_errors("read"), file.open() as stream:
        stream.seek(size - MAX_SMALL_FILE_BYTES)
        tail = stream.read(MAX_SMALL_FILE_BYTES)
        footer_size = int.from_bytes(tail[-PARQUET_TRAILER_BYTES:-4], "little")
        if tail.endswith(b"PAR1") and len(tail) < footer_size + PARQUET_TRAILER_BYTES <= size:
            stream.seek(size - footer_size - PARQUET_TRAILER_BYTES)
            tail = stream.read(footer_size + PARQUET_TRAILER_BYTES)
    try:
        return int(pq.read_metadata(pa.BufferReader(tail)).num_rows)
    except PARQUET_ERRORS:
        return None
