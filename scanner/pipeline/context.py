"""The state that the stages of `scan` and `fit` share: the output, its lease and the workers."""

from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from scanner.checks.reference.store import Reference
from scanner.data.index import IndexCache
from scanner.data.listing import FileListing, parse_roots
from scanner.data.shard import Dataset
from scanner.errors import OutageError, RefusedError, StoppedError, StorageError, UnreachableError
from scanner.execution.dispatcher import Dispatcher
from scanner.execution.executor import Executor
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import Stage
from scanner.models import weights
from scanner.models.weights import ModelSpec, Precision
from scanner.pipeline.row_queue import RowRangeQueue
from scanner.pipeline.stages.base import RowTaskResult
from scanner.pipeline.worker.initializer import ModelInitializer
from scanner.runs.garbage_collection import delete_directory
from scanner.runs.parts import PartTracker, RowTask, count_rows
from scanner.runs.snapshots import OUTCOME_FILE_NAME
from scanner.scorers.custom import CustomScorer
from scanner.storage.lease import LEASES_DIRECTORY, Lease
from scanner.storage.location import Location, PathLike
from scanner.utils.progress import track_progress

MAX_PROBED_ROOTS = 16
IGNORED_OUTPUT_ENTRIES = (LEASES_DIRECTORY, OUTCOME_FILE_NAME, "lost+found")


@dataclass(kw_only=True)
class PipelineContext:
    """The resources that one command holds. `open_pipeline` creates it.

    Attributes:
        output_directory: The value of `--out`.
        listing: The files under the `DATA` roots.
        index_cache: The shard indexes that are stored in `output_directory`.
        lease: The exclusive lock on `output_directory`.
        executor: Starts the worker pools.
        custom_scorers: The user's scorers, which each worker that has the model loads.
        completed_row_count: The rows that this command's row stages have finished.
    """

    output_directory: Location
    listing: FileListing
    index_cache: IndexCache
    lease: Lease
    executor: Executor
    custom_scorers: Sequence[CustomScorer] = ()
    completed_row_count: int = 0
    _dispatcher: Dispatcher | None = field(default=None, init=False)

    @property
    def scratch_directory(self) -> Location:
        """Holds the files, other than parts, from which an interrupted command resumes."""
        return self.output_directory / "scratch"

    def clear_scratch_directory(self) -> None:
        """Delete `scratch_directory` and its files."""
        delete_directory(self.scratch_directory)

    def select_model(
        self, name: str | None, precision: Precision | None, reference: Reference | None
    ) -> ModelSpec:
        """Resolve `--model` and `--precision`.

        Args:
            name: The value of `--model`, if any.
            precision: The value of `--precision`, if any.
            reference: Supplies the missing values. Without one, the device's defaults do.

        Raises:
            RefusedError: `name` is no known model.
        """
        if reference:
            return weights.select_model(name, precision, reference.model)
        use_gpu_default = not name and self.executor.uses_gpu
        default_name = weights.DEFAULT_GPU_MODEL if use_gpu_default else weights.DEFAULT_CPU_MODEL
        return weights.select_model(name, precision, weights.PINNED_MODELS[default_name])

    def start_workers(self, dataset: Dataset, model: ModelSpec | None, row_count: int) -> None:
        """Start the pool that the stages share, unless an earlier stage has started it.

        Args:
            dataset: Supplies one file per root that every node must be able to read.
            model: The model that each worker loads, if any.
            row_count: The amount of work, which sizes the pool.

        Raises:
            RefusedError: The requested GPUs are absent, or a node cannot access the storage.
        """
        if self._dispatcher:
            return
        initializer = None
        if model:
            initializer = ModelInitializer(
                model, require_gpu=self.executor.requires_gpu, custom_scorers=self.custom_scorers
            )
        self._dispatcher = self.executor.start_pool(
            self.executor.allocate_for_rows(row_count),
            self._build_storage_probe(dataset),
            initializer,
        )

    def unload_model(self) -> None:
        """Stop the workers, so that the next stage gets new ones without the model or torch."""
        self._get_dispatcher().restart_workers(initializer=None)

    def stop_workers(self) -> None:
        """Kill the worker processes, if any are running."""
        if self._dispatcher:
            self._dispatcher.close()

    def run_row_stage(
        self,
        stage: Stage[RowTask, RowTaskResult],
        part_tracker: PartTracker,
        label: str,
        after_task: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `stage` on the pending rows of `part_tracker`. `start_workers` must come first.

        Args:
            stage: Writes one part for each row range of a task.
            part_tracker: Supplies the rows, and records the written parts.
            label: The title of the progress bar.
            after_task: Called after each task has been recorded.

        Raises:
            StoppedError: The workers keep failing, or the lease was lost.
            WorkerError: A worker hit a bug.
        """

        def record_result(task: RowTask, result: RowTaskResult) -> None:
            self.lease.ensure_held()
            part_tracker.record(task, result.written_parts)
            self.completed_row_count += count_rows(task)
            after_task()

        dispatcher, total = self._get_dispatcher(), part_tracker.total_row_count
        task_queue = RowRangeQueue(part_tracker.pending_ranges, dispatcher.worker_count)
        completed = total - part_tracker.pending_row_count
        with track_progress(label, completed=completed, total=total) as progress:
            dispatcher.run_stage(stage, task_queue, progress, record_result)

    def run_task_stage[Task: Sized, Result](
        self,
        stage: Stage[Task, Result],
        task_groups: Sequence[Sequence[Task]],
        label: str,
        *,
        total: int,
        unit: str,
        record_result: Callable[[Result], None] = lambda _: None,
    ) -> None:
        """Run `stage` on tasks of a fixed size. `start_workers` must come first.

        Args:
            stage: Stores the output of each task.
            task_groups: The pending tasks. Groups run in order, and a group's tasks in parallel.
            label: The title of the progress bar.
            total: The summed length of all tasks, including those that finished earlier.
            unit: What the tasks' lengths count, in the plural.
            record_result: Called with the result of each task.

        Raises:
            StoppedError: A task keeps failing, or the lease was lost.
            WorkerError: A worker hit a bug.
        """

        def finish_task(_task: Task, result: Result) -> None:
            self.lease.ensure_held()
            record_result(result)

        dispatcher = self._get_dispatcher()
        completed = total - sum(len(task) for tasks in task_groups for task in tasks)
        with track_progress(label, completed=completed, total=total, unit=unit) as progress:
            for tasks in task_groups:
                dispatcher.run_stage(stage, FifoTaskQueue(tasks, label), progress, finish_task)

    def _get_dispatcher(self) -> Dispatcher:
        assert self._dispatcher, "start_workers has not been called"
        return self._dispatcher

    def _build_storage_probe(self, dataset: Dataset) -> StorageProbe:
        input_sizes: dict[Location, int] = {}
        for root in self.listing.expanded_roots[:MAX_PROBED_ROOTS]:
            files = (shard.probe_file for shard in dataset.shards if root.contains(shard.location))
            input_sizes.update(islice(filter(None, files), 1))
        return StorageProbe(input_sizes=input_sizes, lease_file=self.lease.file)


@contextmanager
def open_pipeline(
    data: PathLike | Sequence[PathLike],
    output_directory: PathLike,
    *,
    metadata_names: Collection[str],
    device: str,
    worker_count: int | None,
) -> Iterator[PipelineContext]:
    """List the input and hold the lease on the output for the duration of the block.

    Args:
        data: The `DATA` roots.
        output_directory: A new or empty directory, or one that this command wrote earlier.
        metadata_names: The file names that identify a directory that this command wrote.
        device: The value of `--device`.
        worker_count: The value of `--workers`, if any.

    Yields:
        The context. Its workers are stopped before the lease is released.

    Raises:
        RefusedError: An argument is invalid, or the block failed before it finished any row.
        StoppedError: The block failed after it finished some rows, or in a storage outage.
    """
    directory, roots = Location.parse(output_directory), parse_roots(data)
    with Executor(device, worker_count) as executor:
        executor.validate_output_directory(directory)
        listing = FileListing(roots, output_directory=directory)
        validate_output_directory(directory, metadata_names)
        with Lease(directory) as lease:
            context = PipelineContext(
                output_directory=directory,
                listing=listing,
                index_cache=IndexCache(directory),
                lease=lease,
                executor=executor,
            )
            try:
                yield context
            except RefusedError:
                if set(metadata_names).isdisjoint(directory.list_names()):
                    context.index_cache.delete_all()  # a refused command leaves no files
                raise
            except (StoppedError, StorageError) as error:
                is_outage = isinstance(error, OutageError) and not isinstance(
                    error, UnreachableError
                )
                if not context.completed_row_count and not is_outage:
                    raise RefusedError(str(error)) from error
                raise StoppedError.with_resume_hint(error) from error
            finally:
                context.stop_workers()  # no worker may write after the lease is released


def validate_output_directory(directory: Location, metadata_names: Collection[str]) -> None:
    """Verify that writing to `directory` cannot overwrite unrelated files.

    Args:
        directory: The value of `--out`, which need not exist.
        metadata_names: The file names that identify a directory that this command wrote.

    Raises:
        RefusedError: `directory` is a file, or holds files and none of `metadata_names`.
    """
    if directory.get_entry_type() == "file":
        raise RefusedError(f"--out {directory} is a file. Name a directory.")
    names = [name for name in directory.list_names() if not name.startswith(".")]
    unrelated_names = [name for name in names if name not in IGNORED_OUTPUT_ENTRIES]
    if unrelated_names and set(metadata_names).isdisjoint(names):
        raise RefusedError(
            f"--out {directory} holds other files, such as {unrelated_names[0]}. "
            "Name a new or empty directory."
        )
