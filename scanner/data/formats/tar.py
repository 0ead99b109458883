"""Lists the members of a tar in one sequential pass."""

import gzip
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from scanner.data.errors import ShardError
from scanner.data.formats.archive import ArchiveReader
from scanner.data.member import NO_OFFSET, Member
from scanner.errors import describe_error

MAX_PADDING_BYTES = 1 << 20  # more zeros than this indicate an incomplete, preallocated download
# Indexes store these messages, so changing one requires a new INDEX_VERSION.
TRUNCATED_MESSAGE = "the tar is cut short"
CORRUPT_STREAM_MESSAGE = "the tar is damaged: {error}"
CORRUPT_HEADER_MESSAGE = "the tar is damaged after byte {offset:,}, and rows there are lost"


def visit_tar_members(reader: ArchiveReader, add_member: Callable[[Member], None]) -> str | None:
    """Call `add_member` with each file and link in order, while the reader is at its content.

    Returns:
        The first error, if the tar is only partly readable.

    Raises:
        ShardError: The file is not a tar.
    """
    parser = _MemberParser(reader, add_member)
    parser.parse_members()
    return parser.read_error


class _MemberParser:
    """Lists members, and detects the truncation or corruption at which tarfile just stops."""

    def __init__(self, reader: ArchiveReader, add_member: Callable[[Member], None]) -> None:
        self.read_error: str | None = None
        self._reader = reader
        self._add_member = add_member
        self._spans_by_name: dict[str, tuple[int, int]] = {}

    def parse_members(self) -> None:
        try:
            self._parse_entries()
        except (tarfile.ReadError, EOFError):
            self._record_error(TRUNCATED_MESSAGE)
        except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
            self._record_error(CORRUPT_STREAM_MESSAGE.format(error=describe_error(error)))

    def _record_error(self, message: str) -> None:
        self.read_error = self.read_error or message

    def _parse_entries(self) -> None:
        try:
            tar = tarfile.TarFile(fileobj=self._reader.file)
        except tarfile.ReadError as error:
            header = self._reader.read_span(0, 4 * tarfile.BLOCKSIZE)
            is_short = len(header) < 4 * tarfile.BLOCKSIZE
            is_truncated = is_short and (not header or b"\0" in header[:100])
            raise ShardError(TRUNCATED_MESSAGE if is_truncated else "not a tar file") from error
        while True:
            while entry := tar.next():
                cast(Any, tar).members.clear()  # tarfile would retain every header
                self._add_entry(entry)
            if (offset := self._find_next_header(tar.offset)) is None:
                return
            tar.offset = offset

    def _find_next_header(self, start_offset: int) -> int | None:
        """Skip corrupt blocks, and the end-of-archive padding between concatenated tars."""
        file = self._reader.file
        offset, is_padding = start_offset, True
        file.seek(start_offset)
        while len(block := file.read(tarfile.BLOCKSIZE)) == tarfile.BLOCKSIZE:
            if block.count(0) < len(block):
                with suppress(tarfile.HeaderError):
                    if offset > start_offset:
                        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
                        break
                is_padding = False
            offset += tarfile.BLOCKSIZE
        is_at_end = len(block) < tarfile.BLOCKSIZE
        if not is_padding or offset - start_offset > MAX_PADDING_BYTES:
            self._record_error(CORRUPT_HEADER_MESSAGE.format(offset=start_offset))
        elif is_at_end and offset == start_offset:
            self._record_error(TRUNCATED_MESSAGE)
        return None if is_at_end else offset

    def _add_entry(self, entry: tarfile.TarInfo) -> None:
        name, span = posixpath.normpath(entry.name).lstrip("/"), (entry.offset_data, entry.size)
        if entry.islnk() or entry.issym():
            link_base = posixpath.dirname(name) if entry.issym() else ""
            target_name = posixpath.normpath(posixpath.join(link_base, entry.linkname))
            span = self._spans_by_name.get(target_name, (NO_OFFSET, 0))
        elif not entry.isfile():
            return
        self._spans_by_name[name] = span
        self._add_member(Member(name, size=span[1], offset=span[0]))
