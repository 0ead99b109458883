"""The stored decisions of `review`, and the SQL that matches them with rows by content.

Rows with equal content differ in one respect: all but one of them are *copies*, which have the
reason `duplicate_exact`. Dropping a copy must not drop the row that it duplicates, so each content
has two decisions.
"""

import pyarrow as pa

from scanner.checks.common_reasons import REVIEW_DROPPED
from scanner.schema import INTERNAL_COLUMN_PREFIX

KEEP, DROP = "keep", "drop"
CLEAR = "clear"  # in a CSV, deletes the stored decision
STORED_DECISIONS = pa.schema(
    [
        ("content_key", pa.string()),
        ("image_key", pa.int64()),
        ("decision", pa.string()),
        ("copy_decision", pa.string()),
    ]
)
# Has `shard`, `row`, `id` and both decisions, for each row whose content has been reviewed.
DECISIONS_VIEW = f"{INTERNAL_COLUMN_PREFIX}decisions"
COPY_REASON = "duplicate_exact"
IMAGE_KEY_SQL = "coalesce(image_digest, 0)"
# Part of the stored format. An unusable image has no digest, so the id stands in for it. The prefix
# keeps a spreadsheet from reading the key as a number.
CONTENT_KEY_SQL = """\
'k' || left(md5(concat(coalesce(image_digest::VARCHAR, md5(id)), ':', md5(coalesce(caption, '')),
                       ':', label_class)), 24)"""


def build_decisions_select(stored_sql: str) -> str:
    """Return DECISIONS_VIEW, given a query with the columns of STORED_DECISIONS."""
    return f"""\
WITH stored AS ({stored_sql})
SELECT shard, "row", id, decision, copy_decision
FROM (
  SELECT shard, "row", id, {CONTENT_KEY_SQL} AS content_key
  FROM scores WHERE {IMAGE_KEY_SQL} IN (SELECT image_key FROM stored)
) JOIN stored USING (content_key)"""


def build_reviews_select(duplicate_rows_sql: str) -> str:
    """Return the `reviews` view, given the result of `build_duplicate_rows_select`."""
    return f"""\
FROM (
  SELECT shard, "row", decisions.id, {_build_choice_sql("reason")} AS decision
  FROM {DECISIONS_VIEW} AS decisions LEFT JOIN ({duplicate_rows_sql}) USING (shard, "row")
) WHERE decision IS NOT NULL"""


def build_decision_sql(duplicate_reason_sql: str, ignored_reasons_sql: str) -> str:
    """Return SQL for the decision that `audit` applies, from the two columns of `decisions`."""
    return (
        f"nullif({_build_choice_sql(duplicate_reason_sql)},\n"
        f"                if('{REVIEW_DROPPED}' IN {ignored_reasons_sql}, '{DROP}', ''))"
    )


def _build_choice_sql(duplicate_reason_sql: str) -> str:
    is_copy_sql = f"{duplicate_reason_sql} = '{COPY_REASON}'"
    return f"if({is_copy_sql}, decisions.copy_decision, decisions.decision)"
