"""Reads complete rows of a shard, including image bytes, in batches of a few megabytes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from scanner.data.cells import ASSISTANT, find_assistant_text, get_column, has_column
from scanner.data.columns import ColumnOptions, normalize_column_name
from scanner.data.conversion import build_json_array, decode_caption, to_raw_values, to_text
from scanner.data.errors import ShardError, translate_read_errors
from scanner.data.file_types import FileType, escape_path, infer_file_type
from scanner.data.formats.archive import ArchiveReader
from scanner.data.formats.archive_index import list_members
from scanner.data.formats.members import (
    ALTERNATIVES_SEPARATOR,
    RowFiles,
    list_row_files,
    parse_json_fields,
)
from scanner.data.member import Member
from scanner.data.reader import ShardReader, SourceRow
from scanner.data.table import BYTES_PER_READ, RowBatch, TableReader
from scanner.pipeline.export.tasks import ImageStorageFormat, ShardLayout
from scanner.schema import Status

BATCH_SIZE_WITH_IMAGES = 256
BATCH_SIZE_WITHOUT_IMAGES = 16_384
# These files exist in the source, so exporting their rows without them would lose data.
READ_ERROR_BY_STATUS = {
    Status.TOO_LARGE: "a file is too large",
    Status.TRUNCATED: "a file is truncated",
}
# The columns of an archive or a directory that come from file names.
FILE_NAME_COLUMNS = ("key", "path", "folder", "file")
# A JSON value's text depends on its column's type. Beside one of these, it takes each such type.
COLUMN_TYPE_EXAMPLES: tuple[object, ...] = (None, 0.5, [], {})


class SourceChangedError(Exception):
    """A row's value differs from the one that was scored."""

    def __init__(self, role: str, row: int) -> None:
        super().__init__(f"the {role} of row {row} differs")


class _FetchedRow(NamedTuple):
    """A source row, with the content of its other member files."""

    source: SourceRow
    files: Sequence[bytes | Status]

    @property
    def image_bytes(self) -> bytes | None:
        return _to_optional_bytes(self.source.image)

    @property
    def read_error(self) -> str | None:
        values = (self.source.image, *self.files)
        errors = (READ_ERROR_BY_STATUS.get(value) for value in values if isinstance(value, Status))
        return self.source.damage or next(filter(None, errors), None)


def read_export_rows(
    layout: ShardLayout, rows: Sequence[int], column_options: ColumnOptions
) -> Iterator[RowBatch]:
    """Read rows of a shard and convert them to the export's schema.

    Args:
        layout: The shard and its mapping to the export.
        rows: Row indices, in ascending order.
        column_options: The options with which the run read its input.

    Yields:
        Batches that cover exactly `rows`, in order. Each has either values or a `read_error`.

    Raises:
        ShardError: The members of an archive or a directory cannot be listed.
        SourceChangedError: A JSON sidecar file no longer has its row's caption or label.
        pyarrow.ArrowException: A value cannot be converted to the export's type.
    """
    with closing(ShardReader()) as reader:
        if layout.image_storage is ImageStorageFormat.MEMBERS:
            files_by_row = _list_files_by_row(layout, rows, column_options)
            yield from _read_member_rows(layout, rows, reader, files_by_row)
            return
        for batch in _read_table_rows(layout, rows):
            if batch.values is None:
                yield batch
            elif _has_external_images(layout, batch.values):
                yield from _inline_external_images(layout, batch, reader)
            else:
                columns = _to_column_dict(batch.values)
                if layout.image_storage is ImageStorageFormat.BASE64:
                    images = get_column(batch.values, str(layout.shard.columns.image))
                    columns[str(layout.output_columns.image)] = images
                yield _build_batch(layout, batch.rows, columns)


def get_image_bytes(layout: ShardLayout, batch: pa.RecordBatch) -> list[bytes | None]:
    """Return the encoded image of each row of a batch in the export's schema, or None."""
    if not layout.output_columns.image:
        return [None] * len(batch)
    images = get_column(batch, layout.output_columns.image)
    is_struct = pa.types.is_struct(images.type)
    return to_raw_values(pc.struct_field(images, "bytes") if is_struct else images)


def get_texts(layout: ShardLayout, batch: pa.RecordBatch, role: str) -> list[str | None]:
    """Return each row's "caption" or "label" as a scan decodes it, or None if it has none."""
    if not (name := getattr(layout.output_columns, role)):
        return [None] * len(batch)
    column = get_column(batch, name)
    if layout.image_storage is ImageStorageFormat.MEMBERS:  # decoded already
        return list(column.to_pylist())
    return _decode_texts(column, role)


def _decode_texts(column: pa.Array, role: str) -> list[str | None]:
    values = to_raw_values(column)
    return [decode_caption(value).text if role == "caption" else to_text(value) for value in values]


def _read_table_rows(layout: ShardLayout, rows: Sequence[int]) -> Iterator[RowBatch]:
    assert layout.table
    has_images = bool(layout.output_columns.image)
    batch_size = BATCH_SIZE_WITH_IMAGES if has_images else BATCH_SIZE_WITHOUT_IMAGES
    with closing(TableReader()) as reader:
        yield from reader.read(layout.table, layout.column_names, rows, batch_size)


def _has_external_images(layout: ShardLayout, batch: pa.RecordBatch) -> bool:
    if layout.image_storage is ImageStorageFormat.STRUCT:
        return bool(pc.struct_field(batch[layout.output_columns.image], "bytes").null_count)
    return layout.image_storage is ImageStorageFormat.PATHS


def _inline_external_images(
    layout: ShardLayout, batch: RowBatch, reader: ShardReader
) -> Iterator[RowBatch]:
    """Fetch the image files that a batch refers to, and add their bytes to its rows."""
    assert batch.values is not None
    image_column, offset = str(layout.output_columns.image), 0
    for chunk in _chunk_rows(reader.read_rows_with_files(layout.shard, batch.rows, {})):
        rows = [fetched.source.row for fetched in chunk]
        columns = _to_column_dict(batch.values.slice(offset, len(chunk)))
        offset += len(chunk)
        if read_error := chunk[0].read_error:
            yield RowBatch(rows, None, read_error)
            continue
        images = pa.array([fetched.image_bytes for fetched in chunk], pa.binary())
        if layout.image_storage is ImageStorageFormat.PATHS:
            columns[image_column] = images
            for role in ("id", "caption", "label"):
                name = getattr(layout.output_columns, role)
                if name and not has_column(batch.values.schema, name):
                    columns[name] = [getattr(fetched.source, role) for fetched in chunk]
        else:
            struct = columns[image_column]
            fields = dict(zip(struct.type.names, struct.flatten(), strict=True)) | {"bytes": images}
            columns[image_column] = pa.StructArray.from_arrays(
                list(fields.values()), list(fields), mask=struct.is_null()
            )
        yield _build_batch(layout, rows, columns)


def _list_files_by_row(
    layout: ShardLayout, rows: Sequence[int], column_options: ColumnOptions
) -> dict[int, RowFiles]:
    if archive := layout.shard.archive:
        with translate_read_errors(), ArchiveReader(archive, sequential=True) as reader:
            row_files = list_row_files(list_members(reader, column_options)[0], column_options)
            return {row: row_files[row] for row in rows}
    files_by_row = {}
    for batch in _read_table_rows(layout, rows):
        if batch.values is None:
            raise ShardError(str(batch.read_error))
        for row, record in zip(batch.rows, batch.values.to_pylist(), strict=True):
            sidecars = [
                Member(os.fsdecode(member["name"]), member["size"], is_image=False)
                for member in record["others"]
            ]
            files_by_row[row] = RowFiles(os.fsdecode(record["image"]), sidecars)
    return files_by_row


def _read_member_rows(
    layout: ShardLayout, rows: Sequence[int], reader: ShardReader, files_by_row: dict[int, RowFiles]
) -> Iterator[RowBatch]:
    members_by_row = {row: files.other_members for row, files in files_by_row.items()}
    # The schema may also have an `image`, `caption` or `label` column that only other shards fill.
    roles = layout.output_columns
    role_columns = filter(None, (roles.image, roles.caption, roles.label))
    column_names = ["id", "file_name", "json", "files", *role_columns]
    for chunk in _chunk_rows(reader.read_rows_with_files(layout.shard, rows, members_by_row)):
        chunk_rows = [fetched.source.row for fetched in chunk]
        if read_error := chunk[0].read_error:
            yield RowBatch(chunk_rows, None, read_error)
            continue
        for fetched in chunk:
            _verify_json_fields(layout, fetched, members_by_row[fetched.source.row])
        records = [_build_record(fetched, files_by_row[fetched.source.row]) for fetched in chunk]
        columns = {name: [record[name] for record in records] for name in column_names}
        yield _build_batch(layout, chunk_rows, columns)


def _verify_json_fields(layout: ShardLayout, fetched: _FetchedRow, members: list[Member]) -> None:
    """Compare a row's JSON files with its caption and label, which come from a cached index."""
    json_contents = [
        content
        for member, content in zip(members, fetched.files, strict=True)
        if isinstance(content, bytes) and infer_file_type(member.name) is FileType.JSON
    ]
    for role in ("caption", "label") if json_contents else ():
        name, expected = getattr(layout.shard.columns, role), getattr(fetched.source, role)
        if expected is None or name in FILE_NAME_COLUMNS:
            continue
        suffixes = tuple(
            f".{part.rpartition('.')[2]}" for part in name.split(ALTERNATIVES_SEPARATOR)
        )
        if any(member.name.lower().endswith(suffixes) for member in members):
            continue
        field_name = name.removesuffix(ASSISTANT)
        requested_names = {normalize_column_name(field_name)}
        values = [
            parse_json_fields(data, requested_names).get(field_name) for data in json_contents
        ]
        values = values if field_name == name else [*map(find_assistant_text, values)]
        if expected not in values and not any(
            _decode_texts(build_json_array([value, example]), role)[0] == expected
            for value in values
            for example in COLUMN_TYPE_EXAMPLES
        ):
            raise SourceChangedError(role, fetched.source.row)


def _build_record(fetched: _FetchedRow, row_files: RowFiles) -> dict[str, Any]:
    """Put the first UTF-8 JSON member in `json`, and every other non-image member in `files`."""
    json_text, files = None, []
    for member, content in zip(row_files.other_members, fetched.files, strict=True):
        if (
            json_text is None
            and infer_file_type(member.name) is FileType.JSON
            and isinstance(content, bytes)
        ):
            with suppress(UnicodeDecodeError):
                json_text = content.decode()
                continue
        files.append((escape_path(member.name), _to_optional_bytes(content)))
    return {
        "id": fetched.source.id,
        "image": fetched.image_bytes,
        "caption": fetched.source.caption,
        "label": fetched.source.label,
        "file_name": row_files.image_name and escape_path(row_files.image_name),
        "json": json_text,
        "files": files,
    }


def _chunk_rows(
    rows: Iterable[tuple[SourceRow, Sequence[bytes | Status]]],
) -> Iterator[list[_FetchedRow]]:
    """Yield chunks of about `BYTES_PER_READ`. A row with a read error is a chunk of its own."""
    chunk: list[_FetchedRow] = []
    chunk_bytes = 0
    for row in map(_FetchedRow._make, rows):
        if chunk and (chunk_bytes >= BYTES_PER_READ or row.read_error or chunk[0].read_error):
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(row)
        chunk_bytes += sum(map(len, (row.source.image, row.source.caption or "", *row.files)))
    if chunk:
        yield chunk


def _to_optional_bytes(value: bytes | Status) -> bytes | None:
    return None if isinstance(value, Status) else value


def _to_column_dict(batch: pa.RecordBatch) -> dict[str, Any]:
    return dict(zip(batch.column_names, batch.columns, strict=True))


def _build_batch(layout: ShardLayout, rows: Sequence[int], columns: dict[str, Any]) -> RowBatch:
    """Cast to the export's schema, and fill other columns with NULL."""

    def build_array(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if isinstance(values, list):
            return pa.array(values, field.type)
        if values is None or values.type == pa.null():
            return pa.nulls(len(rows), field.type)
        return values.cast(field.type)

    arrays = [build_array(field) for field in layout.schema]
    return RowBatch(rows, pa.record_batch(arrays, schema=layout.schema))
