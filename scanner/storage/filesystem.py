"""The fsspec clients, one for each bucket or host, and the entry point of every request."""

import errno
import io
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any

import fsspec
from fsspec.config import conf as fsspec_config

from scanner.errors import OutageError, UnreachableError, describe_error
from scanner.storage.access_probe import AccessProbe
from scanner.storage.client_errors import (
    get_http_status,
    get_s3_error_code,
    is_credential_error,
    is_missing_credentials,
    is_rejection,
)
from scanner.storage.retry import call_with_retry, get_retry_policy, reset_outage_state
from scanner.storage.urls import GCS_PROTOCOLS, HTTP_PROTOCOLS

LOCAL_STORAGE_URL = "file://"
MAX_S3_CONNECTIONS = 48  # a worker reads, prefetches and writes concurrently; the default is 10
NO_RANGE_SUPPORT_MESSAGE = "the server does not support range requests"
NO_CREDENTIALS_MESSAGE = (
    "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "or FSSPEC_S3_ANON=true for a public bucket."
)


def get_storage_url(url: str) -> str:
    """Return `url` up to its bucket or host. The remainder is a literal name, and is not parsed."""
    protocol, separator, remainder = url.partition("://")
    return f"{protocol}://{remainder.partition('/')[0]}" if separator else LOCAL_STORAGE_URL


@cache
def get_filesystem(storage_url: str) -> Any:
    """Return this process's fsspec client for a URL from `get_storage_url`."""
    protocol = storage_url.partition("://")[0]
    filesystem_class = _import_filesystem_class(protocol)
    # Other machines write to the same storage, so a cached listing would be stale.
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    if protocol != "s3":
        options |= filesystem_class._get_kwargs_from_urls(storage_url)
        filesystem = filesystem_class(**options)
        if protocol in HTTP_PROTOCOLS:
            filesystem.retries = 0  # fsspec's own retries would ignore the RetryPolicy
        return filesystem
    # The retries of s3fs and botocore multiply, and would take minutes to report a wrong endpoint.
    config = {"retries": {"total_max_attempts": 2}, "max_pool_connections": MAX_S3_CONNECTIONS}
    config |= fsspec_config.get("s3", {}).get("config_kwargs", {})
    # Concurrent range reads of one object could each get a different version of it.
    filesystem = filesystem_class(config_kwargs=config, max_concurrency=1, **options)
    filesystem.retries = 1
    return filesystem


def _import_filesystem_class(protocol: str) -> Any:
    if protocol in GCS_PROTOCOLS:
        from scanner.storage.gcs import GcsFileSystem

        return GcsFileSystem
    if protocol == "hf":
        from scanner.storage.hub import HubFileSystem

        return HubFileSystem
    return fsspec.get_filesystem_class(protocol)


@cache
def _get_access_probe(storage_url: str) -> AccessProbe:
    return AccessProbe(storage_url)


def reset_connections() -> None:
    """Discard the clients and the outage history, so that new settings take effect."""
    get_filesystem.cache_clear()
    _get_access_probe.cache_clear()
    reset_outage_state()


def get_worker_environment() -> dict[str, str]:
    """Return the environment variables that pass `fsspec.config.conf` to a new process."""
    variables = {}
    for protocol, options in dict(fsspec_config).items():
        if isinstance(options, dict):
            with suppress(TypeError):  # an object such as a session is not serializable
                variables[f"FSSPEC_{protocol.upper()}"] = json.dumps(options)
    return variables


def send_request[Result](
    url: str, request: Callable[[], Result], *, is_file: bool = False
) -> Result:
    """Call `request` under the current retry policy, and normalize the client's errors.

    Args:
        url: The file or directory that `request` accesses. Local requests are not retried.
        request: An idempotent call of the client.
        is_file: Whether success shows that `url` is an accessible file.

    Returns:
        The result of `request`.

    Raises:
        OutageError: The storage did not respond in time, or no longer accepts the credentials.
        UnreachableError: It has never responded or accepted them, or the bucket does not exist.
        PermissionError: The server denied access to `url` in particular.
        FileNotFoundError: `url` does not exist.
    """
    storage_url = get_storage_url(url)
    if storage_url == LOCAL_STORAGE_URL:
        return request()
    probe, has_probed, has_new_client = _get_access_probe(storage_url), False, False
    while True:
        try:
            result = call_with_retry(storage_url, request, get_retry_policy())
        except OutageError:
            raise
        except Exception as error:  # each client has exception types of its own
            problem = _describe_storage_problem(error)
            if not problem and is_rejection(error) and not has_probed:
                if has_probed := probe.has_access(get_filesystem(storage_url), url):
                    continue  # access may have been restored between the request and the probe
                problem = _describe_lost_access(error)
            if problem and not has_new_client:
                get_filesystem.cache_clear()  # a new client loads renewed credentials, if any
                has_new_client = True
                continue
            if problem:
                error_type = OutageError if probe.has_succeeded else UnreachableError
                raise error_type(f"Cannot access {url}: {problem}") from None
            status = get_http_status(error)
            is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            if is_denied and not isinstance(error, PermissionError):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES)) from None
            # The clients' message is only the path.
            if isinstance(error, FileNotFoundError) or status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            raise
        probe.record_success(url, is_file=is_file)
        return result


def _describe_storage_problem(error: Exception) -> str | None:
    """Return a message if `error` by itself shows that every request to the storage fails."""
    if is_missing_credentials(error):
        return NO_CREDENTIALS_MESSAGE
    # Not treated as an empty directory, because some servers would create it on a write.
    if get_s3_error_code(error) == "NoSuchBucket":
        return "the bucket does not exist."
    return _describe_lost_access(error) if is_credential_error(error) else None


def _describe_lost_access(error: Exception) -> str:
    # fsspec wraps the errors of an HTTP server, and those of the hub, in FileNotFoundError.
    wrapped_error = error.__cause__ if isinstance(error, FileNotFoundError) else None
    message = describe_error(wrapped_error or error).rstrip(".")
    return f"{message}. Check the credentials, their expiry and their permissions."


class RangeFile(io.RawIOBase):
    """A seekable, unbuffered file over range requests, so that a failed read can be retried.

    A read returns fewer bytes than requested only at the end of the file.

    Args:
        size: The file's size in bytes, as the server reported it.
        fetch_range: Returns the bytes from a start offset up to an exclusive stop offset.

    Raises:
        OSError: `size` is None.
    """

    def __init__(self, size: int | None, fetch_range: Callable[[int, int], bytes]) -> None:
        if size is None:
            raise OSError("the server does not report the file's size")
        self._size, self._fetch_range, self._position = size, fetch_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        data = self._fetch_range(start, stop)
        if len(data) != stop - start:
            raise OSError(NO_RANGE_SUPPORT_MESSAGE)
        self._position = stop
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
