"""The worker side of an export: copy each task's rows, and verify them against the scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from scanner.data.columns import ColumnOptions
from scanner.data.errors import FILE_CHANGED_MESSAGE as CHANGED_SINCE_DISCOVERY_MESSAGE
from scanner.errors import OutageError, ShardscanError, describe_error
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.pipeline.export.metadata import ExportTaskResult
from scanner.pipeline.export.reader import (
    SourceChangedError,
    get_image_bytes,
    get_texts,
    read_export_rows,
)
from scanner.pipeline.export.sample_files import write_sample_files
from scanner.pipeline.export.samples import Sample, build_samples
from scanner.pipeline.export.tasks import (
    SCORES_COLUMN,
    ExportPaths,
    ExportTask,
    ExportTaskBatch,
    ShardLayout,
    name_scores,
)
from scanner.pipeline.export.writer import build_parquet_files
from scanner.storage.client_errors import FILE_CHANGED_MESSAGE as CHANGED_DURING_READ_MESSAGE
from scanner.storage.system_errors import raise_if_system_error
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_hash64

UNCHANGED_VERSION_HINT = "If the edit kept the file's size and modification time, `touch` it"


@dataclass(frozen=True)
class ExportStage:
    """The `Stage` that writes each task's output files, and then its result file.

    Attributes:
        paths: Locations of the export's files.
        column_options: The options with which the run read its input.
        timeout_seconds: Time limit for one batch of tasks.
    """

    paths: ExportPaths
    column_options: ColumnOptions
    timeout_seconds: float = LONG_TASK_TIMEOUT_SECONDS

    def run_task(self, task: ExportTaskBatch, context: WorkerContext) -> None:
        """Run the tasks of a batch.

        Unreadable rows and changes to the source are recorded in the result files, not raised.

        Args:
            task: The batch to run.
            context: Unused, because an export needs no model.

        Raises:
            StorageError: The output cannot be accessed, or the storage has an outage.
        """
        if task.sample_files:
            self._write_samples(task)
        else:
            map_in_threads(self._write_parquet, task.tasks)

    def _write_parquet(self, task: ExportTask) -> None:
        reader, file_sizes = self._create_reader(task), dict[str, int]()
        batches = (batch for _, batch in reader)
        for content in build_parquet_files(batches, task.layout.output_columns):
            part_file = self.paths.get_part_file(task.index, len(file_sizes))
            part_file.write_bytes(content)
            file_sizes[part_file.name] = len(content)
            del content  # free it before the next file is built
        self.paths.get_result_file(task.index).write_model(reader.build_result(file_sizes))

    def _write_samples(self, batch: ExportTaskBatch) -> None:
        """The first task's result lists the files of the whole batch."""
        results = {}

        def read_samples() -> Iterator[Sample]:
            first_position = batch.sample_files[0].rows.start
            for task in batch.tasks:
                for offset, values in (reader := self._create_reader(task)):
                    yield from build_samples(task.layout, values, first_position + offset)
                results[task.index] = reader.build_result({})
                first_position += task.row_count

        file_sizes = write_sample_files(self.paths, batch.sample_files, read_samples())
        first_index = batch.tasks[0].index
        results[first_index] = results[first_index].model_copy(update={"file_sizes": file_sizes})
        map_in_threads(
            lambda index: self.paths.get_result_file(index).write_model(results[index]), results
        )

    def _create_reader(self, task: ExportTask) -> "_VerifyingReader":
        selection = self.paths.get_selection_file(task.selection_index).read_table()
        rows = task.selection_rows
        return _VerifyingReader(task.layout, selection[rows.start : rows.stop], self.column_options)


class _VerifyingReader:
    """Iterates over the readable selected rows, and stops at the first change since the scan."""

    def __init__(
        self, layout: ShardLayout, selection: pa.Table, column_options: ColumnOptions
    ) -> None:
        self._layout, self._selection, self._column_options = layout, selection, column_options
        self.row_count = 0
        self.read_error: str | None = None
        self.source_change: str | None = None

    def build_result(self, file_sizes: dict[str, int]) -> ExportTaskResult:
        """Return the outcome of the iteration."""
        return ExportTaskResult(
            file_sizes=file_sizes,
            row_count=self.row_count,
            read_error=self.read_error,
            source_change=self.source_change,
        )

    def __iter__(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield each batch with its offset in the selection."""
        rows, offset = self._selection["row"].to_pylist(), 0
        try:
            for batch in read_export_rows(self._layout, rows, self._column_options):
                if batch.values is None:
                    self._record_read_error(rows[offset], str(batch.read_error))
                else:
                    self._verify_rows(batch.rows, batch.values, offset)
                if self.source_change:
                    return
                if batch.values is not None:
                    self.row_count += len(batch.rows)
                    yield offset, self._append_scores(batch.values, offset)
                offset += len(batch.rows)
        except SourceChangedError as error:
            self.source_change = f"{error}. {UNCHANGED_VERSION_HINT}"
        except (OutageError, MemoryError):
            raise
        # A shard that cannot be read or converted to the export's schema must not stop the others.
        except (ShardscanError, OSError, UnicodeError, pa.ArrowException) as error:
            raise_if_system_error(error)
            self._record_read_error(rows[min(offset, len(rows) - 1)], describe_error(error))

    def _append_scores(self, values: pa.RecordBatch, offset: int) -> pa.RecordBatch:
        if SCORES_COLUMN in self._selection.column_names:
            scores = self._selection[SCORES_COLUMN].slice(offset, len(values)).combine_chunks()
            for field, array in zip(
                name_scores(values.schema, scores.type), scores.flatten(), strict=True
            ):
                values = values.append_column(field, array)
        return values

    def _verify_rows(self, rows: Sequence[int], values: pa.RecordBatch, offset: int) -> None:
        """Compare each image, caption and label with its digest, from `offset` in the selection."""
        for role in ("image", "caption", "label"):
            if f"{role}_digest" not in self._selection.column_names:
                continue
            digests = self._selection[f"{role}_digest"].slice(offset, len(rows))
            if digests.null_count == len(digests):
                continue
            if role == "image":
                contents = get_image_bytes(self._layout, values)
            else:
                contents = [(text or "").encode() for text in get_texts(self._layout, values, role)]
            for row, content, digest in zip(rows, contents, digests.to_pylist(), strict=True):
                if digest is not None and digest != compute_hash64(content or b""):
                    raise SourceChangedError(role, row)

    def _record_read_error(self, row: int, message: str) -> None:
        if message in (CHANGED_SINCE_DISCOVERY_MESSAGE, CHANGED_DURING_READ_MESSAGE):
            self.source_change = "it was replaced during the export"
        self.read_error = self.read_error or f"row {row}: {message}"
