"""Counts the rows of `audit` by shard and reasons, without reading unchanged parts.

A new row can make any old row a duplicate, or its caption boilerplate. So each block caches a
narrow table of its rows, which is joined with the current `duplicates` and `boilerplate` tables.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scanner.checks.common_reasons import ABOVE_LARGEST_ERROR
from scanner.checks.reasons import REASON_CATALOG, ReasonKind
from scanner.checks.reference.store import DRIFT_P_VALUES
from scanner.runs.aggregator import Aggregator, encode_columns, open_aggregator
from scanner.runs.audit_sql import (
    DECISIONS_JOIN_SQL,
    HAS_ROW_REASON_SQL,
    NORMALIZED_CAPTION_SQL,
    REASONS_SQL,
)
from scanner.runs.curation.review_sql import KEEP, build_decision_sql
from scanner.runs.run import Run
from scanner.runs.views import SQL_TYPES
from scanner.schema import FINDINGS, INTERNAL_COLUMN_PREFIX, POORLY_RECONSTRUCTED
from scanner.utils.concurrency import pack_items

COMPARED_FALSE_ALARM_RATES = (0.0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1)
# `audit` adds these reasons at every false-alarm rate. They are not in a row's `findings`.
AUDIT_ONLY_REASONS = [
    *(name for name, reason in REASON_CATALOG.items() if reason.kind is ReasonKind.DATASET),
    ABOVE_LARGEST_ERROR,
]
# The rows in all, those with an `ood_p_value`, and those where it is at most each DRIFT_P_VALUES.
COUNT_COLUMNS = ("row_count", "tested_count", *(f"p_{i}" for i in range(len(DRIFT_P_VALUES))))
JOIN_BATCH_ROWS = 2_000_000
# Ends the `reasons` of a group whose rows have a statistical finding that is ignored, or that a
# review overruled. Their low p-values are no evidence of drift.
OVERRULED_MARKER = f"{INTERNAL_COLUMN_PREFIX}overruled"

_BIN_CONDITIONS = (
    "true",
    "p_value_bin IS NOT NULL",
    *(f"p_value_bin <= {index}" for index in range(len(DRIFT_P_VALUES))),
)
_COUNTS_SQL = ", ".join(
    f"sum(if({condition}, group_size, 0))::UINTEGER AS {name}"
    for name, condition in zip(COUNT_COLUMNS, _BIN_CONDITIONS, strict=True)
)
# Rows are grouped first, because the list functions of REASONS_SQL take most of `audit`'s time.
_JOIN_TEMPLATE = f"""\
WITH row_groups AS (
  SELECT shard, row_reasons, p_value_bin, rate_bin, reason AS own__duplicate_reason,
         boilerplate_hashes.caption_hash IS NOT NULL AS own__is_boilerplate, count(*) AS group_size
  FROM narrow_rows
  LEFT JOIN (
    SELECT shard, "row", reason FROM ({{duplicate_rows_sql}})
    WHERE reason IS NOT NULL AND shard BETWEEN $first_shard AND $last_shard
      AND shard IN (FROM batch_shards)
  ) USING (shard, "row")
  LEFT JOIN boilerplate_hashes USING (caption_hash)
  GROUP BY ALL
), decisions AS (
  SELECT *, coalesce((row_reasons::JSON -> 0)::{SQL_TYPES[FINDINGS]}, []) AS own__findings,
         coalesce((row_reasons::JSON -> 1)::VARCHAR[], []) AS own__reconstruction_reasons,
         (row_reasons::JSON -> 2)::BOOLEAN AS has_ignored_finding,
         row_reasons::JSON ->> 3 AS decision, row_reasons::JSON ->> 4 AS copy_decision
  FROM row_groups
), evaluated AS (
  SELECT shard, p_value_bin, group_size,
         to_json(if(has_ignored_finding OR (own__decision = '{KEEP}' AND {HAS_ROW_REASON_SQL}),
                    list_append(reason_list, '{OVERRULED_MARKER}'), reason_list)
         )::VARCHAR AS reasons,
         CASE WHEN own__decision = '{KEEP}' THEN NULL
              WHEN list_has_any(reason_list, {AUDIT_ONLY_REASONS}) THEN 0
              ELSE rate_bin END::TINYINT AS rate_bin
  FROM (
    SELECT *, {REASONS_SQL} AS reason_list
    FROM (SELECT *, {{decision_sql}} AS own__decision FROM decisions)
  )
)
SELECT shard, reasons, rate_bin, {_COUNTS_SQL}
FROM evaluated GROUP BY GROUPING SETS ((shard, reasons), (rate_bin))"""
_CREATE_BOILERPLATE_HASHES_SQL = """\
CREATE OR REPLACE TEMP TABLE boilerplate_hashes AS
SELECT DISTINCT hash(caption) AS caption_hash FROM boilerplate
WHERE 'caption_boilerplate' NOT IN {ignored_reasons_sql}"""


class ReasonCounts(NamedTuple):
    """The counts of a run's `audit` view.

    Attributes:
        groups: `shard`, `reasons` as a JSON array, and COUNT_COLUMNS. The first two are
            dictionary-encoded, and a pair of them can repeat. It includes the unflagged rows. The
            array may end with OVERRULED_MARKER.
        flagged_counts_by_rate: The rows that each false-alarm rate would flag, in ascending order.
    """

    groups: pa.Table
    flagged_counts_by_rate: dict[float, int]


def count_reasons(aggregator: Aggregator) -> ReasonCounts:
    """Return the counts at the aggregator's thresholds, from the cache where it has them."""
    run, views, cache = aggregator.run, aggregator.views, aggregator.cache
    rates = sorted({*COMPARED_FALSE_ALARM_RATES, aggregator.thresholds.false_alarm_rate})
    rows_sql = _build_narrow_rows_sql(aggregator, rates)
    inputs = (
        (rows_sql, _JOIN_TEMPLATE, aggregator.block_inputs),
        aggregator.thresholds.duplicate_threshold,
        cache.hash_files(run.duplicates_directory, views.files_by_view["duplicates"]),
        cache.hash_files(run.boilerplate_directory, views.files_by_view["boilerplate"]),
    )
    table = cache.load_manifest_table("reasons", inputs, lambda: _join_rows(aggregator, rows_sql))
    by_rate = table.filter(table["rate_bin"].is_valid())
    rate_bins, row_counts = by_rate["rate_bin"].to_numpy(), by_rate["row_count"].to_numpy()
    return ReasonCounts(
        table.filter(table["shard"].is_valid()).drop_columns("rate_bin"),
        {rate: int(row_counts[rate_bins <= index].sum()) for index, rate in enumerate(rates)},
    )


def count_primary_reasons(run: Run) -> dict[str, int]:
    """Count the flagged rows by their first reason, in descending order of count."""
    with open_aggregator(run, run.state.settings.thresholds, updates_cache=True) as aggregator:
        groups = count_reasons(aggregator).groups.select(["reasons", "row_count"])
    totals = groups.unify_dictionaries().group_by("reasons").aggregate([("row_count", "sum")])
    counts: Counter[str] = Counter()
    for row in totals.to_pylist():
        if (reasons := json.loads(row["reasons"])) and reasons[0] != OVERRULED_MARKER:
            counts[reasons[0]] += row["row_count_sum"]
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _build_narrow_rows_sql(aggregator: Aggregator, rates: Sequence[float]) -> str:
    """Return SQL for the narrow table. REASONS_SQL needs only whether a p-value is 0."""
    views = aggregator.views
    ignored_reasons = aggregator.thresholds.ignore_reasons
    has_sd_p_value = views.join_sql and POORLY_RECONSTRUCTED not in ignored_reasons
    sd_p_value = "reconstructions.p_value" if has_sd_p_value else "NULL"
    decisions_sql, join_sql = "NULL AS decision, NULL AS copy_decision", views.join_sql
    if views.has_decisions:
        decisions_sql = "decisions.decision, decisions.copy_decision"
        join_sql += DECISIONS_JOIN_SQL
    ignored_finding_sql = "false"
    if ignored_reasons:
        ignored_finding_sql = f"""len([
           own__f FOR own__f IN findings IF own__f.p_value > 0 AND own__f.p_value <= own__rate
             AND own__f.reason IN {views.ignored_reasons_sql}]) > 0"""
    return f"""\
SELECT shard, "row", caption_hash,
       {_build_bin_sql("ood_p_value", DRIFT_P_VALUES)} AS p_value_bin,
       {_build_bin_sql("min_p_value", rates)} AS rate_bin,
       CASE WHEN {HAS_ROW_REASON_SQL} OR has_ignored_finding
              OR coalesce(decision, copy_decision) IS NOT NULL THEN json_array(
         [struct_update(f, p_value := sign(f.p_value)) FOR f IN own__findings],
         own__reconstruction_reasons, has_ignored_finding, decision, copy_decision
       )::VARCHAR END AS row_reasons
FROM (
  SELECT shard, "row", ood_p_value, hash({NORMALIZED_CAPTION_SQL}) AS caption_hash,
         least(list_min([own__f.p_value FOR own__f IN findings
                         IF own__f.reason NOT IN {views.ignored_reasons_sql}]),
               {sd_p_value}) AS min_p_value,
         {views.row_reason_columns},
         {ignored_finding_sql} AS has_ignored_finding, {decisions_sql}
  FROM scores{join_sql}
)"""


def _build_bin_sql(column: str, upper_bounds: Sequence[float]) -> str:
    """Return SQL for the number of ascending `upper_bounds` below `column`, or NULL if it is."""
    terms = (f"({column} > {bound!r}::DOUBLE)::TINYINT" for bound in upper_bounds)
    return " + ".join(terms)


def _join_rows(aggregator: Aggregator, rows_sql: str) -> pa.Table:
    database, results = aggregator.database, []
    ignored_sql = aggregator.views.ignored_reasons_sql
    database.execute(_CREATE_BOILERPLATE_HASHES_SQL.format(ignored_reasons_sql=ignored_sql))
    sql = _JOIN_TEMPLATE.replace("{duplicate_rows_sql}", aggregator.views.duplicate_rows_sql)
    sql = sql.replace("{decision_sql}", build_decision_sql("own__duplicate_reason", ignored_sql))
    block_tables = aggregator.query_blocks("rows", rows_sql, ["shard", "row_reasons"])
    for tables in pack_items(block_tables, len, JOIN_BATCH_ROWS):
        rows = pa.concat_tables(tables)
        shards = pa.chunked_array([chunk.dictionary for chunk in rows["shard"].chunks], pa.string())
        database.register_table("narrow_rows", rows)
        database.register_table("batch_shards", pa.table({"shard": shards.unique()}))
        bounds = pc.min_max(shards).as_py()
        counts = database.fetch_table(sql, first_shard=bounds["min"], last_shard=bounds["max"])
        results.append(encode_columns(counts, ["shard", "reasons"]))
    database.execute("DROP VIEW narrow_rows; DROP TABLE boilerplate_hashes")
    return pa.concat_tables(results)
