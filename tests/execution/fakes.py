"""Fake workers for tests of the dispatcher and the task queues."""

from concurrent.futures import Future
from types import SimpleNamespace

from scanner.data.columns import ColumnMapping
from scanner.data.formats.parquet import ParquetSource
from scanner.data.shard import Shard
from scanner.execution.dispatcher import Dispatcher
from scanner.execution.failures import Failure, FailureKind
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.worker import (
    TASK_TIMEOUT_SECONDS,
    TaskResult,
    WorkerActor,
    WorkerConfig,
    WorkerInfo,
)
from scanner.pipeline.row_queue import RowRangeQueue
from scanner.pipeline.stages.base import RowTaskResult
from scanner.runs.parts import RowRange, WrittenPart, compute_part_key, count_rows
from scanner.storage.location import Location
from scanner.utils.progress import track_progress

MISSING_FILE = Location("/nonexistent")
CONFIG = WorkerConfig(
    use_gpu=False,
    thread_count=1,
    storage_probe=StorageProbe(input_sizes={}, lease_file=MISSING_FILE),
)
CRASH = Failure(FailureKind.CRASH, "segmentation fault")
NO_REPLY = object()


class InProcessHandle:
    """Runs the real worker in the test's process, which avoids a process's start-up time."""

    def __init__(self):
        self._actor = WorkerActor()

    def call(self, method, *arguments):
        return create_future(getattr(self._actor, method)(*arguments))

    def kill(self):
        pass


def create_future(reply):
    future = Future()
    if reply is not NO_REPLY:
        future.set_result(reply)
    return future


def create_row_range(shard_index, row_count):
    """Return all rows of a shard that has no file."""
    shard = Shard(
        name=str(shard_index),
        location=MISSING_FILE,
        row_count=row_count,
        columns=ColumnMapping("image"),
        fingerprint="",
        table=ParquetSource(MISSING_FILE, 0, ""),
    )
    return RowRange(shard=shard, key=compute_part_key(shard), rows=range(row_count))


def list_rows(row_ranges):
    return [(int(row_range.shard.name), row) for row_range in row_ranges for row in row_range.rows]


def run_stage(create_handle, worker_count, task_queue, on_result, timeout_seconds=None):
    stage = SimpleNamespace(timeout_seconds=timeout_seconds or TASK_TIMEOUT_SECONDS)
    with track_progress("", completed=0, total=0) as progress:
        dispatcher = Dispatcher(create_handle, worker_count, CONFIG)
        dispatcher.run_stage(stage, task_queue, progress, on_result)


class FakeWorkerPool:
    """Workers that reply to row tasks at once.

    Args:
        get_injected_failure: Maps a task to a Failure, to NO_REPLY, or to None for success.
        get_start_failure: Returns the same for each start of a worker.
        seconds_per_row: The speed that the results report.
    """

    def __init__(
        self,
        get_injected_failure=lambda task: None,
        get_start_failure=lambda: None,
        seconds_per_row=1e-4,
    ):
        self._get_injected_failure = get_injected_failure
        self._get_start_failure = get_start_failure
        self._seconds_per_row = seconds_per_row
        self.launch_count, self.dispatched_tasks, self.recorded_ranges = 0, [], []

    def scan_shards(self, row_counts, worker_count=1, timeout_seconds=None):
        """Assert that every row is recorded exactly once, and return the quarantined rows."""
        row_ranges = [create_row_range(*entry) for entry in enumerate(row_counts)]
        run_stage(
            self._create_handle,
            worker_count,
            RowRangeQueue(row_ranges, worker_count),
            lambda task, _: self.recorded_ranges.extend(task),
            timeout_seconds,
        )
        assert sorted(list_rows(self.recorded_ranges)) == list_rows(row_ranges)
        return set(list_rows(filter(lambda row_range: row_range.skip_level, self.recorded_ranges)))

    def _create_handle(self):
        self.launch_count += 1
        return SimpleNamespace(call=self._call, kill=lambda: None)

    def _call(self, method, task, *_):
        if method == "start":
            info = WorkerInfo(description="a fake", batch_size=8)
            return create_future(self._get_start_failure() or info)
        self.dispatched_tasks.append(task)
        result = RowTaskResult(
            written_parts=[
                WrittenPart(row_range.to_part(has_read_error=False), None) for row_range in task
            ],
            embedded_row_count=count_rows(task),
            seconds=count_rows(task) * self._seconds_per_row,
        )
        return create_future(self._get_injected_failure(task) or TaskResult(result))
