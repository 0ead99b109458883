"""The files that belong to no row, and so may hold captions or labels that were not read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from heapq import nlargest
from typing import NamedTuple

from scanner.data.errors import ShardError, translate_read_errors
from scanner.data.file_types import FileType, get_file_name, infer_file_type, split_extension
from scanner.data.listing import FileListing
from scanner.data.member import Member
from scanner.data.sample_keys import get_sample_key
from scanner.storage.location import Location

MAX_SAMPLED_FILES = 64
SAMPLE_BYTES = 32 << 10  # from each end of a file
# Files with these extensions accompany images, but hold neither captions nor labels.
IGNORED_EXTENSIONS = {"xmp", "aae", "url", "md5", "sha1", "sha256", "md", "py", "log", "crc"}
IGNORED_STEMS = {"readme", "license", "licence", "notice"}
ANNOTATION_NAME_PATTERN = re.compile(
    r"(^|[\W_])(captions?|annotations?|prompts|descriptions)([\W_\d]|$)", re.IGNORECASE
)

_TEXT_TYPES = (FileType.TABULAR, FileType.JSON, FileType.TEXT)


class UnpairedFile(NamedTuple):
    """A file that may describe images.

    Attributes:
        member: The file.
        per_image_count: If it is named like an image, the number of such files with its extension,
            for which it stands. Otherwise 0.
        is_beside_image: Whether it is also in that image's directory.
        sample: The text of its start and its end, or "" if it is binary.
    """

    member: Member
    per_image_count: int = 0
    is_beside_image: bool = False
    sample: str = ""


def list_unpaired_files(
    listing: FileListing, used_urls: Collection[str], image_urls: Collection[str]
) -> list[UnpairedFile]:
    """Apply `select_unpaired_files` to the listed files, other than `used_urls`, by URL."""
    files = (
        Member(url, size)
        for url, size in listing.get_sizes(*_TEXT_TYPES, FileType.OTHER, FileType.UNKNOWN).items()
        # The listing demotes the files that belong to a table, or are marked as temporary.
        if url not in used_urls
        and (
            listing.file_types[url] in _TEXT_TYPES
            or infer_file_type(url) in (FileType.OTHER, FileType.UNKNOWN)
        )
    )
    return select_unpaired_files(files, image_urls)


def select_unpaired_files(
    files: Iterable[Member], image_names: Collection[str]
) -> list[UnpairedFile]:
    """Return the `files` that may describe any of `image_names`, without their samples."""
    files = [
        file
        for file in files
        if (parts := split_extension(get_file_name(file.name).lower()))[0] not in IGNORED_STEMS
        and parts[1] not in IGNORED_EXTENSIONS
    ]
    image_keys = {split_extension(name)[0] for name in image_names} if files else set()
    image_stems = {*map(get_file_name, image_keys)}
    tables, per_image_files = [], defaultdict(list)
    for file in files:
        name, key = get_file_name(file.name), get_sample_key(file.name)
        file_type, extension = infer_file_type(name), split_extension(name)[1]
        is_table = file_type in (FileType.TABULAR, FileType.PARQUET)
        if not is_table and get_file_name(key) in image_stems:
            per_image_files[extension, key in image_keys].append(file)
        elif (
            is_table
            or file_type in _TEXT_TYPES
            or extension == "xml"
            or ANNOTATION_NAME_PATTERN.search(name)
        ):
            tables.append(UnpairedFile(file))
    return tables + [
        UnpairedFile(max(group, key=lambda file: file.size), len(group), is_beside_image)
        for (_, is_beside_image), group in per_image_files.items()
    ]


def select_largest_files(files: Iterable[UnpairedFile]) -> list[UnpairedFile]:
    """Return the `MAX_SAMPLED_FILES` that are most likely to describe many images."""
    return nlargest(MAX_SAMPLED_FILES, files, lambda file: (file.per_image_count, file.member.size))


def read_sample(listing: FileListing, url: str) -> str:
    """Return the result of `decode_sample` for a listed file, or "" if it cannot be read."""
    size = listing.versions[url].size
    ranges = [(0, min(size, SAMPLE_BYTES)), (max(size - SAMPLE_BYTES, SAMPLE_BYTES), size)]
    with suppress(ShardError), translate_read_errors():
        ranges = [(start, stop) for start, stop in ranges if start < stop]
        return decode_sample(*Location(url).read_ranges(ranges)) if size else ""
    return ""


def decode_sample(head: bytes, tail: bytes = b"") -> str:
    """Return the text of a file's first and last bytes, or "" if they are binary."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return head.decode("utf-16", "replace")
    return "" if b"\0" in head else b"\n".join([head, tail]).decode("utf-8-sig", "replace")
