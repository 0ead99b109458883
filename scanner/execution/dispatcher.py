"""The dispatch loop, which assigns tasks to a pool of workers and replaces those that crash."""

import logging
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from scanner.errors import OutageError, StoppedError, StorageError
from scanner.execution.failures import Failure, FailureKind
from scanner.execution.task_queue import Attempt, TaskQueue, Throughput
from scanner.execution.worker import (
    MAX_TASKS_IN_FLIGHT,
    MethodName,
    Reply,
    Stage,
    WorkerConfig,
    WorkerHandle,
    WorkerInfo,
    WorkerInitializer,
)
from scanner.storage.retry import get_last_outage_time
from scanner.utils.progress import Progress

logger = logging.getLogger(__name__)

# Tasks start short, so that progress is visible, and grow, so that a long scan writes few files.
MIN_TASK_SECONDS, MAX_TASK_SECONDS = 5.0, 45.0
TASK_FRACTION_OF_UPTIME = 0.1
MAX_BATCHES_PER_TASK = 128  # bounds a worker's memory
MAX_START_ATTEMPTS = 3
MAX_RETRYABLE_FAILURES_PER_WORKER = 3  # consecutive ones
POLL_INTERVAL_SECONDS = 0.5
STORAGE_PROBE_INTERVAL_SECONDS = 3


@dataclass(kw_only=True, eq=False)
class WorkerSlot:
    """A position in the pool, which outlives the worker processes that occupy it."""

    index: int
    handle: WorkerHandle | None = None
    batch_size: int = 0  # 0 until the worker has started
    task_row_count: int = 0
    in_flight: list[Attempt[Any]] = field(default_factory=list)
    last_response_time: float = 0.0
    failed_start_count: int = 0

    @property
    def is_ready(self) -> bool:
        """Whether the slot has a worker that has started."""
        return self.batch_size > 0

    @property
    def has_capacity(self) -> bool:
        """Whether the worker can accept another task."""
        if not self.is_ready or any(attempt.is_exclusive for attempt in self.in_flight):
            return False
        return len(self.in_flight) < MAX_TASKS_IN_FLIGHT


class _Response(NamedTuple):
    slot: WorkerSlot
    handle: WorkerHandle
    attempt: Attempt[Any] | None  # None for the reply to `start`
    reply: Reply


class Dispatcher:
    """A pool of workers, which start with the first stage and are reused by later ones.

    Args:
        create_handle: Launches one worker process.
        worker_count: The number of worker slots.
        config: What each worker is started with.
    """

    def __init__(
        self, create_handle: Callable[[], WorkerHandle], worker_count: int, config: WorkerConfig
    ) -> None:
        self._create_handle, self._config = create_handle, config
        self._slots = [WorkerSlot(index=index) for index in range(worker_count)]
        self._responses = queue.SimpleQueue[_Response]()
        self._start_time = self._last_probe_time = time.monotonic()
        self._consecutive_retryable_failures = 0
        self._logged_descriptions: set[str] = set()

    @property
    def worker_count(self) -> int:
        """The number of slots, without those that were removed after failed starts."""
        return len(self._slots)

    def run_stage[Task, Result](
        self,
        stage: Stage[Task, Result],
        task_queue: TaskQueue[Task, Result],
        progress: Progress,
        on_result: Callable[[Task, Result], None],
    ) -> None:
        """Run tasks until `task_queue` is empty and every result has arrived.

        Args:
            stage: What the workers run.
            task_queue: The tasks, and the policy for those whose worker crashes.
            progress: Advanced by the size of each finished task.
            on_result: Called in this thread, exactly once for each finished task.

        Raises:
            WorkerError: A worker hit a bug. Nothing is retried.
            StoppedError: No worker can start, a task was refused, or a retry limit is reached.
            OutageError: The storage stopped responding and did not recover.
        """
        while task_queue or any(slot.in_flight for slot in self._slots):
            self._start_missing_workers()
            self._dispatch_tasks(stage, task_queue)
            progress.advance(0, waiting=not any(slot.is_ready for slot in self._slots))
            if time.monotonic() - self._last_probe_time > STORAGE_PROBE_INTERVAL_SECONDS:
                self._wait_for_storage()
            self._stop_unresponsive_workers(stage.timeout_seconds, task_queue)
            if not (response := self._receive_response()):
                continue
            slot, _, attempt, reply = response
            if isinstance(reply, Failure):
                self._handle_failure(slot, attempt, reply, task_queue)
            elif isinstance(reply, WorkerInfo):
                self._mark_ready(slot, reply)
            elif attempt:
                self._complete_attempt(slot, attempt, reply.value, task_queue)
                on_result(attempt.task, reply.value)
                progress.advance(task_queue.get_task_size(attempt.task))

    def restart_workers(self, initializer: WorkerInitializer | None) -> None:
        """Stop the workers, so that the next stage starts new ones with `initializer`."""
        self.close()
        self._config = replace(self._config, initializer=initializer)

    def close(self) -> None:
        """Kill every worker process."""
        for slot in self._slots:
            self._stop_worker(slot)

    def _send_request(
        self, slot: WorkerSlot, attempt: Attempt[Any] | None, method: MethodName, *arguments: object
    ) -> None:
        handle = slot.handle
        assert handle
        handle.call(method, *arguments).add_done_callback(
            lambda future: self._responses.put(_Response(slot, handle, attempt, future.result()))
        )

    def _receive_response(self) -> _Response | None:
        """Wait up to POLL_INTERVAL_SECONDS for a reply from a current worker."""
        try:
            response = self._responses.get(timeout=POLL_INTERVAL_SECONDS)
        except queue.Empty:
            return None
        if response.handle is not response.slot.handle:
            return None  # the worker was stopped, and its tasks were requeued
        response.slot.last_response_time = time.monotonic()
        for message in response.reply.warnings:
            logger.warning("%s", message)
        return response

    def _wait_for_storage(self) -> None:
        """Block during an outage. Workers retry silently, so the driver reports or raises it."""
        probe = self._config.storage_probe
        for file in (*list(probe.input_sizes)[:1], probe.lease_file):
            try:
                with file.translate_errors("read"):
                    file.read_prefix(1)  # a client may answer a metadata request from its cache
            except OutageError:
                raise
            except StorageError:
                continue  # the worker that needs this file reports the error
        self._last_probe_time = time.monotonic()

    def _start_missing_workers(self) -> None:
        for slot in self._slots:
            if slot.handle is None:
                slot.handle = self._create_handle()
                self._send_request(slot, None, "start", self._config)

    def _dispatch_tasks(self, stage: Stage[Any, Any], task_queue: TaskQueue[Any, Any]) -> None:
        """Give every worker one task before any gets a second."""
        for in_flight_count in range(MAX_TASKS_IN_FLIGHT):
            for slot in self._slots:
                if len(slot.in_flight) != in_flight_count or not slot.has_capacity:
                    continue
                attempt = task_queue.pop_attempt(
                    slot.index,
                    self._choose_row_count(slot, task_queue.unassigned_row_count),
                    is_worker_idle=not slot.in_flight,
                    is_pool_idle=not any(other.in_flight for other in self._slots),
                )
                if attempt:
                    if not slot.in_flight:
                        slot.last_response_time = time.monotonic()
                    slot.in_flight.append(attempt)
                    self._send_request(slot, attempt, "run_task", attempt.task, stage)

    def _choose_row_count(self, slot: WorkerSlot, unassigned_row_count: int) -> int:
        row_count = slot.task_row_count
        if self.worker_count > 1:  # shrink the last tasks, so that all workers finish together
            max_task_count = MAX_TASKS_IN_FLIGHT * self.worker_count
            row_count = min(row_count, unassigned_row_count // max_task_count)
        return max(row_count // slot.batch_size, 1) * slot.batch_size

    def _mark_ready(self, slot: WorkerSlot, info: WorkerInfo) -> None:
        slot.batch_size = slot.task_row_count = info.batch_size
        slot.failed_start_count = 0
        if info.description not in self._logged_descriptions:
            self._logged_descriptions.add(info.description)
            logger.info("Running on %s.", info.description)

    def _complete_attempt(
        self, slot: WorkerSlot, attempt: Attempt[Any], result: Any, task_queue: TaskQueue[Any, Any]
    ) -> None:
        slot.in_flight.remove(attempt)
        task_queue.record_success()
        self._consecutive_retryable_failures = 0
        if throughput := task_queue.get_throughput(result):
            self._resize_tasks(slot, throughput)

    def _resize_tasks(self, slot: WorkerSlot, throughput: Throughput) -> None:
        """Double the slot's task size, up to the target duration and MAX_BATCHES_PER_TASK."""
        target_seconds = TASK_FRACTION_OF_UPTIME * (time.monotonic() - self._start_time)
        target_seconds = min(max(target_seconds, MIN_TASK_SECONDS), MAX_TASK_SECONDS)
        row_count = min(2 * slot.task_row_count, MAX_BATCHES_PER_TASK * slot.batch_size)
        if throughput.row_count >= slot.batch_size:
            rows_per_second = throughput.row_count / max(throughput.seconds, 1e-3)
            row_count = min(row_count, int(target_seconds * rows_per_second))
        elif throughput.row_count:  # less than a batch is no reliable measurement
            row_count = slot.task_row_count
        slot.task_row_count = max(row_count, slot.batch_size)

    def _handle_failure(
        self,
        slot: WorkerSlot,
        attempt: Attempt[Any] | None,
        failure: Failure,
        task_queue: TaskQueue[Any, Any],
    ) -> None:
        failure.raise_if_bug()
        if attempt is None:
            self._handle_start_failure(slot, failure)
        elif failure.kind is FailureKind.CRASH:
            logger.info("Replacing a worker and retrying its tasks: %s", failure.message)
            task_queue.record_crash(self._stop_worker(slot), failure.message)
        else:
            slot.in_flight.remove(attempt)
            task_queue.requeue(attempt)
            self._consecutive_retryable_failures += 1
            limit = MAX_RETRYABLE_FAILURES_PER_WORKER * self.worker_count
            if failure.kind is FailureKind.FATAL:
                raise StoppedError(failure.message)
            if self._consecutive_retryable_failures > limit:
                self._wait_for_storage()  # raises OutageError if an outage caused the failures
                raise StoppedError(failure.message)

    def _handle_start_failure(self, slot: WorkerSlot, failure: Failure) -> None:
        """Remove a slot that cannot start. One bad node must not end a scan, so others go on."""
        self._stop_worker(slot)
        slot.failed_start_count += 1
        if failure.kind is FailureKind.RETRYABLE:
            self._wait_for_storage()  # a new worker does not wait for storage it never reached
        if failure.kind is FailureKind.FATAL or slot.failed_start_count >= MAX_START_ATTEMPTS:
            self._slots.remove(slot)
            if not self._slots:
                raise StoppedError(f"No worker could start: {failure.message}")
            logger.warning("A worker could not start: %s", failure.message)

    def _stop_unresponsive_workers(
        self, timeout_seconds: float, task_queue: TaskQueue[Any, Any]
    ) -> None:
        """Treat a timeout as a crash. Time spent in a storage outage does not count."""
        for slot in self._slots:
            waiting_since = max(slot.last_response_time, get_last_outage_time())
            if slot.in_flight and time.monotonic() - waiting_since > timeout_seconds:
                timeout = Failure(FailureKind.CRASH, f"no response in {timeout_seconds:,} seconds")
                self._handle_failure(slot, slot.in_flight[0], timeout, task_queue)

    def _stop_worker(self, slot: WorkerSlot) -> list[Attempt[Any]]:
        """Kill the slot's worker, and return the attempts that it was running."""
        if slot.handle:
            slot.handle.kill()
        attempts, slot.in_flight = slot.in_flight, []
        slot.handle, slot.batch_size = None, 0
        return attempts
