"""Searches the new rows for duplicates, and writes the run's dataset-wide tables."""

import logging
from collections.abc import Sequence

from scanner.data.shard import Dataset
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.index_tasks import (
    ComponentsTask,
    GroupingTask,
    IndexStage,
    IndexTask,
    SearchTask,
    SegmentTask,
    TrainingTask,
)
from scanner.runs.duplicate_index import IndexUpdate
from scanner.runs.parts import PartTracker
from scanner.runs.run import Run
from scanner.schema import BOILERPLATE, STORED_DUPLICATES
from scanner.storage.location import Location
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)


def deduplicate_rows(
    context: PipelineContext, run: Run, dataset: Dataset, part_tracker: PartTracker
) -> None:
    """Update the run's `duplicates` and `boilerplate` tables, unless they are disabled or current.

    Args:
        context: The scan's context. Its workers are replaced by ones without the model.
        run: The run, whose signatures are searched.
        dataset: The run's shards.
        part_tracker: The result of `score_rows`.

    Raises:
        StoppedError: A task keeps failing, or the lease was lost.
        WorkerError: A worker hit a bug.
    """
    context.lease.ensure_held()
    if not run.state.config.detects_duplicates or run.is_deduplicated(dataset, part_tracker):
        return
    # Imported here, so that a scan with nothing to do does not load DuckDB.
    from scanner.runs import boilerplate, duplicate_groups

    run.begin_deduplication(dataset, part_tracker)
    table_name = str(run.state.progress.manifest_name)
    if not part_tracker.total_row_count:
        (run.boilerplate_directory / table_name).write_table(BOILERPLATE.empty_table())
        (run.duplicates_directory / table_name).write_table(STORED_DUPLICATES.empty_table())
        run.finish_deduplication(has_multiple_captions=False, captions_are_labels=False)
        return
    updater = _IndexUpdater(context, run, dataset, IndexUpdate(run))
    updater.write_segments()
    if updater.update.is_imbalanced():
        logger.info("Rebuilding the duplicate index, because the new rows are unlike the others.")
        updater = _IndexUpdater(context, run, dataset, IndexUpdate(run, rebuild=True))
        updater.write_segments()
    updater.find_matches()

    layout = updater.update.layout
    with duplicate_groups.open_index_database(run, updater.update) as database:
        captions_are_labels = boilerplate.write_boilerplate_table(
            run, database, run.boilerplate_directory / table_name
        )
        duplicate_groups.write_ranks(database, layout)
        updater.run_tasks(
            "Grouping duplicates", [*map(GroupingTask, range(layout.group_task_count))]
        )
        context.stop_workers()
        has_multiple_captions = duplicate_groups.write_duplicates_table(
            database, layout, run.duplicates_directory / table_name
        )
    context.lease.ensure_held()
    updater.update.commit()
    run.finish_deduplication(
        has_multiple_captions=has_multiple_captions, captions_are_labels=captions_are_labels
    )


class _IndexUpdater:
    """Runs the tasks of an update in order, except for those that an earlier scan finished."""

    def __init__(
        self, context: PipelineContext, run: Run, dataset: Dataset, update: IndexUpdate
    ) -> None:
        assert run.signatures_directory
        self._context, self.update = context, update
        self._stage = IndexStage(
            layout=update.layout,
            scores_directory=run.scores_directory,
            signatures_directory=run.signatures_directory,
        )
        self._files: list[Location] = []  # the outputs of the tasks so far
        if update.new_parts:
            row_count = format_count(update.new_row_count, "row")
            logger.info("Searching for duplicates of %s.", row_count)
        context.start_workers(dataset, None, update.new_row_count)
        context.unload_model()  # frees its memory, and keeps torch and faiss in separate processes

    def write_segments(self) -> None:
        """Add the new parts to the index."""
        if self.update.is_rebuild:
            self.run_tasks("Clustering signatures", [TrainingTask(tuple(self.update.parts))])
        new_parts = self.update.new_parts
        tasks = [SegmentTask(index, tuple(parts)) for index, parts in new_parts.items()]
        self.run_tasks("Indexing signatures", tasks)

    def find_matches(self) -> None:
        """Search for the new images, and connect their matches with the earlier ones."""
        update, layout = self.update, self.update.layout
        segment_count = len(layout.segment_names)
        new_segments = range(segment_count - len(update.new_parts), segment_count)
        partitions = range(layout.partition_count if new_segments else 0)
        tasks = [SearchTask(partition, new_segments) for partition in partitions]
        self.run_tasks("Searching for duplicates", tasks)
        edge_files = (*update.previous_edge_files, *map(layout.get_matches_file, partitions))
        self.run_tasks("Connecting duplicates", [ComponentsTask(edge_files)])

    def run_tasks(self, label: str, tasks: Sequence[IndexTask]) -> None:
        """Run tasks in parallel. If any has to run, so do all later ones."""
        files_by_task = {task: task.list_output_files(self.update.layout) for task in tasks}
        self._files += (file for files in files_by_task.values() for file in files)
        pending_tasks = [task for task in tasks if not self.update.is_finished(files_by_task[task])]
        if pending_tasks:
            self.update.retain_files(self._files)
            self._context.run_task_stage(
                self._stage,
                [pending_tasks],
                label,
                total=len(tasks),
                unit="tasks",
                record_result=self.update.record_files,
            )
