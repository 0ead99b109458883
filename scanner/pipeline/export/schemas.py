"""Determines, on the driver, the export's schema and task size for each shard."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from scanner.data.arrow_types import BINARY_TYPES, MEMBER_TYPE
from scanner.data.cells import BASE64, get_column_type, has_column
from scanner.data.columns import ColumnMapping
from scanner.data.conversion import find_unused_name
from scanner.data.errors import ShardError
from scanner.data.file_types import FileType, split_extension
from scanner.data.formats.image_directory import SidecarFiles, group_sidecar_files
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.joins import POSITION_COLUMNS
from scanner.data.listing import MISSING_FILE, FileListing
from scanner.data.shard import RecordSource, Shard
from scanner.data.table import Table, TableSource, read_column
from scanner.pipeline.export.tasks import ImageStorageFormat, ShardLayout
from scanner.storage.location import Location, serialize_parquet
from scanner.utils.hashing import compute_digest

MAX_CACHED_TABLES = 4
TARGET_TASK_BYTES = 1 << 30
MAX_FILES_PER_TASK = 10_000
MAX_ROWS_PER_TASK = 2_000_000
# The exported rows of an archive or an image directory.
MEMBERS_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.binary()),
        ("caption", pa.string()),
        ("label", pa.string()),
        ("file_name", pa.string()),
        ("json", pa.string()),
        ("files", pa.list_(pa.struct([("name", pa.string()), ("bytes", pa.binary())]))),
    ]
)


class LayoutBuilder:
    """Builds the `ShardLayout` of each shard.

    Args:
        listing: The input's files.
        work_directory: Receives a Parquet copy of each parsed table and directory listing, so that
            no worker parses or lists them again.
    """

    def __init__(self, listing: FileListing, work_directory: Location) -> None:
        self._listing = listing
        self._work_directory = work_directory
        # One table may describe many archives, whose layouts are built concurrently.
        self._read_cached_table = lru_cache(MAX_CACHED_TABLES)(lambda source: source.read_table())
        self._locks: dict[RecordSource, threading.Lock] = {}

    def build_layout(self, shard: Shard) -> ShardLayout:
        """Return the layout of one shard.

        Args:
            shard: A shard of the listing, with at least one row.

        Returns:
            A layout whose schema has only this shard's columns. See `align_schemas`.

        Raises:
            StorageError: The shard cannot be read, or has duplicate column names.
        """
        with shard.location.translate_errors("read"):
            if shard.record_sources:
                table = self._store_table(shard, self._read_records(shard))
            elif shard.archive:  # it is listed from its start, so it is a single task
                return _build_members_layout(shard, None, shard.row_count)
            elif shard.has_index:
                table = self._store_table(shard, self._list_directory(shard))
                return _build_members_layout(shard, table.source, MAX_FILES_PER_TASK)
            else:
                table = shard.table.inspect()
            if len(set(table.schema.names)) < len(table.schema.names):
                raise ShardError("two of its columns have the same name")
        return _build_table_layout(shard, table)

    def _store_table(self, shard: Shard, table: pa.Table) -> Table:
        content = serialize_parquet(table, row_group_size=MAX_FILES_PER_TASK)
        location = self._work_directory / f"table-{compute_digest(shard.name)}"
        location.write_bytes(content)
        return inspect_parquet(location, len(content), content)

    def _read_records(self, shard: Shard) -> pa.Table:
        """Return every column of the tables from which the shard's index was built."""

        def read_table(source: RecordSource) -> pa.Table:
            with self._locks.setdefault(source, threading.Lock()):
                return self._read_cached_table(source)

        index = shard.table.inspect()
        if POSITION_COLUMNS[0] not in index.schema.names:
            return read_table(shard.record_sources[0])
        table_indices, table_rows = index.read_columns(POSITION_COLUMNS).columns
        parts = [
            read_table(shard.record_sources[table_index]).take(
                table_rows.filter(pc.equal(table_indices, table_index))
            )
            for table_index in sorted(table_indices.unique().to_pylist())
        ]
        records = pa.concat_tables(parts, promote_options="permissive")
        return records.take(pc.sort_indices(pc.sort_indices(table_indices)))

    def _list_directory(self, shard: Shard) -> pa.Table:
        """Return each row's image file name, and its sidecar files in the column `others`."""
        parent, versions = self._listing.common_parent, self._listing.versions
        image_names = [
            name
            for members in read_column(shard.table, "image", shard.row_count)
            for name in members.field("name").to_pylist()
        ]
        sample_keys = (split_extension(parent + os.fsdecode(name))[0] for name in image_names)
        sidecars = [
            [
                (os.fsencode(url.removeprefix(parent)), 0, versions[url].size, "")
                for url in self._sidecar_files.get(sample_key, ())
            ]
            for sample_key in sample_keys
        ]
        return pa.table({"image": image_names, "others": pa.array(sidecars, pa.list_(MEMBER_TYPE))})

    @cached_property
    def _sidecar_files(self) -> SidecarFiles:
        """Sidecar files of every type, whereas a scan reads only text and JSON."""
        shard_types = {FileType.IMAGE, FileType.PARQUET, FileType.ARROW, FileType.ARCHIVE}
        urls = self._listing.select_urls(*set(FileType) - shard_types)
        versions = self._listing.versions
        return group_sidecar_files(
            self._listing, [url for url in urls if versions[url] is not MISSING_FILE]
        )


def align_schemas(layouts: Sequence[ShardLayout]) -> tuple[list[ShardLayout], list[str]]:
    """Give every layout the same columns, because readers take the schema from the first file.

    Args:
        layouts: One per shard.

    Returns:
        The aligned layouts, and the names of the columns whose type differs between shards. For
        those columns, each shard keeps its own type.
    """
    schemas = list(dict.fromkeys(layout.schema for layout in layouts))
    fields_by_name: dict[str, list[pa.Field]] = defaultdict(list)
    for schema in schemas:
        for field in schema:
            fields_by_name[field.name].append(field)
    typed_fields_by_name = {
        name: [field for field in fields if field.type != pa.null()] or fields
        for name, fields in fields_by_name.items()
    }

    def align_fields(schema: pa.Schema) -> list[pa.Field]:
        shard_fields = {field.name: field for field in schema if field.type != pa.null()}
        return [
            shard_fields.get(name, typed_fields_by_name[name][0]).with_nullable(
                len(fields) < len(schemas) or any(field.nullable for field in fields)
            )
            for name, fields in fields_by_name.items()
        ]

    aligned_fields = {schema: align_fields(schema) for schema in schemas}
    aligned_layouts = [
        replace(layout, schema=pa.schema(aligned_fields[layout.schema], layout.schema.metadata))
        for layout in layouts
    ]
    conflicting_names = [
        name
        for name, fields in typed_fields_by_name.items()
        if len({field.type for field in fields}) > 1
    ]
    return aligned_layouts, conflicting_names


def _build_members_layout(
    shard: Shard, table: TableSource | None, rows_per_task: int
) -> ShardLayout:
    source_columns = shard.columns
    absent_roles = {
        role for role in ("image", "caption", "label") if not getattr(source_columns, role)
    }
    return ShardLayout(
        shard=shard,
        image_storage=ImageStorageFormat.MEMBERS,
        table=table,
        column_names=["image", "others"],
        schema=pa.schema(field for field in MEMBERS_SCHEMA if field.name not in absent_roles),
        output_columns=ColumnMapping(
            image="image" if source_columns.image else None,
            caption="caption" if source_columns.caption else None,
            id="id" if source_columns.id else None,
            label="label" if source_columns.label else None,
        ),
        rows_per_task=rows_per_task,
    )


def _build_table_layout(shard: Shard, table: Table) -> ShardLayout:
    schema, columns, image_storage = table.schema, shard.columns, ImageStorageFormat.EMBEDDED
    column_names = schema.names
    image_type = get_column_type(schema, columns.image)
    if (name := str(columns.image)).endswith(BASE64) and name.removesuffix(BASE64) in column_names:
        image_storage = ImageStorageFormat.BASE64
        columns = columns._replace(image=name.removesuffix(BASE64))
        schema = schema.set(column_names.index(columns.image), pa.field(columns.image, pa.binary()))
    elif shard.path_resolver and columns.image in column_names and pa.types.is_struct(image_type):
        image_storage = ImageStorageFormat.STRUCT
        if image_type.field("bytes").type not in BINARY_TYPES:  # all NULL, so written as untyped
            image_type = pa.struct(
                field.with_type(pa.binary()) if field.name == "bytes" else field
                for field in image_type
            )
            index = column_names.index(columns.image)
            schema = schema.set(index, schema.field(index).with_type(image_type))
    elif shard.path_resolver or shard.archive:
        image_storage = ImageStorageFormat.PATHS
        image_column = find_unused_name(schema.names, "image", "image_bytes")
        # An id derived from a path depends on the data's location, so it is written explicitly.
        id_candidates = ["scan_id"] if columns.id else ["id", "scan_id"]
        id_column = find_unused_name(schema.names, *id_candidates)
        columns = columns._replace(image=image_column, id=id_column)
        schema = schema.append(pa.field(image_column, pa.binary()))
        # An archive may have a caption or a label that its table lacks.
        for name in filter(None, (id_column, columns.caption, columns.label)):
            if not has_column(schema, name):
                schema = schema.append(pa.field(name, pa.string()))

    # A row group can be read only from its start, so tasks cover entire row groups if possible.
    group_size = table.max_group_size
    group_count = max(TARGET_TASK_BYTES * shard.row_count // table.source.size // group_size, 1)
    max_rows = (
        MAX_FILES_PER_TASK if image_storage is ImageStorageFormat.PATHS else MAX_ROWS_PER_TASK
    )
    is_tar = shard.layout.startswith("tar")  # if compressed, it can be read only from its start
    return ShardLayout(
        shard=shard,
        image_storage=image_storage,
        table=table.source,
        column_names=column_names,
        schema=schema,
        output_columns=columns,
        rows_per_task=shard.row_count if is_tar else min(group_size * group_count, max_rows),
    )
