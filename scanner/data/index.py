"""Parquet indexes that give random access to the rows of an archive, text table or directory.

An index is named by a digest of all its inputs. It is only a cache, and is rebuilt if it is lost.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import pyarrow as pa
from pydantic import TypeAdapter

from scanner.data.columns import ROLES, ColumnMapping, ColumnOptions
from scanner.data.conversion import to_raw_values
from scanner.data.errors import IndexWriteError, ShardError
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.shard import Shard
from scanner.data.table import Table
from scanner.data.unpaired_files import UnpairedFile
from scanner.errors import OutageError, StorageError
from scanner.storage.location import Location, serialize_parquet
from scanner.utils.hashing import compute_digest

INDEX_DIRECTORY_NAME = ".index"  # hidden, so that it is never listed as input or as a user's file
# Increment it when the same input would produce a different index. It is in an index's file name
# but not in a shard's fingerprint, so also increment RECIPE_VERSION if the rows would differ.
INDEX_VERSION = 2
READ_ERROR_COLUMN = "damage"
METADATA_KEY = b"shard"  # its value is the `ShardDescription` as a JSON array
ROW_GROUP_SIZE = 10_000


class ShardDescription(NamedTuple):
    """What discovery needs to know about a shard, without reading its rows.

    Attributes:
        columns: The selected columns.
        available_columns: The names of all the shard's columns.
        layout: The name of its format.
        read_error: The error of a shard that is only partly readable.
        unpaired_files: The members of an archive without captions that may describe its images.
        joined_tables: The indices of the tables whose rows were joined, among those offered.
        unreferenced_images: The first of the images that those rows omit, and their count.
    """

    columns: ColumnMapping
    available_columns: list[str]
    layout: str = ""
    read_error: str | None = None
    unpaired_files: Sequence[UnpairedFile] = ()
    joined_tables: Sequence[int] = ()
    unreferenced_images: tuple[str, int] = ("", 0)


class ShardContents(NamedTuple):
    """The content of an index. Its columns have the names that `get_index_columns` gives."""

    rows: pa.Table
    description: ShardDescription

    @classmethod
    def from_columns(
        cls,
        description: ShardDescription,
        get_array: Callable[[str], pa.Array],
        row_errors: pa.Array,
    ) -> Self:
        """Collect the selected columns, which `get_array` returns by their names in the input."""
        columns, index_columns = description.columns, get_index_columns(description.columns)
        names = zip(index_columns.list_names(), columns.list_names(), strict=True)
        arrays = {index_name: get_array(name) for index_name, name in names}
        return cls(pa.table({READ_ERROR_COLUMN: row_errors} | arrays), description)


class ShardTable(NamedTuple):
    """The table with a shard's rows, which is the shard itself or its index."""

    table: Table
    description: ShardDescription


_DESCRIPTION_ADAPTER = TypeAdapter(ShardDescription)


class IndexCache:
    """The indexes in an output directory. `key in cache` tests whether an index exists."""

    def __init__(
        self, output_directory: Location, *, fallback_directory: Location | None = None
    ) -> None:
        """List the existing indexes.

        Args:
            output_directory: New indexes are written to its `.index` subdirectory.
            fallback_directory: A run whose indexes are also used, but never written or deleted.
        """
        self.directory = output_directory / INDEX_DIRECTORY_NAME
        self._files: dict[str, tuple[Location, int]] = {}
        self._used_keys: set[str] = set()
        if fallback_directory:
            self._add_files(fallback_directory / INDEX_DIRECTORY_NAME)
        self.refresh()

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def refresh(self) -> None:
        """List the directory again, to find the indexes that workers have written."""
        self._add_files(self.directory)

    def get_or_build(self, key: str, read_contents: Callable[[], ShardContents]) -> ShardTable:
        """Open an index, building it first if it is missing or corrupt.

        Args:
            key: A result of `compute_index_key`.
            read_contents: Reads the shard. Its errors propagate.

        Returns:
            The index.

        Raises:
            IndexWriteError: The new index cannot be written.
            OutageError: The storage does not respond.
        """
        self._used_keys.add(key)
        if key in self._files:
            with suppress(ShardError, OSError, pa.ArrowException):
                return _load_index(inspect_parquet(*self._files[key]))
        file = self.directory / get_index_name(key)
        data = serialize_index(read_contents())
        try:
            file.write_bytes(data)
        except OutageError:
            raise
        except StorageError as error:
            raise IndexWriteError(str(error)) from None
        self._files[key] = file, len(data)
        return _load_index(inspect_parquet(file, len(data), data))

    def delete_unused(self) -> None:
        """Delete the indexes that have not been requested from this object."""
        self._delete_except(self._used_keys)

    def delete_all(self) -> None:
        """Delete every index in `directory`."""
        self._delete_except(set())

    def _delete_except(self, retained_keys: set[str]) -> None:
        self.directory.remove_files(
            {*self.directory.list_names()} - {*map(get_index_name, retained_keys)}
        )
        self.directory.remove_if_empty()

    def _add_files(self, directory: Location) -> None:
        versions = directory.list_files(recursive=False)
        for name, version in versions.items():
            if name == get_index_name(key := name.partition("-")[0]):
                self._files[key] = directory / name, version.size


def get_index_columns(columns: ColumnMapping) -> ColumnMapping:
    """Return the names under which an index stores `columns`."""
    roles = {role: role if getattr(columns, role) else None for role in ROLES}
    kept_names = (name and f"kept{index}" for index, name in enumerate(columns.keep))
    return ColumnMapping(**roles, keep=tuple(kept_names))


def get_table_columns(shard: Shard) -> ColumnMapping:
    """Return the names of the selected columns in `shard.table`."""
    return get_index_columns(shard.columns) if shard.has_index else shard.columns


def compute_index_key(column_options: ColumnOptions, *inputs: object) -> str:
    """Return the key of an index, given JSON values that identify the shard's content."""
    roles, keep = column_options.columns_by_role, column_options.keep or ()
    return compute_digest(1, roles, keep, *inputs, length=24)  # part names depend on each argument


def get_index_name(key: str) -> str:
    """Return the file name of the index with `key`."""
    return f"{key}-{INDEX_VERSION}"


def compute_rows_digest(rows: pa.Table) -> str:
    """Return a digest of the values of `rows`, which is independent of Arrow's encodings."""
    return compute_digest(
        *(repr(to_raw_values(column.combine_chunks())) for column in rows.columns), length=24
    )


def serialize_index(contents: ShardContents) -> bytes:
    """Return the Parquet file of the index of `contents`."""
    table = contents.rows.replace_schema_metadata({METADATA_KEY: json.dumps(contents.description)})
    return serialize_parquet(
        table, row_group_size=ROW_GROUP_SIZE, write_statistics=False, use_dictionary=False
    )


def _load_index(table: Table) -> ShardTable:
    description = json.loads(table.schema.metadata[METADATA_KEY])
    return ShardTable(table, _DESCRIPTION_ADAPTER.validate_python(description))
