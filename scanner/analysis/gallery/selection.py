"""Selects the rows of a gallery, with everything that the page shows about them."""

from typing import Any, NamedTuple

import pyarrow as pa

from scanner.errors import DamagedRunError, RefusedError
from scanner.runs.curation.review_sql import CONTENT_KEY_SQL
from scanner.runs.database import Database, open_database
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.runs.views import quote_identifier
from scanner.schema import INTERNAL_COLUMN_PREFIX

MEMORY_LIMIT = "1GB"
MAX_TEXT_LENGTH = 1_000
CONTENT_KEY_COLUMN = f"{INTERNAL_COLUMN_PREFIX}content_key"
RANDOM_ORDER_SQL = 'hash(shard, "row")'
# The user's SQL is on separate lines, because it may end in a comment.
_MATCHING_SQL = "SELECT * FROM audit WHERE\n{where}\n"
_DUPLICATES_SQL = f"""\
WITH pairs AS MATERIALIZED (
  FROM duplicates SEMI JOIN shown_rows USING (shard, "row") WHERE NOT kept
)
SELECT pairs.shard, pairs."row", similarity, kept_shard, kept_row,
       left(kept_id, {MAX_TEXT_LENGTH}) AS kept_id, image_digest AS kept_digest,
       left(caption, {MAX_TEXT_LENGTH}) AS kept_caption, width AS kept_width, height AS kept_height
FROM pairs JOIN (SELECT shard, "row", image_digest, caption, width, height FROM scores) AS kept_rows
  ON kept_rows.shard = kept_shard AND kept_rows."row" = kept_row"""
_DETAIL_SQLS = (
    _DUPLICATES_SQL,
    'SELECT shard, "row", decision FROM reviews SEMI JOIN shown_rows USING (shard, "row")',
    """SELECT shard, "row", p_value AS sd_p_value
FROM reconstructions SEMI JOIN shown_rows USING (shard, "row")""",
    f"""SELECT shard, "row", max(pictures) AS boilerplate_images FROM shown_rows JOIN boilerplate
  ON left(boilerplate.caption, {MAX_TEXT_LENGTH}) = lower(trim(shown_rows.caption))
GROUP BY shard, "row" """,
)


class SelectedRow(NamedTuple):
    """A row of `audit`, with the columns that the other views have for it."""

    columns: dict[str, Any]
    details: dict[str, Any]


class Selection(NamedTuple):
    """The rows in their order on the page, and the number of all rows that match."""

    rows: list[SelectedRow]
    matching_row_count: int


def select_rows(
    run: Run, thresholds: Thresholds, where: str, order_by: str | None, limit: int
) -> Selection:
    """Select the first `limit` rows that match, or a reproducible sample without `order_by`.

    Raises:
        RefusedError: `where` or `order_by` is invalid.
    """
    matching_sql = _MATCHING_SQL.format(where=where)
    try:
        with open_database(run, thresholds, MEMORY_LIMIT) as database:
            table = database.fetch_table(
                f"SELECT {', '.join(_list_columns(database))} FROM (FROM ({matching_sql})\n"
                f'ORDER BY\n{order_by or RANDOM_ORDER_SQL}\n, shard, "row" LIMIT {limit}) AS audit'
            )
            views = run.define_views()
            database.execute(views.build_scores_view(views.files_by_view["scores"], where))
            matching_row_count = len(table)
            if len(table) == limit:
                matching_row_count = database.fetch_value(f"SELECT count(*) FROM ({matching_sql})")
            if not order_by:
                table = table.sort_by([("shard", "ascending"), ("row", "ascending")])
            return Selection(_add_details(database, table), matching_row_count)
    except DamagedRunError:
        raise
    except RefusedError as error:
        order_text = f", ordered by {order_by}" if order_by else ""
        raise RefusedError(f"Cannot select the rows where {where}{order_text}\n{error}") from None


def _list_columns(database: Database) -> list[str]:
    """Return SQL for the columns of `audit`. A `--keep` column can have any type and size."""
    columns = [f"{CONTENT_KEY_SQL} AS {CONTENT_KEY_COLUMN}"]
    for name, sql_type, *_ in database.fetch_rows("DESCRIBE audit"):
        column = quote_identifier(name)
        is_number = sql_type in ("FLOAT", "DOUBLE", "INTEGER", "UINTEGER") or sql_type.endswith(
            "INT"
        )
        if is_number or name in ("shard", "findings", "reasons"):
            columns.append(column)
        elif sql_type != "BLOB":
            columns.append(f"left(audit.{column}::VARCHAR, {MAX_TEXT_LENGTH}) AS {column}")
    return columns


def _add_details(database: Database, table: pa.Table) -> list[SelectedRow]:
    rows = {(row["shard"], row["row"]): SelectedRow(row, {}) for row in table.to_pylist()}
    database.register_table("shown_rows", table.select(["shard", "row", "caption"]))
    for sql in _DETAIL_SQLS:
        for details in database.fetch_table(sql).to_pylist():
            rows[details.pop("shard"), details.pop("row")].details.update(details)
    return [*rows.values()]
