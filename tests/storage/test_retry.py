"""Retries: which errors are transient, and when a request stops retrying."""

import gzip
import math
import sys
import tarfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.monitoring import wait_until
from scanner.errors import OutageError, RefusedError, UnreachableError
from scanner.execution.dispatcher import Dispatcher
from scanner.execution.failures import Failure, FailureKind
from scanner.execution.storage_probe import StorageProbe
from scanner.execution.task_queue import FifoTaskQueue
from scanner.execution.worker import TASK_TIMEOUT_SECONDS, TaskResult, WorkerConfig, WorkerInfo
from scanner.storage.client_errors import TRANSIENT_ERRORS, is_transient
from scanner.storage.lease import Lease
from scanner.storage.location import Location
from scanner.storage.retry import (
    NO_RETRIES,
    OUTAGE_TIMEOUT_VARIABLE,
    RetryPolicy,
    call_with_retry,
    cancel_retries,
    disable_outage_warnings,
    get_last_outage_time,
    get_retry_policy,
    use_retry_policy,
)
from scanner.utils.concurrency import map_in_threads
from scanner.utils.progress import track_progress

STORAGE_URL = "test://bucket"
FAST_POLICY = RetryPolicy(outage_timeout_seconds=60, initial_backoff_seconds=0.001)
SLOW_POLICY = RetryPolicy(outage_timeout_seconds=60, initial_backoff_seconds=60)


def fail_to_connect():
    raise ConnectionResetError("connection reset")


def count_outage_warnings(caplog):
    return sum("is not responding" in message for message in caplog.messages)


@pytest.fixture
def _storage_has_responded():
    call_with_retry(STORAGE_URL, lambda: None, FAST_POLICY)


@pytest.mark.parametrize("module_name", TRANSIENT_ERRORS)
def test_listed_error_types_exist_and_are_transient(module_name):
    module = pytest.importorskip(module_name)
    for class_name in TRANSIENT_ERRORS[module_name]:
        error_type = getattr(module, class_name)
        wrapper = FileNotFoundError()
        wrapper.__cause__ = error_type.__new__(error_type)
        assert is_transient(wrapper)


def test_errors_are_classified_by_type_without_the_optional_clients(monkeypatch):
    botocore_error = import_module("botocore.exceptions").NoCredentialsError()
    for module_name in ("aiohttp", "botocore.exceptions", "botocore.parsers"):
        monkeypatch.setitem(sys.modules, module_name, None)
    assert is_transient(ConnectionResetError())
    assert not is_transient(botocore_error)
    assert not is_transient(type("ConnectionError", (Exception,), {})())


def test_outage_timeout_is_read_from_environment(monkeypatch):
    monkeypatch.setenv(OUTAGE_TIMEOUT_VARIABLE, "7")
    assert get_retry_policy().outage_timeout_seconds == 7
    monkeypatch.setenv(OUTAGE_TIMEOUT_VARIABLE, "soon")
    with pytest.raises(RefusedError, match=OUTAGE_TIMEOUT_VARIABLE):
        get_retry_policy()


def test_storage_that_never_responded_uses_first_contact_timeout():
    policy = RetryPolicy(first_contact_timeout_seconds=0.05, initial_backoff_seconds=0.001)
    request = Mock(side_effect=ConnectionResetError)
    with pytest.raises(UnreachableError):
        call_with_retry(STORAGE_URL, request, policy)
    assert request.call_count > 1
    assert get_last_outage_time() == -math.inf


@pytest.mark.usefixtures("_storage_has_responded")
def test_one_timeout_ends_retries_of_other_requests():
    with pytest.raises(OutageError):
        call_with_retry(STORAGE_URL, fail_to_connect, RetryPolicy(outage_timeout_seconds=0))
    request = Mock(side_effect=[ConnectionResetError, "result"])
    with pytest.raises(OutageError):
        call_with_retry(STORAGE_URL, request, FAST_POLICY)


@pytest.mark.usefixtures("_storage_has_responded")
def test_no_retries_policy_applies_only_to_its_block_and_thread_pools():
    def send_flaky_request(_):
        request = Mock(side_effect=[ConnectionResetError, "result"])
        return call_with_retry(STORAGE_URL, request, get_retry_policy())

    with use_retry_policy(NO_RETRIES), pytest.raises(OutageError):
        map_in_threads(send_flaky_request, range(2))
    assert map_in_threads(send_flaky_request, range(2)) == ["result", "result"]


@pytest.mark.usefixtures("_storage_has_responded")
def test_cancel_retries_interrupts_backoff_in_other_threads():
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(call_with_retry, STORAGE_URL, fail_to_connect, SLOW_POLICY)
        wait_until(lambda: get_last_outage_time() > -math.inf)
        cancel_retries()
        assert isinstance(future.exception(timeout=10), OutageError)


@pytest.mark.usefixtures("_storage_has_responded")
def test_worker_retries_without_logging(caplog):
    disable_outage_warnings()
    request = Mock(side_effect=[ConnectionResetError, "result"])
    assert call_with_retry(STORAGE_URL, request, FAST_POLICY) == "result"
    assert caplog.records == []


def test_failing_command_releases_lease_without_waiting_for_outage(tmp_path, monkeypatch):
    directory = Location.parse(f"memory://{tmp_path.name}")
    with pytest.raises(KeyError), Lease(directory, duration_seconds=0.06):  # noqa: PT012
        for method_name in ("info", "rm_file"):
            monkeypatch.setattr(directory.filesystem, method_name, Mock(side_effect=TimeoutError))
        wait_until(lambda: get_last_outage_time() > -math.inf)  # the renewal thread is retrying
        failure_time = time.monotonic()
        raise KeyError
    assert time.monotonic() - failure_time < 10


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_throttling_and_server_errors_are_retried(http_server, protocol, caplog, monkeypatch):
    single_attempt = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", single_attempt)
    location = Location.parse(f"{http_server.url if protocol == 'http' else 's3://b'}/x")
    with use_retry_policy(FAST_POLICY):
        file = location.open()
        for request, expected in [
            (location.get_entry_type, "file"),
            (file.read, http_server.body),
            (location.read_bytes, http_server.body),
        ]:
            http_server.faults = [(status, b"") for status in (500, 502, 503, 504, 429)]
            assert (request(), http_server.faults) == (expected, [])
    assert count_outage_warnings(caplog) == 1


def test_worker_that_starts_during_outage_keeps_its_slot(http_server):
    def call_worker(method_name, *_):
        reply = Future()
        if http_server.faults:
            reply.set_result(Failure(FailureKind.RETRYABLE, "unreachable"))
        elif method_name == "start":
            reply.set_result(WorkerInfo(description="fake", batch_size=1))
        else:
            reply.set_result(TaskResult(None))
        return reply

    probe = StorageProbe(input_sizes={}, lease_file=Location(f"{http_server.url}/x"))
    assert probe.lease_file.exists()
    http_server.faults = [(503, b"")] * 4
    handle = SimpleNamespace(call=call_worker, kill=lambda: None)
    config = WorkerConfig(use_gpu=False, thread_count=1, storage_probe=probe)
    dispatcher = Dispatcher(lambda: handle, 1, config)
    stage, completed_tasks = SimpleNamespace(timeout_seconds=TASK_TIMEOUT_SECONDS), []
    with track_progress("", completed=0, total=1) as progress:
        task_queue = FifoTaskQueue([range(1)], "")
        dispatcher.run_stage(
            stage, task_queue, progress, lambda task, _: completed_tasks.append(task)
        )
    assert completed_tasks == [range(1)]


def test_every_s3_operation_raises_outage_error_on_timeout(s3, s3_server, monkeypatch):
    location = s3 / "x"
    location.write_table(pa.table({"a": [1]}))
    monkeypatch.setenv(OUTAGE_TIMEOUT_VARIABLE, "0")
    file, parquet_file = location.open(), pq.ParquetFile(location.open())
    s3_server.stop()
    requests = [
        s3.get_entry_type,
        s3.list_names,
        lambda: s3.list_files(recursive=True),
        lambda: s3.list_files(recursive=False),
        location.get_version,
        location.read_table,
        lambda: location.read_prefix(1),
        lambda: (s3 / "y").write_bytes(b""),
        lambda: s3.remove_files(["x"]),
        lambda: pq.ParquetFile(file),
        lambda: list(parquet_file.iter_batches(use_threads=False)),
        lambda: tarfile.open(fileobj=file),  # noqa: SIM115
        gzip.GzipFile(fileobj=file).read,
    ]

    def assert_raises_outage_error(request):
        with pytest.raises(OutageError):
            request()

    map_in_threads(assert_raises_outage_error, requests)


def test_reads_and_lease_survive_short_s3_outage(s3, s3_server, caplog):
    location, data = s3 / "x", b"0123456789"
    location.write_bytes(data)
    file = location.open()
    with Lease(s3 / "run", duration_seconds=0.6) as lease:
        s3_server.stop()
        restart_timer = threading.Timer(1.5, s3_server.start)
        restart_timer.start()
        assert map_in_threads(lambda read: read(), [file.read, location.read_bytes]) == [data, data]
        lease.ensure_held()
    restart_timer.join()
    assert (s3 / "run/leases").list_names() == []
    assert count_outage_warnings(caplog) == 1
