"""The column roles in an exported file's footer, which let it be scanned like its source."""

import json
from contextlib import suppress

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError

from scanner.data.cells import has_column
from scanner.data.columns import NO_COLUMN, ColumnMapping, ColumnOptions

ROLES_METADATA_KEY = "shardscan.roles"


class _StoredRoles(BaseModel):
    model_config = ConfigDict(frozen=True)

    image: str | None
    caption: str | None
    id: str | None
    label: str | None


def build_roles_metadata(columns: ColumnMapping) -> dict[str, str]:
    """Return the Parquet key-value metadata that records the column of each role."""
    roles = _StoredRoles.model_validate(columns, from_attributes=True)
    return {ROLES_METADATA_KEY: json.dumps(roles.model_dump())}


def read_roles_metadata(schema: pa.Schema) -> ColumnOptions:
    """Read the column roles that an export recorded.

    Args:
        schema: The schema of any table.

    Returns:
        Options that set every role. They are empty if the entry is absent or invalid, or if it
        names a missing column, as when another program renamed columns and copied the metadata.
    """
    if entry := (schema.metadata or {}).get(ROLES_METADATA_KEY.encode()):
        with suppress(ValidationError):
            roles = _StoredRoles.model_validate_json(entry).model_dump()
            names = filter(None, roles.values())
            if all(has_column(schema, name) for name in names):
                return ColumnOptions.model_validate(
                    {role: roles[role] or NO_COLUMN for role in roles}
                )
    return ColumnOptions()
