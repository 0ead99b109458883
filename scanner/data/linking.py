"""Replaces a table of captions or labels by shards in which each row has its image."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from scanner.data.discovery_state import DiscoveryState
from scanner.data.errors import translate_read_errors
from scanner.data.file_types import get_parent_url, get_stem
from scanner.data.formats.tabular import TabularSource, may_be_table
from scanner.data.image_pool import ImageFile, ImagePool
from scanner.data.index import ShardContents, compute_index_key, compute_rows_digest
from scanner.data.inspector import InspectedShard
from scanner.data.joins import (
    POSITION_COLUMNS,
    MatchedTable,
    group_rows,
    join_archive,
    list_archive_images,
    match_table,
    relink_rows,
)
from scanner.utils.concurrency import map_in_threads
from scanner.utils.text import format_count

MIN_RESOLVED_FRACTION = 0.9  # with fewer of its paths found, a table is also matched by name


def list_member_tables(
    state: DiscoveryState, archive: InspectedShard
) -> dict[str, partial[InspectedShard]]:
    """Return a function that inspects each member that may be a table, by URL."""
    return {
        f"{archive.shard.location}/{member.name}": partial(
            state.inspector.inspect_tabular_member, archive.shard, member
        )
        for member, per_image_count, _, sample in archive.description.unpaired_files
        if not per_image_count and may_be_table(member.name, sample, state.column_options)
    }


def has_annotations(table: InspectedShard) -> bool:
    """Return whether a table has captions or labels."""
    return bool(table.shard.columns.caption or table.shard.columns.label)


def needs_matching(table: InspectedShard) -> bool:
    """Return whether a table names its images by IDs, or by paths that are often not found."""
    if table.shard.archive or table.has_embedded_images or not table.shard.row_count:
        return False
    if not table.shard.columns.image:
        return table.shard.columns.id is not None and has_annotations(table)
    found_count = len(table.referenced_images)
    return found_count < MIN_RESOLVED_FRACTION * (found_count + table.unresolved_paths[1])


def get_base_url(table: InspectedShard) -> str | None:
    """Return where a table's paths are known to start, in the terms of `ImageFile.url`."""
    if container_url := _get_container_url(table):
        return get_parent_url(
            table.shard.location.url.replace(container_url, get_stem(container_url), 1)
        )
    resolver = table.shard.path_resolver
    return resolver.base_url if resolver and table.referenced_images else None


def _get_container_url(table: InspectedShard) -> str | None:
    """Return the archive of which `table` is a member, if any."""
    for source in table.shard.record_sources:
        if isinstance(source, TabularSource) and source.member:
            return source.file.location.url
    return None


def match_tables(
    state: DiscoveryState,
    tables: Iterable[InspectedShard],
    image_urls: Collection[str],
    archives: Sequence[InspectedShard],
) -> dict[str, MatchedTable]:
    """Return the tables that have more images among the given ones than by their paths, by URL."""
    tables_by_url = {table.shard.location.url: table for table in tables}
    if not (tables_by_url and (image_urls or archives)):
        return {}
    versions = state.listing.versions
    images = [ImageFile(url, versions[url].size) for url in sorted(versions.keys() & image_urls)]
    for archive_images in map_in_threads(list_archive_images, [item.shard for item in archives]):
        images += archive_images
    pool = ImagePool(images)

    @translate_read_errors()
    def match_url(url: str) -> MatchedTable:
        return match_table(tables_by_url[url], pool, get_base_url(tables_by_url[url]))

    matches = state.inspect_all(match_url, tables_by_url)
    for url in tables_by_url.keys() - matches.keys():
        state.inspected.pop(url, None)
    return {
        url: matched
        for url, matched in matches.items()
        if len(matched.images) > len(matched.table.referenced_images)
    }


def apply_matches(state: DiscoveryState, matches: dict[str, MatchedTable]) -> None:
    """Each archive takes the rows of its images. A table remains a shard for its other rows."""
    selections = defaultdict(list)
    for url, matched in matches.items():
        rows_by_archive = group_rows(matched)
        del state.inspected[url]
        state.supporting_files.add(url)
        archive_urls = [*filter(None, rows_by_archive)]
        is_requested = state.column_options.query or url in state.listing.explicit_files
        if (
            archive_urls
            and not is_requested
            and all(
                state.inspected[archive_url].shard.columns.caption for archive_url in archive_urls
            )
        ):
            state.add_exclusion_warning([url], "table", "of images that have their own captions")
            continue
        for archive_url in archive_urls:
            selections[archive_url].append((matched, rows_by_archive[archive_url]))
        if rows := rows_by_archive.get(None):
            state.add_shards(partial(_inspect_remaining_rows, state, matched, rows), [url])
        container = state.inspected.get(_get_container_url(matched.table) or "")
        if container and not container.shard.columns.image:  # an archive of tables is not a shard
            state.drop_shard(container.shard.location.url)
            state.supporting_files.add(container.shard.location.url)

    def join_tables(url: str) -> InspectedShard:
        archive = archives[url]
        contents = join_archive(archive, [(i, *item) for i, item in enumerate(selections[url])])
        joined = inspect_contents(state, url, contents, archive.shard.fingerprint)
        return attach_sources(joined, archive, [matched.table for matched, _ in selections[url]])

    archives = {url: state.inspected.pop(url) for url in selections}
    state.add_shards(join_tables, selections)
    for url in filter(state.inspected.__contains__, selections):
        warn_about_unreferenced_members(state, state.inspected[url])


def _inspect_remaining_rows(
    state: DiscoveryState, matched: MatchedTable, rows: list[int], url: str
) -> InspectedShard:
    urls = [url, *(image.url for image in matched.images.values() if not image.archive_url)]
    base_url = get_parent_url(posixpath.commonprefix(urls))
    inspected = inspect_contents(
        state, url, relink_rows(matched, rows, base_url), base_url=base_url
    )
    return attach_sources(inspected, inspected, [matched.table])


def inspect_contents(
    state: DiscoveryState,
    url: str,
    contents: ShardContents,
    *inputs: object,
    base_url: str | None = None,
) -> InspectedShard:
    """Identify rows by their values, so that a table's other rows may change without a rescan."""
    rows, description = contents
    position_names = [name for name in POSITION_COLUMNS if name in rows.column_names]
    rows_digest = compute_rows_digest(rows.drop_columns(position_names))
    rows_key = compute_index_key(state.column_options, description.columns, rows_digest, *inputs)
    positions_digest = compute_rows_digest(rows.select(position_names))
    key = compute_index_key(state.column_options, rows_key, positions_digest, description)
    return state.inspector.inspect_index(
        url, key, lambda: contents, rows_key=rows_key, base_url=base_url
    )


def attach_sources(
    joined: InspectedShard, container: InspectedShard, tables: Sequence[InspectedShard]
) -> InspectedShard:
    """Give a joined shard the archive of `container`, and the `tables` that its index lists."""
    shards = [table.shard for table in tables]
    return joined.update_shard(
        archive=container.shard.archive,
        record_sources=tuple((*shard.record_sources, shard.table)[0] for shard in shards),
        label_names=shards[joined.description.joined_tables[0]].label_names,
    )


def warn_about_unreferenced_members(state: DiscoveryState, archive: InspectedShard) -> None:
    """Count the images of a joined archive that are not rows."""
    first_name, count = archive.description.unreferenced_images
    if count:
        state.warnings.append(
            f"Excluded {format_count(count, 'image')} of {archive.shard.name} that no row "
            f"references, such as {first_name}."
        )
