"""Finds the files that appear to hold captions or labels which the images' shards lack."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from scanner.data.column_roles import infer_role
from scanner.data.discovery_state import DiscoveryState, format_columns
from scanner.data.file_types import (
    FileType,
    get_file_name,
    infer_file_type,
    split_extension,
)
from scanner.data.formats.image_directory import list_sidecar_files
from scanner.data.image_pool import ImageFile, ImagePool
from scanner.data.inspector import InspectedShard
from scanner.data.joins import list_archive_images
from scanner.data.unpaired_files import (
    ANNOTATION_NAME_PATTERN,
    UnpairedFile,
    list_unpaired_files,
    read_sample,
    select_largest_files,
)
from scanner.errors import describe_error
from scanner.utils.concurrency import map_in_threads
from scanner.utils.text import format_count

MAX_EXAMINED_ARCHIVES = 16
MIN_MENTIONS = 3

_WORD, _CJK_TEXT = r"[^\W\d_]+", r"[\u3040-\u30ff\u4e00-\u9fff]{6}"
_PHRASE_PATTERN = re.compile(rf"{_WORD}(?:,? +{_WORD}){{2,}}|{_CJK_TEXT}+")
_SENTENCE_PATTERN = re.compile(rf"[a-z]+(?:,? [a-z]+){{4}}|{_CJK_TEXT}")
_CHECKSUM_PATTERN = re.compile(r"[0-9a-f]{32,}\s+\*?")

_Table = InspectedShard | Exception | None  # the result of inspecting a file, if it was inspected


class _UncaptionedImages(NamedTuple):
    """The images without captions, of which those in archives are only a sample.

    Attributes:
        pool: The images.
        unlabeled: Those that are rows, and have no label either.
        archives: The sampled archives.
        is_majority: Whether most rows with an image have no caption.
    """

    pool: ImagePool
    unlabeled: set[ImageFile]
    archives: list[InspectedShard]
    is_majority: bool


def find_unread_annotations(
    state: DiscoveryState, shards: list[InspectedShard], unreferenced_images: Collection[str]
) -> Iterator[str]:
    """Yield a message for each such file, and add a warning for each table that is doubtful.

    Args:
        state: The final classification.
        shards: Its shards that have rows.
        unreferenced_images: The URLs of the images that a table excludes.
    """
    # A required table omits images on purpose. An optional one may be one of several.
    images = _collect_images(state, shards, unreferenced_images if state.optional_tables else ())
    if state.column_options.query or not (images.pool.images or images.is_majority):
        return
    tables = state.unused_tables | {
        item.shard.location.url: item for item in shards if not item.shard.columns.image
    }
    for url, file in _collect_unpaired_files(state, images).items():
        table = tables.pop(url, None)
        if content := _infer_content(file, table, images):
            message = _describe_unread_file(state, url, content, table, file)
            has_header = (
                isinstance(table, InspectedShard) and infer_file_type(url) is FileType.TABULAR
            )
            if content != "captions" and has_header:  # its columns may be any other property
                state.warnings.append(message)
            else:
                yield message
    for url, table in tables.items():
        if images.is_majority and _has_captions(table):
            yield _describe_unread_file(state, url, "captions", table, None)


def _collect_images(
    state: DiscoveryState, shards: list[InspectedShard], omitted_urls: Collection[str]
) -> _UncaptionedImages:
    image_shards = [item for item in shards if item.shard.columns.image]
    uncaptioned = [item for item in image_shards if not item.shard.columns.caption]
    archives = [item for item in uncaptioned if item.shard.archive]
    archives = archives[:: len(archives) // MAX_EXAMINED_ARCHIVES + 1]
    images, unlabeled = [ImageFile(url, 0) for url in omitted_urls], set()
    for item in (*archives, *(item for item in uncaptioned if not item.shard.archive)):
        files = [ImageFile(url, 0) for url in item.referenced_images]
        files += list_archive_images(item.shard) if item.shard.archive else []
        images += files
        if not (item.shard.columns.label or state.column_options.label):
            unlabeled.update(files)
    row_count, total = (
        sum(item.shard.row_count for item in x) for x in (uncaptioned, image_shards)
    )
    return _UncaptionedImages(ImagePool(images), unlabeled, archives, 2 * row_count > total)


def _collect_unpaired_files(
    state: DiscoveryState, images: _UncaptionedImages
) -> dict[str, UnpairedFile]:
    """Return the largest files that supply no column, with their samples, by URL."""
    image_urls = [image.url for image in images.pool.images]
    used_urls = state.data_urls - list_sidecar_files(image_urls, state.sidecar_files)
    files = select_largest_files(list_unpaired_files(state.listing, used_urls, image_urls))
    samples = map_in_threads(lambda file: read_sample(state.listing, file.member.name), files)
    files_by_url = {
        file.member.name: file._replace(sample=sample)
        for file, sample in zip(files, samples, strict=True)
    }
    for archive in (*images.archives, *state.unused_tables.values()):
        if isinstance(archive, InspectedShard) and not archive.description.joined_tables:
            for file in archive.description.unpaired_files:
                files_by_url[f"{archive.shard.location}/{file.member.name}"] = file
    return {url: file for url, file in files_by_url.items() if url not in used_urls}


def _infer_content(file: UnpairedFile, table: _Table, images: _UncaptionedImages) -> str | None:
    """Return what a file appears to hold for `images`, if anything."""
    pool, sample, name = images.pool, file.sample, get_file_name(file.member.name)
    if file.per_image_count:
        if 2 * file.per_image_count <= len(pool.images) // max(len(images.archives), 1):
            return None
        if file.is_beside_image and infer_file_type(name) is FileType.JSON:  # it was parsed
            return "captions" if _SENTENCE_PATTERN.search(sample) else None
        if _PHRASE_PATTERN.search(sample):
            return "captions"
        return (
            "captions or labels" if images.unlabeled and re.search(r"\S[\s,]+\S", sample) else None
        )
    if images.is_majority and (
        _has_captions(table) or (table is None and _has_caption_header(file))
    ):
        return "captions"
    mentions = pool.find_mentions(sample)
    if not mentions or len(mentions) < min(MIN_MENTIONS, len(pool.images)):
        is_named = ANNOTATION_NAME_PATTERN.search(name)
        return "captions" if images.is_majority and is_named and images.unlabeled else None
    if _is_name_list(file, mentions):
        return None
    if 2 * len(_PHRASE_PATTERN.findall(sample)) > len(mentions):
        return "captions"
    return "captions or labels" if mentions & images.unlabeled else None


def _has_captions(table: _Table) -> bool:
    # A JSON document, such as a data set's description, may be parsed as a table of one row.
    if not isinstance(table, InspectedShard):
        return False
    return table.shard.row_count > 1 and table.shard.columns.caption is not None


def _has_caption_header(file: UnpairedFile) -> bool:
    first_line = file.sample.partition("\n")[0]
    is_tabular = infer_file_type(file.member.name) is FileType.TABULAR
    return is_tabular and "caption" in map(infer_role, re.split(r'[",;|\t\r]', first_line))


def _is_name_list(file: UnpairedFile, mentions: set[ImageFile]) -> bool:
    """Return whether a file only lists images, as a split or a list of checksums does."""
    if infer_file_type(file.member.name) is FileType.JSON:
        return False
    lines = [_CHECKSUM_PATTERN.sub("", line).strip() for line in file.sample.splitlines()]
    names = {get_file_name(image.url) for image in mentions}
    names |= {split_extension(name)[0] for name in names}
    is_name = [get_file_name(line) in names or not re.search(r"[\s,;|]", line) for line in lines]
    return 2 * sum(is_name) > len(lines)


def _describe_unread_file(
    state: DiscoveryState, url: str, content: str, table: _Table, file: UnpairedFile | None
) -> str:
    name, cause, remedy = state.listing.get_relative_name(url), "", "Read it with --metadata-sql"
    if file and file.per_image_count:
        name = f"{name}, like {format_count(file.per_image_count - 1, 'other file')},"
        if file.is_beside_image:
            extension = split_extension(url)[1]
            remedy = f"Pass --caption-column {'FIELD' if extension == 'json' else extension}"
    elif isinstance(table, Exception):
        cause = f" ({describe_error(table)})"
    elif table and table.shard.read_error:
        cause = f" ({table.shard.read_error})"
    elif table and _has_captions(table):
        cause = " (its rows name none of the images)"
        remedy = (
            "Select its paths with --image-column or --id-column, build them with --metadata-sql"
        )
    elif table and table.shard.row_count > 1:
        cause = f" (columns: {format_columns(table.description.available_columns)})"
        remedy = "Select a column with --caption-column or --label-column, use --metadata-sql"
    return (
        f"{name} appears to hold the images' {content}, but would not be used{cause}. {remedy}, or "
        "pass --caption-column none to scan without it."
    )
