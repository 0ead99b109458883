"""The current snapshot of a Delta Lake table, as the deltalake library reads it from the log."""

from functools import partial
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

from scanner.data.errors import ShardError
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.formats.projection import FIELD_ID_KEY, FieldMatcher, project_table
from scanner.data.listing import FileListing
from scanner.data.table import Table, TableOpener
from scanner.storage.location import Location
from scanner.storage.object_store import get_object_store_options

# The reader features that need nothing beyond the log, the column mapping and a cast.
SUPPORTED_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def list_data_files(root: Location, _listing: FileListing) -> dict[str, TableOpener]:
    """Return the data files of the table at `root`, by URL."""
    table = DeltaTable(root.url, storage_options=get_object_store_options(root))
    if features := {*(table.protocol().reader_features or ())} - SUPPORTED_FEATURES:
        raise ShardError(f"it needs the reader feature {min(features)}, which is not supported")
    schema = pa.schema(table.schema().to_arrow())
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")

    def to_url(path: str) -> str:
        """A path in the log is a URI, which may be relative to the table."""
        if not urlsplit(path).scheme:
            return (root / unquote(path)).url
        return Location.parse(unquote(path).replace("file:/", "/", 1).replace("///", "/", 1)).url

    deleted_rows = {
        to_url(path): np.flatnonzero(~mask.values.to_numpy(zero_copy_only=False))
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
        for path, mask in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True)
    }
    actions = pa.table(table.get_add_actions())
    columns = [name for name in actions.column_names if name in ("path", "partition")]
    openers: dict[str, TableOpener] = {}
    for action in actions.select(columns).to_pylist():
        url = to_url(action["path"])
        openers[url] = partial(
            _inspect_data_file,
            schema,
            partial(_is_same_field, mode),
            action.get("partition") or {},
            deleted_rows.pop(url, np.empty(0, int)),
        )
    if deleted_rows:
        raise ShardError(f"the deletion vector of {min(deleted_rows)} matches no data file")
    return openers


def _inspect_data_file(
    schema: pa.Schema,
    is_same_field: FieldMatcher,
    partition_values: dict[str, object],
    deleted_rows: np.ndarray,
    location: Location,
    size: int,
) -> Table:
    table = inspect_parquet(location, size)
    return project_table(table, schema, is_same_field, partition_values, deleted_rows)


def _is_same_field(mapping_mode: str, field: pa.Field, stored_field: pa.Field) -> bool:
    metadata, stored_metadata = field.metadata or {}, stored_field.metadata or {}
    if mapping_mode == "id":
        return bool(metadata[b"delta.columnMapping.id"] == stored_metadata.get(FIELD_ID_KEY))
    if mapping_mode == "name":
        return bool(metadata[b"delta.columnMapping.physicalName"].decode() == stored_field.name)
    return bool(field.name.lower() == stored_field.name.lower())
