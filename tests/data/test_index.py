"""The stored format of indexes, on which the part names of existing runs depend."""

import json

import pyarrow.parquet as pq

from benchmarks.layouts import build_tar, write_files
from scanner.data.columns import ColumnOptions
from scanner.data.index import compute_index_key
from tests.layouts import discover_dataset
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))


def test_index_key_is_stable():
    options = ColumnOptions(caption="txt", keep=("cls",))
    assert compute_index_key(options, "/data/0.tar", (10240, "1")) == "d5b806da322ca4e5cca05385"


def test_index_columns_and_metadata_are_stable(tmp_path):
    members = {"a.jpg": JPEG, "a.txt": "a cat", "a.cls": "7"}
    data = write_files(tmp_path / "data", {"0.tar": build_tar(members)})
    (shard,) = discover_dataset(data, tmp_path / "out", keep=("cls",)).shards
    index = pq.read_table(shard.table.location.url)
    assert index.column_names == ["damage", "image", "caption", "id", "label", "kept0"]
    assert index.schema.field("image").type.names == ["name", "offset", "size", "encoding"]
    assert json.loads(index.schema.metadata[b"shard"]) == [
        ["jpg", "txt", "key", "cls", ["cls"]],
        ["jpg", "txt", "cls", "key", "folder"],
        "tar",
        None,
        [],
        [],
        ["", 0],
    ]
