"""The SQL of each report section. The HTML page displays it, so it is formatted for reading.

A `--keep` column can have any name, so each query first selects the columns that it needs from the
views. Result columns are named after the fields of the models in `schema`.

A section that would read every row is a `SplitQuery`, so the SQL that is displayed and the SQL that
runs on each block have one definition.
"""

from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import NamedTuple

from scanner.analysis.report.schema import MAX_TEXT_LENGTH
from scanner.analysis.shard_stats import P_VALUE_THRESHOLDS_Q, READABLE_SHARD_STATUSES
from scanner.runs.curation.review_sql import DECISIONS_VIEW, KEEP
from scanner.runs.reason_counts import AUDIT_ONLY_REASONS
from scanner.runs.thresholds import format_sql_literal
from scanner.schema import MAX_FALSE_ALARM_RATE, POORLY_RECONSTRUCTED

WORST_EXAMPLE_COUNT = 6
BORDERLINE_EXAMPLE_COUNT = 3  # On each side of the threshold.
MAX_GROUPS_PER_REASON = 4
MAX_ROWS_PER_GROUP = 3
MAX_LIST_LENGTH = 20
# A "just passed" example has a p-value at most this far above the false-alarm rate.
BORDERLINE_P_VALUE_MARGIN = 0.1
# False alarms are estimated from p-values up to this multiple of the false-alarm rate. Beyond it,
# weak findings get a generic reason instead of a defect's name, which would bias the estimate.
ESTIMATION_BAND_FACTOR = 2.5
# Added to a shard's row count, so that a shard with 1 of 2 rows flagged does not rank first.
SHARD_PSEUDOCOUNT = 20
QUANTILE_SAMPLE_SIZE = 50_000
MIN_GENERATED_PROBABILITY = 0.5
PROBABILITY_SUFFIXES = ("_probability", "_p_value")
DUPLICATE_REASON_PREFIX = "duplicate_"

ROW_COLUMNS = f"""\
shard, row, left(id, {MAX_TEXT_LENGTH}) AS id, left(caption, {MAX_TEXT_LENGTH}) AS caption,
    status, width, height, image_digest"""
_CDF_EXCESSES = ",\n".join(
    f"    count(*) FILTER (ood_p_value <= {threshold}) / greatest(count(ood_p_value), 1)"
    f" - {threshold}"
    for threshold in P_VALUE_THRESHOLDS_Q
)
_COUNT_COLUMNS = f"""\
count(*) AS rows, count(*) FILTER (flagged) AS flagged,
  count(*) FILTER (status <> 'ok') AS unreadable,
  greatest(0,
{_CDF_EXCESSES}) AS drift"""

# ShardStats already has the results of these three queries, so a report only displays them.
TOTALS_SQL = f"""\
SELECT (SELECT count(*) FROM shards) AS shards, count(ood_p_value) AS judged,
  {_COUNT_COLUMNS}
FROM audit"""
REASONS_SQL = """\
SELECT reason, count(*) AS rows
FROM (SELECT unnest(list_distinct(reasons)) AS reason FROM audit)
GROUP BY reason ORDER BY rows DESC, reason"""
WORST_SHARDS_SQL = f"""\
WITH shard_counts AS (
  SELECT shard, {_COUNT_COLUMNS}
  FROM audit GROUP BY shard
), reason_counts AS (
  SELECT shard, reason, count(*) AS row_count
  FROM (SELECT shard, unnest(list_distinct(reasons)) AS reason FROM audit) GROUP BY ALL
)
FROM shard_counts JOIN (
  SELECT shard, first(reason ORDER BY row_count DESC, reason) AS commonest_reason
  FROM reason_counts GROUP BY shard
) USING (shard)
ORDER BY flagged / (rows + {SHARD_PSEUDOCOUNT}) DESC, shard LIMIT {MAX_LIST_LENGTH}"""

UNREADABLE_ROWS_SQL = f"""\
SELECT {ROW_COLUMNS}
FROM scores WHERE status <> 'ok' ORDER BY shard, row LIMIT {MAX_LIST_LENGTH}"""
UNREADABLE_SHARDS_SQL = f"""\
SELECT shard, status FROM shards WHERE status NOT IN {READABLE_SHARD_STATUSES}
ORDER BY shard LIMIT {MAX_LIST_LENGTH}"""


class SplitQuery(NamedTuple):
    """A query in two steps, between which the rows can be cached or narrowed.

    Attributes:
        name: The name by which `final_sql` refers to the result of `partial_sql`.
    """

    name: str
    partial_sql: str
    final_sql: str

    @property
    def sql(self) -> str:
        """Both steps as one query."""
        prefix = f"WITH {self.name} AS (\n{indent(self.partial_sql, '  ')}\n)"
        if self.final_sql.startswith("WITH "):
            return f"{prefix}, {self.final_sql.removeprefix('WITH ')}"
        return f"{prefix}\n{self.final_sql}"


DUPLICATE_GROUPS_QUERY = SplitQuery(
    "group_members",
    f"""\
WITH members AS MATERIALIZED (
  SELECT shard, row, kept_shard, kept_row, group_rows, kept, reason, similarity FROM duplicates
), largest_groups AS (
  SELECT unnest(min_by({{'kept_shard': kept_shard, 'kept_row': kept_row}},
    (-group_rows, kept_shard, kept_row), {MAX_GROUPS_PER_REASON}), recursive := true)
  FROM (SELECT DISTINCT reason, kept_shard, kept_row, group_rows FROM members)
  WHERE reason IS NOT NULL GROUP BY reason
)
FROM members SEMI JOIN largest_groups USING (kept_shard, kept_row)
QUALIFY row_number() OVER (
  PARTITION BY kept_shard, kept_row ORDER BY kept DESC, reason DESC, shard, row
) <= {MAX_ROWS_PER_GROUP}""",
    f"""\
FROM group_members JOIN (SELECT {ROW_COLUMNS} FROM scores) USING (shard, row)
ORDER BY group_rows DESC, kept_shard, kept_row, kept DESC, shard, row""",
)


def compute_band_upper_bound(false_alarm_rate: float) -> float:
    """Return the largest p-value from which false alarms per reason are estimated."""
    return min(round(false_alarm_rate * ESTIMATION_BAND_FACTOR, 12), MAX_FALSE_ALARM_RATE)


def build_expected_false_alarms_query(false_alarm_rate: float) -> SplitQuery:
    """Return a query that apportions the expected false alarms among the reasons.

    Each reason's proportion is its frequency among the rows with a p-value just above the rate.
    """
    upper_bound = compute_band_upper_bound(false_alarm_rate)
    partial_sql = f"""\
-- Clean rows have uniform p-values, so rows just above the threshold resemble the false alarms.
SELECT count(ood_p_value) AS tested_count,
  count(*) FILTER (ood_p_value > {false_alarm_rate} AND ood_p_value <= {upper_bound}) AS band_count
FROM scores
UNION ALL BY NAME SELECT reason, count(*) AS finding_count FROM (
  SELECT unnest(findings, recursive := true) FROM scores
  WHERE ood_p_value > {false_alarm_rate}
    OR list_min([finding.p_value FOR finding IN findings]) > {false_alarm_rate}
  UNION ALL BY NAME SELECT '{POORLY_RECONSTRUCTED}' AS reason, p_value
  FROM reconstructions SEMI JOIN scores USING (shard, row)
) WHERE p_value > {false_alarm_rate} AND p_value <= {upper_bound} GROUP BY reason"""
    final_sql = f"""\
SELECT reason,
  {false_alarm_rate}::DOUBLE * tested_total * sum(finding_count) / band_total AS expected
FROM counts, (SELECT sum(tested_count) AS tested_total, sum(band_count) AS band_total FROM counts)
WHERE reason IS NOT NULL AND band_total > 0
GROUP BY reason, tested_total, band_total ORDER BY reason"""
    return SplitQuery("counts", partial_sql, final_sql)


def build_finding_candidates_sql(
    ignored_reasons: tuple[str, ...], *, include_reconstructions: bool, has_decisions: bool
) -> str:
    """Return SQL for each finding with its row, and optionally each row of `reconstructions`.

    It omits `ignored_reasons` and, with `has_decisions`, the content that a review keeps.
    """
    sql = f"""\
SELECT * EXCLUDE (named) FROM (
  SELECT {ROW_COLUMNS}, unnest(findings, recursive := true) FROM scores)"""
    if include_reconstructions:
        sql += f"""
UNION ALL BY NAME SELECT *, '{POORLY_RECONSTRUCTED}' AS reason
FROM (SELECT {ROW_COLUMNS} FROM scores)
JOIN (SELECT shard, row, p_value FROM reconstructions) USING (shard, row)"""
    if ignored_reasons:
        sql = f"FROM (\n{sql}\n) WHERE reason NOT IN {format_sql_literal(ignored_reasons)}"
    if has_decisions:
        sql = f"""\
FROM (\n{sql}\n) ANTI JOIN (
  FROM {DECISIONS_VIEW} WHERE '{KEEP}' IN (decision, copy_decision)) USING (shard, row)"""
    return sql


def build_audit_candidates_sql(reason: str) -> str:
    """Return SQL for the first rows that have `reason`, which is one of AUDIT_ONLY_REASONS."""
    return f"""\
SELECT {ROW_COLUMNS}, '{reason}' AS reason, 0::DOUBLE AS p_value
FROM audit WHERE list_contains(reasons, '{reason}')
ORDER BY shard, row LIMIT {WORST_EXAMPLE_COUNT}"""


def build_example_filter_sql(false_alarm_rate: float) -> str:
    """Return SQL for the rows of `candidates` that can be examples, whatever rows are added."""
    return f"""\
{_build_example_lists_sql(false_alarm_rate)}
SELECT unnest(list_concat(worst, just_flagged, just_passed), recursive := true) FROM examples"""


def build_examples_query(false_alarm_rate: float, candidate_sqls: Sequence[str]) -> SplitQuery:
    """Return a query for each reason's worst rows, and its rows closest to the threshold.

    Args:
        false_alarm_rate: The threshold on a finding's p-value.
        candidate_sqls: The results of `build_finding_candidates_sql` and
            `build_audit_candidates_sql`.
    """
    final_sql = f"""\
{_build_example_lists_sql(false_alarm_rate)}
FROM (
  SELECT 'worst' AS side, unnest(worst, recursive := true) FROM examples
  UNION ALL SELECT 'just flagged', unnest(just_flagged, recursive := true) FROM examples
  UNION ALL SELECT 'just passed', unnest(just_passed, recursive := true) FROM examples
  WHERE worst IS NOT NULL
) ORDER BY reason, p_value, shard, row"""
    partial_sql = "\nUNION ALL BY NAME\n".join(f"({sql})" for sql in candidate_sqls)
    return SplitQuery("candidates", partial_sql, final_sql)


def _build_example_lists_sql(false_alarm_rate: float) -> str:
    return f"""\
WITH examples AS (
  SELECT min_by(candidates, (p_value, shard, row), {WORST_EXAMPLE_COUNT})
      FILTER (p_value <= {false_alarm_rate}) AS worst,
    list_filter(max_by(candidates, (p_value, shard, row), {BORDERLINE_EXAMPLE_COUNT})
      FILTER (p_value > 0 AND p_value <= {false_alarm_rate}),
      lambda example: NOT list_contains(worst, example)) AS just_flagged,
    min_by(candidates, (p_value, shard, row), {BORDERLINE_EXAMPLE_COUNT})
      FILTER (p_value > {false_alarm_rate}) AS just_passed
  FROM candidates WHERE p_value <= {false_alarm_rate} + {BORDERLINE_P_VALUE_MARGIN}
  GROUP BY reason
)"""


def build_flagged_by_rate_sql(
    false_alarm_rates: Sequence[float],
    label_column: str,
    ignored_reasons: tuple[str, ...],
    *,
    has_decisions: bool,
) -> str:
    """Return SQL for the flagged rows and the expected false alarms at each rate, in one pass.

    Args:
        false_alarm_rates: The rates to compare.
        label_column: The run's name of `label_error_probability`. The label check takes the whole
            rate again, in the rows that have a value.
        ignored_reasons: Flag no row at any rate.
        has_decisions: Whether `reviews` has rows. Those that it keeps are flagged at no rate.
    """
    filter_sql, sd_p_value = "", "NULL" if POORLY_RECONSTRUCTED in ignored_reasons else "p_value"
    if ignored_reasons:
        filter_sql = f" IF finding.reason NOT IN {format_sql_literal(ignored_reasons)}"
    rate_sql = f"""if(list_has_any(reasons, {AUDIT_ONLY_REASONS}), 0,
    least(list_min([finding.p_value FOR finding IN findings{filter_sql}]), {sd_p_value}))"""
    join_sql = ""
    if has_decisions:
        rate_sql = f"if(decision = '{KEEP}', NULL, {rate_sql})"
        join_sql = " LEFT JOIN reviews USING (shard, row)"
    counts_sql = ",\n".join(
        f"    count(*) FILTER (min_flagging_rate <= {rate})" for rate in false_alarm_rates
    )
    return f"""\
WITH row_thresholds AS (
  SELECT ood_p_value, {label_column}, {rate_sql} AS min_flagging_rate
  FROM (SELECT shard, row, ood_p_value, {label_column}, findings, reasons FROM audit)
  LEFT JOIN reconstructions USING (shard, row){join_sql}
), rates AS (
  SELECT unnest({[float(rate) for rate in false_alarm_rates]}::DOUBLE[]) AS false_alarm_rate,
    count(ood_p_value) + count({label_column}) AS test_count, unnest([
{counts_sql}]) AS flagged
  FROM row_thresholds
)
SELECT false_alarm_rate, flagged, false_alarm_rate * test_count AS expected FROM rates"""


def build_composition_query(output_names: Mapping[str, str]) -> SplitQuery:
    """Return a query that counts the rows by each attribute. See `RunConfig.output_names`."""
    partial_sql = f"""\
SELECT {output_names["content_type"]} AS content_type, {output_names["language"]} AS language,
  {output_names["generated_probability"]} >= {MIN_GENERATED_PROBABILITY} AS is_generated,
  count(*) AS row_count
FROM scores GROUP BY 1, 2, 3"""
    final_sql = """\
WITH categories AS (
  SELECT unnest(['content_type', 'language', 'generated']) AS attribute, row_count,
    unnest([content_type, language,
      CASE WHEN is_generated THEN 'likely' WHEN NOT is_generated THEN 'unlikely' END]) AS value
  FROM combinations
)
SELECT attribute, value, sum(row_count)::BIGINT AS rows FROM categories WHERE value IS NOT NULL
GROUP BY ALL ORDER BY attribute, rows DESC, value"""
    return SplitQuery("combinations", partial_sql, final_sql)


def build_score_ranges_query(scores: Sequence[str], row_count: int) -> SplitQuery:
    """Return a query for the 0.2% and 99.8% quantiles of each score, which position the bins.

    It samples up to about QUANTILE_SAMPLE_SIZE of the run's `row_count` rows, with a stride that
    changes only when they double. A probability has fixed bins, so it gets its minimum and
    maximum, which need no sorting.
    """
    columns = ", ".join(
        f'if(count("{score}") > 0, [min("{score}"), max("{score}")], NULL) AS "{score}"'
        if score.endswith(PROBABILITY_SUFFIXES)
        else f'quantile_cont("{score}", [0.002, 0.998]) AS "{score}"'
        for score in scores
    )
    stride = 2 ** (row_count // QUANTILE_SAMPLE_SIZE).bit_length()
    names = ", ".join(f'"{score}"' for score in scores)
    partial_sql = f"SELECT {names} FROM scores WHERE row % {stride} = 0"
    return SplitQuery("sampled_rows", partial_sql, f"SELECT {columns} FROM sampled_rows")


def build_histograms_sql(edges_by_score: Mapping[str, Sequence[float]]) -> str:
    """Return SQL for one row with a histogram of each score, keyed by the bins' upper edges."""
    columns = ",\n".join(
        f'  histogram("{score}", {list(edges)}::DOUBLE[]) AS "{score}"'
        for score, edges in edges_by_score.items()
    )
    return f"-- Each key is the upper edge of a bin.\nSELECT\n{columns}\nFROM scores"
