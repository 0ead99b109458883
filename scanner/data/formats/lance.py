"""The latest version of a Lance table, in which each fragment is a shard."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import lance
import numpy as np
import pyarrow as pa

from scanner.data.arrow_types import is_list_type
from scanner.data.cells import get_column, get_stored_fields
from scanner.data.errors import ShardError
from scanner.data.listing import FileListing
from scanner.data.table import (
    BYTES_PER_READ,
    ROWS_PER_READ,
    RowBatch,
    Table,
    TableOpener,
    TableSource,
    ValueCounts,
)
from scanner.storage.location import Location
from scanner.storage.object_store import get_object_store_options

# Starting a local Ray forks only to run another program, which does not use this library's threads.
warnings.filterwarnings("ignore", "lance is not fork-safe")

EXTERNAL_BLOB_KIND = 3
GROUP_SIZE = 1024  # access is random, so this only limits the rows that one error affects


@dataclass(frozen=True, kw_only=True)
class LanceSource(TableSource):
    """One fragment at one version of its table. `location` is its first data file."""

    root: Location
    version: int
    fragment_id: int

    def prefetch(self) -> Self:
        return self

    def open_cursor(self, column_names: list[str], max_batch_size: int) -> "_Cursor":
        return _Cursor(self, column_names, max_batch_size)

    def inspect(self) -> Table:
        fragment = self.open_fragment()
        schema = fragment.scanner(blob_handling="all_binary").projected_schema
        row_count = fragment.count_rows()

        def count_values(name: str) -> ValueCounts | None:
            """Lance has no statistics, so extrapolate from the first rows if none is null."""
            rows = range(min(row_count, ROWS_PER_READ))
            batch = rows and self.open_cursor([name], ROWS_PER_READ).read_batch(rows).values
            has_nulls = not batch or get_column(batch, name).null_count
            return None if has_nulls else ValueCounts(row_count, 0)

        schema = pa.schema((field.remove_metadata() for field in schema), fragment.schema.metadata)
        return Table(self, schema, row_count, GROUP_SIZE, count_values)

    def describe_columns(self, column_names: Collection[str]) -> list[object]:
        """A column that is added later has files of its own, which do not change the others."""
        dataset = _open_dataset(self.root, self.version)
        names = {get_stored_fields(dataset.schema, name)[0] for name in column_names}
        fields = [field for field in dataset.lance_schema.fields() if field.name() in names]
        field_ids = {*_list_field_ids(fields)}
        metadata = self.open_fragment().metadata.to_json()
        paths = [file["path"] for file in metadata["files"] if field_ids & {*file["fields"]}]
        return [sorted(field_ids), paths, str(metadata["deletion_file"]), metadata["overlays"]]

    def open_fragment(self) -> Any:
        """Return the library's object for the fragment."""
        return _open_dataset(self.root, self.version).get_fragment(self.fragment_id)


def list_data_files(root: Location, _listing: FileListing) -> dict[str, TableOpener]:
    """Return the first data file of each fragment of the table at `root`, by URL."""
    dataset = lance.dataset(root.url, storage_options=get_object_store_options(root))
    _open_dataset.cache_clear()  # a table that was created anew repeats its version numbers

    def inspect_fragment(fragment_id: int, location: Location, size: int) -> Table:
        version = dataset.version
        return LanceSource(
            location, size, "", root=root, version=version, fragment_id=fragment_id
        ).inspect()

    openers: dict[str, TableOpener] = {}
    for fragment in dataset.get_fragments():
        files = fragment.metadata.files
        if any(file.base_id is not None or ".." in file.path.split("/") for file in files):
            raise ShardError("it has data files outside its directory, as a shallow clone does")
        openers[(root / "data" / files[0].path).url] = partial(
            inspect_fragment, fragment.fragment_id
        )
    return openers


class _Cursor:
    """Streams each run of consecutive rows with one scanner."""

    def __init__(self, source: LanceSource, column_names: list[str], max_batch_size: int) -> None:
        self._source, self._column_names = source, column_names
        self._max_batch_size = max_batch_size
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._pending_rows = range(0)

    def get_group_stop(self, row: int) -> int:
        return (row // GROUP_SIZE + 1) * GROUP_SIZE

    def read_batch(self, rows: Sequence[int]) -> RowBatch:
        try:
            return self._read_batch(rows)
        except (OSError, ValueError):
            if self._source.location.is_local:
                raise
        # The library has its own client. This request waits for the end of an outage, or raises
        # OutageError, and reopening the table then loads any renewed credentials.
        self._source.location.get_version()
        _open_dataset.cache_clear()
        self.close()
        return self._read_batch(rows)

    def check_unchanged(self) -> None:
        """Do nothing, since a version's files are immutable."""

    def close(self) -> None:
        self._batches, self._pending_rows = iter(()), range(0)

    def _read_batch(self, rows: Sequence[int]) -> RowBatch:
        pending_rows = self._pending_rows
        if not pending_rows or [*rows[: len(pending_rows)]] != [*pending_rows]:
            run_length = int(np.sum(np.subtract(rows, rows[0]) == np.arange(len(rows))))
            pending_rows = range(rows[0], rows[0] + run_length)
            self._batches = self._scan_rows(pending_rows)
        batch = next(self._batches)
        self._pending_rows = pending_rows[len(batch) :]
        return RowBatch(rows[: len(batch)], batch)

    def _scan_rows(self, rows: range) -> Iterator[pa.RecordBatch]:
        fragment = self._source.open_fragment()
        names = {get_stored_fields(fragment.schema, name)[0] for name in self._column_names}
        fields = [field for field in fragment.schema if field.name in names]
        scan = partial(fragment.scanner, offset=rows.start, limit=len(rows))
        for field in fields:
            if "lance.blob.v2" in str(field.type):
                for batch in scan(columns=[_quote_name(field.name)]).to_batches():
                    _reject_external_blobs(batch.column(0))
        scanner = scan(
            columns=[_quote_name(field.name) for field in fields],
            blob_handling="all_binary",
            batch_size=self._max_batch_size,
            batch_readahead=2,
            io_buffer_size=4 * BYTES_PER_READ,
        )
        field_names = [field.name for field in fields]  # the result has them with their quotes
        return (batch.rename_columns(field_names) for batch in scanner.to_batches() if len(batch))


@lru_cache(8)
def _open_dataset(root: Location, version: int) -> Any:
    return lance.dataset(root.url, version, storage_options=get_object_store_options(root))


def _quote_name(name: str) -> str:
    return "`{}`".format(name.replace("`", "``"))


def _list_field_ids(fields: Sequence[Any]) -> Iterator[int]:
    for field in fields:
        yield field.id()
        yield from _list_field_ids(field.children())


def _reject_external_blobs(descriptions: pa.Array) -> None:
    """The library would read any file or URL that a blob names."""
    if is_list_type(descriptions.type):
        _reject_external_blobs(descriptions.flatten())
    elif pa.types.is_struct(descriptions.type):
        children = dict(zip(descriptions.type.names, descriptions.flatten(), strict=True))
        if "blob_uri" in children and EXTERNAL_BLOB_KIND in children["kind"].to_pylist():
            raise ShardError("a blob refers to a file outside the table, which is never read")
        for child in children.values():
            _reject_external_blobs(child)
