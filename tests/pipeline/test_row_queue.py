"""The bisection and quarantine of rows that crash their worker, with fake workers."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scanner.errors import StoppedError
from scanner.execution.failures import Failure, FailureKind
from scanner.runs.parts import SkipLevel
from tests.execution.fakes import CRASH, FakeWorkerPool, list_rows


def crash_on_rows(poison_rows, safe_skip_level=SkipLevel.IMAGE):
    def get_injected_failure(task):
        unsafe_ranges = (row_range for row_range in task if row_range.skip_level < safe_skip_level)
        return CRASH if poison_rows.intersection(list_rows(unsafe_ranges)) else None

    return get_injected_failure


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 900), min_size=1, max_size=12), st.integers(1, 5), st.integers())
def test_every_row_is_recorded_once_and_only_poison_rows_are_quarantined(
    row_counts, worker_count, seed
):
    generator = random.Random(seed)
    all_rows = [(shard, row) for shard, count in enumerate(row_counts) for row in range(count)]
    poison_rows = set(generator.sample(all_rows, min(generator.randrange(4), len(all_rows))))
    transient_failures = {
        generator.randrange(40): CRASH,
        generator.randrange(40): Failure(FailureKind.RETRYABLE, "503"),
    }
    call_indices, get_crash = itertools.count(), crash_on_rows(poison_rows)
    pool = FakeWorkerPool(
        lambda task: transient_failures.get(next(call_indices)) or get_crash(task)
    )
    assert pool.scan_shards(row_counts, worker_count) == poison_rows


def test_many_poison_rows_do_not_stop_a_scan_with_successful_tasks():
    poison_rows = {(shard, row) for shard in range(5, 40) for row in (0, 1, 2, 500)}
    assert FakeWorkerPool(crash_on_rows(poison_rows)).scan_shards([1000] * 40) == poison_rows


def test_bisection_takes_a_logarithmic_number_of_crashes():
    pool = FakeWorkerPool(crash_on_rows({(0, 70_000)}))
    assert pool.scan_shards([100_000]) == {(0, 70_000)}
    assert pool.launch_count <= 15


def test_row_that_crashes_without_its_image_is_skipped_entirely():
    pool = FakeWorkerPool(crash_on_rows({(0, 3)}, safe_skip_level=SkipLevel.ROW))
    pool.scan_shards([10])
    skip_levels = [row_range.skip_level for row_range in pool.recorded_ranges]
    assert list(filter(None, skip_levels)) == [SkipLevel.ROW]


@pytest.mark.parametrize(("row_counts", "max_launch_count"), [([10**6] * 50, 5), ([8], 20)])
def test_scan_stops_early_and_quarantines_no_row_if_every_task_crashes(
    row_counts, max_launch_count
):
    pool = FakeWorkerPool(lambda task: None if task[0].skip_level else CRASH)
    with pytest.raises(StoppedError, match=r"Every task is failing.*segmentation fault"):
        pool.scan_shards(row_counts)
    assert pool.launch_count <= max_launch_count
    assert pool.recorded_ranges == []
