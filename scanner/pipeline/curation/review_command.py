"""`shardscan review`: stores decisions that overrule the flags."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from scanner.pipeline.curation.marked_rows import MarkedRow, find_rows, resolve_marks
from scanner.pipeline.curation.marks_file import Mark, MarkFormat, read_marks
from scanner.pipeline.curation.workers import lock_finished_run
from scanner.runs.curation.files import read_named_by_content, write_named_by_content
from scanner.runs.curation.review_sql import CLEAR, DROP, IMAGE_KEY_SQL, KEEP, STORED_DECISIONS
from scanner.runs.database import open_database
from scanner.runs.run import Run
from scanner.storage.location import Location, PathLike, serialize_parquet
from scanner.utils.logging import log_to_stderr

logger = logging.getLogger(__name__)

MEMORY_LIMIT = "1GB"


@dataclass(frozen=True, kw_only=True)
class ReviewSummary:
    """The result of `review`.

    Attributes:
        run: The run's directory or URL.
        decisions: The number of the file's lines that were stored, by decision.
        kept_rows: The number of the run's rows that any review has marked keep.
        dropped_rows: The number that any review has marked drop.
    """

    run: str
    decisions: dict[str, int]
    kept_rows: int
    dropped_rows: int


@dataclass
class _Entry:
    """A row of STORED_DECISIONS."""

    content_key: str
    image_key: int
    decision: str | None = None
    copy_decision: str | None = None


def review(run: PathLike, file: PathLike, *, quiet: bool = False) -> ReviewSummary:
    """Store the decisions of a CSV file in a finished run, by the content of their rows.

    A row marked `keep` is not flagged, one marked `drop` gets the reason `review_dropped`, and
    `clear` deletes a row's decision. The earlier decisions on other rows remain.

    Args:
        run: The run directory, as a path or URL.
        file: A CSV with the column `decision`, and either `id`, or `shard` and `row`.
        quiet: Print warnings only.

    Returns:
        The counts of the file's decisions, and of the run's.

    Raises:
        RefusedError: The run is unfinished or in use, or a line is invalid or ambiguous. Nothing
            is stored.
    """
    location = Location.parse(file)
    mark_format = MarkFormat(
        option=str(location),
        column_names=["decision"],
        values={decision: decision for decision in (KEEP, DROP, CLEAR)},
        expected_values="keep or drop",
    )
    with log_to_stderr(quiet=quiet), lock_finished_run(run) as (opened_run, lease):
        marks, entries = read_marks(location, mark_format), _read_entries(opened_run)
        with open_database(opened_run, memory_limit=MEMORY_LIMIT, used_sql="") as database:
            pairs = resolve_marks(database, marks, mark_format)
            copied_images = (row.image_key for _, row in pairs if row.is_copy)
            copied_rows = find_rows(database, IMAGE_KEY_SQL, copied_images)
        _validate_consistent(pairs, mark_format)
        original_keys = {row.content_key for row in copied_rows if not row.is_copy}
        for mark, row in sorted(pairs, key=lambda pair: pair[1].is_copy):
            entry = entries.setdefault(row.content_key, _Entry(row.content_key, row.image_key))
            _apply_decision(entry, mark.value, row, has_original=row.content_key in original_keys)

        previous_name = opened_run.state.curation.review_name
        review_name = _write_entries(opened_run, entries)
        lease.ensure_held()
        opened_run.publish_curation(review_name=review_name)
        with open_database(opened_run, memory_limit=MEMORY_LIMIT, used_sql="") as database:
            row_counts = dict(
                database.fetch_rows("SELECT decision, count(*) FROM reviews GROUP BY 1")
            )
        if opened_run.state.curation.clustering and review_name != previous_name:
            logger.warning(
                "nearest_similarity ranks flagged rows last. To apply these decisions to it before "
                "the next scan, run `shardscan cluster` again."
            )
    return ReviewSummary(
        run=opened_run.directory.url,
        decisions=dict(Counter(mark.value for mark, _ in pairs).most_common()),
        kept_rows=row_counts.get(KEEP, 0),
        dropped_rows=row_counts.get(DROP, 0),
    )


def _read_entries(run: Run) -> dict[str, _Entry]:
    """Return the stored decisions by content key. If they are damaged, the run forgets them."""
    if (name := run.state.curation.review_name) is None:
        return {}
    if (content := read_named_by_content(run.reviews_directory / name)) is None:
        logger.warning(
            "The earlier decisions are lost: %s is damaged.", run.reviews_directory / name
        )
        run.update_curation(review_name=None)
        return {}
    rows = pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
    return {row["content_key"]: _Entry(**row) for row in rows}


def _write_entries(run: Run, entries: dict[str, _Entry]) -> str | None:
    rows = [
        vars(entry) for _, entry in sorted(entries.items()) if entry.decision or entry.copy_decision
    ]
    if not rows:
        return None
    content = serialize_parquet(pa.Table.from_pylist(rows, STORED_DECISIONS))
    return write_named_by_content(run.reviews_directory, content, "parquet")


def _validate_consistent(
    pairs: Sequence[tuple[Mark[str], MarkedRow]], mark_format: MarkFormat[str]
) -> None:
    first_marks: dict[tuple[str, bool], Mark[str]] = {}
    for mark, row in pairs:
        first_mark = first_marks.setdefault((row.content_key, row.is_copy), mark)
        if first_mark.value != mark.value:
            raise mark_format.build_error(
                f"says {mark.value}, and line {first_mark.line_number:,} says {first_mark.value} "
                "for the same image and caption. Delete one of them.",
                mark.line_number,
            )


def _apply_decision(entry: _Entry, word: str, row: MarkedRow, *, has_original: bool) -> None:
    """`has_original` is whether a row that is no copy has the content of `row`."""
    decision = None if word == CLEAR else word
    if row.is_copy:
        entry.copy_decision = decision
        if not has_original:  # it stops being a copy if the row that it duplicates is removed
            entry.decision = decision
        return
    if DROP in (decision, entry.decision):  # dropping a row drops its copies, until it is undone
        entry.copy_decision = DROP if decision == DROP else None
    entry.decision = decision
