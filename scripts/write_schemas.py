"""Generate schemas/ from the code: python scripts/write_schemas.py"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode

from scanner import DiffSummary, NightlySummary
from scanner.analysis.gate.policy import Policy
from scanner.analysis.report.schema import Report
from scanner.checks.columns import add_output_columns
from scanner.runs.views import SQL_TYPES
from scanner.schema import VIEWS
from scanner.storage.metadata import FORMAT_VERSION

SCHEMAS_DIRECTORY = Path(__file__).resolve().parents[1] / "schemas"
JSON_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def build_schema_files() -> dict[str, str]:
    """Return the contents of each file in schemas/, keyed by file name."""
    schemas = {
        "policy": _build_json_schema(Policy, "validation"),
        "report": _build_json_schema(Report, "serialization"),
        "diff": _build_json_schema(DiffSummary, "serialization"),
        "nightly": _build_json_schema(NightlySummary, "serialization"),
    }
    for view_name, arrow_schema in VIEWS.items():
        schemas[view_name] = _build_view_schema(view_name, add_output_columns(arrow_schema))
    return {f"{name}.json": json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


def _build_json_schema(model: type[BaseModel], mode: JsonSchemaMode) -> dict[str, Any]:
    return {"$schema": JSON_SCHEMA_DIALECT} | model.model_json_schema(mode=mode)


def _build_view_schema(view_name: str, arrow_schema: pa.Schema) -> dict[str, Any]:
    """Describe a view's columns, with their DuckDB types."""
    columns = [
        {
            "name": field.name,
            "type": SQL_TYPES[field.type],
            "nullable": field.nullable,
            "description": field.metadata[b"description"].decode(),
        }
        for field in arrow_schema
    ]
    return {"view": view_name, "format_version": FORMAT_VERSION, "columns": columns}


if __name__ == "__main__":
    for file_name, contents in build_schema_files().items():
        (SCHEMAS_DIRECTORY / file_name).write_text(contents)
