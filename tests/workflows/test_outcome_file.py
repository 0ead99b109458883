"""nightly.json after a job that fails, and after one that is refused the lease."""

import errno
import json

import pytest

import scanner
from scanner.errors import StoppedError
from scanner.storage.lease import Lease
from scanner.storage.location import Location
from tests.support import run_cli


@pytest.fixture
def outcome_file(tmp_path):
    """The outcome of an earlier job that passed."""
    path = tmp_path / "run" / "nightly.json"
    path.parent.mkdir()
    path.write_text('{"outcome": "passed"}')
    return path


def read_outcome(outcome_file):
    return json.loads(outcome_file.read_text())["outcome"]


def test_full_disk_removes_the_earlier_outcome(tmp_path, outcome_file, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert "No space left" in scanner.nightly(tmp_path / "data", outcome_file.parent).message
    assert not outcome_file.exists()


@pytest.mark.parametrize("file_name", ["shardscan-run.json", "views.sql"])
def test_damaged_or_missing_run_metadata_is_recorded(tmp_path, outcome_file, file_name):
    outcome_file.with_name(file_name).write_text("{")
    scanner.nightly(tmp_path / "data", outcome_file.parent)
    assert read_outcome(outcome_file) == "refused"


def test_usage_error_is_recorded(tmp_path, outcome_file):
    arguments = ["--workers", "many", "--out", outcome_file.parent]
    run_cli("nightly", tmp_path / "data", *arguments, expected_exit_code=2)
    assert read_outcome(outcome_file) == "refused"
    assert "--workers" in outcome_file.read_text()


def test_job_refused_by_a_scan_writes_nothing(tmp_path, outcome_file):
    with Lease(Location.parse(outcome_file.parent)):
        assert scanner.nightly(tmp_path / "data", outcome_file.parent).outcome == "refused"
    assert outcome_file.read_text() == '{"outcome": "passed"}'


def test_second_job_writes_nothing_between_the_first_jobs_steps(
    tmp_path, outcome_file, monkeypatch
):
    def run_second_job(config):
        assert "still writing" in scanner.nightly(config.data, config.out).message
        assert read_outcome(outcome_file) == "running"
        raise StoppedError("The first job stopped.")

    monkeypatch.setattr("scanner.workflows.nightly.run_scan", run_second_job)
    scanner.nightly(tmp_path / "data", outcome_file.parent)
    assert read_outcome(outcome_file) == "stopped"
