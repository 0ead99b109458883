"""Shards of image files: one per directory, with the sidecar files of its images."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from scanner.data.allowed_roots import AllowedRoots
from scanner.data.columns import ColumnOptions
from scanner.data.file_types import FileType, get_parent_url, split_extension
from scanner.data.formats.members import MAX_JSON_BYTES, join_members, parse_json_fields
from scanner.data.index import ShardContents
from scanner.data.listing import FileListing
from scanner.data.member import Member
from scanner.data.paths import read_allowed_file
from scanner.data.sample_keys import assign_sample_keys
from scanner.utils.concurrency import map_in_threads

# Each shard has its own output files, so numerous small sibling directories share one shard.
SMALL_DIRECTORY_IMAGE_COUNT = 32
MAX_SMALL_DIRECTORIES = 100

SidecarFiles = dict[str, list[str]]  # URLs, by the URL of their image without its extension


def group_sidecar_files(listing: FileListing, other_urls: Collection[str]) -> SidecarFiles:
    """Group `other_urls`, and the listing's masks, by the image that they accompany."""
    image_urls = listing.select_urls(FileType.IMAGE) if other_urls else []
    keys = assign_sample_keys(image_urls, other_urls, in_archive=False)
    mask_urls = [url for url in image_urls if "." in keys[url].column]
    urls_by_key = defaultdict(list)
    for url in sorted([*other_urls, *mask_urls]):
        urls_by_key[keys[url].key].append(url)
    return dict(urls_by_key)


def list_sidecar_files(image_urls: Iterable[str], sidecar_files: SidecarFiles) -> set[str]:
    """Return the URLs in `sidecar_files` that belong to any of `image_urls`."""
    return {url for image in image_urls for url in sidecar_files.get(split_extension(image)[0], ())}


def group_images_by_shard(image_urls: Iterable[str], listing: FileListing) -> dict[str, list[str]]:
    """Assign each image to a shard.

    Args:
        image_urls: Images in `listing`.
        listing: No shard is placed above its `common_parent`.

    Returns:
        The images by directory URL. If a directory has more than `MAX_SMALL_DIRECTORIES` small
        subdirectories, their images are assigned to it.
    """
    shards = defaultdict(list)
    for url in image_urls:
        shards[get_parent_url(url)].append(url)
    subdirectories = defaultdict(list)
    for directory in shards:
        subdirectories[get_parent_url(directory)].append(directory)
    for parent in sorted(subdirectories, key=len, reverse=True):
        small_directories = [
            directory
            for directory in subdirectories[parent]
            if len(shards[directory]) < SMALL_DIRECTORY_IMAGE_COUNT
        ]
        is_within_input = f"{parent}/".startswith(listing.common_parent)
        if len(small_directories) > MAX_SMALL_DIRECTORIES and is_within_input:
            for directory in small_directories:
                shards[parent] += shards.pop(directory)
    return dict(shards)


def read_image_directory(
    file_urls: list[str],
    listing: FileListing,
    column_options: ColumnOptions,
    allowed_roots: AllowedRoots,
) -> ShardContents:
    """Join the files of a directory shard into rows.

    Images and text files are left for workers to read. JSON files are read only if there is no
    text file, or if a column is requested.

    Args:
        file_urls: The shard's images and sidecar files.
        listing: Provides their types and sizes.
        column_options: The columns that the user requested.
        allowed_roots: A JSON file that resolves outside them is not read.

    Returns:
        One row per image.

    Raises:
        AmbiguousColumnError: The user must name a column.
    """
    file_types, requested_names = listing.file_types, column_options.normalized_names

    def read_json_fields(url: str) -> dict[str, Any]:
        if 0 < listing.versions[url].size <= MAX_JSON_BYTES:
            content = read_allowed_file(url, MAX_JSON_BYTES, allowed_roots)
            if isinstance(content, bytes):
                return parse_json_fields(content, requested_names)
        return {}

    fields_by_url = {}
    if requested_names or not any(file_types[url] is FileType.TEXT for url in file_urls):
        urls = [url for url in file_urls if file_types[url] is FileType.JSON]
        fields_by_url = dict(zip(urls, map_in_threads(read_json_fields, urls), strict=True))
    members = [
        Member(
            name=url[len(listing.common_parent) :],
            size=listing.versions[url].size,
            is_image=file_types[url] is FileType.IMAGE,
            json_fields=fields_by_url.get(url),
        )
        for url in file_urls
    ]
    (rows, description), _ = join_members(members, column_options, in_archive=False)
    return ShardContents(rows, description._replace(layout="image directory"))
