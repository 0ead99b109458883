"""The units of work of an export, and the locations of its files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import batched, groupby
from typing import NamedTuple

import pyarrow as pa

from scanner.data.columns import ColumnMapping
from scanner.data.conversion import find_unused_name
from scanner.data.shard import Shard
from scanner.data.table import TableSource
from scanner.storage.location import Location

PART_NAME_PATTERN = re.compile(r"part-\d{7,}-\d{5}\.parquet|\d{5,}(\.tar)?")
SCORES_COLUMN = "scores"  # in a selection file, a struct with the columns of `audit`
RESULT_FILE_PREFIX = "receipt-"
MAX_SMALL_TASK_BYTES = 2 << 20
MAX_TASKS_PER_BATCH = 64


class ImageStorageFormat(Enum):
    """How a shard stores its images."""

    EMBEDDED = auto()  # as bytes in the table, if it has images at all
    STRUCT = auto()  # as Hugging Face structs, in which a row may have a path instead of bytes
    BASE64 = auto()  # as text in the table, which is exported as bytes
    PATHS = auto()  # as files, or members of an archive, that a column names
    MEMBERS = auto()  # as the members of an archive or a directory


@dataclass(frozen=True, kw_only=True)
class ShardLayout:
    """How the rows of one shard map to rows of the export.

    Attributes:
        shard: The source shard.
        image_storage: Where its images are.
        table: All of the shard's columns, or with a directory's file names.
            None for an archive, which is read sequentially instead.
        column_names: The columns to read from `table`.
        schema: The schema of the exported rows.
        output_columns: The role of each exported column.
        rows_per_task: Length of the range of source rows that one task covers.
    """

    shard: Shard
    image_storage: ImageStorageFormat
    table: TableSource | None
    column_names: list[str]
    schema: pa.Schema
    output_columns: ColumnMapping
    rows_per_task: int

    @property
    def bytes_per_row(self) -> int:
        """Approximate mean size of a row, with its image."""
        shard = self.shard
        return ((shard.archive or shard.table).size + shard.image_bytes) // shard.row_count + 1


@dataclass(frozen=True, eq=False)
class ExportTask:
    """Consecutive selected rows within one row range of a shard.

    Attributes:
        index: Orders the tasks like their rows, and names the task's files.
        layout: The shard and its mapping to the export.
        selection_index: Names the selection file of the row range.
        selection_rows: The task's rows in that file.
    """

    index: int
    layout: ShardLayout
    selection_index: int
    selection_rows: range

    @property
    def row_count(self) -> int:
        """Number of selected rows."""
        return len(self.selection_rows)

    @property
    def estimated_bytes(self) -> int:
        """Approximate number of bytes that the task reads."""
        shard = self.layout.shard
        row_count = self.row_count if shard.image_bytes else self.layout.rows_per_task
        return self.layout.bytes_per_row * min(row_count, shard.row_count)


class SampleFile(NamedTuple):
    """A tar or directory, with the range of the export's rows that it holds."""

    name: str
    rows: range


@dataclass(frozen=True, eq=False)
class ExportTaskBatch:
    """The tasks that one worker runs in one call.

    Attributes:
        tasks: For Parquet, one large task, or many small ones, which are latency-bound and so run
            concurrently.
        sample_files: For the other formats, the files that the tasks fill together.
    """

    tasks: tuple[ExportTask, ...]
    sample_files: tuple[SampleFile, ...] = ()

    def __len__(self) -> int:
        """Return the number of selected rows, which is the unit of progress."""
        return sum(task.row_count for task in self.tasks)


def name_scores(schema: pa.Schema, scores_type: pa.DataType) -> list[pa.Field]:
    """Return the fields of `SCORES_COLUMN`, with a prefix on those whose name `schema` has."""
    fields: list[pa.Field] = []
    for field in scores_type:
        used_names = [*schema.names, *(other.name for other in fields)]
        fields.append(
            field.with_name(find_unused_name(used_names, field.name, f"shardscan_{field.name}"))
        )
    return fields


def batch_tasks(tasks: Iterable[ExportTask]) -> Iterator[ExportTaskBatch]:
    """Yield consecutive small tasks together, and each large task alone."""
    for is_small, group in groupby(
        tasks, lambda task: task.estimated_bytes <= MAX_SMALL_TASK_BYTES
    ):
        yield from map(ExportTaskBatch, batched(group, MAX_TASKS_PER_BATCH if is_small else 1))


@dataclass(frozen=True)
class ExportPaths:
    """Locations of an export's files.

    Intermediate files are in a hidden directory, which Arrow ignores, and have no extension, so
    that a DuckDB glob for Parquet files does not match them.
    """

    output_directory: Location

    @property
    def work_directory(self) -> Location:
        """Holds the intermediate files and the lease."""
        return self.output_directory / ".export"

    @property
    def plan_file(self) -> Location:
        """The stored `ExportPlan`."""
        return self.work_directory / "plan"

    def get_selection_file(self, task_index: int) -> Location:
        """Return the Parquet file with the `row` and the digests of a task's selected rows."""
        return self.work_directory / f"rows-{task_index}"

    def get_result_file(self, task_index: int) -> Location:
        """Return the file that stores a task's `ExportTaskResult`."""
        return self.work_directory / f"{RESULT_FILE_PREFIX}{task_index}"

    def get_metadata_lines_file(self, directory_name: str) -> Location:
        """Return the file with the lines of `metadata.jsonl` for one directory of images."""
        return self.work_directory / f"lines-{directory_name}"

    def get_part_file(self, task_index: int, part_index: int) -> Location:
        """Return an output file. The names sort in row order."""
        return self.output_directory / f"part-{task_index:07}-{part_index:05}.parquet"
