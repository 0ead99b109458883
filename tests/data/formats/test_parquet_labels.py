"""Class names in Hugging Face's Parquet metadata."""

import json

import pyarrow as pa
import pytest

from scanner.data.formats.parquet_labels import read_label_names

CLASS_LABEL = {"names": ["cat", "dog"], "_type": "ClassLabel"}
FEATURES = {"label": CLASS_LABEL, "meta": {"kind": CLASS_LABEL}, "rank": {"_type": "Value"}}
ENTRY = json.dumps({"info": {"features": FEATURES}})


@pytest.mark.parametrize(
    ("entry", "column", "expected"),
    [
        (ENTRY, "label", ("cat", "dog")),
        (ENTRY, "meta.kind", ("cat", "dog")),
        (ENTRY, "rank", ()),
        (ENTRY, "other", ()),
        (ENTRY, None, ()),
        (ENTRY[:20], "label", ()),
        ('{"info": {"features": null}}', "label", ()),
    ],
)
def test_names_are_read_only_from_a_class_label(entry, column, expected):
    assert read_label_names(pa.schema([], {"huggingface": entry}), column) == expected
