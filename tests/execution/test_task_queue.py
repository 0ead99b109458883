"""The retry limit of tasks that cannot be split."""

from types import SimpleNamespace

import pytest

from scanner.errors import StoppedError
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import TaskResult, WorkerInfo
from tests.execution.fakes import CRASH, create_future, run_stage

TASKS = [range(5), range(5, 9)]


def run_tasks(first_task_crash_count, finished_tasks):
    crashes = [CRASH] * first_task_crash_count

    def call(method, task, *_):
        if method == "start":
            return create_future(WorkerInfo(description="a fake", batch_size=1))
        return create_future(crashes.pop() if crashes and task == TASKS[0] else TaskResult(None))

    run_stage(
        lambda: SimpleNamespace(call=call, kill=lambda: None),
        2,
        FifoTaskQueue(TASKS, "Searching for duplicates"),
        lambda task, _: finished_tasks.append(task),
    )


def test_fifo_task_is_retried_whole_after_three_worker_crashes():
    finished_tasks = []
    run_tasks(3, finished_tasks)
    assert sorted(finished_tasks, key=min) == TASKS


def test_fifo_task_fails_after_four_worker_crashes():
    finished_tasks = []
    with pytest.raises(StoppedError, match="failing: segmentation fault"):
        run_tasks(4, finished_tasks)
    assert finished_tasks == TASKS[1:]
