"""hf:// URLs, with the real client and a mock hub."""

import time
from email.utils import formatdate
from pathlib import Path

import pytest

from benchmarks.monitoring import wait_until
from scanner.data.listing import FileListing
from scanner.errors import OutageError
from scanner.storage.location import FileVersion, Location
from scanner.storage.retry import RetryPolicy, use_retry_policy
from scanner.utils.concurrency import map_in_threads
from tests.layouts import read_samples
from tests.real_layouts import REAL_LAYOUTS
from tests.storage.mock_stores import DISCONNECT, MockHub
from tests.support import make_rows

ROOT = Location(MockHub.root_url)
FAST_POLICY = RetryPolicy(outage_timeout_seconds=60, initial_backoff_seconds=0.001)


def test_version_changes_with_content_of_the_same_size(mock_hub, tmp_path):
    location = ROOT / "data/a.parquet"
    for content in (b"old", b"new"):
        mock_hub.files["data/a.parquet"] = content
        expected = FileVersion(3, mock_hub.compute_hash("data/a.parquet"))
        listing = FileListing((location,), output_directory=Location.parse(tmp_path))
        assert listing.versions == {location.url: expected}
    mock_hub.files["data/a.parquet"] = b"old"
    assert ROOT.list_files(recursive=True)["data/a.parquet"] == location.get_version() != expected
    assert FileVersion.from_info({"size": 1, "xet_hash": "abc"}).version == "abc"


def test_range_read_fetches_only_its_range(mock_hub):
    content = bytes(range(256)) * 32_768
    mock_hub.files = {"large": content, "empty": b""}
    file = (ROOT / "large").open()
    mock_hub.requests.clear()
    file.seek(1_000)
    assert file.read(100) == content[1_000:1_100]
    assert (ROOT / "large").read_prefix(10) == content[:10]
    assert (len(mock_hub.requests), mock_hub.sent_byte_count) == (2, 110)
    assert (ROOT / "large").read_bytes() == content
    assert (ROOT / "empty").read_prefix(10) == b""


@pytest.mark.parametrize("name", ["a.parquet", "a.txt"])
def test_reading_a_replaced_file_raises(mock_hub, name):
    mock_hub.files[name] = b"old old"
    read_file, unread_file = (ROOT / name).open(), (ROOT / name).open()
    assert read_file.read(3) == b"old"
    for file, content in ((read_file, b"new new"), (unread_file, b"a longer file")):
        mock_hub.files[name] = content
        with pytest.raises(OSError, match="changed while"):
            file.read()


def test_throttling_server_errors_and_disconnections_are_retried(mock_hub):
    mock_hub.files["a"] = b"content"
    faults = [(503, {}, b""), (429, {}, b""), DISCONNECT, (500, {}, b"")]
    with use_retry_policy(FAST_POLICY):
        for read in ((ROOT / "a").read_bytes, (ROOT / "a").read_if_small):
            remaining_faults = mock_hub.queue_faults(*faults)
            assert (read(), remaining_faults) == (b"content", [])
        file = (ROOT / "a").open()
        mock_hub.queue_faults(*faults)
        assert file.read() == b"content"


def test_retry_after_delays_every_request(mock_hub, caplog):
    mock_hub.files["a"] = b"content"
    mock_hub.queue_faults((429, {"Retry-After": "1"}, b""))

    def read_file(is_first):
        wait_until(lambda: is_first or "is not responding" in caplog.text)
        return (ROOT / "a").read_bytes()

    with use_retry_policy(RetryPolicy(first_contact_timeout_seconds=0)):
        assert map_in_threads(read_file, [True, False]) == [b"content"] * 2
    assert mock_hub.requests[1].time - mock_hub.requests[0].time >= 1


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "3600"},
        {"Retry-After": formatdate(time.time() + 86_400, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=3600'},
    ],
    ids=["seconds", "date", "rate_limit"],
)
def test_delay_beyond_the_outage_timeout_stops_at_once(mock_hub, headers):
    mock_hub.queue_faults((429, headers, b""))
    with pytest.raises(OutageError, match="429"):
        (ROOT / "a").read_bytes()
    assert len(mock_hub.requests) == 1


def test_patterns_archives_and_saved_datasets_are_read(mock_hub, tmp_path):
    rows = make_rows(range(3)).to_pylist()
    for layout in ("zipped_coco", "saved_dataset"):
        REAL_LAYOUTS[layout](tmp_path / layout, rows)
    files = filter(Path.is_file, tmp_path.rglob("*"))
    mock_hub.files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in files}
    for data in ("saved_dataset", "zipped_coco", "**/*.zip", "saved_*"):
        samples = read_samples((ROOT / data).url)
        assert [sample[1:] for sample in samples] == [
            (row["image"], row["caption"]) for row in rows
        ]
