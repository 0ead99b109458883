"""Finds evidence that the discovered shards misrepresent the input, so that a scan is refused."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from scanner.data.columns import is_disabled
from scanner.data.discovery_state import DiscoveryState
from scanner.data.file_types import (
    FileType,
    escape_path,
)
from scanner.data.inspector import InspectedShard
from scanner.data.listing import FileListing
from scanner.data.table_formats import list_table_metadata
from scanner.data.unread_annotations import find_unread_annotations
from scanner.schema import Status
from scanner.utils.text import format_count

MAX_PATH_CHARACTERS = 200
UNSUPPORTED_FORMATS = {
    "MosaicML Streaming (MDS)": r"\.mds(?:\.\w+)?",
    "LitData": r"/chunk-\d+-\d+(?:\.\w+)?\.bin",
    "TFRecord": r"\.tfrec(?:ords?)?(?:[-.][^/]*)?",
    "ArrayRecord": r"\.array_?record(?:[-.][^/]*)?",
    "LMDB": r"\.l?mdb",
    "HDF5": r"\.(?:h5|hdf5)",
    "Zarr": r"/zarr\.json",
    "MXNet RecordIO": r"\.rec",
    "FFCV": r"\.(?:beton|ffcv)",
    "ORC": r"\.orc",
    "Avro": r"\.avro",
    "Vortex": r"\.vortex",
    "SQLite": r"\.sqlite3?",
    "Excel": r"\.xlsx?",
    "RAR": r"\.rar",
    "7-Zip": r"\.7z(?:\.\d+)?",
    "split archive": r"\.(?:tar|tar\.gz|zip)\.(?:part\w*|\d+|a[a-z])",
}

_UNSUPPORTED_PATTERN = re.compile(
    "|".join(f"({pattern})$" for pattern in UNSUPPORTED_FORMATS.values()), re.IGNORECASE
)


def find_misreads(state: DiscoveryState, unreferenced_images: Collection[str]) -> list[str]:
    """Return a message for each misread, which names a file and the option that settles it.

    Args:
        state: The final classification. Its warnings may be extended.
        unreferenced_images: The URLs of the images that a table excludes.
    """
    shards = [item for item in state.inspected.values() if item.shard.row_count]
    misreads = [*state.misreads, *_find_unresolved_paths(state, shards, unreferenced_images)]
    if not is_disabled(state.column_options.caption):
        misreads += islice(find_unread_annotations(state, shards, unreferenced_images), 1)
    unused_urls = sorted(
        state.listing.versions.keys() - state.data_urls - {*list_table_metadata(state.listing)}
    )
    if message := describe_unsupported_files(state.listing, unused_urls):
        has_images = any(item.shard.columns.image for item in shards)
        is_caption_scan = is_disabled(state.column_options.image)
        (state.warnings if has_images or is_caption_scan else misreads).append(message)
    return misreads


def describe_unsupported_files(listing: FileListing, urls: Iterable[str]) -> str | None:
    """Name the unsupported data format that has the most bytes among `urls`, if there is one."""
    sizes, examples = Counter[str](), dict[str, str]()
    for url in urls:
        match = _UNSUPPORTED_PATTERN.search(url, url.rfind("/"))
        if match and listing.file_types[url] is not FileType.IMAGE:
            name = [*UNSUPPORTED_FORMATS][int(match.lastindex or 0) - 1]
            sizes[name] += listing.versions[url].size
            examples.setdefault(name, listing.get_relative_name(url))
    for name, _ in sizes.most_common(1):
        return (
            f"{examples[name]} is in the {name} format, which shardscan does not read. Convert it "
            "to Parquet, a WebDataset tar, or image files with a CSV file."
        )
    return None


def _find_unresolved_paths(
    state: DiscoveryState, shards: list[InspectedShard], unreferenced_images: Collection[str]
) -> Iterator[str]:
    tables = [item for item in shards if item.unresolved_paths[1]]
    unresolved_count = sum(table.unresolved_paths[1] for table in tables)
    found_count = sum(
        item.shard.row_count if item.has_embedded_images else len(item.referenced_images)
        for item in shards
    )
    # Naming the column confirms that a data set has only some of its images.
    if unresolved_count <= found_count or (state.column_options.image and found_count):
        is_misread = bool(unreferenced_images) and not state.column_options.image
        tables = [
            table
            for table in tables
            if is_misread and not (table.referenced_images or table.description.joined_tables)
        ]
    if not tables:
        return
    table = max(tables, key=lambda table: table.unresolved_paths[1])
    (path, count), shard = table.unresolved_paths, table.shard
    assert shard.path_resolver
    path_count = format_count(count + len(table.referenced_images), "path")
    problem = f"{shard.name}: no image was found for {count:,} of its {path_count}, such as "
    if shard.path_resolver.resolve(path) is Status.URL:
        yield (
            f"{problem}{shard.path_resolver.get_row_id(path)[:MAX_PATH_CHARACTERS]}. A URL is "
            "never fetched: download the images, or pass --image-column none to check the captions."
        )
    else:
        yield (
            f"{problem}{escape_path(path)[:MAX_PATH_CHARACTERS]}. Pass their directory as "
            "--image-root, or build the paths with --metadata-sql."
            + (
                f" If those images are really missing, confirm with --image-column "
                f"{shard.columns.image}."
                if found_count
                else ""
            )
        )
