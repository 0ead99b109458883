"""Reads the rows of any shard in one format, fetching the values that are separate files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from scanner.data.arrow_types import MEMBER_TYPE, is_string_type
from scanner.data.cells import decode_inline_file, get_column, is_data_uri
from scanner.data.conversion import decode_caption, normalize_text_file, to_raw_values, to_text
from scanner.data.errors import FILE_CHANGED_MESSAGE, ShardError, translate_read_errors
from scanner.data.formats.archive import ArchiveReader
from scanner.data.index import READ_ERROR_COLUMN, get_table_columns
from scanner.data.member import Member, MemberSpan
from scanner.data.paths import PathResolver, read_allowed_file, read_referenced_image
from scanner.data.shard import Shard
from scanner.data.source import SourceFile
from scanner.data.table import BYTES_PER_READ, RowBatch, TableReader
from scanner.errors import OutageError, describe_error
from scanner.schema import MAX_CAPTION_BYTES, MAX_FILE_BYTES, Status
from scanner.utils.concurrency import map_in_threads

ESTIMATED_FILE_BYTES = 1 << 20
KEPT_COLUMNS_BATCH_SIZE = 4096


class SourceRow(NamedTuple):
    """An input row before decoding. All fields except `image` are stored columns of `FEATURES`.

    Attributes:
        shard: The shard's name.
        row: The index in the shard.
        id: The value of the ID column, else the image's path, else `shard:row`.
        image: The encoded image, or why there is none. It is `ok` in a caption-only dataset.
        caption: The decoded caption.
        caption_fault: The `audit` reason if the caption is too long or is not UTF-8.
        expects_caption: Whether a null or blank caption counts as `caption_empty`.
        label: The label as text.
        label_name: The name that the shard's metadata gives an integer label.
        damage: The error message if the row could not be read from its shard.
    """

    shard: str
    row: int
    id: str
    image: bytes | Status
    caption: str | None = None
    caption_fault: str | None = None
    expects_caption: bool = False
    label: str | None = None
    label_name: str | None = None
    damage: str | None = None


class _MemberReference(NamedTuple):
    """A cell whose value is a member of an archive, or a file of a directory shard."""

    name: bytes
    offset: int
    size: int
    encoding: str
    is_text: bool

    @property
    def max_bytes(self) -> int:
        return MAX_CAPTION_BYTES if self.is_text else MAX_FILE_BYTES


class _PathReference(NamedTuple):
    """A cell whose value is the image at a path."""

    path: str
    size: int = ESTIMATED_FILE_BYTES


class _ReadFailure(NamedTuple):
    message: str


_REFERENCE_TYPES = (_MemberReference, _PathReference)
_FetchResult = bytes | Status | _ReadFailure


def create_unread_row(
    shard: Shard, row: int, status: Status, read_error: str | None = None
) -> SourceRow:
    """Return a placeholder, with the ID `shard:row`, for a row whose values were not read."""
    return SourceRow(shard.name, row, f"{shard.name}:{row}", status, damage=read_error)


class ShardReader:
    """Reads rows from shards of any format.

    It is not thread-safe. It retains its position in the last file, so requesting rows in ascending
    order is fastest. Read errors are reported in the results. The only one that its methods raise
    is `OutageError`, when the storage does not respond.
    """

    def __init__(self) -> None:
        self._table_reader = TableReader()
        self._archive_reader: ArchiveReader | None = None

    def read_rows(
        self, shard: Shard, rows: Sequence[int], *, include_images: bool
    ) -> Iterator[SourceRow]:
        """Read rows of one shard.

        Args:
            shard: The shard to read.
            rows: Row indices in ascending order.
            include_images: If false, each row is read as if its image were null.

        Returns:
            An iterator over exactly `rows`.
        """
        results = self.read_rows_with_files(shard, rows, {}, include_images=include_images)
        return (source_row for source_row, _ in results)

    def read_rows_with_files(
        self,
        shard: Shard,
        rows: Sequence[int],
        members_by_row: Mapping[int, Sequence[Member]],
        *,
        include_images: bool = True,
    ) -> Iterator[tuple[SourceRow, Sequence[bytes | Status]]]:
        """Read rows together with additional files, in a single pass over an archive.

        Args:
            shard: The shard to read.
            rows: Row indices in ascending order.
            members_by_row: The additional files of every row in `rows`, or an empty mapping.
            include_images: If false, each row is read as if its image were null.

        Yields:
            Each row, with the unmodified bytes or the status of each of its additional files.
            Those values are valid only if the row has no read error.
        """
        table_columns = get_table_columns(shard)
        column_names = [
            table_columns.image if include_images else None,
            table_columns.caption,
            table_columns.id,
            table_columns.label,
            READ_ERROR_COLUMN if shard.has_index else None,
        ]
        stored_names = sorted({*filter(None, column_names)})
        for batch in self._table_reader.read(shard.table, stored_names, rows):
            if batch.values is None:
                for row in batch.rows:
                    yield create_unread_row(shard, row, Status.UNREADABLE, batch.read_error), ()
                continue
            images, *text_arrays = (_get_array(batch, name) for name in column_names)
            cell_columns = [_to_image_cells(images, shard), *map(_to_cells, text_arrays)]
            cell_rows = [*zip(*cell_columns, strict=True)]
            if members_by_row:
                cell_rows = [
                    (*cells, *map(_to_member_reference, members_by_row[row]))
                    for row, cells in zip(batch.rows, cell_rows, strict=True)
                ]
            value_rows = self._resolve_references(shard, cell_rows)
            for row, cells, values in zip(batch.rows, cell_rows, value_rows, strict=True):
                yield _build_source_row(shard, row, cells[0], values), values[len(column_names) :]

    def read_kept_columns(
        self, shard: Shard, rows: Sequence[int]
    ) -> tuple[list[pa.ChunkedArray], str | None]:
        """Read the `--keep` columns.

        Args:
            shard: The shard to read.
            rows: Row indices in ascending order.

        Returns:
            One array for each of `shard.kept_types`, and the first read error, if any. Values that
            could not be read are null.
        """
        column_names = get_table_columns(shard).keep
        stored_names = sorted({*filter(None, column_names)})
        batches = self._table_reader.read(shard.table, stored_names, rows, KEPT_COLUMNS_BATCH_SIZE)
        read_error, arrays_by_batch = None, []
        for batch in batches:
            read_error = read_error or batch.read_error
            arrays = []
            for name, data_type in zip(column_names, shard.kept_types, strict=True):
                if batch.values is None:
                    arrays.append(pa.nulls(len(batch.rows), data_type))
                    continue
                array = _get_array(batch, name)
                if data_type == pa.large_string():  # DuckDB rejects strings that are not UTF-8
                    cell_rows = [(cell,) for cell in _to_cells(array)]
                    values = [value for (value,) in self._resolve_references(shard, cell_rows)]
                    read_error = read_error or _find_read_error(values)
                    array = pa.array([*map(_to_text_unless_failed, values)])
                arrays.append(array.cast(data_type))
            arrays_by_batch.append(arrays)
        return [*map(pa.chunked_array, zip(*arrays_by_batch, strict=True))], read_error

    def close(self) -> None:
        """Close the open files. The reader remains usable."""
        self._table_reader.close()
        if self._archive_reader:
            self._archive_reader.close()
        self._archive_reader = None

    def _resolve_references(
        self, shard: Shard, cell_rows: list[tuple[Any, ...]]
    ) -> Iterator[Sequence[Any]]:
        """Yield rows with references replaced by content, fetching `BYTES_PER_READ` at a time."""
        start, pending_bytes, references = 0, 0, set()
        for stop, cells in enumerate(cell_rows, 1):
            for cell in cells:
                if type(cell) in _REFERENCE_TYPES:
                    references.add(cell)
                    pending_bytes += cell.size
            if pending_bytes >= BYTES_PER_READ or stop == len(cell_rows):
                contents = self._fetch_files(shard, [*references]) if references else {}
                for row in cell_rows[start:stop]:
                    yield [
                        contents[cell] if type(cell) in _REFERENCE_TYPES else cell for cell in row
                    ]
                start, pending_bytes, references = stop, 0, set()

    def _fetch_files(self, shard: Shard, references: list[Any]) -> dict[Any, _FetchResult]:
        if shard.archive:
            results = self._read_archive_members(shard.archive, references)
        else:
            assert shard.path_resolver
            results = map_in_threads(partial(_read_loose_file, shard.path_resolver), references)
        return {
            reference: normalize_text_file(result)
            if getattr(reference, "is_text", False) and isinstance(result, bytes)
            else result
            for reference, result in zip(references, results, strict=True)
        }

    def _read_archive_members(
        self, archive: SourceFile, members: list[_MemberReference]
    ) -> list[_FetchResult]:
        spans = [MemberSpan(*member[1:4], member.max_bytes) for member in members]
        try:
            with translate_read_errors():
                if self._archive_reader is None or self._archive_reader.source != archive:
                    self.close()
                    self._archive_reader = ArchiveReader(archive)
                contents = self._archive_reader.read_members(spans)
                self._archive_reader.check_unchanged()
        except ShardError as error:
            self.close()
            return [_ReadFailure(describe_error(error))] * len(members)
        except (OutageError, MemoryError):
            self.close()
            raise
        return [
            _ReadFailure(f"{to_text(member.name)}: {content}")
            if isinstance(content, ShardError)
            else content
            for member, content in zip(members, contents, strict=True)
        ]


def _read_loose_file(
    resolver: PathResolver, reference: _MemberReference | _PathReference
) -> _FetchResult:
    name = reference.path if isinstance(reference, _PathReference) else os.fsdecode(reference.name)
    try:
        with translate_read_errors():
            if isinstance(reference, _PathReference):
                return read_referenced_image(name, resolver)
            url = resolver.common_parent + name
            content = read_allowed_file(url, reference.max_bytes, resolver.allowed_roots)
            # A file that was already outside the roots when it was listed has a size of 0.
            if content is Status.OUTSIDE_ROOT and reference.size:
                raise ShardError(FILE_CHANGED_MESSAGE)
            return content
    except ShardError as error:
        return _ReadFailure(f"{to_text(os.fsencode(name))}: {describe_error(error)}")


def _get_array(batch: RowBatch, name: str | None) -> pa.Array:
    return pa.nulls(len(batch.rows)) if name is None else get_column(batch.values, name)


def _to_member_reference(member: Member) -> _MemberReference:
    name = os.fsencode(member.name)
    return _MemberReference(name, member.offset, member.size, member.encoding, is_text=False)


def _to_cells(array: pa.Array, *, is_text: bool = True) -> list[Any]:
    """Return a value or a `_MemberReference` per row."""
    if array.type != MEMBER_TYPE:
        return to_raw_values(array)
    return [fields and _MemberReference(**fields, is_text=is_text) for fields in array.to_pylist()]


def _to_path_references(array: pa.Array) -> list[_PathReference | bytes | None]:
    def to_cell(path: bytes) -> _PathReference | bytes:
        return decode_inline_file(path) if is_data_uri(path) else _PathReference(os.fsdecode(path))

    return [None if path is None else to_cell(path) for path in to_raw_values(array)]


def _to_image_cells(array: pa.Array, shard: Shard) -> list[Any]:
    if is_string_type(array.type):
        return _to_path_references(array)
    if array.type == MEMBER_TYPE or not pa.types.is_struct(array.type):
        return _to_cells(array, is_text=False)
    fields = dict(zip(array.type.names, array.flatten(), strict=True))
    images = to_raw_values(fields["bytes"])
    if not shard.path_resolver:
        return images
    paths = _to_path_references(fields["path"])
    return [path if image is None else image for image, path in zip(images, paths, strict=True)]


def _to_text_unless_failed(value: object) -> str | None:
    return None if type(value) is _ReadFailure else to_text(value)


def _find_read_error(values: Sequence[Any]) -> str | None:
    return next((value.message for value in values if type(value) is _ReadFailure), None)


def _build_source_row(
    shard: Shard, row: int, image_cell: object, values: Sequence[Any]
) -> SourceRow:
    image, raw_caption, raw_id, label, indexed_error, *_ = values
    row_id = _to_text_unless_failed(raw_id)
    if not row_id and isinstance(image_cell, _PathReference) and shard.path_resolver:
        row_id = to_text(os.fsencode(shard.path_resolver.get_row_id(image_cell.path)))
    row_id = row_id or f"{shard.name}:{row}"
    if read_error := to_text(indexed_error) or _find_read_error(values):
        return SourceRow(shard.name, row, row_id, Status.UNREADABLE, damage=read_error)
    if image is None:
        image = Status.MISSING if shard.expects_image else Status.OK
    elif len(image) > MAX_FILE_BYTES:
        image = Status.TOO_LARGE
    caption, defect = decode_caption(raw_caption)
    expects_caption = shard.columns.caption is not None and not defect
    has_name = type(label) is int and 0 <= label < len(shard.label_names)
    label_name = shard.label_names[label] if has_name else None
    return SourceRow(
        shard.name, row, row_id, image, caption, defect, expects_caption, to_text(label), label_name
    )
