"""Determines whether a rejected request concerns one file or the whole storage.

A store answers 403 both for one forbidden object and for revoked credentials. The two differ in
whether the files that this process accessed earlier are still readable.
"""

import posixpath
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from scanner.errors import OutageError
from scanner.storage.client_errors import is_credential_error, is_rejection
from scanner.storage.retry import call_with_retry, get_retry_policy

MAX_RECORDED_FILES = 256
MAX_PROBED_FILES = 3


class AccessProbe:
    """Records the successful requests to one bucket or host, and repeats them on demand.

    Attributes:
        has_succeeded: Whether any request has succeeded.
    """

    def __init__(self, storage_url: str) -> None:
        self.has_succeeded = False
        self._storage_url = storage_url
        self._file_urls = deque[str](maxlen=MAX_RECORDED_FILES)

    def record_success(self, url: str, *, is_file: bool) -> None:
        """Record that a request for `url` succeeded."""
        self.has_succeeded = True
        if is_file and url not in self._file_urls:
            self._file_urls.append(url)

    def has_access(self, filesystem: Any, rejected_url: str) -> bool:
        """Return whether the storage still accepts requests near `rejected_url`.

        Raises:
            OutageError: The storage does not respond.
        """
        return any(map(self._is_accepted, self._build_requests(filesystem, rejected_url)))

    def _build_requests(self, filesystem: Any, rejected_url: str) -> list[Callable[[], object]]:
        # Only the nearest files count: the output may share a bucket but not a policy with DATA.
        depths = {
            url: posixpath.commonprefix([url, rejected_url]).count("/")
            for url in reversed(self._file_urls.copy())
            if url != rejected_url
        }
        if depths:
            max_depth = max(depths.values())
            urls = [url for url, depth in depths.items() if depth == max_depth][:MAX_PROBED_FILES]
            return [partial(filesystem.cat_file, url, start=0, end=1) for url in urls]
        parent_url = max(rejected_url.rpartition("/")[0], self._storage_url, key=len)
        if self._storage_url.startswith("hf://"):  # its `info` may not make a request
            return [partial(filesystem.ls, parent_url)]
        return [partial(filesystem.info, url) for url in (parent_url, rejected_url)]

    def _is_accepted(self, request: Callable[[], object]) -> bool:
        try:
            call_with_retry(self._storage_url, request, get_retry_policy())
        except OutageError:
            raise
        except Exception as error:  # each client has exception types of its own
            return not (is_rejection(error) or is_credential_error(error))
        return True
