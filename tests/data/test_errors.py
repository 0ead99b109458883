"""A failure of the entire storage is never a row's status or a shard's error."""

import errno
import itertools
import os

import pytest

from benchmarks.layouts import LAYOUTS, write_files
from scanner.errors import OutageError
from scanner.storage import filesystem
from scanner.storage.location import Location
from tests.layouts import read_dataset
from tests.support import make_rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outage_in_any_request_propagates(tmp_path, monkeypatch, layout):
    write_files(tmp_path, LAYOUTS[layout](make_rows(range(2)).to_pylist()))
    root = Location(f"memory://{tmp_path.name}")
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        (root / str(path.relative_to(tmp_path))).write_bytes(path.read_bytes())
    send_request = filesystem.send_request

    def send_or_fail(url, *arguments, **options):
        if url.startswith(root.url) and next(request_indices) == failing_index:
            raise OutageError("injected")
        return send_request(url, *arguments, **options)

    monkeypatch.setattr(filesystem, "send_request", send_or_fail)
    # With no prefetching, the errors pass through pyarrow, tarfile and gzip.
    monkeypatch.setattr("scanner.data.source.MAX_PREFETCH_BYTES", 0)
    request_indices, failing_index = itertools.count(), None
    read_dataset(root.url)
    for failing_index in range(next(request_indices)):  # noqa: B007
        request_indices = itertools.count()
        with pytest.raises(OutageError):
            read_dataset(root.url)


def test_disconnected_mount_is_an_outage(tmp_path, monkeypatch):
    write_files(tmp_path, LAYOUTS["folder"](make_rows(range(2)).to_pylist()))
    stat = os.stat

    def stat_or_fail(path, **options):
        if str(path).endswith(".jpg"):
            raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_or_fail)
    with pytest.raises(OutageError):
        read_dataset(tmp_path)
