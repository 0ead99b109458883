"""Builds a `Shard` from one file or directory, reading as little as its format allows."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from scanner.data.arrow_types import get_kept_type, is_string_type
from scanner.data.cells import ONLY_ITEM, get_column_type
from scanner.data.column_detection import detect_columns
from scanner.data.column_roles import infer_role
from scanner.data.columns import ColumnOptions, normalize_column_name
from scanner.data.conversion import to_raw_values, to_text
from scanner.data.errors import AmbiguousColumnError, ShardError, translate_read_errors
from scanner.data.file_types import FileType, escape_path
from scanner.data.formats.archive import identify_archive
from scanner.data.formats.archive_index import ArchiveSource, read_archive
from scanner.data.formats.arrow_ipc import inspect_arrow
from scanner.data.formats.image_directory import read_image_directory
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.formats.parquet_labels import read_label_names
from scanner.data.formats.parquet_roles import read_roles_metadata
from scanner.data.formats.projection import add_constant_columns
from scanner.data.formats.tabular import TabularSource
from scanner.data.index import (
    IndexCache,
    ShardContents,
    ShardDescription,
    ShardTable,
    compute_index_key,
    get_index_columns,
)
from scanner.data.listing import MISSING_FILE, OUTSIDE_FILE, FileListing
from scanner.data.member import Member
from scanner.data.path_locator import LocatedPaths, list_resolvers, locate_paths
from scanner.data.paths import PathResolver
from scanner.data.shard import Shard
from scanner.data.source import SourceFile
from scanner.data.table import ROWS_PER_READ, Table, read_column
from scanner.data.table_formats import DataFile
from scanner.storage.location import FileVersion, Location
from scanner.utils.hashing import compute_digest

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class InspectedShard(NamedTuple):
    """A shard, with the properties from which discovery decides whether it is data.

    Attributes:
        shard: The shard.
        description: Its columns, and what its index records.
        referenced_images: The URLs of the existing image files that it reads.
        has_embedded_images: Whether it has an image column that is not a plain path column.
        unresolved_paths: The first of its distinct paths that name no file, and their count.
    """

    shard: Shard
    description: ShardDescription
    referenced_images: set[str]
    has_embedded_images: bool
    unresolved_paths: tuple[str, int]

    def update_shard(self, **changes: Any) -> "InspectedShard":
        """Return a copy in which fields of `shard` are replaced."""
        return self._replace(shard=replace(self.shard, **changes))


class ShardInspector:
    """Inspects the files of a listing. Its methods may be called from several threads.

    Every public method raises `ShardError` if the file is unreadable, and `OutageError` if the
    storage does not respond. The `inspect_*` methods raise `AmbiguousColumnError` if the user must
    name a column, and `IndexWriteError` if a new index cannot be written.

    Args:
        listing: The input files.
        column_options: The columns that the user requested.
        index_cache: Holds the indexes.
        data_files: The result of `resolve_tables` for `listing`.
    """

    def __init__(
        self,
        listing: FileListing,
        column_options: ColumnOptions,
        index_cache: IndexCache,
        data_files: Mapping[str, DataFile],
    ) -> None:
        self._listing = listing
        self._column_options = column_options
        self._index_cache = index_cache
        self._data_files = data_files

    @translate_read_errors()
    def inspect_table(self, url: str) -> InspectedShard:
        """Inspect a Parquet or Arrow file, or a table's data file. These need no index."""
        version, partitions = self._require_version(url), {}
        if url in self._data_files:
            layout, open_table = self._data_files[url]
            table = open_table(Location(url), version.size)
        elif self._listing.file_types[url] is FileType.ARROW:
            layout, table = "Arrow", inspect_arrow(Location(url), version.size)
        else:
            layout, table = "Parquet", inspect_parquet(Location(url), version.size)
            partitions = self._select_partitions(url, table.schema)
            table = add_constant_columns(table, partitions)

        def peek_values(name: str) -> list[Any]:
            values = [] if name in partitions else _peek_values(table, name)
            is_text = is_string_type(get_column_type(table.schema, name))
            return [*map(to_text, values)] if is_text else values

        column_options = self._column_options.with_defaults(read_roles_metadata(table.schema))
        columns = detect_columns(table.schema, column_options, peek_values)
        _reject_image_lists(table, columns.image)
        fingerprint_inputs: list[object] = [
            version,
            table.source.digest,
            columns,
            self._column_options.keep or (),
        ]
        original_partitions = self._select_partitions(self._get_original_url(url), pa.schema([]))
        fingerprint_inputs += [  # a move can change the value of a partition above the root
            (name, value)
            for name, value in partitions.items()
            if name in (*columns, *columns.keep) and original_partitions.get(name, "") != value
        ]
        fingerprint_inputs += table.source.describe_columns(columns.list_names())
        shard_table = ShardTable(table, ShardDescription(columns, table.schema.names, layout))
        inspected = self._build_shard(url, shard_table, fingerprint_inputs)
        return inspected.update_shard(label_names=read_label_names(table.schema, columns.label))

    @translate_read_errors()
    def inspect_tabular_file(self, url: str) -> InspectedShard:
        """Inspect a CSV or JSON file, building its index if necessary."""
        version = self._require_version(url)
        key = compute_index_key(self._column_options, self._get_original_url(url), version)
        source = TabularSource(
            SourceFile(Location(url), version.size, ""), None, self._column_options
        )
        return self.inspect_index(url, key, source.read_contents).update_shard(
            record_sources=(source,)
        )

    @translate_read_errors()
    def inspect_tabular_member(self, archive: Shard, member: Member) -> InspectedShard:
        """Inspect a CSV or JSON file in an archive, building its index if necessary."""
        assert archive.archive
        key = compute_index_key(self._column_options, archive.fingerprint, member)
        source = TabularSource(archive.archive, member, self._column_options)
        inspected = self.inspect_index(
            f"{archive.location}/{member.name}", key, source.read_contents
        )
        return inspected.update_shard(record_sources=(source,))

    @translate_read_errors()
    def identify_archive(self, url: str) -> ArchiveSource:
        """Read the first bytes of an archive, which determine the key of its index."""
        version = self._require_version(url)
        source = identify_archive(Location(url), version.size)
        inputs = (self._get_original_url(url), version, source.digest)
        return ArchiveSource(source, compute_index_key(self._column_options, *inputs))

    @translate_read_errors()
    def inspect_archive(self, archive: ArchiveSource) -> InspectedShard:
        """Inspect a result of `identify_archive`, building its index if necessary."""
        read = partial(read_archive, archive.source, self._column_options)
        inspected = self.inspect_index(archive.source.location.url, archive.index_key, read)
        return inspected.update_shard(archive=archive.source)

    @translate_read_errors()
    def inspect_directory(self, url: str, file_urls: list[str]) -> InspectedShard:
        """Inspect the directory `url`, whose images and sidecar files are `file_urls`."""
        listing = self._listing
        versions = [listing.versions[file_url] for file_url in file_urls]
        options = self._column_options
        original_parent = options.original_parent or listing.common_parent
        original_urls = [*map(self._get_original_url, file_urls)]
        key = compute_index_key(options, original_parent, original_urls, versions)
        allowed_roots = listing.get_allowed_roots(file_urls, options.image_root)
        read = partial(read_image_directory, file_urls, listing, options, allowed_roots)
        resolver = PathResolver(
            base_url=url, allowed_roots=allowed_roots, common_parent=listing.common_parent
        )
        image_urls = {file for file in file_urls if listing.file_types[file] is FileType.IMAGE}
        inspected = self.inspect_index(url, key, read)._replace(referenced_images=image_urls)
        return inspected.update_shard(
            image_bytes=sum(version.size for version in versions),
            path_resolver=resolver,
            probe_file=self._find_probe_file(file_urls),
        )

    @translate_read_errors()
    def inspect_index(
        self,
        url: str,
        key: str,
        read_contents: Callable[[], ShardContents],
        *,
        rows_key: str | None = None,
        base_url: str | None = None,
    ) -> InspectedShard:
        """Inspect a shard whose rows are in an index.

        Args:
            url: The shard's location.
            key: The key of the index.
            read_contents: Builds the index, if it does not exist.
            rows_key: Identifies the rows in the fingerprint. The default is `key`.
            base_url: The directory that the paths start from. By default, it is detected.
        """
        shard_table = self._index_cache.get_or_build(key, read_contents)
        return self._build_shard(url, shard_table, [rows_key or key], base_url)

    def _get_original_url(self, url: str) -> str:
        """Return the URL that a file or directory had before the input was moved."""
        parent, original_parent = self._listing.common_parent, self._column_options.original_parent
        if original_parent and f"{url}/".startswith(parent):
            return (original_parent + url[len(parent) :]).rstrip("/")
        return url

    def _list_fingerprinted_roots(self, file: Location) -> list[str]:
        """Return the directories that the stored format includes in a table's fingerprint."""
        parent, options = self._listing.common_parent, self._column_options
        urls = filter(None, (self._listing.get_root(file).url, options.image_root))
        roots = [*map(self._get_original_url, urls)]
        if file.is_local and (real_parent := Path(file.url).resolve().parent).name == "blobs":
            original_parent = options.original_parent or parent  # a cache moves as a whole
            roots.append(posixpath.normpath(original_parent + os.path.relpath(real_parent, parent)))
        return roots

    def _require_version(self, url: str) -> FileVersion:
        if (version := self._listing.versions[url]) is MISSING_FILE:
            raise ShardError("a broken symbolic link, or not a regular file")
        return version

    def _select_partitions(self, url: str, schema: pa.Schema) -> dict[str, str | None]:
        """Return the `key=value` components of `url` that count as columns."""
        existing_names = {name.lower() for name in schema.names}
        return {
            name: value
            for name, value in _parse_partitions(url)
            if name.lower() not in existing_names
            # A value that is constant within a file is an ID or a caption only on request.
            and (
                infer_role(name) in (None, "label")
                or normalize_column_name(name) in self._column_options.normalized_names
            )
        }

    def _build_shard(
        self,
        url: str,
        shard_table: ShardTable,
        fingerprint_inputs: Iterable[object],
        base_url: str | None = None,
    ) -> InspectedShard:
        table, description = shard_table
        is_index = table.source.location.url != url
        table_columns = get_index_columns(description.columns) if is_index else description.columns
        path_column = _find_path_column(table.schema, table_columns.image)
        has_embedded_images = path_column != table_columns.image
        located = None
        if path_column:
            located = self._locate_images(url, table, path_column, has_embedded_images, base_url)
        image_versions = located.versions if located else {}
        name = self._listing.get_relative_name(url)
        # Part names depend on this digest, so changing its inputs rescans every existing run.
        fingerprint = compute_digest(
            name,
            *fingerprint_inputs,
            located
            and (
                self._get_original_url(located.resolver.base_url),
                self._list_fingerprinted_roots(Location(url)),
            ),
            [(self._get_original_url(image), version) for image, version in image_versions.items()],
        )
        readable_images = [
            image for image, version in image_versions.items() if version is not OUTSIDE_FILE
        ]
        probe_urls = readable_images[:1] or ([url] if url in self._listing.versions else [])
        is_self_contained = (
            has_embedded_images and ONLY_ITEM in str(path_column) and not image_versions
        )
        shard = Shard(
            name=name,
            location=Location(url),
            row_count=table.row_count,
            fingerprint=fingerprint,
            table=table.source,
            columns=description.columns,
            image_bytes=sum(version.size for version in image_versions.values()),
            layout=description.layout,
            kept_types=tuple(
                get_kept_type(get_column_type(table.schema, name)) for name in table_columns.keep
            ),
            path_resolver=located.resolver if located and not is_self_contained else None,
            read_error=description.read_error,
            probe_file=self._find_probe_file(probe_urls),
        )
        unresolved_paths = (
            (located.first_unresolved, located.unresolved_count) if located else ("", 0)
        )
        return InspectedShard(
            shard, description, {*image_versions}, has_embedded_images, unresolved_paths
        )

    def _find_probe_file(self, urls: list[str]) -> tuple[Location, int] | None:
        for url in urls:
            if (version := self._listing.get_version(url)) and version is not OUTSIDE_FILE:
                return Location(url), version.size
        return None

    def _locate_images(
        self, url: str, table: Table, path_column: str, is_struct: bool, base_url: str | None
    ) -> LocatedPaths:
        image_root = self._column_options.image_root
        resolvers = list_resolvers(self._listing, Location(url), image_root, base_url)
        # In a Hugging Face image struct, a path is used only if its row has no bytes.
        bytes_column = f"{path_column.removesuffix('path')}bytes"
        if is_struct and (counts := table.count_values(bytes_column)) and not counts.null_count:
            return LocatedPaths(resolvers[0], {})
        paths = [*filter(None, _read_values(table, path_column, table.row_count))]
        located = locate_paths(self._listing, resolvers, paths)
        if is_struct and located.unresolved_count and _peek_values(table, bytes_column):
            return located._replace(unresolved_count=0)
        return located


def _read_values(table: Table, name: str, row_count: int) -> Iterator[Any]:
    for array in read_column(table.source, name, row_count):
        yield from to_raw_values(array)


def _peek_values(table: Table, name: str) -> list[Any]:
    values = _read_values(table, name, min(table.row_count, ROWS_PER_READ))
    return [value for value in values if value is not None]


def _reject_image_lists(table: Table, image_column: str | None) -> None:
    """Detection saw only the first rows of a list column, whose metadata covers all of them."""
    name, accessor, _ = (image_column or "").partition(ONLY_ITEM)
    for leaf_name in (name + accessor, f"{name}{accessor}.bytes") if accessor else ():
        if (counts := table.count_values(leaf_name)) and counts.value_count > table.row_count:
            raise AmbiguousColumnError(
                f"Some rows have several images in the column {name}, but each row needs one. "
                "Select another column with --image-column, or unnest it with --metadata-sql."
            )


def _parse_partitions(url: str) -> Iterator[tuple[str, str | None]]:
    for component in url.split("/")[:-1]:
        name, separator, value = escape_path(unquote(component)).partition("=")
        if name and separator:
            yield name, None if value == HIVE_NULL else value


def _find_path_column(schema: pa.Schema, image_column: str | None) -> str | None:
    names = (image_column, f"{image_column}.path") if image_column else ()
    return next((name for name in names if is_string_type(get_column_type(schema, name))), None)
