"""Finds the tables whose metadata determines which of their files and rows are current."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from scanner.data.errors import ShardError, translate_read_errors
from scanner.data.file_types import FileType, get_file_name, get_parent_url
from scanner.data.listing import FileListing
from scanner.data.table import TableOpener
from scanner.errors import RefusedError, describe_error
from scanner.storage.location import Location


class TableFormat(NamedTuple):
    """A kind of table.

    Attributes:
        name: Its name in messages.
        metadata_pattern: Matches the relative path of a file that identifies a table.
        module_name: The module in `formats` that has its `list_data_files(root, listing)`, and the
            extra that installs its library. None if the format is not supported.
    """

    name: str
    metadata_pattern: str
    module_name: str | None = None


class DataFile(NamedTuple):
    """A current data file of a table."""

    layout: str
    open_table: TableOpener


# A directory that has the metadata of several formats is read as the first.
TABLE_FORMATS = (
    TableFormat("Delta Lake", r"_delta_log/\d+\.[^/]+", "delta"),
    TableFormat("Iceberg", r"metadata/[^/]+\.metadata\.json(\.gz)?", "iceberg"),
    TableFormat("Lance", r"_versions/d?\d+\.manifest", "lance"),
    TableFormat("Hugging Face Arrow", r"state\.json", "saved_dataset"),
    TableFormat("Apache Hudi", r"\.hoodie/hoodie\.properties"),
    TableFormat("Apache Paimon", r"snapshot/snapshot-\d+"),
)
MAX_PROBED_DIRECTORIES = 256
_METADATA_DIRECTORIES = ("_delta_log", "metadata", ".hoodie")
_METADATA_PATTERN = re.compile(
    "(?P<root>.*)/(?:{})".format(
        "|".join(f"(?P<format{i}>{f.metadata_pattern})" for i, f in enumerate(TABLE_FORMATS))
    )
)
_METADATA_FILE_PATTERN = re.compile(
    r"/((_delta_log|_versions|_transactions|_deletions)/[^/]+|metadata/[^/]+\.(avro|json|text)"
    r"|state\.json|dataset_info\.json)$"
)
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$")
# A partition, Iceberg's directory, or the random prefix that Delta Lake uses with column mapping.
_DATA_DIRECTORY_PATTERN = re.compile(r"/([^/]*=[^/]*|data|[^\W_]{2})$")


def resolve_tables(listing: FileListing) -> dict[str, DataFile]:
    """Classify each table's current data files as shards, and its other tables as not data.

    Returns:
        Those data files, by URL. If a root is inside a table, only the files under it are returned.

    Raises:
        RefusedError: A table cannot be read correctly, or its library is not installed.
        OutageError: The storage does not respond.
    """
    formats_by_root = _find_tables(listing)
    if not formats_by_root:
        return {}
    roots = listing.get_allowed_roots([], None).extend(*listing.explicit_files)
    data_files = {}
    for root, table_format in formats_by_root.items():
        for url, open_table in _list_data_files(Location(root), table_format, listing).items():
            if not url.startswith(f"{root}/") or "/../" in url:
                raise RefusedError(
                    f"The {table_format.name} table {root} has the data file {url} outside its "
                    "directory, as a shallow clone does. Scan a deep copy."
                )
            if roots.contains_lexically(url):
                data_files[url] = DataFile(table_format.name, open_table)
    prefixes = tuple(f"{root}/" for root in formats_by_root)
    for url, file_type in listing.file_types.items():
        if file_type not in (FileType.IMAGE, FileType.ARCHIVE) and url.startswith(prefixes):
            listing.file_types[url] = FileType.OTHER
    for url in data_files:
        listing.add_file(url, FileType.PARQUET)
    return data_files


def list_table_metadata(listing: FileListing) -> list[str]:
    """Return the URLs of the tables' own logs and manifests, after `resolve_tables`."""
    return [*filter(_METADATA_FILE_PATTERN.search, listing.select_urls(FileType.OTHER))]


def _find_tables(listing: FileListing) -> dict[str, TableFormat]:
    urls = listing.select_urls(FileType.JSON, FileType.OTHER)
    arrow_directories = {get_parent_url(url) for url in listing.versions if url.endswith(".arrow")}
    formats = _match_metadata(
        url
        for url in urls
        if not url.endswith("/state.json") or get_parent_url(url) in arrow_directories
    )
    prefixes = tuple(f"{root}/" for root in formats)
    other_urls = (url for url in listing.versions if not url.startswith(prefixes))
    parquet_urls = [url for url in other_urls if url.endswith(".parquet")]
    return formats | _match_metadata(_list_unlisted_metadata(parquet_urls))


def _match_metadata(urls: Iterable[str]) -> dict[str, TableFormat]:
    matches = {
        (int(str(match.lastgroup).removeprefix("format")), match["root"])
        for match in filter(None, map(_METADATA_PATTERN.fullmatch, urls))
    }
    return {root: TABLE_FORMATS[index] for index, root in sorted(matches, reverse=True)}


def _list_unlisted_metadata(parquet_urls: list[str]) -> Iterator[str]:
    """Yield metadata that is hidden, or above a root that is one partition or file of a table."""
    files_by_directory = {}
    # Every table format puts a UUID in the names of its data files.
    for url in filter(_UUID_PATTERN.search, parquet_urls):
        directory = get_parent_url(url)
        while _DATA_DIRECTORY_PATTERN.search(directory) and "/" in directory.rpartition("://")[2]:
            if "=" not in get_file_name(directory):  # a table itself may have such a name
                files_by_directory[directory] = url
            directory = get_parent_url(directory)
        files_by_directory[directory] = url
    for directory, url in sorted(files_by_directory.items())[:MAX_PROBED_DIRECTORIES]:
        # Access may be limited to the roots. After one successful read, a denial is no outage.
        with suppress(ShardError), translate_read_errors():
            Location(url).read_prefix(1)
        for location in (Location(directory) / name for name in _METADATA_DIRECTORIES):
            with suppress(ShardError), translate_read_errors():
                yield from [(location / name).url for name in location.list_names()]


def _list_data_files(
    root: Location, table_format: TableFormat, listing: FileListing
) -> dict[str, TableOpener]:
    name, _, module_name = table_format
    if module_name is None:
        raise RefusedError(
            f"{root} is an {name} table, which shardscan does not read: its Parquet files include "
            "deleted and replaced rows. Write its current rows to Parquet, and scan those."
        )
    try:
        list_files: Callable[[Location, FileListing], dict[str, TableOpener]] = import_module(
            f"scanner.data.formats.{module_name}"
        ).list_data_files
    except ModuleNotFoundError as error:
        raise RefusedError(
            f"The {name} table {root} requires the package {error.name}. "
            f"Install it with: pip install '.[{module_name}]'"
        ) from error
    try:
        with translate_read_errors():
            return list_files(root, listing)
    except ShardError as error:
        raise RefusedError(
            f"Cannot read the {name} table {root}: {describe_error(error).rstrip('.')}."
        ) from error
