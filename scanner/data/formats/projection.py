"""A Parquet file as its table presents it: with other names, constant columns and deleted rows."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scanner.data.arrow_types import is_list_type
from scanner.data.cells import get_stored_fields
from scanner.data.formats.parquet import ParquetSource
from scanner.data.table import RowBatch, Table, ValueCounts
from scanner.utils.hashing import compute_digest

FIELD_ID_KEY = b"PARQUET:field_id"

# For each field that a file stores, by its name in the table: its stored name, and its children.
FieldMapping = tuple[tuple[str, str, "FieldMapping"], ...]
FieldMatcher = Callable[[pa.Field, pa.Field], bool]  # takes a table's field and a file's field


@dataclass(frozen=True, kw_only=True)
class ProjectedSource(ParquetSource):
    """A Parquet file whose columns and rows are defined by its path or by a table's metadata.

    Attributes:
        schema: The resulting columns. One that is neither stored nor constant is null.
        constants: The values of the columns that are constant in this file, such as partitions.
        field_mapping: None if the stored columns are used as they are.
        row_count: The number of rows that are not deleted.
        row_mask: One bit per stored row, set unless it is deleted. None if no row is.
    """

    schema: pa.Schema
    constants: tuple[tuple[str, pa.Scalar], ...]
    field_mapping: FieldMapping | None
    row_count: int
    row_mask: bytes | None

    def open_cursor(self, column_names: list[str], max_batch_size: int) -> "_Cursor":
        return _Cursor(self, column_names, max_batch_size)

    def inspect(self) -> Table:
        return self._project(super().inspect())

    def describe_columns(self, column_names: Collection[str]) -> list[object]:
        if self.field_mapping is None:
            return []
        names = {get_stored_fields(self.schema, name)[0] for name in column_names}
        return [
            [entry for entry in self.field_mapping if entry[0] in names],
            [(name, str(value)) for name, value in self.constants if name in names],
            self.row_mask and compute_digest(self.row_mask),
        ]

    def get_stored_name(self, name: str) -> str | None:
        """Return the file's column or `struct.field` that holds `name`, if it has one."""
        fields, mapping = get_stored_fields(self.schema, name), self.field_mapping
        if fields[0] in dict(self.constants):
            return None
        if mapping is None:
            return name
        stored_names = []
        for field in fields:
            if not (entry := next((entry for entry in mapping if entry[0] == field), None)):
                break
            _, stored_name, mapping = entry
            stored_names.append(stored_name)
        return ".".join(stored_names) or None

    def _project(self, table: Table) -> Table:
        def count_values(name: str) -> ValueCounts | None:
            is_exact = self.row_mask is None and "[" not in name
            stored_name = self.get_stored_name(name)
            return table.count_values(stored_name) if stored_name and is_exact else None

        return Table(self, self.schema, self.row_count, table.max_group_size, count_values)


def add_constant_columns(table: Table, values: Mapping[str, str | None]) -> Table:
    """Return a Parquet file's `table` with a text column for each of `values`."""
    schema = table.schema
    for name in values:
        schema = schema.append(pa.field(name, pa.string()))
    return _create_table(table, schema, values, None, ()) if values else table


def project_table(
    table: Table,
    schema: pa.Schema,
    is_same_field: FieldMatcher,
    constants: Mapping[str, object],
    deleted_rows: np.ndarray,
) -> Table:
    """Return a data file of a Delta Lake or Iceberg table as that table presents it.

    Args:
        table: The Parquet file.
        schema: The table's current columns.
        is_same_field: Identifies a field of `schema` among its stored siblings.
        constants: The values of top-level columns that the file does not store.
        deleted_rows: Indices of the file's rows, in any order.
    """
    field_mapping = _map_fields(schema, table.schema, is_same_field)
    stored_names = {name for name, _, _ in field_mapping}
    constants = {name: value for name, value in constants.items() if name not in stored_names}
    schema = pa.schema(_simplify_type(pa.struct(schema)))
    return _create_table(table, schema, constants, field_mapping, deleted_rows)


class _Cursor:
    def __init__(self, source: ProjectedSource, column_names: list[str], batch_size: int) -> None:
        self._source = source
        self._names = {get_stored_fields(source.schema, name)[0] for name in column_names}
        stored_names = [*filter(None, map(source.get_stored_name, column_names))]
        self._cursor = ParquetSource.open_cursor(source, stored_names, batch_size)
        self.check_unchanged, self.close = self._cursor.check_unchanged, self._cursor.close
        self._batch_size = batch_size
        self._stored_rows: Sequence[int] = range(source.row_count)
        if source.row_mask is not None:
            mask = np.unpackbits(np.frombuffer(source.row_mask, np.uint8))
            self._stored_rows = np.flatnonzero(mask).data

    def get_group_stop(self, row: int) -> int:
        return bisect_left(self._stored_rows, self._cursor.get_group_stop(self._stored_rows[row]))

    def read_batch(self, rows: Sequence[int]) -> RowBatch:
        stored_rows = [self._stored_rows[row] for row in rows[: self._batch_size]]
        batch = self._cursor.read_batch(stored_rows)
        assert batch.values is not None
        row_count, source = len(batch.rows), self._source
        arrays = dict(zip(batch.values.column_names, batch.values.columns, strict=True))
        if source.field_mapping is not None:
            arrays = {
                name: array.view(_rename_type(array.type, children)).cast(
                    source.schema.field(name).type, safe=False
                )
                for name, stored_name, children in source.field_mapping
                if (array := arrays.get(stored_name)) is not None
            }
        constants = dict(source.constants)
        for name in sorted(self._names - arrays.keys()):
            value = constants.get(name, pa.scalar(None, source.schema.field(name).type))
            arrays[name] = pa.repeat(value, row_count)
        return RowBatch(rows[:row_count], pa.record_batch(arrays))


def _create_table(
    table: Table,
    schema: pa.Schema,
    constants: Mapping[str, object],
    field_mapping: FieldMapping | None,
    deleted_rows: Sequence[int] | np.ndarray,
) -> Table:
    row_count, row_mask = table.row_count, None
    if len(deleted_rows):
        is_present = np.ones(row_count, bool)
        is_present[deleted_rows] = False
        row_count, row_mask = int(is_present.sum()), np.packbits(is_present).tobytes()
    source = ProjectedSource(
        table.source.location,
        table.source.size,
        table.source.digest,
        schema=schema,
        constants=tuple(
            (name, pa.scalar(value, schema.field(name).type)) for name, value in constants.items()
        ),
        field_mapping=field_mapping,
        row_count=row_count,
        row_mask=row_mask,
    )
    return source._project(table)


def _list_children(data_type: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(data_type):
        return [data_type.key_field, data_type.item_field]
    return [*map(data_type.field, range(data_type.num_fields))]


def _replace_children(data_type: pa.DataType, children: list[pa.Field]) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct(children)
    if pa.types.is_map(data_type):
        return pa.map_(children[0].type, children[1].type)
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(children[0], data_type.list_size)
    if is_list_type(data_type):
        return (pa.large_list if pa.types.is_large_list(data_type) else pa.list_)(children[0])
    return data_type


def _map_fields(
    fields: Iterable[pa.Field], stored_fields: Iterable[pa.Field], is_same_field: FieldMatcher
) -> FieldMapping:
    def map_field(field: pa.Field, stored: pa.Field) -> tuple[str, str, FieldMapping]:
        children, stored_children = _list_children(field.type), _list_children(stored.type)
        if pa.types.is_struct(field.type):
            return field.name, stored.name, _map_fields(children, stored_children, is_same_field)
        return field.name, stored.name, tuple(map(map_field, children, stored_children))

    stored_fields = [*stored_fields]
    return tuple(
        map_field(field, stored)
        for field in fields
        for stored in stored_fields
        if is_same_field(field, stored)
    )


def _rename_type(data_type: pa.DataType, mapping: FieldMapping) -> pa.DataType:
    """Give struct fields the table's names. A dropped field gets one that a cast ignores."""
    entries = {stored_name: (name, children) for name, stored_name, children in mapping}
    renamed_children = []
    for index, child in enumerate(_list_children(data_type)):
        name, children = entries.get(child.name, (f"\0{index}", ()))
        renamed_children.append(pa.field(name, _rename_type(child.type, children)))
    return _replace_children(data_type, renamed_children)


def _simplify_type(data_type: pa.DataType) -> pa.DataType:
    """Make each field nullable, since only some are read, and drop its ID and stored name."""
    children = _list_children(data_type)
    fields = [pa.field(child.name, _simplify_type(child.type)) for child in children]
    return _replace_children(data_type, fields)
