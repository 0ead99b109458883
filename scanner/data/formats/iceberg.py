"""The current snapshot of an Iceberg table, as pyiceberg plans it from the table's directory."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import _read_all_delete_files, schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import FileScanTask, StaticTable
from pyiceberg.table.name_mapping import MappedField, create_mapping_from_schema
from pyiceberg.transforms import IdentityTransform

from scanner.data.errors import ShardError
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.formats.projection import FIELD_ID_KEY, project_table
from scanner.data.listing import FileListing
from scanner.data.table import Table, TableOpener
from scanner.storage.location import Location

_VERSION_PATTERN = re.compile(r"v?(\d+)(-[\w-]+)?(\.gz)?\.metadata\.json(\.gz)?")
_SCHEME_PATTERN = re.compile(r"^\w+:/+|^/")


def list_data_files(root: Location, listing: FileListing) -> dict[str, TableOpener]:
    """Return the data files of the table at `root`, by URL."""
    metadata_url = _find_current_metadata(root / "metadata", listing).url
    metadata = FromInputFile.table_metadata(_InputFile(metadata_url))
    # The library's own loader would import whichever FileIO class the table's properties name.
    file_io = _FileIO(root, metadata.location)
    table = StaticTable(("table",), metadata, metadata_url, file_io, NoopCatalog("none"))
    tasks = [*table.scan().plan_files()]
    if formats := {task.file.file_format.name for task in tasks} - {FileFormat.PARQUET.name}:
        raise ShardError(f"it has {min(formats)} data files, but only Parquet is supported")
    deleted_rows = _read_all_delete_files(file_io, tasks)
    schema = schema_to_pyarrow(table.schema())
    name_mapping = table.name_mapping() or create_mapping_from_schema(table.schema())
    names_by_id = dict(_list_mapped_names(name_mapping.root))
    defaults = {
        field.name: field.initial_default
        for field in table.schema().fields
        if field.initial_default is not None
    }

    def is_same_field(field: pa.Field, stored_field: pa.Field) -> bool:
        field_id = field.metadata[FIELD_ID_KEY]
        if stored_id := (stored_field.metadata or {}).get(FIELD_ID_KEY):
            return bool(stored_id == field_id)
        return stored_field.name in names_by_id.get(int(field_id), ())

    def inspect_data_file(task: FileScanTask, location: Location, size: int) -> Table:
        partition_values = {
            name: task.file.partition[index]
            for index, field in enumerate(table.specs()[task.file.spec_id].fields)
            if isinstance(field.transform, IdentityTransform)
            and (name := table.schema().find_column_name(field.source_id) or "") in schema.names
        }
        positions = [array.to_numpy() for array in deleted_rows.get(task.file.file_path, ())]
        return project_table(
            inspect_parquet(location, size),
            schema,
            is_same_field,
            defaults | partition_values,
            np.concatenate([np.empty(0, int), *positions]),
        )

    return {
        file_io.relocate(task.file.file_path): partial(inspect_data_file, task) for task in tasks
    }


def _find_current_metadata(directory: Location, listing: FileListing) -> Location:
    """Only a catalog knows the current file. Without one, it is the one of the highest version."""
    files = [file for file in map(Location, listing.explicit_files) if file.parent == directory]
    if not files:
        files_by_version = defaultdict(list)
        for name in directory.list_names():
            if match := _VERSION_PATTERN.fullmatch(name):
                files_by_version[int(match[1])].append(directory / name)
        # A second version 0 is a new table at the location of a dropped one.
        is_recreated = len(files_by_version[0]) > 1
        files = files_by_version[0 if is_recreated else max(files_by_version)]
    if len(files) != 1:
        raise ShardError(
            f"the names in {directory} do not show which metadata file is current. Pass the "
            "catalog's metadata_location as DATA"
        )
    return files[0]


def _list_mapped_names(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _list_mapped_names(field.fields)


class _InputFile(InputFile):
    def __len__(self) -> int:
        return Location(self.location).get_version().size

    def exists(self) -> bool:
        return Location(self.location).exists()

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(Location(self.location).read_bytes())


class _FileIO(FileIO):
    """Reads only below the table's directory, wherever the table was written."""

    def __init__(self, root: Location, original_url: str) -> None:
        super().__init__()
        self._root = root
        self._original_prefix = _SCHEME_PATTERN.sub("", original_url).rstrip("/") + "/"

    def relocate(self, url: str) -> str:
        """Return the current URL of a file that the metadata names by its absolute URL."""
        path = _SCHEME_PATTERN.sub("", url)
        if path.startswith(self._original_prefix) and ".." not in path.split("/"):
            return (self._root / path.removeprefix(self._original_prefix)).url
        return Location.parse(re.sub("^file:/+", "/", url)).url

    def new_input(self, location: str) -> InputFile:
        if not self._root.contains(file := Location(self.relocate(location))) or "/../" in file.url:
            raise ShardError(f"its metadata refers to {location}, which is outside the table")
        return _InputFile(file.url)

    def new_output(self, location: str) -> NoReturn:
        raise PermissionError(f"{location} is read-only")

    def delete(self, location: Any) -> NoReturn:
        raise PermissionError(f"{location} is read-only")
