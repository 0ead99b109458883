"""Results, warnings and errors of real worker subprocesses that run stub stages."""

from contextlib import closing

import pytest

from scanner.errors import ExitCode, WorkerError
from scanner.execution.dispatcher import MAX_START_ATTEMPTS, Dispatcher
from scanner.execution.local_backend import SubprocessHandle
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import WorkerConfig
from scanner.storage.location import Location
from scanner.utils.progress import track_progress
from tests.execution.stub_stages import (
    FailingInitializer,
    SumStage,
    UnpicklableResultStage,
    WaitingStage,
    count_calls,
)

TASKS = [range(5), range(5, 9)]
EXPECTED_RESULTS = {task: sum(task) for task in TASKS}
PASSWORD = "correct-horse-battery"
BUG = KeyError(f"s3://user:{PASSWORD}@bucket/key")


@pytest.fixture
def log_file(tmp_path):
    return tmp_path / "calls"


@pytest.fixture
def run_stage(tmp_path):
    (lease_file := tmp_path / "lease").touch()
    storage_probe = StorageProbe(input_sizes={}, lease_file=Location.parse(lease_file))

    def run(stage, initializer=None, worker_count=1):
        config = WorkerConfig(
            use_gpu=False, thread_count=1, storage_probe=storage_probe, initializer=initializer
        )
        results = {}
        with (
            closing(Dispatcher(SubprocessHandle, worker_count, config)) as dispatcher,
            track_progress("", completed=0, total=9) as progress,
        ):
            dispatcher.run_stage(stage, FifoTaskQueue(TASKS, ""), progress, results.__setitem__)
        return results

    return run


def assert_reports_bug(error, function_name):
    assert error.exit_code == ExitCode.INTERNAL_ERROR
    assert f"in {function_name}\n    raise self.error\nKeyError" in error.traceback_text
    assert PASSWORD not in str(error)


def test_results_and_warnings_reach_the_driver(run_stage, log_file, caplog):
    assert run_stage(SumStage(log_file)) == EXPECTED_RESULTS
    assert caplog.messages == ["A warning from task 0.", "A warning from task 5."]


def test_bug_in_a_task_is_raised_with_its_redacted_traceback(run_stage, log_file):
    with pytest.raises(WorkerError) as raised:
        run_stage(SumStage(log_file, BUG, failure_count=1))
    assert_reports_bug(raised.value, "run_task")
    assert count_calls(log_file) == 1


def test_bug_in_the_initializer_is_raised_with_its_redacted_traceback(run_stage, log_file):
    with pytest.raises(WorkerError) as raised:
        run_stage(SumStage(log_file), FailingInitializer(log_file, BUG))
    assert_reports_bug(raised.value, "create_runtime")
    assert count_calls(log_file) == 1


def test_unpicklable_result_is_a_bug(run_stage):
    with pytest.raises(WorkerError, match=r"TypeError.*pickle"):
        run_stage(UnpicklableResultStage())


def test_memory_error_replaces_the_worker_and_retries_the_task(run_stage, log_file):
    assert run_stage(SumStage(log_file, MemoryError(), failure_count=1)) == EXPECTED_RESULTS
    first_pid, *later_pids = log_file.read_text().split()
    assert len(later_pids) == len(TASKS)
    assert first_pid not in later_pids


def test_worker_with_a_missing_library_does_not_stop_the_stage(
    run_stage, tmp_path, log_file, caplog
):
    error = ModuleNotFoundError("No module named 'open_clip'", name="open_clip")
    initializer = FailingInitializer(log_file, error, tmp_path / "started")
    stage = WaitingStage(log_file, MAX_START_ATTEMPTS)
    assert run_stage(stage, initializer, worker_count=2) == EXPECTED_RESULTS
    assert count_calls(log_file) == MAX_START_ATTEMPTS
    assert "No module named 'open_clip'" in caplog.text
