"""`shardscan query`: runs SQL over a run's views."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

import pyarrow as pa

from scanner.errors import RefusedError
from scanner.runs.database import Database, OutputFormat, QueryResult, open_database
from scanner.runs.loading import open_run, resolve_thresholds
from scanner.runs.run import Run
from scanner.storage.location import Location, PathLike
from scanner.utils.logging import log_to_stderr

logger = logging.getLogger(__name__)


def query(
    run: PathLike,
    sql: str,
    *,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
) -> pa.Table:
    """Run DuckDB SQL over a run's views, such as `audit` and `scores`.

    Args:
        run: The run directory, as a path or URL.
        sql: One or more SQL statements.
        false_alarm_rate: Overrides the run's false-alarm rate for this call.
        paper_rule: Overrides the run's `paper_rule` setting for this call.
        duplicate_threshold: Overrides the run's duplicate threshold for this call.
        ignore_reasons: Replaces the run's ignored reasons for this call.

    Returns:
        The result of the last statement, or a table without columns if it has none, as for COPY.

    Raises:
        ShardscanError: `run` is not a run directory, or `sql` is empty or invalid.
    """
    with _execute_query(
        run,
        sql,
        false_alarm_rate=false_alarm_rate,
        paper_rule=paper_rule,
        duplicate_threshold=duplicate_threshold,
        ignore_reasons=ignore_reasons,
    ) as result:
        return pa.table({}) if result is None else result.to_arrow()


def print_query(
    run: PathLike,
    sql: str,
    output_format: OutputFormat,
    stream: TextIO,
    **overrides: Any,
) -> None:
    """Write the result of `query`, whose keyword arguments are `overrides`, to `stream` as text.

    The "csv" and "jsonl" formats are streamed, so the result need not fit in memory.
    """
    with _execute_query(run, sql, **overrides) as result:
        if result is not None:
            result.write(output_format, stream)


def save_query(
    run: PathLike,
    sql: str,
    output_format: OutputFormat | Literal["parquet"],
    out: PathLike,
    **overrides: Any,
) -> None:
    """Do what `print_query` does, but into the file `out`, which a failed query leaves unchanged.

    Raises:
        RefusedError: `out` is a directory or a file of the run, or `sql` has no result.
    """
    file = Location.parse(out)
    entry_type = file.get_entry_type()
    if entry_type == "directory" or (entry_type and open_run(run).root_directory.contains(file)):
        raise RefusedError(f"--out {file} is a directory, or a file in the run. Name another file.")
    with tempfile.TemporaryDirectory(prefix="shardscan-") as directory:
        path = Path(directory, "result")
        with _execute_query(run, sql, **overrides) as result:
            if result is None:
                raise RefusedError("--out needs a statement that has a result, such as SELECT.")
            if output_format == "parquet":
                result.write_parquet(path)
            else:
                with path.open("w", encoding="utf-8") as stream:
                    result.write(output_format, stream)
        file.upload_file(path)


@contextmanager
def _execute_query(run_path: PathLike, sql: str, **overrides: Any) -> Iterator[QueryResult | None]:
    with log_to_stderr():
        run = open_run(run_path)
        thresholds = resolve_thresholds(run, **overrides)
        if not sql.strip():
            raise RefusedError("The SQL is empty. Try: SELECT * FROM scores LIMIT 5")
        if not run.state.is_finished:
            logger.warning(
                "The scan of %s is unfinished, so rows are missing, and duplicates are those of "
                "the last finished scan. See the `shards` view.",
                run.directory,
            )
        with open_database(run, thresholds) as database:
            _skip_unused_joins(database, run, sql)
            yield database.run_query(sql)


def _skip_unused_joins(database: Database, run: Run, sql: str) -> None:
    """Redefine `scores` without the files of the added columns that `sql` does not read."""
    if run.state.curation.column_sets and (plan := database.explain_query(sql)):
        views = run.define_views()
        database.execute(views.build_scores_view(views.files_by_view["scores"], f"{sql} {plan}"))
