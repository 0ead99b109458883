"""gs:// URLs, with the real client and a mock server."""

import pytest

from scanner.data.source import OpenSourceFile, SourceFile
from scanner.storage.location import MAX_SMALL_FILE_BYTES, Location
from scanner.storage.retry import RetryPolicy, use_retry_policy
from tests.storage.mock_stores import DISCONNECT, MockGcs

ROOT = Location(MockGcs.root_url)


def test_each_operation_makes_only_the_requests_it_needs(mock_gcs):
    mock_gcs.files = {"data/a": b"0123456789", "data/empty": b""}
    location = ROOT / "data/a"
    file = location.open()
    for operation, expected_result, expected_request_count in [
        (lambda: file.read(4), b"0123", 1),
        (lambda: location.read_prefix(2), b"01", 1),
        (lambda: (ROOT / "data/empty").read_prefix(2), b"", 1),
        (lambda: location.get_version().size, 10, 1),
        (location.get_entry_type, "file", 1),
        (location.parent.get_entry_type, "directory", 2),
        ((ROOT / "missing").get_entry_type, None, 2),
        (lambda: [*ROOT.list_files(recursive=True)], ["data/a", "data/empty"], 1),
    ]:
        mock_gcs.requests.clear()
        assert (operation(), len(mock_gcs.requests)) == (expected_result, expected_request_count)


def test_large_shard_needs_one_request_to_open_and_one_per_read(mock_gcs):
    mock_gcs.files["a"] = bytes(MAX_SMALL_FILE_BYTES + 1)
    source = OpenSourceFile(SourceFile(ROOT / "a", MAX_SMALL_FILE_BYTES + 1, ""))
    source.file.read(10)
    source.check_unchanged()
    assert (source.size, len(mock_gcs.requests)) == (MAX_SMALL_FILE_BYTES + 1, 2)


def test_reading_a_replaced_object_raises(mock_gcs):
    mock_gcs.files["a"] = b"old old"
    file = (ROOT / "a").open()
    mock_gcs.files["a"] = b"new new"
    with pytest.raises(OSError, match="changed while"):
        file.read()


def test_transient_errors_are_retried_under_the_retry_policy(mock_gcs, caplog):
    mock_gcs.files["a"] = b"content"
    errors = [mock_gcs.build_error(status, "Try again") for status in (429, 500, 502, 503)]
    mock_gcs.queue_faults(*errors, DISCONNECT, *errors)
    with use_retry_policy(RetryPolicy(initial_backoff_seconds=0.001)):
        assert (ROOT / "a").read_bytes() == b"content"
    assert [record.name for record in caplog.records] == ["scanner.storage.retry"]
