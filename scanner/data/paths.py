"""Resolution of the image paths in a table, and size-limited reads of the files they name."""

import errno
import os
import posixpath
import re
import stat
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from scanner.data.allowed_roots import AllowedRoots
from scanner.schema import MAX_FILE_BYTES, Status
from scanner.storage.location import Location
from scanner.utils.redaction import redact_credentials

MAX_PATH_LENGTH = 4096
FIRST_REQUEST_BYTES = 8 << 20  # most files are smaller, which saves a request for their size

_FILE_SCHEME_PATTERN = re.compile(r"^file:(//)?(?=/)")
_WINDOWS_DRIVE_PATTERN = re.compile(r"[A-Za-z]:/")
_EXTERNAL_URL_PATTERN = re.compile(r"https?:|s?ftp:|//", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True, slots=True)
class PathResolver:
    """Resolves a shard's image paths, and confines them to the directories that the user named.

    Attributes:
        base_url: The directory against which relative paths are resolved.
        allowed_roots: The directories that a path must stay within.
        common_parent: The prefix, with a trailing slash, that is removed from a URL to form an ID.
    """

    base_url: str
    allowed_roots: AllowedRoots
    common_parent: str

    def resolve(self, raw_path: str) -> str | Status:
        """Resolve a path from the data without accessing storage.

        Args:
            raw_path: A relative or absolute path, or a URL. Backslashes count as separators.

        Returns:
            The normalized absolute path or URL, which may still be outside `allowed_roots`,
            or the status of a path that cannot name a readable file.
        """
        path = _FILE_SCHEME_PATTERN.sub("", raw_path.strip().replace("\\", "/"))
        if not path:
            return Status.EMPTY
        if _EXTERNAL_URL_PATTERN.match(path):
            return Status.URL
        if "\0" in path or len(path) > MAX_PATH_LENGTH:
            return Status.NOT_FOUND
        if _WINDOWS_DRIVE_PATTERN.match(path):
            return Status.OUTSIDE_ROOT
        is_url = "://" in path
        if not is_url and not path.startswith("/"):
            path = f"{self.base_url.rstrip('/')}/{path}"
        protocol, separator, remainder = path.rpartition("://")
        url = protocol + separator + posixpath.normpath(remainder)
        is_external = is_url and not self.allowed_roots.contains_lexically(url)
        # fsspec treats "::" as the start of a chained URL.
        if is_external or (separator and "::" in url):
            return Status.URL
        return url

    def get_row_id(self, raw_path: str) -> str:
        """Return the default ID of a row whose image is `raw_path`."""
        url = self.resolve(raw_path)
        if url is Status.URL:
            return redact_credentials(raw_path[:MAX_PATH_LENGTH])  # the URL may be signed
        if not isinstance(url, Status) and url.startswith(self.common_parent):
            return url.removeprefix(self.common_parent)
        return raw_path[:MAX_PATH_LENGTH]


def get_unicode_variants(url: str) -> list[str]:
    """Return `url`, then its distinct NFC and NFD forms: macOS stores file names decomposed."""
    if url.isascii():
        return [url]
    variants = (
        url[:prefix_length] + unicodedata.normalize(form, url[prefix_length:])
        for prefix_length in (url.rindex("/"), 0)
        for form in ("NFC", "NFD")
    )
    return [*dict.fromkeys([url, *variants])]


def read_file(url: str, max_bytes: int) -> bytes | Status:
    """Read a local or remote file.

    Args:
        url: An absolute path or an fsspec URL.
        max_bytes: The largest size that is accepted.

    Returns:
        The content, `Status.TOO_LARGE`, or `Status.NOT_FOUND` if `url` is not a regular file.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        if "://" in url:
            return _read_remote_file(Location(url), max_bytes)
        return _read_local_file(url, max_bytes)
    return Status.NOT_FOUND


def read_allowed_file(url: str, max_bytes: int, allowed_roots: AllowedRoots) -> bytes | Status:
    """Return the result of `read_file`, or `Status.OUTSIDE_ROOT` if `url` must not be read."""
    return read_file(url, max_bytes) if allowed_roots.allows(url) else Status.OUTSIDE_ROOT


def read_referenced_image(raw_path: str, resolver: PathResolver) -> bytes | Status:
    """Return the encoded image that `raw_path` names, or the status that prevents reading it."""
    url = resolver.resolve(raw_path)
    if isinstance(url, Status):
        return url
    result: bytes | Status = Status.OUTSIDE_ROOT
    for variant in filter(resolver.allowed_roots.allows, get_unicode_variants(url)):
        if (result := read_file(variant, MAX_FILE_BYTES)) is not Status.NOT_FOUND:
            break
    return result


def _read_local_file(path: str, max_bytes: int) -> bytes | Status:
    try:
        file_stat = os.stat(path)  # noqa: PTH116 (creating a Path for each file is slow)
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.ELOOP):
            raise
        return Status.NOT_FOUND
    if not stat.S_ISREG(file_stat.st_mode):  # reading a FIFO could block forever
        return Status.NOT_FOUND
    if file_stat.st_size > max_bytes:
        return Status.TOO_LARGE
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


def _read_remote_file(location: Location, max_bytes: int) -> bytes | Status:
    data = location.read_prefix(FIRST_REQUEST_BYTES)
    size = len(data) if len(data) < FIRST_REQUEST_BYTES else location.get_version().size
    if size > max_bytes:
        return Status.TOO_LARGE
    return data if size == len(data) else location.read_prefix(size)
