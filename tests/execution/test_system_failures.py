"""A failure of the node or the storage is never attributed to a row."""

import errno
import os

import pytest

from scanner.errors import OutageError, StoppedError
from scanner.execution.failures import Failure, FailureKind
from scanner.storage.location import Location
from tests.execution.fakes import FakeWorkerPool, list_rows


@pytest.mark.parametrize("error_number", [errno.EMFILE, errno.ENOSPC, errno.ESTALE])
def test_system_error_in_one_row_stops_the_stage_without_quarantine(error_number):
    failure = Failure.from_exception(OSError(error_number, os.strerror(error_number)))
    pool = FakeWorkerPool(lambda task: failure if (0, 5) in list_rows(task) else None)
    with pytest.raises(StoppedError, match=os.strerror(error_number)):
        pool.scan_shards([100])
    assert not any(row_range.skip_level for task in pool.dispatched_tasks for row_range in task)


def test_repeated_storage_failures_are_reported_as_the_outage_that_caused_them(monkeypatch):
    def raise_outage_error(*_):
        raise OutageError("the credentials expired")

    monkeypatch.setattr(Location, "read_prefix", raise_outage_error)
    pool = FakeWorkerPool(lambda _: Failure(FailureKind.RETRYABLE, "cannot read"))
    with pytest.raises(OutageError, match="credentials expired"):
        pool.scan_shards([100])
