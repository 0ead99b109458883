"""The class names that Hugging Face's `datasets` stores for a `ClassLabel` column."""

import json
from functools import lru_cache

import pyarrow as pa

HUGGING_FACE_METADATA_KEY = b"huggingface"


def read_label_names(schema: pa.Schema, label_column: str | None) -> tuple[str, ...]:
    """Return the name of each integer label, or nothing if the column is not a `ClassLabel`."""
    entry = (schema.metadata or {}).get(HUGGING_FACE_METADATA_KEY)
    return _parse_label_names(entry, label_column) if entry and label_column else ()


@lru_cache(16)  # the shards of a dataset then share one tuple, which may have 20,000 names
def _parse_label_names(entry: bytes, label_column: str) -> tuple[str, ...]:
    try:
        feature = json.loads(entry)["info"]["features"]
        for name in [label_column] if label_column in feature else label_column.split(".", 1):
            feature = feature[name]
        names = feature["names"] if feature["_type"] == "ClassLabel" else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return ()
    if not isinstance(names, list):
        return ()
    return tuple(str(name).encode(errors="backslashreplace").decode() for name in names)
