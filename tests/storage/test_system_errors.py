"""A failure of the node or of a mount is never recorded against a row or shard."""

import errno
import os
import resource
import tarfile
from unittest.mock import Mock

import pytest

from scanner.data.errors import ShardError, translate_read_errors
from scanner.data.listing import FileListing
from scanner.errors import OutageError
from scanner.execution.failures import Failure, FailureKind
from scanner.storage.location import Location

SYSTEM_ERRNO_NAMES = ["ENOSPC", "EDQUOT", "EROFS", "EMFILE", "ENFILE", "ESTALE", "ENOTCONN"]


def build_os_error(errno_name):
    code = getattr(errno, errno_name)
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize("errno_name", SYSTEM_ERRNO_NAMES)
def test_system_error_is_an_outage(errno_name):
    error = build_os_error(errno_name)
    for translator in (translate_read_errors(), Location("/a").translate_errors("read")):
        with pytest.raises(OutageError, match=error.strerror), translator:
            raise error
    assert Failure.from_exception(error).kind is FailureKind.RETRYABLE


def test_system_error_that_tarfile_wraps_is_an_outage():
    file = Mock(read=Mock(side_effect=build_os_error("ESTALE")), tell=lambda: 0)
    with pytest.raises(OutageError), translate_read_errors():
        tarfile.open(fileobj=file, mode="r:gz")  # noqa: SIM115


@pytest.mark.parametrize("errno_name", ["ENOENT", "EACCES", "EISDIR", "EIO"])
def test_error_of_one_file_is_a_shard_error(errno_name):
    with (
        pytest.raises(ShardError),
        translate_read_errors(),
        Location("/a").translate_errors("read"),
    ):
        raise build_os_error(errno_name)


def test_exhausted_file_descriptors_are_an_outage(tmp_path):
    location = Location.parse(tmp_path / "a")
    location.write_bytes(b"content")
    location.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OutageError, match="Too many open files"), translate_read_errors():  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            location.open()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_stale_mount_is_not_listed_as_a_missing_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.parquet").write_bytes(b"content")
    stat = os.stat

    def stat_stale_file(target, **options):
        if str(target) == str(path):
            raise build_os_error("ESTALE")
        return stat(target, **options)

    monkeypatch.setattr(os, "stat", stat_stale_file)
    with pytest.raises(OutageError):
        FileListing((Location.parse(tmp_path),), output_directory=Location("/run"))
