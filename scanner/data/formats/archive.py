"""Reads the members of a tar or ZIP file by their offsets."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import IO, Any, cast

from scanner.data.errors import (
    FILE_CHANGED_MESSAGE,
    ShardError,
    translate_read_errors,
    validate_file_header,
)
from scanner.data.file_types import has_tar_signature
from scanner.data.formats.zip_file import decode_zip_member, get_stored_size
from scanner.data.member import GZIP_SUFFIX, NO_OFFSET, MemberSpan
from scanner.data.source import OpenSourceFile, SourceFile
from scanner.schema import Status
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest

DIGESTED_BYTES = 16 << 10
REMOTE_BUFFER_BYTES = 8 << 20
MAX_COALESCED_GAP_BYTES = 256 << 10  # reading a smaller gap is faster than another request
DECOMPRESSORS_BY_MAGIC: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: import_module("compression.zstd").open(file),  # Python 3.14
}

ByteSpan = tuple[int, int]  # offset and size


def identify_archive(location: Location, size: int) -> SourceFile:
    """Identify an archive by its `size` and its first `DIGESTED_BYTES`.

    Raises:
        ShardError: The file is empty, a Git LFS pointer or a web page.
    """
    validate_file_header(header := location.read_prefix(DIGESTED_BYTES))
    return SourceFile(location, size, compute_digest(header))


class ArchiveReader(ExitStack):
    """An open archive. In a compressed tar, offsets refer to the uncompressed stream."""

    def __init__(self, source: SourceFile, *, sequential: bool = False) -> None:
        """Open an archive.

        Args:
            source: The archive at discovery.
            sequential: Whether the entire file will be read, which enables remote read-ahead.

        Raises:
            ShardError: The file has changed since discovery.
        """
        super().__init__()
        opened = OpenSourceFile(source)
        self.source = source
        self.check_unchanged = opened.check_unchanged
        self.file: IO[bytes] = self.enter_context(opened.file)
        header = self.file.read(DIGESTED_BYTES)
        if (opened.size, compute_digest(header)) != (source.size, source.digest):
            self.close()
            raise ShardError(FILE_CHANGED_MESSAGE)
        self.file.seek(0)
        self.is_zip = source.location.name.lower().endswith(".zip") and not has_tar_signature(
            header
        )
        open_decompressed = _find_decompressor(header)
        if (sequential or open_decompressed) and not source.location.is_local:
            self.file = io.BufferedReader(cast(Any, self.file), REMOTE_BUFFER_BYTES)
        if open_decompressed:
            self.file = self.enter_context(open_decompressed(self.file))

    def read_span(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the archive is truncated."""
        with suppress(EOFError):
            self.file.seek(offset)
            return self.file.read(size)
        return b""

    def read_members(self, members: Sequence[MemberSpan]) -> list[bytes | Status | ShardError]:
        """Return each member's content, the status of one that is not read, or its error."""
        spans = {
            member: (member.offset, get_stored_size(member))
            for member in members
            if member.offset != NO_OFFSET and member.size <= member.max_bytes
        }
        contents = self._read_spans(spans.values())

        def get_content(member: MemberSpan) -> bytes | Status | ShardError:
            if member not in spans:
                return Status.NOT_FOUND if member.offset == NO_OFFSET else Status.TOO_LARGE
            if len(data := contents[spans[member]]) < spans[member][1]:
                return Status.TRUNCATED
            try:
                return _decompress_member(data, member) if member.encoding else data
            except ShardError as error:
                return error

        return [*map(get_content, members)]

    def _read_spans(self, spans: Iterable[ByteSpan]) -> dict[ByteSpan, bytes]:
        """Return the bytes of each span, coalescing nearby spans into one read."""
        groups: list[list[ByteSpan]] = []
        for span in sorted({*spans}):
            if not groups or span[0] - sum(groups[-1][-1]) > MAX_COALESCED_GAP_BYTES:
                groups.append([])
            groups[-1].append(span)
        contents = {}
        for group in groups:
            start, stop = group[0][0], max(map(sum, group))
            data = self.read_span(start, stop - start)
            for offset, size in group:
                if data:
                    contents[offset, size] = data[offset - start : offset - start + size]
                else:  # a read that reaches the truncation of a compressed tar returns nothing
                    contents[offset, size] = self.read_span(offset, size)
        return contents


@translate_read_errors()
def _decompress_member(data: bytes, member: MemberSpan) -> bytes | Status:
    if zip_encoding := member.encoding.removesuffix(GZIP_SUFFIX):
        data = decode_zip_member(data, zip_encoding, member.size)
    if member.encoding.endswith(GZIP_SUFFIX):
        data = gzip.open(io.BytesIO(data)).read(member.max_bytes + 1)  # noqa: SIM115
    return data if len(data) <= member.max_bytes else Status.TOO_LARGE


def _find_decompressor(header: bytes) -> Any:
    if has_tar_signature(header):  # the first member's name could match a magic number
        return None
    for magic, open_decompressed in DECOMPRESSORS_BY_MAGIC.items():
        if header.startswith(magic):
            return open_decompressed
    return None
