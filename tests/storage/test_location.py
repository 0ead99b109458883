"""File operations on a local disk, in memory, over HTTP and on S3."""

import io
import os

import fsspec
import pytest

from benchmarks.loopback import HOST
from benchmarks.s3_server import BUCKET
from scanner.errors import StorageError
from scanner.storage.location import Location
from scanner.utils.concurrency import map_in_threads
from tests.storage.constants import ACCESS_KEY, SECRET, SPECIAL_NAME


@pytest.mark.parametrize("storage", ["disk", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_file_operations_are_consistent_across_storage_types(storage, request, tmp_path):
    roots = {"disk": str(tmp_path), "memory": f"memory://{tmp_path.name}"}
    root = roots.get(storage) or request.getfixturevalue("s3")
    directory = Location.parse(f"{root}/{SPECIAL_NAME}")
    contents = {"empty": b"", f"sub/{SPECIAL_NAME}": b"0123456789", "x": b"abc"}
    for name, data in contents.items():
        (directory / name).write_bytes(data)
    Location(f"{directory}-sibling").write_bytes(b"")

    assert directory.list_names() == ["empty", "sub", "x"]
    versions = {name: (directory / name).get_version() for name in contents}
    assert directory.list_files(recursive=True) == versions
    assert list(directory.list_files(recursive=False)) == ["empty", "x"]
    assert [(directory / name).read_prefix(4) for name in contents] == [b"", b"0123", b"abc"]
    with io.BufferedReader((directory / f"sub/{SPECIAL_NAME}").open(), 4) as file:
        assert (file.seek(3), file.read(2), file.read(), file.read(1)) == (3, b"34", b"56789", b"")

    missing = directory / "missing"
    assert missing.get_entry_type() is None
    assert (missing.list_names(), missing.list_files(recursive=True)) == ([], {})
    for operation in (Location.get_version, Location.open, lambda file: file.read_prefix(1)):
        with pytest.raises(FileNotFoundError):
            operation(missing)


def test_read_model_validates_json(tmp_path):
    file = Location.parse(tmp_path / "values.json")
    file.write_json([1, 2])
    assert file.read_model(list[int]) == [1, 2]
    for data in (b'[1, "x"]', b"[1,"):
        file.write_bytes(data)
        with pytest.raises(StorageError, match=r"Cannot parse .*values\.json"):
            file.read_model(list[int])


def test_http_supports_range_reads_but_not_listings(http_server):
    location = Location.parse(f"{http_server.url}/x")
    file = location.open()
    assert location.read_prefix(4) == b"0123"
    assert (file.seek(-3, os.SEEK_END), file.read(2)) == (7, b"78")
    http_server.body = b"abcdefghij"
    with pytest.raises(OSError, match="changed while"):
        file.read()
    http_server.supports_ranges = False
    with pytest.raises(OSError, match="does not support range requests"):
        location.open().read(2)
    assert location.open().read() == http_server.body
    forbidden_faults = [(403, b"")] * 2  # to HEAD and GET. The 200 below answers the access probe.
    for faults, error_type in [
        ([(404, b"")] * 2, FileNotFoundError),
        ([*forbidden_faults, (200, b""), *forbidden_faults], PermissionError),
    ]:
        http_server.faults = faults
        with pytest.raises(error_type):
            location.get_version()
    with pytest.raises(StorageError, match="cannot be listed"):
        location.parent.list_names()


def test_error_messages_redact_credentials(http_server, run_refused_command, monkeypatch, tmp_path):
    (tmp_path / "profiles").write_text("[night]\naws_session_token = FROM-PROFILE\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "profiles"))
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"nested": {"token": "FROM/FSSPEC"}})
    credentials = f"{ACCESS_KEY} {SECRET} FROM-PROFILE FROM%2FFSSPEC ASIA{'X' * 16} Signature=0a1b"
    response = f"<Error><Code>AccessDenied</Code><Message>Not {credentials}</Message></Error>"
    http_server.faults = [(403, response.encode())] * 20
    output = run_refused_command("query", "s3://b/r", "SELECT 1")
    assert f"Not {'*** ' * 5}***. Check the credentials" in output
    output = run_refused_command("query", "r", "SELECT 1", "s3://me:pass/word@b")
    assert "arguments: s3://***@b\n" in output

    for scheme in ("http://", ""):
        endpoint = http_server.url.replace("http://", f"{scheme}me:ses/ame@")
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert f"{scheme}***@{HOST}" in run_refused_command("query", "s3://b/r", "SELECT 1")


def test_paginated_listing_is_complete_and_omits_directory_markers(s3, s3_server):
    names = [f"{index:04} é" for index in range(1_050)]
    map_in_threads(lambda name: (s3 / name).write_bytes(b""), names)
    for marker in ("", "subdirectory/"):
        s3_server.client.put_object(Bucket=BUCKET, Key=f"{s3.name}/{marker}", Body=b"")
    assert list(s3.list_files(recursive=True)) == list(s3.list_files(recursive=False)) == names
    assert s3.list_names() == [*names, "subdirectory"]
    subdirectory = s3 / "subdirectory"
    assert (subdirectory.get_entry_type(), subdirectory.list_names()) == ("directory", [])


def test_reading_a_replaced_object_raises(s3):
    (s3 / "x").write_bytes(b"old old")
    with (s3 / "x").open() as file:
        assert file.read(3) == b"old"
        (s3 / "x").write_bytes(b"new new")
        with pytest.raises(OSError, match="changed while"):
            file.read()
