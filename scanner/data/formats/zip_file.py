"""Lists the members of a ZIP file, and decodes one without reading the central directory again."""

import io
import posixpath
import struct
import zipfile
from collections.abc import Iterator
from typing import IO

from scanner.data.errors import ShardError
from scanner.data.member import GZIP_SUFFIX, Member, MemberSpan

LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the sizes of the name and of the extra field
MAX_LOCAL_HEADER_BYTES = LOCAL_HEADER.size + 2 * 0xFFFF
ENCRYPTED_FLAG, UTF8_FLAG = 1, 1 << 11
DEFLATE64_METHOD = 9


def list_zip_members(file: IO[bytes]) -> Iterator[Member]:
    """Yield the files of a ZIP archive, in the order in which they are stored.

    Raises:
        ShardError: The archive is truncated or encrypted, or Python cannot decompress it.
    """
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ShardError(f"the ZIP file is truncated, or is another format ({error})") from error
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    stop_offsets = [*(entry.header_offset for entry in entries[1:]), archive.start_dir]
    for entry, stop in zip(entries, stop_offsets, strict=False):
        if entry.flag_bits & ENCRYPTED_FLAG or entry.compress_type == DEFLATE64_METHOD:
            problem = "is encrypted" if entry.flag_bits & ENCRYPTED_FLAG else "uses Deflate64"
            raise ShardError(f"the ZIP file {problem}: extract it")
        name = entry.filename.replace("\\", "/")
        if not (entry.flag_bits & UTF8_FLAG) and entry.filename == entry.orig_filename:
            # macOS writes UTF-8 without the flag.
            utf8_name = name.encode("cp437").decode(errors="replace")
            name = name if "\ufffd" in utf8_name else utf8_name
        if not name.endswith("/"):
            span = min(stop - entry.header_offset, MAX_LOCAL_HEADER_BYTES + entry.compress_size)
            yield Member(
                posixpath.normpath(name).lstrip("/"),
                entry.file_size,
                offset=entry.header_offset,
                encoding=f"{span} {entry.compress_type} {entry.compress_size} {entry.CRC}",
            )


def get_stored_size(member: MemberSpan) -> int:
    """Return the number of bytes that any archive has for `member`, from its offset."""
    zip_encoding = member.encoding.removesuffix(GZIP_SUFFIX)
    return int(zip_encoding.partition(" ")[0]) if zip_encoding else member.size


def decode_zip_member(data: bytes, encoding: str, size: int) -> bytes:
    """Return the `size` bytes of a member, given its local header and its data.

    Raises:
        zipfile.BadZipFile: The checksum differs. A decompressor raises errors of its own.
    """
    entry, stream = zipfile.ZipInfo("a member"), io.BytesIO(data)
    entry.file_size = size
    _, entry.compress_type, entry.compress_size, entry.CRC = map(int, encoding.split())
    stream.seek(LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(data)))
    return zipfile.ZipExtFile(stream, "r", entry).read(size + 1)
