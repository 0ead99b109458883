"""Finds the row of a run that each line of a CSV marks."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from scanner.pipeline.curation.marks_file import Mark, MarkFormat
from scanner.runs.curation.review_sql import CONTENT_KEY_SQL, COPY_REASON, IMAGE_KEY_SQL
from scanner.runs.database import FORMULA_PREFIX_PATTERN, Database
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

# What a spreadsheet makes of an id with leading zeros, or with many digits.
_NUMBER_PATTERN = re.compile(r"[\d.,]+(e\+?\d+)?", re.IGNORECASE)
_ROWS_SQL = f"""\
SELECT shard, "row", id, image_key, content_key, copies.shard IS NOT NULL AS is_copy
FROM (
  SELECT shard, "row", id, {IMAGE_KEY_SQL} AS image_key, {CONTENT_KEY_SQL} AS content_key
  FROM scores WHERE {{condition}} IN (FROM lookup_keys)
) LEFT JOIN (
  SELECT shard, "row" FROM duplicates WHERE reason = '{COPY_REASON}'
) AS copies USING (shard, "row")
ORDER BY is_copy, shard, "row" """
POSITION_SQL = """shard || ':' || "row" """


class MarkedRow(NamedTuple):
    """A row of the run. `review_sql` defines the last three fields."""

    shard: str
    row: int
    id: str
    image_key: int
    content_key: str
    is_copy: bool


def find_rows(database: Database, expression: str, values: Iterable[object]) -> list[MarkedRow]:
    """Return the rows of `scores` in which `expression` has one of `values`, with copies last."""
    if not (distinct_values := [*{*values}]):
        return []
    database.register_table("lookup_keys", pa.table({"key": distinct_values}))
    return [
        *map(MarkedRow._make, database.fetch_rows(_ROWS_SQL.replace("{condition}", expression)))
    ]


def resolve_marks[Value](
    database: Database, marks: Sequence[Mark[Value]], mark_format: MarkFormat[Value]
) -> list[tuple[Mark[Value], MarkedRow]]:
    """Return each mark with its row, of which there is at least one.

    A mark with a `content_key`, as the gallery saves it, follows its row to another shard. It is
    skipped with a warning if that row has been changed or removed.

    Raises:
        RefusedError: Any other mark matches no row, or rows with different content.
    """
    positions = (
        f"{shard}:{mark.row}"
        for mark in marks
        if mark.row is not None
        for shard in _list_spellings(mark.shard)
    )
    by_position = {
        (row.shard, row.row): row for row in find_rows(database, POSITION_SQL, positions)
    }

    def find_at_position(mark: Mark[Value]) -> MarkedRow | None:
        keys = ((shard, mark.row) for shard in _list_spellings(mark.shard) if mark.row is not None)
        row = next(filter(None, map(by_position.get, keys)), None)
        if row and mark.content_key:
            return row if row.content_key == mark.content_key else None
        return row if row and (not mark.id.strip() or row.id in _list_spellings(mark.id)) else None

    rows = [*map(find_at_position, marks)]
    remaining_marks = [mark for mark, row in zip(marks, rows, strict=True) if row is None]
    ids = (
        text
        for mark in remaining_marks
        if not mark.content_key
        for text in _list_spellings(mark.id)
    )
    by_id, by_content = defaultdict(list), defaultdict(list)
    for candidate in find_rows(database, "id", ids):
        by_id[candidate.id].append(candidate)
    content_keys = (mark.content_key for mark in remaining_marks if mark.content_key)
    for candidate in find_rows(database, CONTENT_KEY_SQL, content_keys):
        by_content[candidate.content_key].append(candidate)

    pairs, skipped_marks = [], []
    for mark, row in zip(marks, rows, strict=True):
        if row is None and mark.content_key:
            row = _select_by_content(mark, by_content[mark.content_key])
        elif row is None:
            candidates = next(filter(None, map(by_id.get, _list_spellings(mark.id))), [])
            row = _select_by_id(mark, candidates, mark_format)
        if row:
            pairs.append((mark, row))
        else:
            skipped_marks.append(mark)
    if not pairs:
        raise mark_format.build_error("marks no row of this run. Is it from another run's gallery?")
    if skipped_marks:
        logger.warning(
            f"Skipping {format_count(len(skipped_marks), 'line')} of {mark_format.option}, such as "
            f"line {skipped_marks[0].line_number:,}: the row has since been changed or removed, or "
            "it has moved and cannot be told from its copies."
        )
    return pairs


def _list_spellings(cell: str) -> list[str]:
    """Return the texts that `cell` can stand for. A CSV of shardscan escapes formulas with `'`."""
    is_escaped = cell.startswith("'") and re.match(FORMULA_PREFIX_PATTERN, cell[1:])
    return [*filter(None, [cell, cell.strip(), cell[1:] if is_escaped else ""])]


def _select_by_content[Value](mark: Mark[Value], rows: list[MarkedRow]) -> MarkedRow | None:
    if len(rows) > 1:
        # A default id is a position, which another of these rows may have taken.
        rows = [
            row
            for row in rows
            if row.id in _list_spellings(mark.id) and row.id != f"{row.shard}:{row.row}"
        ]
    return rows[0] if len(rows) == 1 else None


def _select_by_id[Value](
    mark: Mark[Value], rows: list[MarkedRow], mark_format: MarkFormat[Value]
) -> MarkedRow:
    """Of several rows with the same content, return the one that is no copy."""
    if mark.shard.strip():
        rows = [row for row in rows if row.shard in _list_spellings(mark.shard)]
    subject = f"the id {mark.id[:100]!r}"
    if mark.row is not None:
        position = f"row {mark.row} of {mark.shard[:200]!r}"
        subject, rows = f"{position} with {subject}" if mark.id.strip() else position, []
    if not rows:
        hint = ""
        if _NUMBER_PATTERN.fullmatch(mark.id.strip()):
            hint = " If a spreadsheet has reformatted the ids as numbers, import them as text."
        problem = f"names {subject}, which the run does not have.{hint}"
        raise mark_format.build_error(problem, mark.line_number)
    if len({row.content_key for row in rows}) > 1:
        problem = f"names {subject}, which {len(rows):,} rows have. Add the columns shard and row."
        raise mark_format.build_error(problem, mark.line_number)
    return rows[0]
