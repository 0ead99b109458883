"""Serializes a stream of rows as Parquet files of bounded file, row group and page size."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.data.columns import ColumnMapping
from scanner.data.formats.parquet_roles import build_roles_metadata
from scanner.storage.location import serialize_parquet

TARGET_FILE_BYTES = 256 << 20
TARGET_ROW_GROUP_BYTES = 16 << 20
TARGET_PAGE_BYTES = 1 << 20
MAX_WRITE_BATCH_SIZE = 1024


def build_parquet_files(
    batches: Iterable[pa.RecordBatch], columns: ColumnMapping
) -> Iterator[bytes]:
    """Split a stream of rows into Parquet files of about `TARGET_FILE_BYTES`.

    Args:
        batches: Rows of one schema. They are consumed lazily, one file at a time.
        columns: The column roles to record in each footer.

    Yields:
        The content of each file. There is none if `batches` is empty.
    """
    row_groups = _build_row_groups(batches)
    for first_row_group in row_groups:
        yield _build_parquet_file(first_row_group, row_groups, columns)


def build_empty_parquet_file(schema: pa.Schema, columns: ColumnMapping) -> bytes:
    """Return the content of a Parquet file with this schema, these column roles and no rows."""
    return _build_parquet_file(schema.empty_table(), iter(()), columns)


def _build_parquet_file(
    first_row_group: pa.Table, remaining_row_groups: Iterator[pa.Table], columns: ColumnMapping
) -> bytes:
    """Write row groups until the file reaches `TARGET_FILE_BYTES`."""
    schema = first_row_group.schema
    leaves = pq.read_metadata(pa.BufferReader(serialize_parquet(schema.empty_table()))).schema
    # Binary values are mostly images, which neither compress nor repeat, and are never filtered on.
    non_binary_paths = [
        leaf.path
        for leaf in leaves
        if leaf.physical_type != "BYTE_ARRAY" or leaf.logical_type.type != "NONE"
    ]
    rows_per_page = TARGET_PAGE_BYTES * len(first_row_group) // max(first_row_group.nbytes, 1)
    with pq.ParquetWriter(
        buffer := io.BytesIO(),
        schema,
        compression=dict.fromkeys(non_binary_paths, "zstd"),
        use_dictionary=non_binary_paths,
        write_statistics=non_binary_paths,
        data_page_size=TARGET_PAGE_BYTES,
        # A page can end only at a multiple of this many values.
        write_batch_size=min(max(rows_per_page // 4, 1), MAX_WRITE_BATCH_SIZE),
        write_page_checksum=True,
    ) as writer:
        writer.add_key_value_metadata(build_roles_metadata(columns))
        for row_group in chain([first_row_group], remaining_row_groups):
            writer.write_table(row_group)
            if buffer.tell() >= TARGET_FILE_BYTES:
                break
    return buffer.getvalue()


def _build_row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    pending_batches, pending_bytes = [], 0
    for batch in batches:
        batch_bytes = batch.nbytes
        # Copy a small slice, which would otherwise keep its parent's buffers alive.
        if batch.get_total_buffer_size() > 2 * batch_bytes:
            batch = pa.concat_batches([batch, batch.slice(0, 0)])
        pending_batches.append(batch)
        pending_bytes += batch_bytes
        if pending_bytes >= TARGET_ROW_GROUP_BYTES:
            yield pa.Table.from_batches(pending_batches)
            pending_batches, pending_bytes = [], 0
    if pending_batches:
        yield pa.Table.from_batches(pending_batches)
