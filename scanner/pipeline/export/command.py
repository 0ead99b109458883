"""`shardscan export`: copy the source rows that match a condition."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import get_args

from scanner.errors import RefusedError, StoppedError
from scanner.execution.executor import Executor
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.pipeline.context import validate_output_directory
from scanner.pipeline.export.dataset_card import write_dataset_card
from scanner.pipeline.export.metadata import (
    ExportFormat,
    ExportPlan,
    ExportRequest,
    ExportTaskResult,
)
from scanner.pipeline.export.output_directory import ExportContents, ExportDirectory
from scanner.pipeline.export.overlap import validate_no_overlap
from scanner.pipeline.export.sample_files import pack_tasks, write_listing
from scanner.pipeline.export.schemas import LayoutBuilder, align_schemas
from scanner.pipeline.export.selection import select_rows, validate_request
from scanner.pipeline.export.stage import ExportStage
from scanner.pipeline.export.tasks import (
    ExportPaths,
    ExportTask,
    ExportTaskBatch,
    ShardLayout,
    batch_tasks,
)
from scanner.pipeline.export.writer import build_empty_parquet_file
from scanner.runs.loading import open_run, resolve_thresholds
from scanner.runs.run import Run
from scanner.runs.source import RunInput, rediscover_input
from scanner.runs.thresholds import Thresholds
from scanner.storage.lease import Lease
from scanner.storage.location import Location, PathLike
from scanner.storage.metadata import EXPORT_METADATA_NAME
from scanner.utils.concurrency import map_in_threads
from scanner.utils.logging import log_to_stderr
from scanner.utils.progress import track_progress
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

DEFAULT_WHERE = "NOT flagged"
MIN_BYTES_PER_WORKER = 2 << 30
TASK_OVERHEAD_BYTES = 1 << 20  # the latency of a task's requests, as an equivalent transfer size
MAX_DEFAULT_WORKERS = 256
WORKER_CRASH_HINT = "If memory ran out, reduce --workers."


@dataclass(frozen=True, kw_only=True)
class ExportSummary:
    """The result of `export`. Only `copied_rows` and `seconds` are specific to this call.

    Attributes:
        out: The output directory.
        rows: Number of rows in the export.
        copied_rows: Number of rows that this call wrote.
        files: Number of output files, in which a directory of images counts once.
        bytes: Their total size.
        unreadable_shards: An error message for each shard that the scan could not read, or from
            which the export omitted rows.
        seconds: Wall-clock duration.
    """

    out: str
    rows: int
    copied_rows: int
    files: int
    bytes: int
    unreadable_shards: dict[str, str]
    seconds: float


def export(
    run: PathLike,
    out: PathLike,
    *,
    where: str = DEFAULT_WHERE,
    format: ExportFormat = "parquet",
    with_scores: bool = False,
    tar_rows: int | None = None,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> ExportSummary:
    """Copy the source rows that match a condition to Parquet files, tars or image files.

    Repeating the call resumes an interrupted export. Unreadable rows raise no error: they are
    omitted, and their shards are listed in the summary's `unreadable_shards`.

    Args:
        run: The directory or URL of a finished scan.
        out: The output directory or URL. It must be new or empty, or hold this same export.
        where: A SQL condition on the `audit` view.
        format: `parquet`, `webdataset` or `imagefolder`.
        with_scores: Add the columns of `audit` to each row.
        tar_rows: The most rows in a tar. Defaults to about 256 MB, and at most 10,000 rows.
        false_alarm_rate: The rate at which `audit` flags rows. Defaults to the run's.
        paper_rule: Whether `audit` also flags `image_above_largest_error`. Defaults to the run's.
        duplicate_threshold: The lowest similarity of a duplicate. Defaults to the run's.
        ignore_reasons: The reasons that flag no row. Defaults to the run's.
        workers: Number of worker processes. Defaults to one per 2 GB, up to one per core.
        quiet: Print warnings only.

    Returns:
        The size of the export, and the shards that could not be read.

    Raises:
        RefusedError: An argument is invalid, the scan is unfinished, the source has changed since
            the scan, or `out` is in use or overlaps the run or its input.
        StorageError: The run, its input or `out` cannot be accessed.
        StoppedError: The export stopped partway, and can be resumed.
    """
    start_time = time.monotonic()
    with log_to_stderr(quiet=quiet):
        source_run = open_run(run)
        thresholds = resolve_thresholds(
            source_run,
            false_alarm_rate=false_alarm_rate,
            paper_rule=paper_rule,
            duplicate_threshold=duplicate_threshold,
            ignore_reasons=ignore_reasons,
        )
        paths = ExportPaths(Location.parse(out))
        if not source_run.state.is_finished:
            raise RefusedError(
                f"The scan of {source_run.directory} is unfinished. Run it again to finish it."
            )
        request = _build_request(where, thresholds, format, with_scores, tar_rows)
        with Executor("cpu", workers) as executor:
            executor.validate_output_directory(paths.output_directory)
            validate_no_overlap(paths.output_directory, source_run)
            validate_output_directory(paths.output_directory, [EXPORT_METADATA_NAME])
            validate_request(source_run, request)
            with _acquire_lease(paths) as lease:
                exporter = _Exporter(source_run, request, paths, lease, executor)
                contents = exporter.write_export()
        shards = source_run.read_manifest().select(["shard", "status"]).to_pylist()
    scan_errors = {shard["shard"]: shard["status"] for shard in shards if shard["status"] != "ok"}
    return ExportSummary(
        out=paths.output_directory.url,
        rows=contents.row_count,
        copied_rows=exporter.copied_row_count,
        files=len(contents.file_sizes),
        bytes=sum(contents.file_sizes.values()),
        unreadable_shards=scan_errors | contents.shard_errors,
        seconds=time.monotonic() - start_time,
    )


def _build_request(
    where: str,
    thresholds: Thresholds,
    format: ExportFormat,
    with_scores: bool,
    tar_rows: int | None,
) -> ExportRequest:
    if format not in (formats := get_args(ExportFormat)):
        raise RefusedError(f"--format must be one of {', '.join(formats)}, not {format!r}.")
    if tar_rows is not None and (format != "webdataset" or tar_rows < 1):
        raise RefusedError("--tar-rows must be at least 1, and needs --format webdataset.")
    condition = where.strip().rstrip("; \n")
    if not condition:
        raise RefusedError("--where is empty. To export every row, specify --where true.")
    return ExportRequest(
        where=condition,
        format=format,
        with_scores=with_scores,
        tar_rows=tar_rows,
        **asdict(thresholds),
    )


@contextmanager
def _acquire_lease(paths: ExportPaths) -> Iterator[Lease]:
    is_new_directory = not paths.output_directory.exists()
    try:
        with Lease(paths.work_directory) as lease:
            yield lease
    except StoppedError as error:
        raise StoppedError.with_resume_hint(error) from error
    finally:
        paths.work_directory.remove_if_empty()
        if is_new_directory:  # a refused command must leave no directory behind
            paths.output_directory.remove_if_empty()


class _Exporter:
    """The driver side of one export attempt, for the duration of its lease."""

    def __init__(
        self, run: Run, request: ExportRequest, paths: ExportPaths, lease: Lease, executor: Executor
    ) -> None:
        self._run = run
        self._request = request
        self._paths = paths
        self._lease = lease
        self._executor = executor
        self._directory = ExportDirectory(paths, run, request)
        self.copied_row_count = 0

    def write_export(self) -> ExportContents:
        """Select the rows unless a plan is stored, run the pending tasks, and finish the export."""
        directory = self._directory
        plan = directory.read_plan()
        is_new_plan = plan is None
        try:
            run_input = rediscover_input(self._run, self._paths.work_directory)
            _validate_unchanged(run_input)
            if contents := directory.find_complete_export():
                self._lease.ensure_held()
                directory.finish_export(contents)
                return contents
            layouts = self._build_layouts(run_input)
            if plan is None:
                logger.info("Selecting the rows where %s.", self._request.where)
                directory.delete_plan()
                plan = select_rows(self._run, self._request, layouts, self._paths)
            batches = self._build_batches(plan, layouts)
        except RefusedError:
            if is_new_plan:
                directory.clear_work_directory()
            raise

        self._lease.ensure_held()
        tasks = [task for batch in batches for task in batch.tasks]
        results = directory.begin_export(
            plan, [task.index for task in tasks], is_new_plan=is_new_plan
        )
        if self._request.format == "parquet":
            pending_batches = [*batch_tasks(task for task in tasks if task.index not in results)]
        else:  # the tasks of a batch share its files
            pending_batches = [
                batch for batch in batches if any(task.index not in results for task in batch.tasks)
            ]
        if pending_batches:
            results |= self._run_tasks(pending_batches, sum(map(len, batches)))

        # Other columns and sidecar files have no digest, so only file versions reveal a change.
        run_input = rediscover_input(self._run, self._paths.work_directory)
        directory.invalidate_tasks(
            task.index for task in tasks if task.layout.shard.name in run_input.changed_shard_names
        )
        _validate_unchanged(run_input)

        self._lease.ensure_held()
        file_sizes = dict(
            sorted(item for result in results.values() for item in result.file_sizes.items())
        )
        if not (row_count := sum(result.row_count for result in results.values())):
            logger.warning("The export has no rows.")
        shard_errors = _summarize_read_errors(tasks, results)
        if self._request.format == "parquet":
            file_sizes = file_sizes or self._write_empty_part(layouts[0])
            write_dataset_card(self._paths.output_directory, min(file_sizes), layouts)
        elif not shard_errors:
            file_sizes |= write_listing(self._paths, self._request.format, batches)
        contents = ExportContents(file_sizes, row_count, shard_errors)
        directory.finish_export(contents)
        return contents

    def _build_batches(self, plan: ExportPlan, layouts: list[ShardLayout]) -> list[ExportTaskBatch]:
        layouts_by_shard = {layout.shard.name: layout for layout in layouts}
        tasks = [
            ExportTask(
                task.task_index,
                layouts_by_shard[task.shard_name],
                task.task_index,
                range(task.row_count),
            )
            for task in plan.tasks
        ]
        if self._request.format == "parquet":
            return [*batch_tasks(tasks)]
        if not any(layout.output_columns.image for layout in layouts):
            raise RefusedError(
                f"--format {self._request.format} needs images, and the run has none."
            )
        return pack_tasks(tasks, self._request)

    def _build_layouts(self, run_input: RunInput) -> list[ShardLayout]:
        builder = LayoutBuilder(run_input.listing, self._paths.work_directory)
        layouts, conflicting_names = align_schemas(
            map_in_threads(builder.build_layout, run_input.unchanged_shards)
        )
        if conflicting_names and self._request.format == "parquet":
            logger.warning(
                "The type of %s differs between shards, and so between the export's files. "
                "In DuckDB, read them with union_by_name = true.",
                ", ".join(conflicting_names),
            )
        return layouts

    def _run_tasks(
        self, batches: Sequence[ExportTaskBatch], total_row_count: int
    ) -> dict[int, ExportTaskResult]:
        """Run `batches` on a new worker pool, and return their results by task index."""
        tasks = [task for batch in batches for task in batch.tasks]
        results: dict[int, ExportTaskResult] = {}

        def record_results(batch: ExportTaskBatch, _: None) -> None:
            self._lease.ensure_held()
            batch_results = self._directory.read_results(task.index for task in batch.tasks)
            for task, result in zip(batch.tasks, batch_results, strict=True):
                if result.source_change:
                    raise _build_change_error(task.layout.shard.name, f": {result.source_change}")
                results[task.index] = result
                self.copied_row_count += result.row_count

        probe_files = filter(None, (task.layout.shard.probe_file for task in (tasks[0], tasks[-1])))
        storage_probe = StorageProbe(input_sizes=dict(probe_files), lease_file=self._lease.file)
        total_bytes = sum(task.estimated_bytes + TASK_OVERHEAD_BYTES for task in tasks)
        allocation = self._executor.allocate_for_tasks(
            len(batches), min(total_bytes // MIN_BYTES_PER_WORKER, MAX_DEFAULT_WORKERS)
        )
        completed_row_count = total_row_count - sum(task.row_count for task in tasks)
        with (
            closing(self._executor.start_pool(allocation, storage_probe)) as dispatcher,
            track_progress(
                "Exporting", completed=completed_row_count, total=total_row_count
            ) as progress,
        ):
            dispatcher.run_stage(
                ExportStage(self._paths, self._run.state.config.column_options),
                FifoTaskQueue(batches, "Exporting", WORKER_CRASH_HINT),
                progress,
                record_results,
            )
        return results

    def _write_empty_part(self, layout: ShardLayout) -> dict[str, int]:
        """Write a file with no rows, because readers fail on a directory with no Parquet file."""
        content = build_empty_parquet_file(layout.schema, layout.output_columns)
        part_file = self._paths.get_part_file(0, 0)
        part_file.write_bytes(content)
        return {part_file.name: len(content)}


def _validate_unchanged(run_input: RunInput) -> None:
    if run_input.changed_shard_names:
        first_name, *other_names = run_input.changed_shard_names
        detail = f", as have {len(other_names):,} more" if other_names else ""
        raise _build_change_error(first_name, detail)


def _build_change_error(shard_name: str, detail: str) -> RefusedError:
    return RefusedError(
        f"The shard {shard_name} has changed or been removed since the scan{detail}. "
        "Scan again first."
    )


def _summarize_read_errors(
    tasks: Sequence[ExportTask], results: Mapping[int, ExportTaskResult]
) -> dict[str, str]:
    """Return, for each shard with omitted rows, their count and the first error."""
    omitted_row_counts = Counter[str]()
    first_errors: dict[str, str] = {}
    for task in tasks:
        result, shard_name = results[task.index], task.layout.shard.name
        if result.read_error:
            omitted_row_counts[shard_name] += task.row_count - result.row_count
            first_errors.setdefault(shard_name, result.read_error)
    return {
        shard_name: f"{format_count(omitted_row_counts[shard_name], 'row')} omitted, first {error}"
        for shard_name, error in first_errors.items()
    }
