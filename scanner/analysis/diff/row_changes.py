"""Counts the rows that were added, removed and changed in each shard between two runs."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.runs.database import Database
from scanner.utils.concurrency import map_in_threads

ROW_BATCH_SIZE = 2_000_000  # A batch takes about 100 bytes per row.
# The high bits of a 64-bit key are the shard's index in its batch. The low bits are a hash.
_ROW_KEYS_SQL = """
SELECT key_prefix | (hash(id) >> $prefix_bits::UBIGINT) AS id_key,
       key_prefix | (hash(id, image_digest, status, caption) >> $prefix_bits::UBIGINT) AS row_key
FROM (SELECT shard, id, image_digest, status, caption FROM scores) JOIN shard_batch USING (shard)
"""

Keys = NDArray[np.uint64]
# Returns a database whose `scores` has at least the rows of the named shards.
ShardSelector = Callable[[list[str]], Database]


class RowChangeCounts(NamedTuple):
    """The number of rows that differ between two runs."""

    added: int = 0
    removed: int = 0
    changed: int = 0


def count_row_changes(
    select_old: ShardSelector, select_new: ShardSelector, row_counts: Mapping[str, int]
) -> dict[str, RowChangeCounts]:
    """Compare shards row by row, in batches of about ROW_BATCH_SIZE rows.

    Rows are matched by id. If an id repeats in a shard, its rows are matched one to one.

    Args:
        select_old: Selects shards of the old run.
        select_new: Selects shards of the new run.
        row_counts: The shards to compare, each with its row count, which only sizes the batches.

    Returns:
        The counts for each shard of `row_counts`.
    """
    changes: dict[str, RowChangeCounts] = {}
    for shards in _batch_shards(row_counts):
        prefix_bits = len(shards).bit_length()
        key_prefixes = np.arange(len(shards), dtype=np.uint64) << np.uint64(64 - prefix_bits)
        old_id_keys, old_row_keys = _fetch_keys(select_old, shards, key_prefixes, prefix_bits)
        new_id_keys, new_row_keys = _fetch_keys(select_new, shards, key_prefixes, prefix_bits)
        common_id_keys, common_row_keys = map_in_threads(
            lambda key_arrays: _intersect_multisets(*key_arrays),
            [(old_id_keys, new_id_keys), (old_row_keys, new_row_keys)],
        )
        old_counts, new_counts, matched_counts, unchanged_counts = (
            np.diff(keys.searchsorted(key_prefixes), append=len(keys))
            for keys in (old_id_keys, new_id_keys, common_id_keys, common_row_keys)
        )
        counts = np.c_[
            new_counts - matched_counts,
            old_counts - matched_counts,
            matched_counts - unchanged_counts,
        ]
        changes |= zip(shards, map(RowChangeCounts._make, counts.tolist()), strict=True)
    return changes


def _fetch_keys(
    select_shards: ShardSelector, shards: list[str], key_prefixes: Keys, prefix_bits: int
) -> list[Keys]:
    """Return the sorted id keys and the sorted row keys of `shards`."""
    database = select_shards(shards)
    database.register_table("shard_batch", pa.table({"shard": shards, "key_prefix": key_prefixes}))
    keys = database.fetch_table(_ROW_KEYS_SQL, prefix_bits=prefix_bits)
    return map_in_threads(np.sort, [column.to_numpy() for column in keys.columns])


def _intersect_multisets(left: Keys, right: Keys) -> Keys:
    """Intersect two sorted arrays, keeping each key at the lower of its two multiplicities."""
    occurrence_indices = np.arange(len(left)) - left.searchsorted(left)
    return left[occurrence_indices < right.searchsorted(left, "right") - right.searchsorted(left)]


def _batch_shards(row_counts: Mapping[str, int]) -> Iterator[list[str]]:
    batch, batch_row_count = [], 0
    for shard in sorted(row_counts):
        batch.append(shard)
        batch_row_count += row_counts[shard]
        if batch_row_count >= ROW_BATCH_SIZE:
            yield batch
            batch, batch_row_count = [], 0
    if batch:
        yield batch
