"""The rules for the tables that are data in any case, and whose images may have to be found.

These are Parquet files, `metadata.csv`, the files that the user names, and `--metadata-sql`.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial

from scanner.data.columns import is_disabled
from scanner.data.discovery_state import DiscoveryState
from scanner.data.errors import AmbiguousColumnError, ShardError
from scanner.data.file_types import FileType, get_parent_url, get_stem
from scanner.data.formats.tabular import select_table_columns
from scanner.data.image_pool import ImagePool
from scanner.data.index import ShardContents, compute_index_key
from scanner.data.inspector import InspectedShard
from scanner.data.joins import (
    join_archive,
    list_archive_images,
    match_table,
)
from scanner.data.linking import (
    apply_matches,
    attach_sources,
    get_base_url,
    has_annotations,
    inspect_contents,
    list_member_tables,
    match_tables,
    needs_matching,
    warn_about_unreferenced_members,
)
from scanner.data.loose_images import classify_loose_images, has_caption_file
from scanner.errors import RefusedError

QUERY_SHARD_NAME = "--metadata-sql"


def add_query(state: DiscoveryState, sql: str) -> None:
    """Add the result of `sql` as a shard. It runs each time, since any file may affect it."""
    from scanner.data.formats.query import QuerySource  # only this option needs DuckDB

    source = QuerySource.parse(sql, state.listing)
    table = source.read_table()
    url = state.listing.common_parent + QUERY_SHARD_NAME

    def inspect_result(url: str) -> InspectedShard:
        contents = select_table_columns(table, state.column_options, "SQL", [None] * len(table))
        return inspect_contents(state, url, contents).update_shard(record_sources=(source,))

    state.add_shards(inspect_result, [url])
    inspected, options = state.inspected.get(url), state.column_options
    has_images = state.listing.select_urls(FileType.IMAGE, FileType.ARCHIVE) and not is_disabled(
        options.image
    )
    if (
        has_images
        and inspected
        and not (inspected.shard.columns.image or inspected.shard.columns.id)
    ):
        raise RefusedError(
            f"--metadata-sql returns no image paths (columns: {', '.join(table.column_names)}). "
            "Name their column file_name."
        )
    state.supporting_files.update(source.urls)


def link_required_tables(state: DiscoveryState) -> None:
    """Find the images of the required tables whose paths or keys name no file directly."""
    if not state.column_options.query:
        _join_numbered_archives(state)
        _drop_sidecar_tables(state)
    _link_tables(state, has_paths=True)
    _link_tables(state, has_paths=False)
    if state.column_options.query:
        urls = {
            archive.shard.location.url
            for archive in state.list_archives()
            if not archive.description.joined_tables
        }
        for url in urls:
            state.drop_shard(url)
        state.add_exclusion_warning(urls, "archive", "that no row references")


def _link_tables(state: DiscoveryState, *, has_paths: bool) -> None:
    """Match the tables that have paths, or those that have only IDs."""
    shards = [*state.inspected.values()]
    tables = [
        item
        for item in shards
        if needs_matching(item) and bool(item.shard.columns.image) == has_paths
    ]
    if not tables:
        return
    urls = {*state.listing.select_urls(FileType.IMAGE)}.difference(
        *(item.referenced_images for item in shards if not (has_paths and needs_matching(item)))
    )
    archives = [item for item in state.list_archives() if item.shard.columns.image]
    if not (has_paths or state.column_options.query):
        # An ID may be anything, so it is matched only with images that are data and lack captions.
        urls = {
            url for url in classify_loose_images(state).data if not has_caption_file(state, url)
        }
        archives = [archive for archive in archives if not archive.shard.columns.caption]
    apply_matches(state, match_tables(state, tables, urls, archives))


def _join_numbered_archives(state: DiscoveryState) -> None:
    """`00000.tar` without captions takes them from a member, or from `00000.parquet` or `.csv`.

    Each join depends on no other archive, so it is cached, and a large data set is never in memory.
    """
    urls_by_stem = defaultdict(list)
    for url in state.listing.select_urls(FileType.PARQUET, FileType.TABULAR, FileType.JSON):
        urls_by_stem[get_stem(url)].append(url)
    urls = [
        archive.shard.location.url
        for archive in state.list_archives()
        if get_stem(archive.shard.location.url)[-1].isdigit()
        and archive.shard.columns.image
        and not archive.shard.columns.caption
    ]
    table_urls = {url: urls_by_stem.get(get_stem(url), []) for url in urls}
    results = state.inspect_all(
        lambda url: _join_own_table(state, state.inspected[url], table_urls[url]), urls
    )
    for url in urls:
        if url in state.errors:
            del state.inspected[url]
        elif joined := results[url]:
            state.inspected[url] = joined
            warn_about_unreferenced_members(state, joined)
        else:
            continue
        for table_url in table_urls[url]:
            table = state.inspected.get(table_url)
            if not (table and table.has_embedded_images):
                state.drop_shard(table_url)
                state.supporting_files.add(table_url)


def _join_own_table(
    state: DiscoveryState, archive: InspectedShard, table_urls: list[str]
) -> InspectedShard | None:
    """Return the archive joined with one of its members or of `table_urls`, if just one matches."""
    inspections = [*list_member_tables(state, archive).values()]
    tables = []
    for url in table_urls:
        if (error := state.errors.get(url)) and not archive.shard.columns.label:
            raise type(error)(f"{state.listing.get_relative_name(url)}: {error}")
        if url in state.inspected:
            tables.append(state.inspected[url])
        elif not error:
            inspections.append(partial(state.inspector.inspect_tabular_file, url))
    for inspect in inspections:
        with suppress(ShardError, AmbiguousColumnError):  # the rule for optional tables reports it
            tables.append(inspect())
    tables = [table for table in tables if _adds_role(table, archive) and needs_matching(table)]
    if not tables:
        return None

    def read_contents() -> ShardContents:
        pool = ImagePool(list_archive_images(archive.shard))
        matches = [match_table(table, pool, get_base_url(table)) for table in tables]
        selections = [
            (i, match, range(len(match.rows))) for i, match in enumerate(matches) if match.images
        ]
        if len(selections) != 1:
            return ShardContents(matches[0].rows[:0], archive.description)
        return join_archive(archive, selections)

    key = compute_index_key(
        state.column_options, [item.shard.fingerprint for item in (archive, *tables)]
    )
    joined = state.inspector.inspect_index(archive.shard.location.url, key, read_contents)
    return attach_sources(joined, archive, tables) if joined.description.joined_tables else None


def _adds_role(table: InspectedShard, archive: InspectedShard) -> bool:
    """Return whether `table` has the captions, or else the labels, that `archive` lacks."""
    columns, own_columns = table.shard.columns, archive.shard.columns
    return not own_columns.caption and bool(
        columns.caption or (columns.label and not own_columns.label)
    )


def _drop_sidecar_tables(state: DiscoveryState) -> None:
    """img2dataset's `00000.parquet` is no shard if it adds nothing to `00000.tar` or `00000/`."""
    listing = state.listing
    urls = [url for url in listing.select_urls(FileType.PARQUET) if get_stem(url)[-1].isdigit()]
    archive_urls = {get_stem(url): url for url in listing.select_urls(FileType.ARCHIVE)}
    has_captions: dict[str, bool] = {}  # by directory
    for url in listing.select_urls(FileType.IMAGE) if urls else ():
        if not has_captions.get(directory := get_parent_url(url)):
            has_captions[directory] = has_caption_file(state, url)
    for url in urls:
        stem, table = get_stem(url), state.inspected.get(url)
        if table and (table.has_embedded_images or table.referenced_images):
            continue
        if stem in archive_urls:
            archive = state.inspected.get(archive_urls[stem])
            is_needed = bool(table and archive and _adds_role(table, archive))
        else:
            is_needed = stem not in has_captions or bool(
                table and has_annotations(table) and not has_captions[stem]
            )
        if not is_needed:
            state.drop_shard(url)
            state.supporting_files.add(url)
