"""The interface through which the dispatcher takes and returns tasks, and a FIFO implementation."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from scanner.errors import StoppedError

MAX_CRASHES_PER_TASK = 4
GPU_HINT = "If the GPU is the cause, --device cpu continues without it."


class RetryState(Enum):
    """How far a task has moved through crash recovery."""

    FIRST_ATTEMPT = auto()  # may share its worker with another task
    ISOLATED = auto()  # has its worker to itself, so a crash is attributed to it
    FINAL_RETRY = auto()  # cannot be split further, and has crashed in isolation
    QUARANTINED = auto()  # runs without the input that caused the crashes


@dataclass(frozen=True, eq=False)
class Attempt[Task]:
    """One dispatch of a task."""

    task: Task
    retry_state: RetryState = RetryState.FIRST_ATTEMPT

    @property
    def is_exclusive(self) -> bool:
        """Whether its worker must run no other task at the same time."""
        return self.retry_state is not RetryState.FIRST_ATTEMPT


class Throughput(NamedTuple):
    """The rows that a task computed, without cached ones, and the time that they took."""

    row_count: int
    seconds: float


class TaskQueue[Task, Result](Protocol):
    """The pending tasks of one stage, with their retry policy. It is true while any is pending."""

    @property
    def unassigned_row_count(self) -> int:
        """The rows that can still be divided among tasks. It is 0 if tasks have fixed sizes."""

    def __bool__(self) -> bool: ...

    def get_task_size(self, task: Task) -> int:
        """Return the progress that `task` represents."""

    def get_throughput(self, result: Result) -> Throughput | None:
        """Return the measurement that sizes the worker's next task, if the result has one."""

    def pop_attempt(
        self, worker_index: int, row_count: int, *, is_worker_idle: bool, is_pool_idle: bool
    ) -> Attempt[Task] | None:
        """Remove and return a worker's next attempt.

        Args:
            worker_index: Identifies the worker slot, so that a queue can preserve locality.
            row_count: The requested task size, which a queue of fixed tasks ignores.
            is_worker_idle: Whether the worker has no task. An exclusive attempt requires it.
            is_pool_idle: Whether no worker has a task.

        Returns:
            The attempt, or None if the worker has to wait.
        """

    def record_success(self) -> None:
        """Note that an attempt has finished."""

    def requeue(self, attempt: Attempt[Task]) -> None:
        """Take back an attempt whose failure was unrelated to its task."""

    def record_crash(self, attempts: Sequence[Attempt[Task]], error_message: str) -> None:
        """Take back the attempts of a worker that crashed.

        Raises:
            StoppedError: The queue's retry limit is reached.
        """


class FifoTaskQueue[Task: Sized]:
    """A `TaskQueue` of tasks that cannot be split, which are retried whole.

    Each task is exclusive, since it may fill its worker's memory.

    Args:
        tasks: Hashable values, whose `len` is their progress.
        label: Names the work in the error message of a task that keeps crashing.
        hint: Ends that message with what the user can do.
    """

    unassigned_row_count = 0

    def __init__(self, tasks: Iterable[Task], label: str, hint: str = GPU_HINT) -> None:
        self._pending_tasks, self._label, self._hint = deque(tasks), label, hint
        self._crash_counts = Counter[Task]()

    def __bool__(self) -> bool:
        return bool(self._pending_tasks)

    def get_task_size(self, task: Task) -> int:
        """Return `len(task)`."""
        return len(task)

    def get_throughput(self, result: object) -> None:
        """Return None, since the tasks have fixed sizes."""

    def pop_attempt(
        self, worker_index: int, row_count: int, *, is_worker_idle: bool, is_pool_idle: bool
    ) -> Attempt[Task] | None:
        """Return the oldest task, if the worker is idle."""
        if self._pending_tasks and is_worker_idle:
            return Attempt(self._pending_tasks.popleft(), RetryState.ISOLATED)
        return None

    def record_success(self) -> None:
        """Do nothing, since crashes are counted per task."""

    def requeue(self, attempt: Attempt[Task]) -> None:
        """Append the task to the queue."""
        self._pending_tasks.append(attempt.task)

    def record_crash(self, attempts: Sequence[Attempt[Task]], error_message: str) -> None:
        """Requeue the tasks, or raise StoppedError at a task's MAX_CRASHES_PER_TASK-th crash."""
        for attempt in attempts:
            self._crash_counts[attempt.task] += 1
            if self._crash_counts[attempt.task] >= MAX_CRASHES_PER_TASK:
                raise StoppedError(f"{self._label} keeps failing: {error_message}. {self._hint}")
            self.requeue(attempt)
