"""Packs rows into tasks, and bisects a task that crashes its worker.

A task that was on a crashed worker is retried in isolation. If it crashes again, it is halved.
A single row that crashes twice more is quarantined: it is written without decoding its image,
or, if that crashes too, without being read.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from scanner.errors import StoppedError
from scanner.execution.task_queue import Attempt, RetryState, Throughput
from scanner.pipeline.stages.base import RowTaskResult
from scanner.runs.parts import RowRange, RowTask, SkipLevel, count_rows

MAX_RANGES_PER_TASK = 256
MIN_ROWS_TO_SPLIT = 512  # an idle worker takes over a shorter range whole
FAILURE_LIMIT_FACTOR_AFTER_SUCCESS = 10


class RowRangeQueue:
    """The `TaskQueue` of a row stage.

    Args:
        row_ranges: The rows to process.
        worker_count: The size of the pool, which scales the limit on consecutive crashes.
    """

    def __init__(self, row_ranges: Sequence[RowRange], worker_count: int) -> None:
        self.unassigned_row_count = count_rows(row_ranges)
        self._unassigned_ranges = deque(row_ranges)
        # A worker keeps the remainder of a range that it started, as its reader is at that offset.
        self._remainders_by_worker: dict[int, RowRange] = {}
        self._isolated_attempts: deque[Attempt[RowTask]] = deque()
        self._quarantined_attempts: deque[Attempt[RowTask]] = deque()
        self._consecutive_failures = 0
        self._max_consecutive_failures = 3 * worker_count + 2
        self._has_succeeded = False

    def __bool__(self) -> bool:
        return bool(
            self.unassigned_row_count or self._isolated_attempts or self._quarantined_attempts
        )

    def get_task_size(self, task: RowTask) -> int:
        """Return the row count of `task`."""
        return count_rows(task)

    def get_throughput(self, result: RowTaskResult) -> Throughput:
        """Return the rows that passed through the model, and their duration."""
        return Throughput(result.embedded_row_count, result.seconds)

    def pop_attempt(
        self, worker_index: int, row_count: int, *, is_worker_idle: bool, is_pool_idle: bool
    ) -> Attempt[RowTask] | None:
        """Return a new task of up to `row_count` rows, else a retry, else a quarantined row."""
        if self.unassigned_row_count:
            return Attempt(self._pack_task(worker_index, row_count))
        if self._isolated_attempts:
            return self._isolated_attempts.popleft() if is_worker_idle else None
        # These are written last, so a scan that stops because all rows fail quarantines none.
        if self._quarantined_attempts and is_pool_idle:
            return self._quarantined_attempts.popleft()
        return None

    def record_success(self) -> None:
        """Reset the count of consecutive failures."""
        self._consecutive_failures = 0
        self._has_succeeded = True

    def requeue(self, attempt: Attempt[RowTask]) -> None:
        """Take back an attempt whose failure was unrelated to its rows."""
        if attempt.retry_state is RetryState.FIRST_ATTEMPT:
            self._unassigned_ranges.extend(attempt.task)
            self.unassigned_row_count += count_rows(attempt.task)
        else:
            self._isolated_attempts.append(attempt)

    def record_crash(self, attempts: Sequence[Attempt[RowTask]], error_message: str) -> None:
        """Schedule the retries of a crashed worker's attempts.

        Raises:
            StoppedError: Too many tasks crashed in a row, or a row crashed without being read.
        """
        for attempt in attempts:
            self._schedule_retry(attempt, error_message)
        # Crashes during a bisection are expected, so only its first and last steps count.
        counted_states = (RetryState.FIRST_ATTEMPT, RetryState.FINAL_RETRY)
        if any(attempt.retry_state in counted_states for attempt in attempts):
            self._consecutive_failures += 1
        factor = FAILURE_LIMIT_FACTOR_AFTER_SUCCESS if self._has_succeeded else 1
        if self._consecutive_failures >= factor * self._max_consecutive_failures:
            shard_name = attempts[-1].task[0].shard.name
            raise StoppedError(f"Every task is failing, the last in {shard_name}: {error_message}")

    def _schedule_retry(self, attempt: Attempt[RowTask], error_message: str) -> None:
        task, first_range = attempt.task, attempt.task[0]
        if attempt.retry_state is RetryState.FIRST_ATTEMPT:
            self._isolated_attempts.append(Attempt(task, RetryState.ISOLATED))
        elif count_rows(task) > 1:
            self._isolated_attempts.extendleft(
                Attempt(half, RetryState.ISOLATED) for half in reversed(_bisect_task(task))
            )
        elif attempt.retry_state is RetryState.ISOLATED:
            self._isolated_attempts.appendleft(Attempt(task, RetryState.FINAL_RETRY))
        elif first_range.skip_level is not SkipLevel.ROW:
            skipped_range = replace(first_range, skip_level=SkipLevel(first_range.skip_level + 1))
            self._quarantined_attempts.append(Attempt((skipped_range,), RetryState.QUARANTINED))
        else:
            raise StoppedError(f"Workers fail even on rows that they do not read: {error_message}")

    def _pack_task(self, worker_index: int, max_row_count: int) -> RowTask:
        task: list[RowRange] = []
        capacity = max_row_count
        while capacity and self.unassigned_row_count and len(task) < MAX_RANGES_PER_TASK:
            row_range = self._pop_range(worker_index)
            if len(row_range.rows) > capacity:
                if capacity < max_row_count // 2:  # avoids a small first part in the next shard
                    self._remainders_by_worker[worker_index] = row_range
                    break
                self._remainders_by_worker[worker_index] = row_range.slice_rows(capacity)
                row_range = row_range.slice_rows(0, capacity)
            task.append(row_range)
            capacity -= len(row_range.rows)
            self.unassigned_row_count -= len(row_range.rows)
        return tuple(task)

    def _pop_range(self, worker_index: int) -> RowRange:
        """Return the worker's own remainder, else a new range, else steal from the largest."""
        remainders = self._remainders_by_worker
        if worker_index in remainders:
            return remainders.pop(worker_index)
        if self._unassigned_ranges:
            return self._unassigned_ranges.popleft()
        owner_index = max(remainders, key=lambda index: len(remainders[index].rows))
        row_range = remainders.pop(owner_index)
        if len(row_range.rows) < MIN_ROWS_TO_SPLIT:
            return row_range
        (remainders[owner_index],), (stolen_range,) = _bisect_task((row_range,))
        return stolen_range


def _bisect_task(task: RowTask) -> tuple[RowTask, RowTask]:
    if len(task) > 1:
        return task[: len(task) // 2], task[len(task) // 2 :]
    middle = len(task[0].rows) // 2
    return (task[0].slice_rows(0, middle),), (task[0].slice_rows(middle),)
