"""The dispatcher's recovery and task sizing, with fake workers."""

import pytest

from scanner.errors import StoppedError, WorkerError
from scanner.execution.failures import Failure, FailureKind
from tests.execution.fakes import CRASH, NO_REPLY, FakeWorkerPool

BUG = Failure(FailureKind.BUG, "KeyError: 'width'", "the worker's traceback")


def test_persistent_storage_failure_stops_without_replacing_the_worker():
    pool = FakeWorkerPool(lambda _: Failure(FailureKind.RETRYABLE, "No space left on device"))
    with pytest.raises(StoppedError, match="No space left"):
        pool.scan_shards([1000])
    assert pool.launch_count == 1


def test_one_failed_start_does_not_stop_the_other_workers(caplog):
    start_failures = iter([Failure(FailureKind.FATAL, "bad GPU")])
    pool = FakeWorkerPool(get_start_failure=lambda: next(start_failures, None))
    pool.scan_shards([100], worker_count=3)
    assert "bad GPU" in caplog.text


def test_stage_stops_if_no_worker_can_start():
    pool = FakeWorkerPool(get_start_failure=lambda: CRASH)
    with pytest.raises(StoppedError, match="No worker could start: segmentation fault"):
        pool.scan_shards([100], worker_count=3)
    assert pool.launch_count == 9


def test_worker_is_replaced_after_the_stage_timeout():
    failures = iter([NO_REPLY])
    pool = FakeWorkerPool(lambda _: next(failures, None))
    assert pool.scan_shards([100], timeout_seconds=0.1) == set()
    assert pool.launch_count == 2


def test_bug_in_a_task_is_raised_without_a_retry():
    pool = FakeWorkerPool(lambda _: BUG)
    with pytest.raises(WorkerError) as raised:
        pool.scan_shards([8])
    assert raised.value.traceback_text == BUG.traceback_text
    assert (pool.launch_count, len(pool.dispatched_tasks), pool.recorded_ranges) == (1, 1, [])


def test_bug_at_the_start_of_one_worker_is_raised_without_a_restart():
    start_failures = iter([BUG])
    pool = FakeWorkerPool(get_start_failure=lambda: next(start_failures, None))
    with pytest.raises(WorkerError):
        pool.scan_shards([100], worker_count=3)
    assert pool.launch_count == 3


@pytest.mark.parametrize(("seconds_per_row", "max_row_count"), [(1e-6, 1024), (0.05, 96), (9, 8)])
def test_task_size_follows_throughput_up_to_a_limit(seconds_per_row, max_row_count):
    pool = FakeWorkerPool(seconds_per_row=seconds_per_row)
    pool.scan_shards([10_000])
    assert max(len(row_range.rows) for row_range in pool.recorded_ranges) == max_row_count
