"""The client for hf:// URLs."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfFileSystem, constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.hf_file_system import HfFileSystemResolvedRepositoryPath
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from scanner.storage.client_errors import FILE_CHANGED_MESSAGE


class HubFileSystem(HfFileSystem):
    """An HfFileSystem that reads a range with one request for exactly that range.

    The base class reads 5 MiB ahead, and retries regardless of the `RetryPolicy`. `info` still
    uses the latest listing of the parent directory, because the hub's API has a low rate limit.
    """

    def ls(self, path: str, *args: Any, **options: Any) -> Any:
        """List a directory again. The base class ignores `use_listings_cache`."""
        options["refresh"] = True
        return super().ls(path, *args, **options)

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Return the bytes from offset `start` up to the exclusive offset `end`."""
        return self._download(path, start, end)[0]

    def open_range_reader(self, path: str) -> tuple[int, Callable[[int, int], bytes]]:
        """Return the file's size, and a function that reads ranges of one version of it."""
        size = self.info(path)["size"]
        etags = set()

        def read_range(start: int, stop: int) -> bytes:
            data, response = self._download(path, start, stop)
            # A large file redirects to a CDN, whose own ETag may differ between servers.
            linked_etags = (hop.headers.get("X-Linked-Etag") for hop in response.history)
            etags.add(next(filter(None, linked_etags), response.headers.get("ETag")))
            current_size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if len(etags) > 1 or (current_size.isdecimal() and int(current_size) != size):
                raise OSError(FILE_CHANGED_MESSAGE)
            return data

        return size, read_range

    def _download(self, path: str, start: int, stop: int | None) -> tuple[bytes, Any]:
        headers = build_hf_headers(token=self.token) | {"Accept-Encoding": "identity"}
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        response = get_session().get(
            self._build_file_url(path), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
        return response.content if is_partial else response.content[start:stop], response

    def _build_file_url(self, path: str) -> str:
        """Unlike `url`, do not list the parent directory to see whether `path` is a file."""
        file = self.resolve_path(path)
        if not isinstance(file, HfFileSystemResolvedRepositoryPath):
            return f"{self.endpoint}/{file.root}/resolve/{quote(file.path)}"
        return hf_hub_url(
            file.repo_id,
            file.path,
            repo_type=file.repo_type,
            revision=file.revision,
            endpoint=self.endpoint,
        )
