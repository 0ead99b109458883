"""Recursive listing of the input roots.

A file that is missing from a listing has its rows removed from the run, so any failure to list a
directory within the roots is an error.
"""

import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from scanner.data.allowed_roots import AllowedRoots
from scanner.data.decoding.decoder import has_image_signature
from scanner.data.file_types import (
    FileType,
    escape_path,
    has_tar_signature,
    has_underscore_prefix,
    infer_file_type,
    is_hidden,
    split_extension,
)
from scanner.data.formats.arrow_ipc import FILE_MAGIC as ARROW_FILE_MAGIC
from scanner.data.formats.parquet import PARQUET_MAGIC
from scanner.data.hub_cache import select_snapshot_files
from scanner.data.patterns import expand_patterns
from scanner.errors import RefusedError
from scanner.storage.location import FileVersion, Location, PathLike
from scanner.storage.metadata import NON_DATA_METADATA_NAMES
from scanner.storage.system_errors import raise_if_system_error
from scanner.storage.urls import HTTP_PROTOCOLS
from scanner.utils.concurrency import map_in_threads

# Stands for a broken link or anything else that is not a regular file. Compare it by identity.
MISSING_FILE = FileVersion(0, "")
# Stands for an image that resolves outside the allowed roots. Part names depend on its value.
OUTSIDE_FILE = FileVersion(0, "outside")
SNIFFED_FILES_PER_EXTENSION = 8
SNIFFED_BYTES = 512

_OUTPUT_METADATA_SUFFIXES = tuple(f"/{name}" for name in NON_DATA_METADATA_NAMES)
# Cameras give images a leading underscore, and their caption files are named after them.
_TYPES_ALLOWING_UNDERSCORE = (FileType.IMAGE, FileType.TEXT, FileType.JSON)
_SELF_CONTAINED_TYPES = (FileType.PARQUET, FileType.ARROW, FileType.ARCHIVE)
# Hugging Face's `datasets` caches the results of `map` and `filter` beside the data.
_DERIVED_ARROW_PATTERN = re.compile(r"(^|/)cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")
_ICEBERG_METADATA_PATTERN = re.compile(r"(.+)/metadata/[^/]+\.metadata\.json(\.gz)?")


def parse_roots(data: PathLike | Sequence[PathLike]) -> tuple[Location, ...]:
    """Normalize the `DATA` argument.

    Args:
        data: One or more paths or URLs of files or directories, or patterns of those.

    Returns:
        The distinct roots, sorted.

    Raises:
        RefusedError: There is no root, a root is invalid, or the roots use different protocols.
    """
    paths = [data] if isinstance(data, str | os.PathLike) else data
    roots = tuple(sorted({Location.parse(path) for path in paths}))
    if not roots:
        raise RefusedError("No DATA was given. Pass a shard, or a directory of shards or images.")
    if len(protocols := {root.protocol for root in roots}) > 1:
        raise RefusedError(
            f"All DATA must use one storage protocol, but it uses {', '.join(sorted(protocols))}. "
            "Scan each separately."
        )
    return roots


class FileListing:
    """The files under the input roots, except hidden files and shardscan's own output.

    Attributes:
        roots: The input roots, as they were given.
        expanded_roots: The files and directories that they name.
        versions: The version of each file by URL, `MISSING_FILE` or `OUTSIDE_FILE`.
        file_types: The type of each file by URL.
        explicit_files: The URLs of the roots that are files.
        files_by_root: The URLs under each root that is a directory.
        common_parent: The URL, with a trailing slash, of the directory that contains all roots.
        outside_links: The URLs of the symbolic links through which files are not read.
        directory_errors: The error message of each directory that is linked from outside the
            roots and cannot be listed, by URL.
    """

    def __init__(self, roots: tuple[Location, ...], *, output_directory: Location) -> None:
        """List `roots`, skipping `output_directory`.

        Raises:
            RefusedError: A root does not exist or is inside `output_directory`, or a pattern
                matches nothing.
            StorageError: A directory cannot be listed, or a file's type cannot be determined.
        """
        for root in roots:
            root.discard_cached_metadata()
        self.roots = roots
        self.versions: dict[str, FileVersion] = {}
        self.file_types: dict[str, FileType] = {}
        self.explicit_files: set[str] = set()
        self.files_by_root: dict[Location, list[str]] = {}
        self.outside_links: set[str] = set()
        self.directory_errors: dict[str, str] = {}
        self._extra_listings: dict[str, dict[str, FileVersion]] = {}
        self._shared_roots: dict[str | None, AllowedRoots] = {}  # by `image_root`
        # For each file that is reached through a link out of the roots, the first such link.
        self._links_by_file: dict[str, str] = {}
        entry_types, pattern_bases = expand_patterns(roots, output_directory)
        for root in [*entry_types]:
            if match := _ICEBERG_METADATA_PATTERN.fullmatch(root.url):  # it stands for its table
                entry_types[Location(match[1])] = "directory"
        self.expanded_roots = sorted(entry_types)
        self._directory_roots = AllowedRoots(
            frozenset(root.url for root, kind in entry_types.items() if kind == "directory")
        )
        for root, entry_type in sorted(entry_types.items()):
            if output_directory.contains(root):
                raise RefusedError(
                    f"{root} is inside the output directory, {output_directory}. "
                    "Choose another --out."
                )
            if entry_type is None:
                raise RefusedError(f"{root} does not exist.")
            if entry_type == "directory":
                self._add_directory(root, output_directory)
            else:
                self.explicit_files.add(root.url)
        self._add_explicit_files()
        self._sniff_unknown_files()
        parents = (Location(url).parent for url in self.explicit_files)
        directories = {*self.files_by_root, *parents, *pattern_bases}
        prefix = posixpath.commonprefix([(directory / "").url for directory in directories])
        self.common_parent = prefix[: prefix.rindex("/") + 1]

    def select_urls(self, *file_types: FileType) -> list[str]:
        """Return the sorted URLs of the files that have one of `file_types`."""
        return sorted(url for url, file_type in self.file_types.items() if file_type in file_types)

    def get_relative_name(self, url: str) -> str:
        """Return the name of `url` in the views: its path relative to `common_parent`."""
        return escape_path(url[len(self.common_parent) :]) or "."

    def get_root(self, file: Location) -> Location:
        """Return the outermost root directory that contains `file`, or else the file's parent."""
        return next((root for root in self.files_by_root if root.contains(file)), file.parent)

    def add_file(self, url: str, file_type: FileType) -> None:
        """Add or reclassify a file under a root. It may be missing, or newer than the listing."""
        if url not in self.versions:
            self.versions[url] = MISSING_FILE
            with Location(url).translate_errors("access"), suppress(FileNotFoundError):
                self.versions[url] = Location(url).get_version()
            self.files_by_root.get(self.get_root(Location(url)), []).append(url)
        self.file_types[url] = file_type

    def remove_files(self, urls: Iterable[str]) -> None:
        """Remove the files from the listing."""
        for url in urls:
            del self.versions[url], self.file_types[url]
            self.explicit_files.discard(url)
        for root_urls in self.files_by_root.values():
            root_urls[:] = filter(self.versions.__contains__, root_urls)

    def get_sizes(self, *file_types: FileType) -> dict[str, int]:
        """Return the size in bytes of each file that has one of `file_types`, by sorted URL."""
        return {url: self.versions[url].size for url in self.select_urls(*file_types)}

    def get_allowed_roots(self, urls: Iterable[str], image_root: str | None) -> AllowedRoots:
        """Return the roots that a shard of the listed files `urls` may read from.

        A root that is a file allows its directory too, but only for its own shard.
        """
        explicit_urls = self.explicit_files.intersection(urls)
        parents = {Location(url).parent.url for url in explicit_urls}
        if image_root not in self._shared_roots:  # one object, since there may be 10,000 roots
            self._shared_roots[image_root] = self._directory_roots.extend(image_root)
        return self._shared_roots[image_root].extend(*explicit_urls, *parents)

    def exclude_outside_files(self, image_root: str | None) -> None:
        """Remove the files that resolve outside the roots and `image_root`, except linked shards.

        An image that is itself the link stays as `OUTSIDE_FILE`, so that it has a row. A CSV or
        JSON Lines file counts as a linked shard only in a root without images or other shards:
        beside those, it may be a side file of a downloaded dataset.
        """
        if not self._links_by_file:
            return
        linked_tables = {
            url
            for urls in self.files_by_root.values()
            if {FileType.IMAGE, *_SELF_CONTAINED_TYPES}.isdisjoint(map(self.file_types.get, urls))
            for url in urls
            if self.file_types[url] is FileType.TABULAR
        }
        allowed_roots, removed_urls = self.get_allowed_roots([], image_root), []
        for url, link_url in [*self._links_by_file.items()]:
            is_shard = self.file_types.get(url) in _SELF_CONTAINED_TYPES or url in linked_tables
            if is_shard or url not in self.versions or url in self.explicit_files:
                continue
            if allowed_roots.allows(url):
                continue
            self.outside_links.add(link_url)
            if url == link_url and infer_file_type(url) is FileType.IMAGE:
                self.versions[url] = OUTSIDE_FILE
            else:
                removed_urls.append(url)
        self.remove_files(removed_urls)

    def get_allowed_version(self, url: str, allowed_roots: AllowedRoots) -> FileVersion | None:
        """Return the result of `get_version`, or `OUTSIDE_FILE` for a link out of the roots."""
        is_unlisted_path = url not in self.versions and "://" not in url
        if (
            is_unlisted_path
            and _get_local_version(url) is MISSING_FILE
            and not os.path.lexists(url)
        ):
            return None
        is_verified = url in self.versions and url not in self._links_by_file
        if (is_verified and allowed_roots.contains_lexically(url)) or allowed_roots.allows(url):
            return self.get_version(url)
        is_link = allowed_roots.contains_lexically(url) and os.path.lexists(url)
        return OUTSIDE_FILE if is_link else None

    def get_version(self, url: str) -> FileVersion | None:
        """Return the version of any regular file, listed or not, or None if there is none."""
        version = self.versions.get(url)
        if version is None and "://" not in url:
            version = _get_local_version(url)
        elif version is None and self._may_exist_unlisted(Location(url)):
            directory, _, name = url.rpartition("/")
            if directory not in self._extra_listings:
                self._extra_listings[directory] = Location(directory).list_files(recursive=False)
            version = self._extra_listings[directory].get(name)
        return None if version is MISSING_FILE else version

    def _may_exist_unlisted(self, file: Location) -> bool:
        is_covered = self.get_root(file) in self.files_by_root and not is_hidden(file.url)
        return not is_covered and file.protocol not in HTTP_PROTOCOLS  # HTTP has no listings

    def _add_directory(self, root: Location, output_directory: Location) -> None:
        with root.translate_errors("list"):
            versions = (
                dict(self._walk_local(root.url))
                if root.is_local
                else root.list_files(recursive=True)
            )
        prefix = (root / "").url
        metadata_urls = (
            prefix + name for name in versions if f"/{name}".endswith(_OUTPUT_METADATA_SUFFIXES)
        )
        output_prefixes = (
            f"{output_directory}/",
            *(url[: url.rindex("/") + 1] for url in metadata_urls),
        )
        self.files_by_root[root] = []
        for name in select_snapshot_files(root, versions):
            if not (url := prefix + name).startswith(output_prefixes) and not is_hidden(name):
                file_type = infer_file_type(name)
                if file_type not in _TYPES_ALLOWING_UNDERSCORE and (
                    has_underscore_prefix(name) or _DERIVED_ARROW_PATTERN.search(name)
                ):
                    file_type = FileType.OTHER
                self.versions[url], self.file_types[url] = versions[name], file_type
                self.files_by_root[root].append(url)

    def _walk_local(
        self,
        directory: str,
        prefix: str = "",
        ancestor_ids: tuple[int, ...] = (),
        outside_link: str | None = None,
    ) -> Iterator[tuple[str, FileVersion]]:
        """Unlike fsspec's walk, follow symbolic links and report an unreadable directory.

        `outside_link` is the link through which `directory` leaves the roots, if it does.
        """
        try:
            directory_stat = Path(directory).stat()
            entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
        except OSError as error:
            raise_if_system_error(error)
            self._report_directory_error(directory, str(error.strerror), outside_link)
            return
        if (directory_id := directory_stat.st_dev << 64 | directory_stat.st_ino) in ancestor_ids:
            return  # a cycle of links
        for entry in entries:
            link, is_link = outside_link, entry.is_symlink()
            if is_link and not link and not self._directory_roots.allows(entry.path):
                link = entry.path
            # `DirEntry.is_dir` raises if a link is cyclic or its target is inaccessible.
            if os.path.isdir(entry) if is_link else entry.is_dir():  # noqa: PTH112
                if (
                    link
                    and is_link
                    and Path(directory).resolve().is_relative_to(Path(entry).resolve())
                ):
                    self.outside_links.add(link)  # a parent of the root is not a set of shards
                    continue
                child_ids = (*ancestor_ids, directory_id)
                yield from self._walk_local(entry.path, f"{prefix}{entry.name}/", child_ids, link)
            elif "." not in entry.name and not os.path.exists(entry):  # noqa: PTH110
                # With no extension, the target may be a directory that is not mounted.
                self._report_directory_error(entry.path, "a broken symbolic link", outside_link)
            else:
                if link:
                    self._links_by_file[entry.path] = link
                yield prefix + entry.name, _get_local_version(entry.path)

    def _report_directory_error(self, path: str, message: str, outside_link: str | None) -> None:
        if not outside_link:
            raise OSError(f"{path}: {message}")
        self.directory_errors[outside_link] = f"the linked directory cannot be listed: {message}"

    def _add_explicit_files(self) -> None:
        """Add the roots that are files, and the caption files of those that are images."""

        def fetch_version(url: str) -> FileVersion:
            with Location(url).translate_errors("access"):
                return Location(url).get_version() if "://" in url else _get_local_version(url)

        versions = map_in_threads(fetch_version, self.explicit_files)
        for url, version in zip(self.explicit_files, versions, strict=True):
            self.versions[url], self.file_types[url] = version, infer_file_type(url)
            if self.file_types[url] is FileType.IMAGE:
                for caption_url in (f"{split_extension(url)[0]}.txt", f"{url}.txt"):
                    if caption_version := self.get_version(caption_url):
                        self.versions[caption_url] = caption_version
                        self.file_types[caption_url] = FileType.TEXT
                        if not self.get_allowed_roots([url], None).allows(caption_url):
                            self._links_by_file[caption_url] = caption_url

    def _sniff_unknown_files(self) -> None:
        """Sniff a sample of each unknown extension, and the rest if the sample contains data."""
        urls_by_extension = defaultdict(list)
        for url in self.select_urls(FileType.UNKNOWN):
            urls_by_extension[split_extension(url)[1]].append(url)
        sampled_urls = [
            url
            for urls in urls_by_extension.values()
            for url in urls[:: len(urls) // SNIFFED_FILES_PER_EXTENSION + 1]
        ]
        self._sniff_files(sampled_urls)
        data_extensions = {
            split_extension(url)[1]
            for url in sampled_urls
            if self.file_types[url] is not FileType.OTHER
        }
        unknown_urls = self.select_urls(FileType.UNKNOWN)
        remaining_urls = [url for url in unknown_urls if split_extension(url)[1] in data_extensions]
        remaining_urls += (
            url
            for url in self.explicit_files
            if self.file_types[url] in (FileType.UNKNOWN, FileType.OTHER)
        )
        self._sniff_files(remaining_urls)

    def _sniff_files(self, urls: list[str]) -> None:
        self.file_types |= zip(urls, map_in_threads(self._sniff_file_type, urls), strict=True)

    def _sniff_file_type(self, url: str) -> FileType:
        header = b""
        is_inaccessible_link = url in self._links_by_file and not os.access(url, os.R_OK)
        if self.versions[url].size and not is_inaccessible_link:
            with Location(url).translate_errors("read"):
                header = Location(url).read_prefix(SNIFFED_BYTES)
        if header.startswith(PARQUET_MAGIC):
            return FileType.PARQUET
        if header.startswith(ARROW_FILE_MAGIC):
            return FileType.ARROW
        if has_tar_signature(header):
            return FileType.ARCHIVE
        if has_image_signature(header[:64]):
            return FileType.IMAGE
        # An explicit file is treated as Parquet so that it is reported as an unreadable shard,
        # unless it is probably a marker file, such as `_SUCCESS`, that a shell glob matched.
        is_explicit = url in self.explicit_files and infer_file_type(url) is FileType.UNKNOWN
        is_marker_file = len(self.expanded_roots) > 1 and not split_extension(url)[1]
        return FileType.PARQUET if is_explicit and not is_marker_file else FileType.OTHER


def _get_local_version(path: str) -> FileVersion:
    try:
        file_stat = os.stat(path)  # noqa: PTH116 (creating a million Path objects is slow)
    except (OSError, ValueError) as error:
        raise_if_system_error(error)
        return MISSING_FILE
    if not stat.S_ISREG(file_stat.st_mode):
        return MISSING_FILE
    return FileVersion(file_stat.st_size, str(file_stat.st_mtime_ns))
