"""Decides which of the listed files are shards.

Each rule in docs/inputs.md is one function, and `discover_shards` applies them in order. The rules
for hidden files and leading underscores are applied earlier, by `FileListing`.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from scanner.data.columns import ColumnOptions, is_disabled, normalize_column_name
from scanner.data.discovery_state import DiscoveryState, format_columns
from scanner.data.errors import AmbiguousColumnError, ShardError
from scanner.data.extracted_archives import drop_extracted_archives
from scanner.data.file_types import (
    FileType,
    get_parent_url,
    is_metadata_file,
    split_extension,
)
from scanner.data.formats.archive_index import ArchiveSource
from scanner.data.formats.image_directory import group_sidecar_files, list_sidecar_files
from scanner.data.formats.tabular import may_be_table
from scanner.data.index import IndexCache
from scanner.data.inspector import InspectedShard, ShardInspector
from scanner.data.listing import FileListing
from scanner.data.loose_images import add_image_directories, classify_loose_images
from scanner.data.misreads import describe_unsupported_files, find_misreads
from scanner.data.optional_tables import add_optional_tables
from scanner.data.required_tables import add_query, link_required_tables
from scanner.data.shard import Dataset, Shard
from scanner.data.table_formats import list_table_metadata, resolve_tables
from scanner.data.unpaired_files import read_sample
from scanner.errors import RefusedError, describe_error
from scanner.storage.location import Location
from scanner.utils.text import format_count

AUXILIARY_TABLE_PATTERN = re.compile(
    r"meta|stat|summary|schema|manifest|index|label|class|split|error", re.IGNORECASE
)

IndexArchives = Callable[[list[ArchiveSource]], None]


def discover_shards(
    listing: FileListing,
    column_options: ColumnOptions,
    index_cache: IndexCache,
    index_archives: IndexArchives | None = None,
) -> Dataset:
    """Find the shards in a listing, select their columns, and build their missing indexes.

    Args:
        listing: The input files. Those that resolve outside the allowed roots are removed from it.
        column_options: The columns that the user requested.
        index_cache: Holds the indexes of archives, CSV and JSON files, and image directories.
        index_archives: Called once with the archives that have no index, so that workers can index
            them in parallel. Any that it skips are indexed in this process.

    Returns:
        The dataset, with its shards sorted by URL. An unreadable shard is reported in it, and
        raises no error.

    Raises:
        RefusedError: A root holds no data, a requested column is in no shard, a column or a
            metadata file is ambiguous, or a table's log or `--metadata-sql` cannot be applied.
        IndexWriteError: An index cannot be written.
        OutageError: The storage does not respond.
    """
    state = _create_state(listing, column_options, index_cache)
    _report_outside_links(state)

    if column_options.query:
        add_query(state, column_options.query)
    else:
        state.add_shards(state.inspector.inspect_table, _select_table_urls(listing))
        _add_metadata_files(state)
    _add_archives(state, index_cache, index_archives)
    drop_extracted_archives(state)
    link_required_tables(state)
    if not column_options.query:
        add_optional_tables(state)
    loose_images = classify_loose_images(state)
    add_image_directories(state, loose_images)
    _drop_auxiliary_tables(state)
    _reject_tables_without_sample_columns(state)

    _require_unambiguous_columns(state)
    _require_requested_columns(state)
    misreads = find_misreads(state, loose_images.unreferenced)
    _require_data_in_each_root(state)

    return Dataset(
        shards=_mark_if_caption_only(
            [state.inspected[url].shard for url in sorted(state.inspected)]
        ),
        unreadable_shards={
            listing.get_relative_name(url): describe_error(error)
            for url, error in state.errors.items()
        }
        | {
            listing.get_relative_name(url): error for url, error in listing.directory_errors.items()
        },
        excluded_files=state.list_excluded_names(
            listing.versions.keys() - list_table_metadata(listing)
        ),
        warnings=state.warnings,
        misreads=misreads,
    )


def inspect_named_shards(
    listing: FileListing,
    column_options: ColumnOptions,
    index_cache: IndexCache,
    shard_names: Collection[str],
) -> dict[str, Shard]:
    """Return those of `shard_names` that `discover_shards` finds readable, by name.

    If each is a file that holds its own images and captions, no other file is opened.
    """
    state = _create_state(listing, column_options, index_cache)
    urls = [*_select_table_urls(listing), *listing.select_urls(FileType.ARCHIVE)]
    urls_by_name = {listing.get_relative_name(url): url for url in urls}

    def inspect_file(url: str) -> InspectedShard:
        if listing.file_types[url] is FileType.ARCHIVE:
            return state.inspector.inspect_archive(state.inspector.identify_archive(url))
        return state.inspector.inspect_table(url)

    if urls_by_name.keys() >= {*shard_names} and not column_options.query:
        state.add_shards(inspect_file, map(urls_by_name.__getitem__, shard_names))
        results = state.inspected.values()
        if all(
            item.has_embedded_images and (item.shard.columns.caption or not item.shard.archive)
            for item in results
        ):
            return {item.shard.name: item.shard for item in results}
    dataset = discover_shards(listing, column_options, index_cache)
    return {shard.name: shard for shard in dataset.shards if shard.name in shard_names}


def _create_state(
    listing: FileListing, column_options: ColumnOptions, index_cache: IndexCache
) -> DiscoveryState:
    data_files = resolve_tables(listing)
    listing.exclude_outside_files(column_options.image_root)
    requested_names = column_options.normalized_names
    sidecar_urls = listing.select_urls(FileType.TEXT, FileType.JSON) + [
        url
        for url in (
            listing.select_urls(FileType.OTHER, FileType.UNKNOWN) if requested_names else ()
        )
        if normalize_column_name(split_extension(url)[1]) in requested_names
    ]
    inspector = ShardInspector(listing, column_options, index_cache, data_files)
    return DiscoveryState(
        listing, column_options, inspector, group_sidecar_files(listing, sidecar_urls)
    )


def _select_table_urls(listing: FileListing) -> list[str]:
    return listing.select_urls(FileType.PARQUET, FileType.ARROW)


def _report_outside_links(state: DiscoveryState) -> None:
    """Nothing but a shard is read through a link that leaves the roots."""
    if names := [*map(state.listing.get_relative_name, state.listing.outside_links)]:
        state.warnings.append(
            f"Excluded {format_count(len(names), 'symbolic link')} pointing outside DATA, such as "
            f"{min(names)}. Only shards are read through such a link, unless its target is under "
            "--image-root."
        )


def _add_metadata_files(state: DiscoveryState) -> None:
    """`metadata.csv`, `.tsv` or `.jsonl` is a shard, and so is a table that the user names."""
    listing = state.listing
    sidecar_urls = list_sidecar_files(listing.select_urls(FileType.IMAGE), state.sidecar_files)
    explicit_urls = [
        url
        for url in sorted(listing.explicit_files - sidecar_urls)
        if listing.file_types[url] in (FileType.TABULAR, FileType.JSON)
        or (
            listing.file_types[url] is FileType.TEXT
            and may_be_table(url, read_sample(listing, url), state.column_options)
        )
    ]
    explicit_directories = {*map(get_parent_url, filter(is_metadata_file, explicit_urls))}
    url_by_directory: dict[str, str] = {}
    for url in filter(is_metadata_file, listing.select_urls(FileType.TABULAR)):
        if (directory := get_parent_url(url)) in explicit_directories:
            continue
        if (first_url := url_by_directory.setdefault(directory, url)) != url:
            raise RefusedError(
                f"{listing.get_relative_name(first_url)} and {listing.get_relative_name(url)} "
                "could each describe the images in their directory. Pass one of them as DATA."
            )
    urls = [*explicit_urls, *url_by_directory.values()]
    state.add_shards(state.inspector.inspect_tabular_file, urls)


def _add_archives(
    state: DiscoveryState, index_cache: IndexCache, index_archives: IndexArchives | None
) -> None:
    """Each tar or ZIP file is a shard."""
    urls = state.listing.select_urls(FileType.ARCHIVE)
    archives = state.inspect_all(state.inspector.identify_archive, urls)
    if index_archives:
        index_archives([item for item in archives.values() if item.index_key not in index_cache])
    index_cache.refresh()
    state.add_shards(lambda url: state.inspector.inspect_archive(archives[url]), archives)


def _drop_auxiliary_tables(state: DiscoveryState) -> None:
    """A table without images is not a shard if its name or its format marks it as auxiliary."""
    file_types = state.listing.file_types
    columns_by_url = {url: inspected.shard.columns for url, inspected in state.inspected.items()}
    image_shard_types = {
        file_types.get(url) for url, columns in columns_by_url.items() if columns.image
    }
    has_images = bool(image_shard_types)
    has_captions = any(columns.caption for columns in columns_by_url.values())
    urls = [
        url
        for url, error in state.errors.items()
        if isinstance(error, AmbiguousColumnError) and not error.has_images
    ]
    urls += (url for url, columns in columns_by_url.items() if not columns.image)
    for url in urls:
        is_auxiliary = AUXILIARY_TABLE_PATTERN.search(url.rpartition("/")[2]) or (
            has_images and file_types.get(url) not in image_shard_types
        )
        lacks_captions = url in columns_by_url and not columns_by_url[url].caption
        is_auxiliary = is_auxiliary or (lacks_captions and url.lower().endswith(".zip"))
        is_superseded = has_images or (has_captions and lacks_captions)
        if is_auxiliary and is_superseded and not _requires_path_column(state, url):
            state.exclude_table(url)
            state.add_exclusion_warning([url], "table", "without images")


def _reject_tables_without_sample_columns(state: DiscoveryState) -> None:
    """A table is unreadable if it has neither images nor captions, or lacks required paths."""
    for url, inspected in [*state.inspected.items()]:
        shard = inspected.shard
        if shard.columns.image or not (shard.row_count or inspected.description.available_columns):
            continue
        if _requires_path_column(state, url):
            expected, options = "an image or a path", "--image-column"
        elif not shard.columns.caption:
            expected, options = "an image or a caption", "--image-column or --caption-column"
        else:
            continue
        state.drop_shard(url)
        names = format_columns(inspected.description.available_columns)
        message = f"no column holds {expected} (columns: {names}): select one with {options}"
        if shard.archive and {"parquet", "arrow", "tar", "zip"} & {
            *inspected.description.available_columns
        }:
            message = "it holds other shards, which are not read inside an archive: extract it"
        state.errors[url] = ShardError(message)


def _requires_path_column(state: DiscoveryState, url: str) -> bool:
    """A metadata file with images under its directory must reference them."""
    if not is_metadata_file(url) or state.column_options.image is not None:
        return False
    prefix = f"{get_parent_url(url)}/"
    return any(image.startswith(prefix) for image in state.listing.select_urls(FileType.IMAGE))


def _require_unambiguous_columns(state: DiscoveryState) -> None:
    for url, error in sorted(state.errors.items()):
        if isinstance(error, AmbiguousColumnError):
            raise RefusedError(f"{state.listing.get_relative_name(url)}: {error}")


def _require_requested_columns(state: DiscoveryState) -> None:
    """Each column that an option names must be in at least one shard."""
    mappings = [inspected.shard.columns for inspected in state.inspected.values()]
    available_columns = dict.fromkeys(
        name for item in state.inspected.values() for name in item.description.available_columns
    )

    def is_selected(role: str, name: str) -> bool:
        # An archive detects its images unless the option names one of its extensions.
        is_available = normalize_column_name(name.partition("[")[0].partition(".")[0]) in map(
            normalize_column_name, (column.partition(".")[0] for column in available_columns)
        )
        is_plausible = is_available or role != "image" or not state.list_archives()
        return is_plausible and any(getattr(mapping, role) for mapping in mappings)

    unmatched_options = [
        f"--{role}-column {name}"
        for role, name in state.column_options.columns_by_role.items()
        if not (is_disabled(name) or is_selected(role, name))
    ] + [
        f"--keep {name}"
        for index, name in enumerate(state.column_options.keep or ())
        if not any(mapping.keep[index] for mapping in mappings)
    ]
    if mappings and unmatched_options:
        raise RefusedError(
            f"{unmatched_options[0]}: no shard has that column. "
            f"Available columns: {format_columns([*available_columns])}."
        )


def _require_data_in_each_root(state: DiscoveryState) -> None:
    data_urls = state.data_urls
    for root, root_files in state.listing.files_by_root.items():
        is_queried = state.column_options.query and root_files
        if data_urls.isdisjoint(root_files) and not is_queried:
            if data_urls and any(
                root.contains(Location(url)) for url in state.listing.outside_links
            ):
                continue  # the root is not empty, so it is not a missing mount
            other_names = state.list_excluded_names(root_files)
            hint = f"It holds other files, such as {other_names[0]}." if other_names else ""
            hint = describe_unsupported_files(state.listing, root_files) or hint
            message = f"{root} holds no shards, archives or images that can be read. {hint}"
            raise RefusedError("\n".join([message.strip(), *state.warnings]))


def _mark_if_caption_only(shards: list[Shard]) -> list[Shard]:
    """If no shard has images, a row without an image has the status `ok`, not `missing`."""
    if any(shard.columns.image for shard in shards):
        return shards
    # Part names depend on the suffix of the fingerprint.
    return [
        replace(shard, expects_image=False, fingerprint=f"{shard.fingerprint} alone")
        for shard in shards
    ]
