"""The first stage: discover the input's shards, index its archives, and log the columns."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from scanner.data.columns import ROLES, ColumnOptions
from scanner.data.discovery import discover_shards
from scanner.data.formats.archive_index import ArchiveSource, write_archive_indexes
from scanner.data.listing import FileListing
from scanner.data.shard import Dataset
from scanner.errors import RefusedError
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.pipeline.context import PipelineContext
from scanner.schema import MODALITIES, get_kept_column_names
from scanner.storage.location import Location
from scanner.utils.progress import track_progress
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)

INDEX_TASK_BYTES = 256 << 20  # the driver indexes up to one task's worth itself
OVERHEAD_BYTES_PER_ARCHIVE = 256 << 10  # even a small archive costs an index file
MAX_INDEX_WORKERS = 256
MAX_LOGGED_COLUMN_MAPPINGS = 4
MAX_LOGGED_MESSAGES = 10


@dataclass(frozen=True, kw_only=True)
class ArchiveIndexStage:
    """Writes an index of each archive in a task to `index_directory`."""

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    index_directory: Location
    column_options: ColumnOptions

    def run_task(self, task: tuple[ArchiveSource, ...], context: WorkerContext) -> None:
        """Index the archives in `task`."""
        write_archive_indexes(task, self.index_directory, self.column_options)


def index_dataset(context: PipelineContext, column_options: ColumnOptions) -> Dataset:
    """Discover the shards of the command's `DATA`, and log what was found.

    Args:
        context: The command's context.
        column_options: The columns that the user named. Others are detected.

    Returns:
        A dataset with at least one row.

    Raises:
        RefusedError: No row can be read, a column is ambiguous, or DATA would be misread.
    """
    dataset = discover_dataset(context, context.listing, column_options)
    for message in dataset.warnings[:MAX_LOGGED_MESSAGES]:
        logger.warning("%s", message)
    if (unlogged_count := len(dataset.warnings) - MAX_LOGGED_MESSAGES) > 0:
        logger.warning("%s omitted.", format_count(unlogged_count, "more warning"))
    if refusal := dataset.describe_refusal():
        raise RefusedError(refusal)
    logger.info(
        "Found %s in %s.",
        format_count(dataset.row_count, "row"),
        format_count(len(dataset.shards), "shard"),
    )
    if excluded_files := dataset.excluded_files:
        file_count = format_count(len(excluded_files), "other file")
        logger.info("Excluded %s, such as %s.", file_count, excluded_files[0])
    _log_columns(dataset, column_options)
    return dataset


def discover_dataset(
    context: PipelineContext, listing: FileListing, column_options: ColumnOptions
) -> Dataset:
    """Discover the shards in `listing`, with the context's index cache and workers."""
    index_archives = partial(_index_archives, context, column_options)
    return discover_shards(listing, column_options, context.index_cache, index_archives)


def _index_archives(
    context: PipelineContext, column_options: ColumnOptions, archives: list[ArchiveSource]
) -> None:
    """Index on every core, since an archive's rows are known only after reading all its headers."""
    tasks = _group_archives(archives)
    if len(tasks) < 2:
        return
    first_file = archives[0].source
    storage_probe = StorageProbe(
        input_sizes={first_file.location: first_file.size}, lease_file=context.lease.file
    )
    allocation = context.executor.allocate_per_core(min(len(tasks), MAX_INDEX_WORKERS))
    stage = ArchiveIndexStage(
        index_directory=context.index_cache.directory, column_options=column_options
    )
    with (
        closing(
            context.executor.start_pool(allocation, storage_probe, use_local_ray=False)
        ) as dispatcher,
        track_progress("Indexing", completed=0, total=len(archives), unit="archives") as progress,
    ):
        dispatcher.run_stage(
            stage,
            FifoTaskQueue(tasks, "Indexing"),
            progress,
            lambda _task, _result: context.lease.ensure_held(),
        )


def _group_archives(archives: Sequence[ArchiveSource]) -> list[tuple[ArchiveSource, ...]]:
    """Split `archives` into tasks, each of which ends once it reaches INDEX_TASK_BYTES."""
    tasks: list[list[ArchiveSource]] = []
    task_bytes = INDEX_TASK_BYTES
    for archive in archives:
        if task_bytes >= INDEX_TASK_BYTES:
            tasks.append([])
            task_bytes = 0
        tasks[-1].append(archive)
        task_bytes += archive.source.size + OVERHEAD_BYTES_PER_ARCHIVE
    return [tuple(task) for task in tasks]


def _log_columns(dataset: Dataset, column_options: ColumnOptions) -> None:
    shards = [shard for shard in dataset.shards if shard.row_count]
    mapping_counts = Counter(shard.columns._replace(keep=()) for shard in shards)
    for mapping, shard_count in mapping_counts.most_common(MAX_LOGGED_COLUMN_MAPPINGS):
        scope = f" of {format_count(shard_count, 'shard')}" if len(mapping_counts) > 1 else ""
        assignments = (f"{role} = {name}" for role in ROLES if (name := getattr(mapping, role)))
        logger.info("Columns%s: %s.", scope, ", ".join(assignments))
    if (unlogged_count := len(mapping_counts) - MAX_LOGGED_COLUMN_MAPPINGS) > 0:
        logger.info("Other shards use %s.", format_count(unlogged_count, "other column mapping"))

    for modality in MODALITIES:
        shard_names = [shard.name for shard in shards if not getattr(shard.columns, modality)]
        is_explicit = getattr(column_options, modality) is not None
        if shard_names and (not is_explicit or len(shard_names) < len(shards)):
            logger.warning(
                f"Found no {modality}s in {format_count(len(shard_names), 'shard')}, such as "
                f"{shard_names[0]}, so {modality} scores there are NULL. --{modality}-column "
                "names a column that has them."
            )

    source_names = column_options.keep or ()
    kept_names = get_kept_column_names(source_names)
    for source_name, kept_name in zip(source_names, kept_names, strict=True):
        if source_name != kept_name:
            logger.warning(
                "The column %s is kept as %s, since that name is reserved.", source_name, kept_name
            )
