"""The SQL that applies the thresholds: the `audit` and `duplicates` views, and their fragments.

Intermediate names have the prefix INTERNAL_COLUMN_PREFIX, which no kept column can have.
"""

from collections.abc import Sequence

from scanner.checks.common_reasons import ABOVE_LARGEST_ERROR, REVIEW_DROPPED
from scanner.runs.curation.review_sql import DECISIONS_VIEW, DROP, KEEP, build_decision_sql
from scanner.runs.state import RunState
from scanner.runs.thresholds import Thresholds, format_sql_literal
from scanner.schema import POORLY_RECONSTRUCTED

RECONSTRUCTIONS_JOIN_SQL = '\n  LEFT JOIN reconstructions USING (shard, "row")'
NORMALIZED_CAPTION_SQL = "lower(trim(scores.caption))"  # as in `boilerplate`
DECISIONS_JOIN_SQL = f'\n  LEFT JOIN {DECISIONS_VIEW} AS decisions USING (shard, "row")'
REASONS_SQL = f"""\
if(own__decision = '{KEEP}', [], list_concat(
         [own__f.reason FOR own__f IN own__findings IF own__f.p_value = 0],
         if(own__is_boilerplate, ['caption_boilerplate'], []),
         [own__f.reason FOR own__f IN own__findings IF own__f.p_value > 0 AND own__f.named],
         if(own__duplicate_reason IS NULL, [], [own__duplicate_reason]),
         [own__f.reason FOR own__f IN own__findings IF NOT own__f.named],
         own__reconstruction_reasons,
         if(own__decision = '{DROP}', ['{REVIEW_DROPPED}'], [])
       ))"""
HAS_ROW_REASON_SQL = "len(own__findings) + len(own__reconstruction_reasons) > 0"

_ROW_REASONS_TEMPLATE = """\
coalesce(getvariable('false_alarm_rate'), {false_alarm_rate!r}::DOUBLE) AS own__rate,
         [own__f FOR own__f IN findings
          IF own__f.p_value <= own__rate AND own__f.reason NOT IN {ignored}] AS own__findings,
         list_concat(
           if('{poorly_reconstructed}' NOT IN {ignored}
              AND {sd_condition}, ['{poorly_reconstructed}'], []),
           if(coalesce(getvariable('paper_rule'), {paper_rule})
              AND '{above_largest_error}' NOT IN {ignored}
              AND scores.{error_column} > {largest_error}, ['{above_largest_error}'], [])
         ) AS own__reconstruction_reasons"""
# The latent denoiser's finding has the same reason, which `reasons` must list only once.
_SD_CONDITION = f"""reconstructions.p_value <= own__rate
              AND '{POORLY_RECONSTRUCTED}' NOT IN [own__f.reason FOR own__f IN own__findings]"""

# In a table before version 2, `similarity` is NULL, which is below no threshold.
_DUPLICATE_ROWS_TEMPLATE = """\
SELECT shard, "row", id,
       if(is_below_threshold, fallback_shard, kept_shard) AS kept_shard,
       if(is_below_threshold, fallback_row, kept_row) AS kept_row,
       if(is_below_threshold, fallback_id, kept_id) AS kept_id,
       if(reason_at_threshold IN {ignored}, NULL, reason_at_threshold) AS reason,
       if(is_below_threshold, 1, similarity) AS similarity
FROM (
  SELECT *, similarity < coalesce(getvariable('duplicate_threshold'), {threshold!r}::DOUBLE)
              AS is_below_threshold,
         if(is_below_threshold, fallback_reason, reason) AS reason_at_threshold
  FROM ({stored_sql})
)"""
# The last complete `duplicates` table, for a manifest that has changed since. The indices of a
# removed part may now mean other rows. A group that lost an unflagged row is omitted entirely,
# because its flagged rows may be the only copies left.
_PREVIOUS_DUPLICATES_TEMPLATE = """\
WITH marked AS NOT MATERIALIZED (
  SELECT previous.*, removed.shard IS NOT NULL AS is_removed
  FROM ({select_sql}) AS previous
  LEFT JOIN (VALUES
{removed_ranges}
  ) AS removed (shard, start, stop)
    ON removed.shard = previous.shard AND previous."row" >= start AND previous."row" < stop
)
SELECT * EXCLUDE (is_removed)
FROM (FROM marked WHERE NOT is_removed)
ANTI JOIN (FROM marked WHERE is_removed AND reason IS NULL) USING (kept_shard, kept_row)"""


def build_ignored_reasons_sql(defaults: Thresholds) -> str:
    """Return SQL for the list of ignored reasons: the variable `ignore_reasons`, or the default."""
    return f"coalesce(getvariable('ignore_reasons'), {format_sql_literal(defaults.ignore_reasons)})"


def build_duplicate_rows_select(
    stored_sql: str, defaults: Thresholds, removed_ranges: Sequence[str]
) -> str:
    """Return SQL for each row's kept row, reason and similarity at the duplicate threshold.

    Args:
        stored_sql: Selects the stored table, with the columns of STORED_DUPLICATES.
        defaults: Each applies unless its variable is set.
        removed_ranges: A SQL tuple (shard, start, stop) for each part that has left the manifest
            since the table was written.
    """
    select_sql = _DUPLICATE_ROWS_TEMPLATE.format(
        stored_sql=stored_sql,
        threshold=defaults.duplicate_threshold,
        ignored=build_ignored_reasons_sql(defaults),
    )
    if not removed_ranges:
        return select_sql
    return _PREVIOUS_DUPLICATES_TEMPLATE.format(
        select_sql=select_sql, removed_ranges=",\n".join(f"    {row}" for row in removed_ranges)
    )


def build_duplicates_select(duplicate_rows_sql: str) -> str:
    """Return the `duplicates` view, given the result of `build_duplicate_rows_select`."""
    return f"""\
SELECT shard, "row", id, kept_shard, kept_row, kept_id,
       count(*) OVER (PARTITION BY kept_shard, kept_row) AS group_rows,
       shard = kept_shard AND "row" = kept_row AS kept, reason, similarity
FROM ({duplicate_rows_sql})
QUALIFY group_rows > 1"""


def build_row_reason_columns(state: RunState, *, has_reconstructions: bool) -> str:
    """Return the inputs of REASONS_SQL that depend on no other row, as columns over `scores`.

    With `has_reconstructions`, the query must have RECONSTRUCTIONS_JOIN_SQL.
    """
    largest_error = state.reference.largest_error
    return _ROW_REASONS_TEMPLATE.format(
        false_alarm_rate=float(state.settings.false_alarm_rate),
        paper_rule=state.settings.paper_rule,
        ignored=build_ignored_reasons_sql(state.settings.thresholds),
        error_column=state.config.error_column,
        largest_error="NULL" if largest_error is None else f"{largest_error!r}::DOUBLE",
        poorly_reconstructed=POORLY_RECONSTRUCTED,
        above_largest_error=ABOVE_LARGEST_ERROR,
        sd_condition=_SD_CONDITION if has_reconstructions else "false",
    )


def build_audit_select(
    row_reason_columns: str,
    duplicate_rows_sql: str,
    join_sql: str,
    ignored_reasons_sql: str,
    *,
    has_decisions: bool,
) -> str:
    """Return the `audit` view.

    Args:
        row_reason_columns: The result of `build_row_reason_columns`.
        duplicate_rows_sql: The result of `build_duplicate_rows_select`.
        join_sql: RECONSTRUCTIONS_JOIN_SQL, or "" if the run has no reconstructions.
        ignored_reasons_sql: The result of `build_ignored_reasons_sql`.
        has_decisions: Whether the run has DECISIONS_VIEW.
    """
    decision_sql = "NULL::VARCHAR"
    if has_decisions:
        decision_sql = build_decision_sql("duplicate_rows.reason", ignored_reasons_sql)
        join_sql += DECISIONS_JOIN_SQL
    return f"""\
WITH evaluated AS (
  SELECT scores.*, duplicate_rows.reason AS own__duplicate_reason,
         boilerplate.pictures IS NOT NULL
           AND 'caption_boilerplate' NOT IN {ignored_reasons_sql} AS own__is_boilerplate,
         {decision_sql} AS own__decision,
         {row_reason_columns}
  FROM scores
  LEFT JOIN (
    SELECT shard, "row", reason FROM ({duplicate_rows_sql}) WHERE reason IS NOT NULL
  ) AS duplicate_rows USING (shard, "row")
  LEFT JOIN boilerplate ON boilerplate.caption = {NORMALIZED_CAPTION_SQL}{join_sql}
)
SELECT * EXCLUDE (own__duplicate_reason, own__is_boilerplate, own__decision, own__rate,
                  own__findings, own__reconstruction_reasons),
       coalesce(own__decision = '{DROP}', {HAS_ROW_REASON_SQL}
         OR own__is_boilerplate OR own__duplicate_reason IS NOT NULL) AS flagged,
       {REASONS_SQL} AS reasons
FROM evaluated"""
