"""Counts a run's rows by status, without DuckDB."""

from collections import Counter

import pyarrow as pa

from scanner.runs.statistics_cache import Block, StatisticsCache
from scanner.utils.concurrency import map_in_threads


def count_statuses(cache: StatisticsCache) -> dict[str, int]:
    """Return the row count of each status in the parts of `cache`, in descending order of count."""

    def count_in_part(name: str) -> pa.StructArray:
        return (cache.scores_directory / name).read_table(["status"])["status"].value_counts()

    def count_in_block(block: Block) -> pa.Table:
        part_counts = map_in_threads(count_in_part, block)
        return pa.Table.from_pylist([row for counts in part_counts for row in counts.to_pylist()])

    total_counts: Counter[str] = Counter()
    for table in cache.load_block_tables("statuses", None, count_in_block):
        for row in table.to_pylist():
            total_counts[row["values"]] += row["counts"]
    return dict(sorted(total_counts.items(), key=lambda item: (-item[1], item[0])))
