"""Reads row ranges in small chunks, the unit of preprocessing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanner.data.reader import ShardReader, SourceRow, create_unread_row
from scanner.runs.parts import RowRange, SkipLevel
from scanner.schema import Status
from scanner.utils.concurrency import MAX_PARALLEL_REQUESTS, map_with_prefetch

CHUNK_BYTES = 12 << 20  # a chunk ends with the row that reaches this


class RawRow(NamedTuple):
    """A row whose image has not been decoded."""

    source: SourceRow
    is_corrupted: bool  # whether preprocessing applies a synthetic defect


def read_chunks(
    reader: ShardReader, row_ranges: Sequence[RowRange], chunk_size: int
) -> Iterator[list[RawRow]]:
    """Yield the rows of `row_ranges` in order, at most `chunk_size` at a time."""
    chunk, byte_count = [], 0
    for row in _read_rows(reader, row_ranges):
        chunk.append(row)
        byte_count += len(row.source.image)
        if len(chunk) == chunk_size or byte_count >= CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


def _read_rows(reader: ShardReader, row_ranges: Sequence[RowRange]) -> Iterator[RawRow]:
    for row_range in map_with_prefetch(_prefetch_shard, row_ranges, MAX_PARALLEL_REQUESTS):
        shard, skips_images = row_range.shard, row_range.skip_level is not SkipLevel.NONE
        rows: Iterable[SourceRow]
        if row_range.skip_level is SkipLevel.ROW:
            rows = (create_unread_row(shard, index, Status.OK) for index in row_range.rows)
        else:
            rows = reader.read_rows(shard, row_range.rows, include_images=not skips_images)
        for row in rows:
            has_crashed = skips_images and not row.damage
            source = row._replace(image=Status.CRASHED) if has_crashed else row
            yield RawRow(source, row_range.is_corrupted)


def _prefetch_shard(row_range: RowRange) -> RowRange:
    """Download a small remote shard whole, so that the requests of several shards overlap."""
    shard = row_range.shard
    if shard.table.location.is_local and shard.location.is_local:
        return row_range
    archive = shard.archive and shard.archive.prefetch()
    return replace(row_range, shard=replace(shard, table=shard.table.prefetch(), archive=archive))
