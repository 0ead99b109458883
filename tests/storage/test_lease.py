"""Mutual exclusion of writers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from scanner.errors import RefusedError, StoppedError
from scanner.storage.lease import Lease
from scanner.storage.location import Location


@pytest.fixture(params=["disk", "object store"])
def directory(request, tmp_path):
    return Location.parse(
        tmp_path / "run" if request.param == "disk" else f"memory://{tmp_path.name}"
    )


@pytest.fixture
def clock(monkeypatch):
    """Replaces `time.time` with a mock whose `return_value` the test advances."""
    clock = Mock(return_value=time.time())
    monkeypatch.setattr(time, "time", clock)
    return clock


def test_at_most_one_concurrent_contender_acquires_lease(directory):
    start_barrier, finish_barrier = threading.Barrier(6), threading.Barrier(6)

    def try_acquire(_):
        start_barrier.wait()
        try:
            with Lease(directory):
                finish_barrier.wait(30)
                return True
        except RefusedError:
            finish_barrier.wait(30)
            return False

    with ThreadPoolExecutor(6) as executor:
        assert sum(executor.map(try_acquire, range(6))) <= 1
    with Lease(directory) as lease:
        assert lease.file.parent.list_names() == [lease.file.name]


def test_lease_of_another_host_is_respected_until_it_expires(directory):
    def write_remote_lease(expiry_time):
        record = {"host": "remote", "pid": 2**22 + 1, "pid_space": "remote", "expires": expiry_time}
        (directory / "leases/remote.json").write_json(record)

    write_remote_lease(time.time() + 60)
    with pytest.raises(RefusedError, match="on remote"), Lease(directory):
        pass
    write_remote_lease(time.time() - 1)
    with Lease(directory) as lease:
        assert lease.file.parent.list_names() == [lease.file.name]


def test_running_holder_renews_lease(directory):
    with Lease(directory, duration_seconds=1.5):
        time.sleep(2)
        with pytest.raises(RefusedError), Lease(directory):
            pass


def test_paused_holder_continues_unless_another_acquired_lease(directory, clock):
    with Lease(directory) as paused_lease:
        clock.return_value += 1000
        paused_lease.ensure_held()
        clock.return_value += 1000
        with Lease(directory):
            pass
        with pytest.raises(StoppedError, match="another took over"):
            paused_lease.ensure_held()


def test_holder_stops_if_lease_is_taken_during_delayed_renewal(directory, clock, monkeypatch):
    write_bytes = Location.write_bytes

    def write_after_delay(file, data):
        monkeypatch.setattr(Location, "write_bytes", write_bytes)
        clock.return_value += 80  # past the old expiry time, and before the one being written
        contender_stack.enter_context(Lease(directory))
        write_bytes(file, data)

    with ExitStack() as contender_stack, Lease(directory) as delayed_lease:
        clock.return_value += 15
        monkeypatch.setattr(Location, "write_bytes", write_after_delay)
        delayed_lease._renew()
        with pytest.raises(StoppedError, match="another took over"):
            delayed_lease.ensure_held()
