"""The rule that an archive which has been extracted beside itself is not read a second time."""

import os
from collections.abc import Iterator

from scanner.data.arrow_types import MEMBER_TYPE
from scanner.data.discovery_state import DiscoveryState
from scanner.data.file_types import FileType, get_file_name, get_parent_url, split_extension
from scanner.data.index import get_table_columns
from scanner.data.inspector import InspectedShard


def drop_extracted_archives(state: DiscoveryState) -> None:
    """Drop each archive whose files are all under its directory too, by name and size."""
    listing, archives = state.listing, state.list_archives()
    if not (archives and FileType.IMAGE in listing.file_types.values()):
        return
    files_by_directory: dict[str, set[tuple[str, int | None]]] = {
        get_parent_url(archive.shard.location.url): set() for archive in archives
    }
    for url, version in listing.versions.items():
        name, directory = get_file_name(url), url
        while directory := get_parent_url(directory):
            if directory in files_by_directory:
                files_by_directory[directory] |= {(name, version.size), (name, None)}

    def is_extracted(archive: InspectedShard) -> bool:
        shard = archive.shard
        files = files_by_directory[get_parent_url(shard.location.url)]
        return (
            shard.columns.image is not None
            and 0 < shard.row_count < len(files)
            and all((get_file_name(name), size) in files for name, size in _list_files(archive))
        )

    urls = [archive.shard.location.url for archive in filter(is_extracted, archives)]
    for url in urls:
        state.drop_shard(url)
    state.add_exclusion_warning(urls, "archive", "whose files are also extracted beside it")


def _list_files(archive: InspectedShard) -> Iterator[tuple[str, int | None]]:
    """Yield the name, and the size if it is known, of each member that describes a row."""
    yield from ((file.member.name, file.member.size) for file in archive.description.unpaired_files)
    columns = get_table_columns(archive.shard)._replace(id=None, keep=())
    rows = archive.shard.table.inspect().read_columns(columns.list_names())
    has_json = archive.shard.columns.caption and rows["caption"].type != MEMBER_TYPE
    for name in (field.name for field in rows.schema if field.type == MEMBER_TYPE):
        for member in rows[name].drop_null().to_pylist():
            yield (path := os.fsdecode(member["name"])), member["size"]
            if has_json and name == "image":
                yield f"{split_extension(path)[0]}.json", None
