"""Builds the index of a tar or ZIP file."""

from collections.abc import Iterable
from typing import NamedTuple

from scanner.data.columns import ColumnOptions
from scanner.data.decoding.decoder import has_image_signature
from scanner.data.errors import AmbiguousColumnError, ShardError, translate_read_errors
from scanner.data.file_types import (
    FileType,
    infer_file_type,
    is_hidden,
    is_metadata_file,
    split_extension,
)
from scanner.data.formats.archive import ArchiveReader
from scanner.data.formats.members import MAX_JSON_BYTES, join_members, parse_json_fields
from scanner.data.formats.tar import visit_tar_members
from scanner.data.formats.zip_file import list_zip_members
from scanner.data.index import ShardContents, get_index_name, serialize_index
from scanner.data.member import GZIP_SUFFIX, Member
from scanner.data.source import SourceFile
from scanner.data.unpaired_files import (
    SAMPLE_BYTES,
    UnpairedFile,
    decode_sample,
    select_largest_files,
    select_unpaired_files,
)
from scanner.schema import MAX_TABULAR_FILE_BYTES
from scanner.storage.location import Location
from scanner.utils.concurrency import ContextThreadPoolExecutor

INDEX_WRITER_THREADS = 4
MAX_SNIFFED_MEMBER_BYTES = 16 << 20


class ArchiveSource(NamedTuple):
    """An archive at discovery, and the key of its index."""

    source: SourceFile
    index_key: str


def write_archive_indexes(
    archives: Iterable[ArchiveSource], index_directory: Location, column_options: ColumnOptions
) -> None:
    """Build and write the index of each archive, as a worker does for the driver.

    An archive that cannot be indexed is skipped. Discovery then finds no index for it, tries to
    build one itself, and reports the error.

    Args:
        archives: The archives to index.
        index_directory: The `directory` of the driver's `IndexCache`.
        column_options: The options from which the index keys were computed.

    Raises:
        StorageError: An index cannot be written, or the storage does not respond.
    """
    # Writing is mostly I/O wait, so it overlaps with reading the next archive.
    with ContextThreadPoolExecutor(INDEX_WRITER_THREADS) as executor:
        writes = []
        for source, index_key in archives:
            try:
                with translate_read_errors():
                    data = serialize_index(read_archive(source, column_options))
            except (ShardError, AmbiguousColumnError):
                continue
            index_file = index_directory / get_index_name(index_key)
            writes.append(executor.submit(index_file.write_bytes, data))
    for write in writes:
        write.result()


def read_archive(source: SourceFile, column_options: ColumnOptions) -> ShardContents:
    """Read the headers and JSON files of an archive, and join its members into rows.

    Returns:
        The rows. A corrupt or truncated tar has its remaining rows and a `read_error`.

    Raises:
        ShardError: No member is readable, or the file has changed since discovery.
        AmbiguousColumnError: The user must name a column.
    """
    with ArchiveReader(source, sequential=True) as reader:
        members, read_error = list_members(reader, column_options)
        (rows, description), unused_members = join_members(members, column_options, in_archive=True)
        unpaired_files = []
        if not (description.columns.image and description.columns.caption):
            image_names = [member.name for member in members if member.is_image]
            if not image_names:  # its Parquet files are shards, not tables of captions
                unused_members = [
                    m for m in unused_members if infer_file_type(m.name) is not FileType.PARQUET
                ]
            files = select_unpaired_files(unused_members, image_names)
            unpaired_files = _add_samples(reader, files)
    layout = "ZIP" if reader.is_zip else "tar"
    return ShardContents(
        rows,
        description._replace(layout=layout, read_error=read_error, unpaired_files=unpaired_files),
    )


def list_members(
    reader: ArchiveReader, column_options: ColumnOptions
) -> tuple[list[Member], str | None]:
    """List the files and links in an archive, except hidden ones.

    Args:
        reader: The archive, opened for sequential reading.
        column_options: Determines which fields of the JSON members are retained.

    Returns:
        The members in file order, and the first error if a tar is only partly readable.

    Raises:
        ShardError: No member is readable, or the file has changed since discovery.
    """
    members: list[Member] = []
    requested_names = column_options.normalized_names
    is_image_extension: dict[str, bool] = {}  # for unknown extensions, by sniffing

    def add_member(member: Member) -> None:
        name, size, _, offset, encoding, json_fields = member
        if is_hidden(name):
            return
        if name.lower().endswith(GZIP_SUFFIX):
            name, encoding = name[: -len(GZIP_SUFFIX)], encoding + GZIP_SUFFIX
            member = member._replace(encoding=encoding)
        file_type, extension = infer_file_type(name), split_extension(name)[1]
        if file_type is FileType.UNKNOWN and size and extension not in is_image_extension:
            header = (
                _read_content(reader, member, MAX_SNIFFED_MEMBER_BYTES)
                if encoding
                else reader.read_span(offset, min(size, 64))
            )
            is_image_extension[extension] = has_image_signature(header[:64])
        elif file_type is FileType.JSON:
            data = _read_content(reader, member, MAX_JSON_BYTES)
            json_fields = parse_json_fields(data, requested_names)
        is_image = file_type is FileType.IMAGE or is_image_extension.get(extension, False)
        members.append(Member(name, size, is_image, offset, encoding, json_fields))

    read_error = None
    if reader.is_zip:
        for member in list_zip_members(reader.file):
            add_member(member)
    else:
        read_error = visit_tar_members(reader, add_member)
    reader.check_unchanged()
    if read_error and not members:
        raise ShardError(read_error)
    return members, read_error


def _read_content(reader: ArchiveReader, member: Member, max_bytes: int) -> bytes:
    (content,) = reader.read_members([member.get_span(max_bytes)])
    return content if isinstance(content, bytes) else b""


def _add_samples(reader: ArchiveReader, files: list[UnpairedFile]) -> list[UnpairedFile]:
    """Return each `metadata.csv`, which needs no sample, and the largest of the other files."""
    metadata_files = [file for file in files if is_metadata_file(file.member.name)]
    other_files = select_largest_files(
        file for file in files if not is_metadata_file(file.member.name)
    )
    other_files.sort(key=lambda file: file.member.offset)
    unsampled_files = [
        UnpairedFile(file.member._replace(json_fields=None)) for file in metadata_files
    ]
    return unsampled_files + [_add_sample(reader, file) for file in other_files]


def _add_sample(reader: ArchiveReader, file: UnpairedFile) -> UnpairedFile:
    content = _read_content(reader, file.member, MAX_TABULAR_FILE_BYTES)
    tail = content[max(len(content) - SAMPLE_BYTES, SAMPLE_BYTES) :]
    sample = decode_sample(content[:SAMPLE_BYTES], tail)
    return file._replace(member=file.member._replace(json_fields=None), sample=sample)
