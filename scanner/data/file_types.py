"""Classification of input files by their paths."""

import os
import re
from enum import Enum, auto


class FileType(Enum):
    """The type of an input file. Types that are more likely to be a shard come first."""

    PARQUET = auto()
    ARROW = auto()
    ARCHIVE = auto()  # tar or ZIP
    TABULAR = auto()  # CSV, TSV or JSON Lines
    IMAGE = auto()
    TEXT = auto()
    JSON = auto()
    OTHER = auto()
    UNKNOWN = auto()  # must be determined from the file's magic bytes


_EXTENSIONS_BY_TYPE = {
    FileType.PARQUET: "parquet parq pq",
    FileType.ARROW: "arrow arrows feather",
    FileType.ARCHIVE: "tar tgz tbz2 txz tzst zip",
    FileType.TABULAR: "csv tsv jsonl ndjson",
    FileType.IMAGE: "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif heic heif hif jp2 ppm "
    "pgm pbm pnm ico",
    FileType.TEXT: "txt caption cap cls token",
    FileType.JSON: "json",
    # Partial downloads and backups are listed because they have the magic bytes of a shard.
    FileType.OTHER: "crc md py yaml yml xml log npy npz db idx lock tmp part partial incomplete "
    "crdownload bak old orig avro puffin lance manifest txn",
}
_TYPE_BY_EXTENSION = {
    extension: file_type
    for file_type, extensions in _EXTENSIONS_BY_TYPE.items()
    for extension in extensions.split()
}
_COMPRESSED_TAR_PATTERN = re.compile(r"\.tar\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_HIDDEN_PATTERN = re.compile(r"(^|/)(\.[^/.]|__MACOSX/|@eaDir/|_temporary/)")
_UNDERSCORE_PREFIX_PATTERN = re.compile(r"(^|/)_[^/=]*(/|$)")


def split_extension(path: str) -> tuple[str, str]:
    """Return `path` without its last extension, and that extension in lowercase with no dot."""
    stem, dot, extension = path.rpartition(".")
    return (stem, extension.lower()) if dot and "/" not in extension else (path, "")


def get_parent_url(url: str) -> str:
    """Return `url` up to its last slash, without the cost of creating a `Location`."""
    return url.rpartition("/")[0]


def get_file_name(url: str) -> str:
    """Return `url` after its last slash."""
    return url.rpartition("/")[2]


def escape_path(path: str) -> str:
    """Return `path` as valid Unicode, with backslash escapes for bytes that are not UTF-8."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def infer_file_type(path: str) -> FileType:
    """Return the file type that the extension of `path` implies, or `FileType.UNKNOWN`."""
    stem, extension = split_extension(path)
    if file_type := _TYPE_BY_EXTENSION.get(extension):
        return file_type
    if _COMPRESSED_TAR_PATTERN.search(path):
        return FileType.ARCHIVE
    is_compressed_table = extension == "gz" and infer_file_type(stem) is FileType.TABULAR
    return FileType.TABULAR if is_compressed_table else FileType.UNKNOWN


def get_stem(path: str) -> str:
    """Return `path` without its extension, which has two parts in `a.tar.gz` or `a.csv.gz`."""
    stem, extension = split_extension(path)
    return split_extension(stem)[0] if extension in ("gz", "bz2", "xz", "zst") else stem


def is_hidden(path: str) -> bool:
    """Return whether `path` has a dotfile component or a system directory such as `__MACOSX`."""
    return bool(_HIDDEN_PATTERN.search(path))


def has_underscore_prefix(path: str) -> bool:
    """Return whether a component of `path` starts with `_` and is not a `key=value` partition.

    Spark, Hive and Arrow use such names for marker files and incomplete shards.
    """
    return bool(_UNDERSCORE_PREFIX_PATTERN.search(path))


def is_metadata_file(path: str) -> bool:
    """Return whether `path` is a CSV, TSV or JSON file whose stem is `metadata`."""
    stem = get_stem(get_file_name(path))
    return stem.lower() == "metadata" and infer_file_type(path) in (FileType.TABULAR, FileType.JSON)


def has_tar_signature(header: bytes) -> bool:
    """Return whether a file that starts with `header` is an uncompressed tar."""
    return header[257:262] == b"ustar"
