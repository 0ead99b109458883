"""Simulates a scan's real dispatch loop, part tracking and checkpoints, with workers that sleep.

A real task takes 5 to 45 s. These are far shorter, so the loop has far less time for each.
"""

import argparse
import pickle
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil

from benchmarks.synthetic_run import create_empty_run, create_virtual_shard
from scanner.checks.reference.store import BUILTIN_REFERENCE, Reference
from scanner.data.shard import Dataset
from scanner.execution.dispatcher import MAX_BATCHES_PER_TASK
from scanner.execution.executor import Executor
from scanner.execution.worker import MethodName, Reply, TaskResult, WorkerInfo
from scanner.pipeline.context import open_pipeline
from scanner.pipeline.stages.base import RowTaskResult
from scanner.pipeline.stages.score import score_rows
from scanner.runs.parts import WrittenPart, count_rows

BATCH_SIZE = 256
ROWS_PER_TASK = BATCH_SIZE * MAX_BATCHES_PER_TASK
TASKS_PER_SHARD = 10
MEMORY_INTERVAL_COUNT = 5
MEMORY_POLL_SECONDS = 0.05


class SimulationResult(NamedTuple):
    """Measurements of one simulated scan.

    Attributes:
        task_count: Number of tasks that the workers ran.
        seconds: Wall-clock duration of the scoring stage.
        utilization: The fraction of that time for which the workers were busy.
        loop_cpu_seconds: CPU time of the dispatch loop's thread.
        peak_megabytes: The driver's peak memory in each of `MEMORY_INTERVAL_COUNT` intervals.
    """

    task_count: int
    seconds: float
    utilization: float
    loop_cpu_seconds: float
    peak_megabytes: list[int]


class FakeWorkerHandle:
    """A `WorkerHandle` that sleeps for each task. Like a real one, it pickles its calls."""

    def __init__(self, task_seconds: float) -> None:
        self._task_seconds = task_seconds
        self._executor = ThreadPoolExecutor(1)
        self.task_count = 0
        self.busy_seconds = 0.0

    def call(self, method: MethodName, *arguments: object) -> Future[Reply]:
        return self._executor.submit(self._handle_call, method, pickle.dumps(arguments))

    def kill(self) -> None:
        self._executor.shutdown()

    def _handle_call(self, method: MethodName, pickled_arguments: bytes) -> Reply:
        if method == "start":
            return WorkerInfo(description="a fake worker", batch_size=BATCH_SIZE)
        task, _ = pickle.loads(pickled_arguments)
        row_count = count_rows(task)
        time.sleep(seconds := self._task_seconds * row_count / ROWS_PER_TASK)
        self.task_count += 1
        self.busy_seconds += seconds  # so that oversleeping counts as idle time
        parts = [WrittenPart(row_range.to_part(has_read_error=False), None) for row_range in task]
        return TaskResult(
            RowTaskResult(written_parts=parts, embedded_row_count=row_count, seconds=seconds)
        )


def simulate_scan(
    directory: Path, worker_count: int, task_count: int, task_seconds: float
) -> SimulationResult:
    """Run the scoring stage on virtual shards that hold `task_count` full-size tasks."""
    shards = [
        create_virtual_shard(directory, f"{index:06}.parquet", TASKS_PER_SHARD * ROWS_PER_TASK)
        for index in range(task_count // TASKS_PER_SHARD)
    ]
    dataset = Dataset(shards=shards, unreadable_shards={})
    workers = [FakeWorkerHandle(task_seconds) for _ in range(worker_count)]
    megabyte_samples: list[int] = []
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(MEMORY_POLL_SECONDS):
            megabyte_samples.append(psutil.Process().memory_info().rss >> 20)

    (directory / "data").mkdir()
    (directory / "data/listed.parquet").touch()
    with (
        patch.object(Executor, "_create_ray_handle_factory", return_value=iter(workers).__next__),
        open_pipeline(
            directory / "data",
            directory / "run",
            metadata_names=[],
            device="cpu",
            worker_count=worker_count,
        ) as context,
    ):
        run, reference = create_empty_run(directory / "run"), Reference.load(BUILTIN_REFERENCE)
        threading.Thread(target=sample_memory, daemon=True).start()
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        tracker = score_rows(context, run, dataset, reference)
        seconds = time.perf_counter() - start_time
        loop_cpu_seconds = time.thread_time() - start_cpu_time
        stop_event.set()
    parts = (part for shard_parts in tracker.parts_by_shard.values() for part in shard_parts)
    assert sum(part.row_count for part in parts) == dataset.row_count
    samples_per_interval = len(megabyte_samples) // MEMORY_INTERVAL_COUNT
    return SimulationResult(
        task_count=sum(worker.task_count for worker in workers),
        seconds=seconds,
        utilization=sum(worker.busy_seconds for worker in workers) / (worker_count * seconds),
        loop_cpu_seconds=loop_cpu_seconds,
        peak_megabytes=[
            max(megabyte_samples[index * samples_per_interval :][:samples_per_interval])
            for index in range(MEMORY_INTERVAL_COUNT)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--task-seconds", type=float, default=0.05)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = simulate_scan(
            Path(directory), options.workers, options.tasks, options.task_seconds
        )
    loop_milliseconds = result.loop_cpu_seconds / result.task_count * 1e3
    peak_megabytes = ", ".join(map(str, result.peak_megabytes))
    print(f"Simulated {options.workers} workers and {result.task_count:,} tasks")
    print(f"Duration: {result.seconds:.1f} s")
    print(f"Worker utilization: {result.utilization:.1%}")
    print(f"Dispatch loop CPU time per task: {loop_milliseconds:.2f} ms")
    print(f"Peak memory in each fifth of the run: {peak_megabytes} MB")


if __name__ == "__main__":
    main()
