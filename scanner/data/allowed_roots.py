"""The rule that confines reads to the directories that the user named.

Every layout applies it twice: when files are listed, and again when one is read, since a link may
have been created in between.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from scanner.storage.system_errors import raise_if_system_error

_SHARED_BLOB_DIRECTORY_PATTERN = re.compile(r"[0-9a-f]{2}")


@dataclass(frozen=True)
class AllowedRoots:
    """The directories and files that may be read.

    Attributes:
        urls: Normalized absolute paths or URLs. A local one may itself be a symbolic link.
    """

    urls: frozenset[str]

    def __reduce__(self) -> tuple[type[Self], tuple[frozenset[str]]]:
        return type(self), (self.urls,)  # each node resolves the roots on its own mounts

    def extend(self, *urls: str | None) -> Self:
        """Return these roots together with the `urls` that are not None."""
        new_urls = {*filter(None, urls)} - self.urls
        return type(self)(self.urls | new_urls) if new_urls else self

    def contains_lexically(self, url: str) -> bool:
        """Return whether `url` is under a root, without resolving symbolic links."""
        return _is_within(url, self.urls)

    def allows(self, url: str) -> bool:
        """Return whether the normalized `url` is under a root once links are resolved."""
        if "://" in url:
            return self.contains_lexically(url)
        # Most paths have no link below their root, which is much faster to test than to resolve.
        ancestor = url
        while ancestor and ancestor not in self.urls and not os.path.islink(ancestor):  # noqa: PTH114
            ancestor = ancestor.rpartition("/")[0]
        if ancestor in self.urls:
            return True
        try:
            real_path = os.path.realpath(url, strict=True)
        except OSError as error:
            raise_if_system_error(error)
            if os.path.exists(url):  # noqa: PTH110 (the kernel follows links beyond PATH_MAX)
                return False
            real_path = os.path.realpath(url)
        return _is_within(real_path, self._real_paths) or self._is_cached_blob(url, real_path)

    @cached_property
    def _real_paths(self) -> set[str]:
        return {os.path.realpath(url) for url in self.urls if "://" not in url}

    def _is_cached_blob(self, path: str, real_path: str) -> bool:
        """Return whether `path` is a file of a Hugging Face cache snapshot that is under a root.

        `CACHE/REPO/snapshots/COMMIT/NAME` is a link to `CACHE/REPO/blobs/ETAG`. That is a regular
        file, or a link to `CACHE/blobs/XX/HASH` in the store that all repositories share.
        """
        link, target = Path(path), Path(real_path)
        try:
            link_text = link.readlink()
        except OSError:
            return False
        directory = Path(os.path.realpath(link.parent))
        blob = Path(os.path.normpath(directory / link_text))
        repository = blob.parent.parent
        is_shared_blob = target.parent.parent == repository.parent / "blobs" and bool(
            _SHARED_BLOB_DIRECTORY_PATTERN.fullmatch(target.parent.name)
        )
        return (
            blob.parent.name == "blobs"
            and (target == blob or is_shared_blob)
            and directory.is_relative_to(repository / "snapshots")
            and _is_within(str(directory), self._real_paths)
        )


def _is_within(url: str, roots: Collection[str]) -> bool:
    if url.startswith("/") and "/" in roots:
        return True
    while url and url not in roots:
        url = url.rpartition("/")[0]
    return bool(url)
