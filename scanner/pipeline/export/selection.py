"""Evaluates `--where` once and stores each task's rows, so that a resumed export reuses them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scanner.errors import DamagedRunError, RefusedError
from scanner.pipeline.export.metadata import ExportPlan, ExportRequest, PlannedTask
from scanner.pipeline.export.tasks import SCORES_COLUMN, ExportPaths, ShardLayout
from scanner.runs.damage import translate_damage_errors
from scanner.runs.database import Database, open_database
from scanner.runs.parts import Part
from scanner.runs.run import Run
from scanner.schema import SCORED_LABEL_COLUMN
from scanner.utils.concurrency import map_with_prefetch
from scanner.utils.hashing import compute_hash64

MEMORY_LIMIT = "1GB"  # above this, DuckDB sorts on disk
# The condition is on separate lines, because it may end in a SQL comment.
# `caption_digest` is `compute_hash64` in SQL. It is NULL where the scan may not have read the row.
SELECTION_SQL = """
SELECT shard, "row", image_digest,
       CASE WHEN status NOT IN ('unreadable', 'crashed')
            THEN unhex(left(sha256(coalesce(caption, '')), 16))::BIT::BIGINT END AS caption_digest
       {scores}
FROM (SELECT * FROM audit WHERE
{where}
)"""
SCORES_SQL = f", struct_pack(*COLUMNS(* EXCLUDE (id, caption))) AS {SCORES_COLUMN}"
COPY_SORTED_SELECTION_SQL = """
COPY (
  SELECT first_task_index + "row" // rows_per_task AS task_index, selection.* EXCLUDE (shard)
  FROM ({selection}) AS selection JOIN internal__shard_tasks USING (shard)
  ORDER BY task_index, "row"
) TO $file (FORMAT parquet)"""


def validate_request(run: Run, request: ExportRequest) -> None:
    """Parse and bind the condition without evaluating it.

    Args:
        run: Provides the `audit` view.
        request: The selection options.

    Raises:
        RefusedError: `request.where` is not a valid condition on `audit`.
    """
    with _open_selection_database(run, request) as database:
        database.execute(f"DESCRIBE {_build_selection_sql(request)}")


def select_rows(
    run: Run, request: ExportRequest, layouts: Sequence[ShardLayout], paths: ExportPaths
) -> ExportPlan:
    """Evaluate the condition, and write the selection file of each task that has rows.

    Args:
        run: Provides the `audit` view.
        request: The selection options.
        layouts: One per shard, in output order.
        paths: Locates the selection files.

    Returns:
        The plan, which the caller stores.

    Raises:
        RefusedError: The query fails, or returns a row more than once.
    """
    shard_names = [layout.shard.name for layout in layouts]
    row_counts = np.array([layout.shard.row_count for layout in layouts], np.int64)
    rows_per_task = np.array([layout.rows_per_task for layout in layouts], np.int64)
    task_counts = -(-row_counts // rows_per_task)
    first_task_indices = task_counts.cumsum() - task_counts
    shard_tasks = pa.table(
        {
            "shard": shard_names,
            "first_task_index": first_task_indices,
            "rows_per_task": rows_per_task,
        }
    )

    part_names: dict[str, list[str]] = {}
    if any(layout.shard.columns.label for layout in layouts):
        part_names = {entry["shard"]: entry["files"] for entry in run.read_manifest().to_pylist()}

    def write_selection(task_rows: tuple[int, pa.Table]) -> PlannedTask:
        task_index, rows = task_rows
        if not np.diff(rows["row"].to_numpy()).all():
            raise RefusedError(
                "--where selects a row more than once. Specify a condition on the `audit` view."
            )
        shard = layouts[int(first_task_indices.searchsorted(task_index, "right")) - 1].shard
        if shard.columns.label:
            with translate_damage_errors(run):
                label_digests = _read_label_digests(run, part_names[shard.name], rows)
            rows = rows.append_column("label_digest", label_digests)
        paths.get_selection_file(task_index).write_table(rows, use_dictionary=False)
        return PlannedTask(task_index=task_index, shard_name=shard.name, row_count=len(rows))

    sql = COPY_SORTED_SELECTION_SQL.format(selection=_build_selection_sql(request))
    with tempfile.TemporaryDirectory(prefix="shardscan-") as scratch_directory:
        sorted_file = Path(scratch_directory, "selection")
        with _open_selection_database(run, request) as database:
            database.register_table("internal__shard_tasks", shard_tasks)
            database.execute(sql, file=str(sorted_file))
        rows_by_task = (
            (task_index, pa.Table.from_batches(map(itemgetter(1), slices)))
            for task_index, slices in groupby(_read_task_slices(sorted_file), itemgetter(0))
        )
        return ExportPlan(tuple(map_with_prefetch(write_selection, rows_by_task)))


def _build_selection_sql(request: ExportRequest) -> str:
    return SELECTION_SQL.format(
        where=request.where, scores=SCORES_SQL if request.with_scores else ""
    )


def _read_label_digests(run: Run, part_names: Sequence[str], selection: pa.Table) -> pa.Array:
    """Return the digest of each selected row's scored label, or NULL if no part stores it."""
    rows = selection["row"].to_numpy()
    digests, is_stored = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
    for part in filter(None, map(Part.parse, part_names)):
        start, stop = rows.searchsorted([part.start, part.stop])
        if start == stop:
            continue
        table = (run.scores_directory / part.name).read_table([SCORED_LABEL_COLUMN])
        if not table.num_columns:  # written by a release that stored no labels
            continue
        labels = table.column(0).take(rows[start:stop] - part.start)
        distinct_labels = labels.drop_null().unique()
        distinct_digests = [compute_hash64(label.encode()) for label in distinct_labels.to_pylist()]
        part_digests = pa.array(distinct_digests, pa.int64()).take(
            pc.index_in(labels, distinct_labels)
        )
        digests[start:stop] = part_digests.fill_null(0)
        is_stored[start:stop] = part_digests.is_valid()
    return pa.array(digests, mask=~(is_stored & selection["caption_digest"].is_valid().to_numpy()))


@contextmanager
def _open_selection_database(run: Run, request: ExportRequest) -> Iterator[Database]:
    """Open the run's views, and add the condition to the message of any SQL error."""
    try:
        with open_database(run, request.thresholds, MEMORY_LIMIT) as database:
            yield database
    except DamagedRunError:
        raise
    except RefusedError as error:
        raise RefusedError(f"Cannot select the rows where {request.where}\n{error}") from None


def _read_task_slices(sorted_file: Path) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the file's batches, split wherever the task index changes."""
    with pq.ParquetFile(sorted_file, pre_buffer=False) as parquet_file:
        for batch in parquet_file.iter_batches(use_threads=False):
            task_indices, starts = np.unique(batch["task_index"].to_numpy(), return_index=True)
            bounds = pairwise([*starts, len(batch)])
            for task_index, (start, stop) in zip(task_indices.tolist(), bounds, strict=True):
                yield task_index, batch.drop_columns("task_index")[start:stop]
