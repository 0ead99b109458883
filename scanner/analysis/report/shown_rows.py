"""Selects the examples and duplicates that a report shows, from the few parts that hold them."""

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa

from scanner.analysis.report import queries
from scanner.analysis.shard_stats import ShardStats
from scanner.runs.aggregator import Aggregator
from scanner.runs.manifest import find_row_part
from scanner.runs.reason_counts import AUDIT_ONLY_REASONS
from scanner.runs.statistics_cache import pack_parts


def select_examples(aggregator: Aggregator, stats: ShardStats) -> tuple[pa.Table, str]:
    """Return the rows of the section `examples`, and SQL that selects them from the whole run."""
    false_alarm_rate = aggregator.thresholds.false_alarm_rate
    audit_only_reasons = [
        reason
        for reason in AUDIT_ONLY_REASONS
        if reason in stats.counts_by_reason
        and not reason.startswith(queries.DUPLICATE_REASON_PREFIX)  # which have their own section
    ]
    findings_sql = queries.build_finding_candidates_sql(
        aggregator.thresholds.ignore_reasons,
        include_reconstructions=bool(aggregator.views.join_sql),
        has_decisions=aggregator.views.has_decisions,
    )
    query = queries.build_examples_query(
        false_alarm_rate,
        [findings_sql, *map(queries.build_audit_candidates_sql, audit_only_reasons)],
    )
    filter_sql = queries.build_example_filter_sql(false_alarm_rate)
    block_sql = queries.SplitQuery(query.name, findings_sql, filter_sql).sql
    tables = chain(
        aggregator.query_blocks("examples", block_sql),
        *(_select_first_rows(aggregator, stats, reason) for reason in audit_only_reasons),
    )
    candidates = aggregator.reduce_tables(filter_sql, query.name, tables)
    return aggregator.query_table(query.final_sql, query.name, [candidates]), query.sql


def select_duplicate_rows(aggregator: Aggregator) -> tuple[pa.Table, str]:
    """Return the rows of the section `duplicates`, and SQL that selects them from the whole run."""
    query, manifest = queries.DUPLICATE_GROUPS_QUERY, aggregator.views.manifest
    members = aggregator.database.fetch_table(query.partial_sql)
    parts = {find_row_part(manifest, row["shard"], row["row"]) for row in members.to_pylist()}
    aggregator.select_parts([part.name for part in parts])
    return aggregator.query_table(query.final_sql, query.name, [members]), query.sql


def _select_first_rows(
    aggregator: Aggregator, stats: ShardStats, reason: str
) -> Iterator[pa.Table]:
    """Yield candidates that include the first rows with `reason`, one of AUDIT_ONLY_REASONS."""
    counts_S, remaining_count = stats.counts_by_reason[reason], queries.WORST_EXAMPLE_COUNT
    is_needed_S = (counts_S > 0) & (counts_S.cumsum() - counts_S < remaining_count)
    shard_names = [stats.shard_names[index] for index in is_needed_S.nonzero()[0]]
    sql = queries.build_audit_candidates_sql(reason)
    for part_names in pack_parts(aggregator.list_parts(shard_names)):
        yield (table := aggregator.select_parts(part_names).fetch_table(sql))
        if (remaining_count := remaining_count - len(table)) <= 0:
            return
