"""Downloads files from the Hugging Face Hub, and identifies local copies. Imports no torch."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scanner.errors import RefusedError, describe_error
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest


class CachedFile(NamedTuple):
    """A file in the hub's cache. `name` is its path in the repository."""

    path: Path
    name: str

    @property
    def snapshot_directory(self) -> Path:
        """The local root of the repository at `commit`."""
        return self.path.parents[self.name.count("/")]

    @property
    def commit(self) -> str:
        """The commit hash, by which the cache names a snapshot directory."""
        return self.snapshot_directory.name


def get_cache_directory() -> Location:
    """Return the directory of shardscan's own cached files, beside the hub's cache."""
    return Location.parse(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "shardscan"


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form OWNER/REPOSITORY and does not begin as a path does."""
    return name.count("/") == 1 and not name.startswith((".", "/", "~"))


def download_file(
    repository: str, file_names: Sequence[str], revision: str | None, hint: str
) -> CachedFile:
    """Download one file of a repository. A cached file needs no network access.

    Args:
        repository: The repository's name on the hub.
        file_names: Alternative paths in the repository, in order of preference.
        revision: A commit hash, or None for the default branch.
        hint: What the error message tells the user to do.

    Returns:
        The first alternative that is cached, or else the first that exists.

    Raises:
        RefusedError: No alternative is cached or can be downloaded.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    for file_name in file_names:
        with suppress(errors.HFValidationError):  # the download reports an invalid name
            cached_path = try_to_load_from_cache(repository, file_name, revision=revision)
            if isinstance(cached_path, str):
                return CachedFile(Path(cached_path), file_name)
    # The base error of the hub's HTTP client, whose package differs between hub versions.
    transport_error = errors.HTTPError  # type: ignore[attr-defined]
    download_errors = OSError, ValueError, RuntimeError, errors.XetDownloadError, transport_error
    error_messages = []
    for file_name in file_names:
        try:
            path = hf_hub_download(repository, file_name, revision=revision)
            return CachedFile(Path(path), file_name)
        except download_errors as error:
            error_messages.append(describe_error(error))
    raise RefusedError(
        f"Cannot download {repository} from the model hub, and it is not cached. "
        f"{hint} ({error_messages[0]})"
    )


def compute_files_digest(paths: Sequence[Path]) -> str:
    """Return a digest of the files' contents, in order, with the length of a commit hash."""
    checksums = []
    for path in paths:
        with path.open("rb") as file:
            checksums.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(checksums, length=40)
