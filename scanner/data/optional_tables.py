"""The rule for any other CSV or JSON file, which is used only for images without captions."""

import re
from collections.abc import Collection
from functools import partial

import pyarrow as pa

from scanner.data.discovery_state import DiscoveryState
from scanner.data.errors import AmbiguousColumnError
from scanner.data.file_types import FileType, infer_file_type, is_metadata_file
from scanner.data.formats.image_directory import list_sidecar_files
from scanner.data.formats.tabular import may_be_table
from scanner.data.inspector import InspectedShard
from scanner.data.linking import (
    apply_matches,
    has_annotations,
    list_member_tables,
    match_tables,
    needs_matching,
)
from scanner.data.loose_images import classify_loose_images, has_caption_file
from scanner.data.unpaired_files import list_unpaired_files, read_sample
from scanner.errors import describe_error
from scanner.utils.concurrency import map_in_threads

MIN_DESCRIBED_ASSETS = 2  # a table of fewer does not turn the images of a README into data
# Kaggle's template for predictions has placeholder labels.
TEMPLATE_PATTERN = re.compile(r"sample_?submission[^/]*$", re.IGNORECASE)


def add_optional_tables(state: DiscoveryState) -> None:
    """Add each table that has the only captions or labels of its images, or is the only data."""
    if not (state.list_archives() or _has_unpaired_text_files(state)):
        return
    loose_images, _, assets = classify_loose_images(state)
    free_images = {url for url in loose_images if not has_caption_file(state, url)}
    archives = [
        item
        for item in state.list_archives()
        if item.shard.columns.image and not item.shard.columns.caption
    ]
    if len(assets) >= MIN_DESCRIBED_ASSETS:
        free_images |= assets
    shards = [*state.inspected.values()]
    image_urls = loose_images.union(free_images, *(item.referenced_images for item in shards))
    is_only_data = not (image_urls or shards or state.errors)
    is_needed = bool(free_images or archives or is_only_data)
    if not (is_needed or image_urls):
        return
    has_labels = state.column_options.label or any(item.shard.columns.label for item in shards)
    tables = _inspect_optional_tables(state, image_urls, is_needed=is_needed)
    tables = [table for table in tables if is_needed or table.shard.columns.label]
    matches = match_tables(state, filter(needs_matching, tables), image_urls, archives)

    owners: dict[str, str] = {}  # the name of the table that describes each image
    for table in tables:
        url, columns = table.shard.location.url, table.shard.columns
        images = table.referenced_images
        if url in matches:
            images = {image.url for image in matches[url].images.values()}
        described_count = len((images & image_urls) - free_images)
        is_shard = table.has_embedded_images or infer_file_type(url) is FileType.TABULAR
        is_standalone = is_only_data and columns.caption and is_shard
        if url not in state.errors and (is_standalone or 2 * described_count < len(images)):
            _accept_table(state, table, images, owners)
            continue
        matches.pop(url, None)
        if images and columns.label and not has_labels:
            state.misreads.append(
                f"{table.shard.name} has labels of images whose captions are in other files, so "
                "they would not be checked. Join them with --metadata-sql, or pass --label-column "
                "none."
            )
    apply_matches(state, matches)


def _has_unpaired_text_files(state: DiscoveryState) -> bool:
    listing = state.listing
    urls = {*listing.select_urls(FileType.TABULAR, FileType.JSON, FileType.TEXT)} - state.data_urls
    return bool(
        urls and urls - list_sidecar_files(listing.select_urls(FileType.IMAGE), state.sidecar_files)
    )


def _accept_table(
    state: DiscoveryState, table: InspectedShard, images: set[str], owners: dict[str, str]
) -> None:
    url, name = table.shard.location.url, table.shard.name
    state.inspected[url] = table
    state.optional_tables.add(url)
    del state.unused_tables[url]
    if 2 * len(shared_images := images & owners.keys()) > len(images):
        state.misreads.append(
            f"{owners[min(shared_images)]} and {name} describe the same images. Add the one to use "
            "to DATA, or join them with --metadata-sql."
        )
    owners |= dict.fromkeys(images, name)


def _inspect_optional_tables(
    state: DiscoveryState, image_urls: Collection[str], *, is_needed: bool
) -> list[InspectedShard]:
    """Add the candidates to `unused_tables`, and return those with captions or labels."""
    listing, options = state.listing, state.column_options
    used_urls = state.data_urls | list_sidecar_files(image_urls, state.sidecar_files)
    file_types = (
        (FileType.TABULAR, FileType.JSON, FileType.TEXT) if is_needed else (FileType.TABULAR,)
    )

    def is_table(url: str) -> bool:
        is_tabular = listing.file_types[url] is FileType.TABULAR
        return is_tabular or may_be_table(url, read_sample(listing, url), options)

    urls = [
        file.member.name
        for file in list_unpaired_files(listing, used_urls, image_urls)
        if not file.per_image_count and listing.file_types[file.member.name] in file_types
    ]
    inspections = {
        url: partial(state.inspector.inspect_tabular_file, url)
        for url, is_selected in zip(urls, map_in_threads(is_table, urls), strict=True)
        if is_selected
    }
    for archive in state.list_archives() if is_needed else ():
        if not archive.description.joined_tables:
            inspections |= list_member_tables(state, archive)
    urls = [url for url in inspections if not TEMPLATE_PATTERN.search(url)]
    tables = state.inspect_all(lambda url: inspections[url](), urls)
    for url in filter(state.errors.__contains__, urls):
        error = state.errors[url]
        is_ambiguous = isinstance(error, AmbiguousColumnError) and error.has_images
        if not (is_needed and (is_ambiguous or is_metadata_file(url))):
            state.exclude_table(url)
            name = listing.get_relative_name(url)
            state.warnings += [f"Excluded {name}: {describe_error(error)}."] if is_needed else []
    tables = {url: _ignore_empty_columns(table) for url, table in tables.items()}
    state.unused_tables |= tables
    return [table for table in tables.values() if has_annotations(table)]


def _ignore_empty_columns(table: InspectedShard) -> InspectedShard:
    """The saved result of a query has the images' IDs, and a caption column even if it is empty."""
    schema = table.shard.table.inspect().schema
    roles = [role for role in ("caption", "label") if getattr(table.shard.columns, role)]
    if any(schema.field(role).type != pa.null() for role in roles):
        return table
    return table.update_shard(columns=table.shard.columns._replace(caption=None, label=None))
