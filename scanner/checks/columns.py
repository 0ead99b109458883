"""The columns that built-in scorers and checks add to `scores` and `audit`. Imports no torch."""

from collections.abc import Iterable

import pyarrow as pa

from scanner.checks.base import Check
from scanner.checks.duplicates.format import SIGNATURES_SCHEMA
from scanner.checks.methods import CHECKS
from scanner.schema import AUDIT, EMBEDDINGS
from scanner.scorers.columns import SCORED_FEATURES, SCORER_COLUMNS
from scanner.scorers.output_columns import build_output_schema

# A worker puts the columns of all these schemas in one table.
RESERVED_NAMES = frozenset(
    {*AUDIT.names, *EMBEDDINGS.names, *SIGNATURES_SCHEMA.names, *SCORED_FEATURES.names}
)


def build_check_schema(checks: Iterable[Check]) -> pa.Schema:
    """Return the nullable fields of the `output_columns` of `checks`.

    Raises:
        ValueError: A column has an invalid or duplicate name, or an unsupported type.
    """
    columns_by_owner = ((f"check {check.name!r}", check.output_columns) for check in checks)
    return build_output_schema(columns_by_owner, RESERVED_NAMES)


CHECK_COLUMNS = build_check_schema(CHECKS)
OUTPUT_COLUMNS = pa.schema([*SCORER_COLUMNS, *CHECK_COLUMNS])


def add_output_columns(schema: pa.Schema) -> pa.Schema:
    """Insert `OUTPUT_COLUMNS` after `findings`. A schema without that column is unchanged."""
    if "findings" not in schema.names:
        return schema
    fields, index = list(schema), schema.get_field_index("findings") + 1
    return pa.schema([*fields[:index], *OUTPUT_COLUMNS, *fields[index:]], schema.metadata)
