"""Runs the tasks of `score` and `cluster`, on a pool of their own or on that of a scan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from scanner.data.shard import Dataset
from scanner.errors import DamagedRunError, RefusedError, StoppedError
from scanner.execution.executor import Executor
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import Stage
from scanner.pipeline.context import PipelineContext
from scanner.runs.curation.files import discard_damaged_columns, validate_curation_files
from scanner.runs.damage import translate_damage_errors
from scanner.runs.garbage_collection import delete_replaced_curation_files
from scanner.runs.loading import open_run
from scanner.runs.run import Run
from scanner.storage.lease import Lease
from scanner.storage.location import PathLike
from scanner.utils.progress import track_progress

# Pools are sized by rows that pass through CLIP. This many stored embeddings count as one of those.
EMBEDDINGS_PER_MODEL_ROW = 400
WORKER_CRASH_HINT = "If memory ran out, reduce --workers."

type AnyStage = Stage[Any, Any]
type Recorder = Callable[[Any], None]


class WorkerPool(ABC):
    """Workers without a model, which start with the first task. `lease` is that of the run."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._is_started = False

    def run_tasks[Task: Sized, Result](
        self,
        stage: Stage[Task, Result],
        tasks: Sequence[Task],
        label: str,
        total_row_count: int,
        record_result: Callable[[Result], None] = lambda _: None,
    ) -> None:
        """Run `tasks`, whose lengths are row counts. `total_row_count` includes finished tasks."""
        if not tasks:
            return
        if not self._is_started:
            self._start_workers(total_row_count // EMBEDDINGS_PER_MODEL_ROW + 1)
            self._is_started = True
        self._run_stage(stage, tasks, label, total_row_count, record_result)

    @abstractmethod
    def _start_workers(self, model_row_count: int) -> None: ...

    @abstractmethod
    def _run_stage(
        self, stage: AnyStage, tasks: Sequence[Sized], label: str, total: int, record: Recorder
    ) -> None: ...


class ScanPool(WorkerPool):
    """The workers of a scan."""

    def __init__(self, context: PipelineContext, dataset: Dataset) -> None:
        super().__init__(context.lease)
        self._context, self._dataset = context, dataset

    def _start_workers(self, model_row_count: int) -> None:
        self._context.start_workers(self._dataset, None, model_row_count)
        self._context.unload_model()  # keeps torch and faiss in separate processes

    def _run_stage(
        self, stage: AnyStage, tasks: Sequence[Sized], label: str, total: int, record: Recorder
    ) -> None:
        self._context.run_task_stage(
            stage, [tasks], label, total=total, unit="rows", record_result=record
        )


class _CommandPool(WorkerPool):
    """The workers of `score` or `cluster`, which stop when `resources` is closed."""

    def __init__(self, executor: Executor, lease: Lease, resources: ExitStack) -> None:
        super().__init__(lease)
        self._executor, self._resources = executor, resources

    def _start_workers(self, model_row_count: int) -> None:
        allocation = self._executor.allocate_for_rows(model_row_count)
        probe = StorageProbe(input_sizes={}, lease_file=self.lease.file)
        self._dispatcher = self._executor.start_pool(allocation, probe)
        self._resources.enter_context(closing(self._dispatcher))

    def _run_stage(
        self, stage: AnyStage, tasks: Sequence[Sized], label: str, total: int, record: Recorder
    ) -> None:
        def finish_task(_task: Sized, result: object) -> None:
            self.lease.ensure_held()
            record(result)

        with track_progress(label, completed=total - sum(map(len, tasks)), total=total) as progress:
            task_queue = FifoTaskQueue(tasks, label, WORKER_CRASH_HINT)
            self._dispatcher.run_stage(stage, task_queue, progress, finish_task)


@contextmanager
def lock_finished_run(path: PathLike) -> Iterator[tuple[Run, Lease]]:
    """Hold the lease of a finished run, and delete the files that the block has replaced.

    Raises:
        RefusedError: `path` is not a run, is a snapshot, is unfinished, or is in use.
    """
    run = open_run(path)
    if run.state.is_snapshot:
        raise RefusedError(
            f"{run.directory} is a nightly snapshot, which never changes. Pass {run.root_directory}"
        )
    with Lease(run.directory) as lease:
        run = open_run(path)  # the previous holder may have changed it
        if not run.state.is_finished and _can_scan_resume(run):
            raise RefusedError(
                f"The scan of {run.directory} is unfinished. Run it again to finish it."
            )
        yield run, lease
        lease.ensure_held()
        delete_replaced_curation_files(run)


@contextmanager
def open_run_with_pool(
    path: PathLike, worker_count: int | None
) -> Iterator[tuple[Run, WorkerPool]]:
    """Do what `lock_finished_run` does, with CPU workers that stop before the lease is released.

    Raises:
        StoppedError: The block stopped partway, and can be resumed.
    """
    with (
        Executor("cpu", worker_count) as executor,
        lock_finished_run(path) as (run, lease),
        ExitStack() as resources,
        translate_damage_errors(run),
    ):
        executor.validate_output_directory(run.directory)
        discard_damaged_columns(run)
        try:
            yield run, _CommandPool(executor, lease, resources)
        except StoppedError as error:
            raise StoppedError.with_resume_hint(error) from error


def _can_scan_resume(run: Run) -> bool:
    """A scan refuses a run that has lost a file which only these commands can replace."""
    try:
        validate_curation_files(run)
    except DamagedRunError:
        return False
    return True
