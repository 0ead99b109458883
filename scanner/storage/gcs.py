"""The client for gs:// URLs. Importing it requires the optional package gcsfs."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gcsfs import GCSFileSystem

from scanner.storage.client_errors import FILE_CHANGED_MESSAGE

# Otherwise each new client probes its environment, which can query the cloud metadata server.
os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")


class GcsFileSystem(GCSFileSystem):  # type: ignore[misc]
    """A GCSFileSystem that needs one request for a file's metadata, and one for each range."""

    # gcsfs's decorator retries for 30 s regardless of the RetryPolicy, and logs tracebacks.
    _request = inspect.unwrap(GCSFileSystem._request)

    async def _info(self, path: str, generation: str | None = None, **options: Any) -> Any:
        """List the prefix only if no object has this name. The base class always does both."""
        path = self._strip_protocol(path).rstrip("/")
        if generation or "/" not in path:
            return await super()._info(path, generation=generation, **options)
        with suppress(FileNotFoundError):
            return await self._get_object(path)
        if not any(await self._do_list_objects(path, max_results=1)):
            raise FileNotFoundError(path)
        return {"name": path, "size": 0, "type": "directory"}

    def open_range_reader(self, path: str) -> tuple[int, Callable[[int, int], bytes]]:
        """Return the file's size, and a function that reads ranges of its current generation."""
        info = self.info(path)

        def read_range(start: int, stop: int) -> bytes:
            try:
                return bytes(self.cat_file(path, start, stop, generation=info.get("generation")))
            except FileNotFoundError:
                raise OSError(FILE_CHANGED_MESSAGE) from None

        return info["size"], read_range
