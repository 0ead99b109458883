"""Calls to service processes, their errors and their exit."""

import gc
import os

import psutil
import pytest

from benchmarks.monitoring import wait_until
from scanner.errors import RefusedError, WorkerError
from scanner.pipeline.loading.process_pool import start_processes
from tests.support import has_exited


class FakeService:
    def refuse_request(self):
        raise RefusedError("refused")

    def close_descriptor(self, descriptor):
        os.close(descriptor)

    def create_generator(self):
        yield

    def compute_reciprocal(self, divisor):
        return 1 / divisor


def test_service_processes_forward_errors_and_exit_with_their_proxies():
    earlier_children = psutil.Process().children(recursive=True)
    process, idle_process = start_processes(2, __name__, 2)
    process.install_service(FakeService())
    with pytest.raises(RefusedError, match="refused"):
        process.call_method("refuse_request")
    with pytest.raises(ChildProcessError, match="Bad file descriptor"):
        process.call_method("close_descriptor", -1)
    with pytest.raises(WorkerError, match=r"(?s)in compute_reciprocal.*ZeroDivisionError"):
        process.call_method("compute_reciprocal", 0)
    with pytest.raises(WorkerError, match="cannot pickle"):
        process.call_method("create_generator")
    assert process.call_method("compute_reciprocal", 2) == 0.5
    children = {*psutil.Process().children(recursive=True)} - {*earlier_children}
    del process, idle_process
    gc.collect()
    wait_until(lambda: all(map(has_exited, children)), 30)


class UnpicklableService:
    def __reduce__(self):
        return int, ("https://user:hunter2@127.0.0.1/shard",)  # raises ValueError in the process


def test_bug_while_unpickling_the_service_is_a_redacted_worker_error(capfd):
    (process,) = start_processes(1, "pickle", 2)
    process.install_service(UnpicklableService())
    with pytest.raises(WorkerError, match="ValueError") as raised:
        process.call_method("configure_process")
    assert "hunter2" not in f"{raised.value}{raised.value.traceback_text}"
    assert "Traceback" not in capfd.readouterr().err
