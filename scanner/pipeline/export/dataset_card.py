"""The hidden file from which Hugging Face's `load_dataset` learns a Parquet export's features.

A `README.md` would do the same, but Arrow and Spark would take it for a data file.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import yaml

from scanner.data.arrow_types import get_value_type, is_list_type
from scanner.data.cells import ONLY_ITEM
from scanner.data.formats.parquet import inspect_parquet
from scanner.data.formats.parquet_labels import HUGGING_FACE_METADATA_KEY, read_label_names
from scanner.pipeline.export.tasks import ShardLayout
from scanner.storage.location import Location

CARD_NAME = ".huggingface.yaml"


def write_dataset_card(directory: Location, part_name: str, layouts: Sequence[ShardLayout]) -> None:
    """Describe the Parquet files in `directory`, given the name of one and the shards' layouts."""
    part = directory / part_name
    with part.translate_errors("read"):
        schema = inspect_parquet(part, part.get_version().size).schema
    image_names = {*filter(None, (layout.output_columns.image for layout in layouts))}
    card: dict[str, Any] = {"configs": [{"config_name": "default", "data_files": "part-*.parquet"}]}
    if not image_names <= _list_declared_images(schema):
        features = [_describe_feature(field, field.name, schema, image_names) for field in schema]
        card["dataset_info"] = {"features": features}
    (directory / CARD_NAME).write_bytes(yaml.safe_dump(card, sort_keys=False).encode())


def _list_declared_images(schema: pa.Schema) -> set[str]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[HUGGING_FACE_METADATA_KEY])["info"]["features"]
        return {
            name for name, feature in features.items() if feature == {**feature, "_type": "Image"}
        }
    return set()


def _describe_feature(
    field: pa.Field, path: str, schema: pa.Schema, image_names: set[str]
) -> dict[str, Any]:
    def describe_type(data_type: pa.DataType, path: str) -> dict[str, Any]:
        if path in image_names:
            return {"dtype": "image"}
        if names := read_label_names(schema, path):
            return {"dtype": {"class_label": {"names": dict(enumerate(names))}}}
        if pa.types.is_struct(data_type):
            return {
                "struct": [
                    _describe_feature(child, f"{path}.{child.name}", schema, image_names)
                    for child in data_type
                ]
            }
        if is_list_type(data_type):
            return {"list": describe_type(data_type.value_type, path + ONLY_ITEM)}
        return {"dtype": str(get_value_type(data_type)).removesuffix("[day]")}

    return {"name": field.name} | describe_type(field.type, path)
