"""`shardscan gallery`: writes an offline page of rows, on which to mark them keep or drop."""

from collections.abc import Sequence
from dataclasses import dataclass

from scanner.analysis.gallery.html import render_gallery
from scanner.analysis.gallery.selection import select_rows
from scanner.errors import RefusedError
from scanner.runs.loading import open_run, resolve_thresholds, warn_if_unfinished
from scanner.storage.location import Location, PathLike
from scanner.utils.logging import log_to_stderr

MAX_ROW_COUNT = 2_000


@dataclass(frozen=True, kw_only=True)
class GallerySummary:
    """The result of `gallery`.

    Attributes:
        run: The directory or URL of the run, which `review` takes.
        out: The path or URL of the page.
        rows: The number of rows on the page.
        matching_rows: The number of rows that match the condition.
    """

    run: str
    out: str
    rows: int
    matching_rows: int


def gallery(
    run: PathLike,
    out: PathLike,
    *,
    where: str = "flagged",
    order_by: str | None = None,
    limit: int = MAX_ROW_COUNT,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
    quiet: bool = False,
) -> GallerySummary:
    """Write one HTML file with the images, captions, scores and reasons of the rows that match.

    Args:
        run: The run directory or snapshot, as a path or URL.
        out: The file to write or replace, whose name ends in `.html`.
        where: A SQL condition on the `audit` view.
        order_by: A SQL ordering, whose first rows are shown. Without one, they are a random sample.
        limit: The maximum number of rows, up to 2,000.
        false_alarm_rate: Overrides the run's false-alarm rate for this call.
        paper_rule: Overrides the run's `paper_rule` setting for this call.
        duplicate_threshold: Overrides the run's duplicate threshold for this call.
        ignore_reasons: Replaces the run's ignored reasons for this call.
        quiet: Print warnings only.

    Returns:
        The location of the page, and the numbers of shown and of matching rows.

    Raises:
        ShardscanError: `run` is not a run, an argument is invalid, or `out` cannot be written.
    """
    file = Location.parse(out)
    condition, ordering = (sql.strip().rstrip("; \n") for sql in (where, order_by or ""))
    if not file.name.lower().endswith((".html", ".htm")):
        raise RefusedError(f"--out must name an .html file, not {file}.")
    if not 1 <= limit <= MAX_ROW_COUNT:
        raise RefusedError(f"--limit must be from 1 to {MAX_ROW_COUNT:,}, not {limit:,}.")
    if not condition:
        raise RefusedError("--where is empty. To sample every row, specify --where true.")
    with log_to_stderr(quiet=quiet):
        opened_run = open_run(run)
        thresholds = resolve_thresholds(
            opened_run,
            false_alarm_rate=false_alarm_rate,
            paper_rule=paper_rule,
            duplicate_threshold=duplicate_threshold,
            ignore_reasons=ignore_reasons,
        )
        warn_if_unfinished(opened_run)
        selection = select_rows(opened_run, thresholds, condition, ordering, limit)
        page = render_gallery(opened_run, thresholds, selection, condition, ordering)
        file.write_bytes(page.encode())
    return GallerySummary(
        run=opened_run.root_directory.url,
        out=file.url,
        rows=len(selection.rows),
        matching_rows=selection.matching_row_count,
    )
