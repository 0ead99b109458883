"""The files within an archive or a directory shard."""

from typing import Any, NamedTuple

NO_OFFSET = -1  # the offset of a file that is not in the archive
GZIP_SUFFIX = ".gz"


class MemberSpan(NamedTuple):
    """The fields of a `Member` that locate its content, and the largest size that is read."""

    offset: int
    size: int
    encoding: str
    max_bytes: int


class Member(NamedTuple):
    """A file in an archive or in a directory shard.

    Attributes:
        name: The path within the archive, without `GZIP_SUFFIX`, or else relative to the listing's
            common parent.
        size: The size in bytes, once extracted.
        is_image: Whether its extension or its magic bytes are those of an image.
        offset: The offset of its data in the uncompressed tar, of its local header in a ZIP file,
            or `NO_OFFSET`.
        encoding: The parameters of a ZIP member, followed by `GZIP_SUFFIX` if the name had it.
        json_fields: The result of `parse_json_fields`, if it is a JSON file that was read.
    """

    name: str
    size: int
    is_image: bool = False
    offset: int = 0
    encoding: str = ""
    json_fields: dict[str, Any] | None = None

    def get_span(self, max_bytes: int) -> MemberSpan:
        """Return a request for the member's content, unless it exceeds `max_bytes`."""
        return MemberSpan(self.offset, self.size, self.encoding, max_bytes)
