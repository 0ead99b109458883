"""Delta Lake, Iceberg and Lance tables: only the current rows, under their current column names."""

import json
import struct
import sys
import uuid
import zlib
from random import Random

import deltalake
import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from benchmarks.layouts import write_files
from scanner import RefusedError
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset
from tests.real_layouts import create_iceberg_table
from tests.support import make_rows

ROWS = make_rows(range(60))
IDS = ROWS["id"].to_pylist()


def read_ids(data, **options):
    return sorted((row.id for row in read_dataset(data, **options)[1]), key=IDS.index)


def get_fingerprints(data, output_directory):
    return {
        shard.name: shard.fingerprint for shard in discover_dataset(data, output_directory).shards
    }


def commit_delta_actions(directory, *actions):
    version = deltalake.DeltaTable(directory).version() + 1
    lines = "".join(f"{json.dumps(action)}\n" for action in actions)
    write_files(directory, {f"_delta_log/{version:020}.json": lines})


def add_deletion_vector(directory, deleted_rows):
    """Commit what Spark does for a DELETE. The deltalake library rewrites the file instead."""
    lines = (directory / f"_delta_log/{0:020}.json").read_text().splitlines()
    (add,) = filter(None, (json.loads(line).get("add") for line in lines))
    bitmap = struct.pack("<i", 1681511377) + BitMap64(deleted_rows).serialize()
    content = (
        b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    write_files(directory, {f"deletion_vector_{uuid.UUID(int=0)}.bin": content})
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}  # the UUID, in Z85
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(deleted_rows)}
    remove = {"path": add["path"], "dataChange": True}
    commit_delta_actions(directory, {"remove": remove}, {"add": add | {"deletionVector": vector}})


def append_iceberg_deletes(table, content, columns, monkeypatch):
    """Commit a delete file, which pyiceberg reads but has no API to write."""
    path = f"{table.location()}/data/{uuid.uuid4()}-deletes.parquet"
    pq.write_table(pa.table(columns), path.removeprefix("file://"))
    file = DataFile.from_args(
        content=content,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(pa.table(columns)),
        file_size_in_bytes=1,
    )
    file.spec_id = 0
    monkeypatch.setattr(
        "pyiceberg.table.snapshots.SnapshotSummaryCollector.add_file", lambda *_, **__: None
    )
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_delta_deletion_vector_is_applied_at_any_row(tmp_path):
    data, deleted_rows = tmp_path / "my table%", [0, 7, 8, 9, *range(20, 30), 41]
    deltalake.write_deltalake(
        data,
        ROWS,
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=10),
    )
    before = get_fingerprints(data, tmp_path / "out")
    add_deletion_vector(data, deleted_rows)
    expected = [row for index, row in enumerate(ROWS.to_pylist()) if index not in deleted_rows]
    assert pa.table(deltalake.DeltaTable(data).scan().read_all()).num_rows == len(expected)
    (shard,), reader = discover_dataset(data, tmp_path / "out").shards, ShardReader()
    assert shard.fingerprint != before[shard.name]
    for size in (len(expected), 20, 1):
        rows = sorted(Random(size).sample(range(len(expected)), size))
        assert [
            (row.id, row.image) for row in reader.read_rows(shard, rows, include_images=True)
        ] == [(expected[row]["id"], expected[row]["image"]) for row in rows]


def test_delta_partitions_and_nested_columns_have_their_logical_names(tmp_path):
    images = [{"bytes": image, "path": "a.jpg"} for image in ROWS["image"].to_pylist()]
    table = pa.table(
        {
            "id": IDS,
            "image": images,
            "meta": [{"caption": "a cat", "tags": [{"name": "t"}]}] * 60,
            "label": ["a/b c%", None, "dog"] * 20,
            "day": [7] * 60,
        }
    )
    options = {
        "partition_by": ["label", "day"],
        "configuration": {"delta.columnMapping.mode": "name"},
    }
    deltalake.write_deltalake(tmp_path / "data", table, **options)
    dataset, rows = read_dataset(tmp_path / "data", keep=("day", "meta.tags"))
    assert sorted((row.id, row.image, row.caption, str(row.label)) for row in rows) == sorted(
        (row["id"], row["image"]["bytes"], "a cat", str(row["label"])) for row in table.to_pylist()
    )
    columns, _ = ShardReader().read_kept_columns(dataset.shards[0], [3])
    assert [column.to_pylist() for column in columns] == [[7], [[{"name": "t"}]]]


def test_delta_commit_changes_only_its_own_shards(tmp_path):
    data = tmp_path / "data"
    deltalake.write_deltalake(data, ROWS[:30])
    before = get_fingerprints(data, tmp_path / "out")
    new_rows = ROWS[30:].append_column("rating", pa.array([5] * 30))
    deltalake.write_deltalake(data, new_rows, mode="append", schema_mode="merge")
    deltalake.DeltaTable(data).create_checkpoint()
    after = get_fingerprints(data, tmp_path / "out")
    assert (len(after), before.items() < after.items()) == (2, True)
    assert read_ids(data) == IDS


def test_part_of_a_delta_table_omits_its_deleted_rows(tmp_path):
    table = ROWS.append_column("day", pa.array([1] * 30 + [2] * 30))
    deltalake.write_deltalake(tmp_path, table, partition_by=["day"])
    deltalake.DeltaTable(tmp_path).delete("id = 'id0'")
    assert read_ids(tmp_path / "day=1") == IDS[1:30]
    assert read_ids(tmp_path / "*/*.parquet") == IDS[1:]


@pytest.mark.parametrize("name", ["data", "v2", "photos"])
def test_glob_of_a_mapped_delta_table_finds_its_log(tmp_path, name):
    configuration = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path / name, ROWS, configuration=configuration)
    deltalake.DeltaTable(tmp_path / name).delete("id = 'id0'")
    assert read_ids(tmp_path / name / "**/*.parquet") == IDS[1:]


def test_missing_data_file_is_an_unreadable_shard(tmp_path):
    deltalake.write_deltalake(tmp_path, ROWS[:30])
    (file,) = tmp_path.glob("*.parquet")
    deltalake.write_deltalake(tmp_path, ROWS[30:], mode="append")
    file.unlink()
    assert [*read_dataset(tmp_path)[0].unreadable_shards] == [file.name]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            {
                "protocol": {"minReaderVersion": 3, "minWriterVersion": 7}
                | dict.fromkeys(["readerFeatures", "writerFeatures"], ("futureFeature",))
            },
            "Cannot read the Delta Lake table.*futureFeature",
        ),
        (
            {
                "add": {"path": "../other.parquet", "partitionValues": {}, "size": 1}
                | {"modificationTime": 0, "dataChange": True}
            },
            "outside its directory",
        ),
    ],
)
def test_delta_table_that_cannot_be_applied_is_refused(tmp_path, action, message):
    deltalake.write_deltalake(tmp_path, ROWS)
    commit_delta_actions(tmp_path, action)
    with pytest.raises(RefusedError, match=message):
        read_dataset(tmp_path)


def test_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    deltalake.write_deltalake(tmp_path, ROWS)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "scanner.data.formats.delta", raising=False)
    with pytest.raises(RefusedError, match=r"requires the package deltalake.*\[delta\]"):
        read_dataset(tmp_path)


def test_iceberg_columns_are_matched_by_id(tmp_path):
    rows = ROWS.append_column("label", pa.array(["cat", "dog"] * 30))
    table = create_iceberg_table(tmp_path, rows.schema)
    table.update_spec().add_identity("label").commit()
    table.append(rows)
    table.update_schema().delete_column("caption").commit()
    table.update_schema().add_column("caption", table.schema().find_type("id")).commit()
    assert sorted((row.id, row.caption, row.label) for row in read_dataset(tmp_path)[1]) == sorted(
        (row["id"], None, row["label"]) for row in rows.to_pylist()
    )


def test_iceberg_position_deletes_are_applied_and_equality_deletes_refused(tmp_path, monkeypatch):
    table = create_iceberg_table(tmp_path, ROWS.schema)
    table.append(ROWS)
    (task,) = table.scan().plan_files()
    deletes = {"file_path": [task.file.file_path] * 2, "pos": [0, 59]}
    append_iceberg_deletes(table, DataFileContent.POSITION_DELETES, deletes, monkeypatch)
    assert read_ids(tmp_path) == read_ids(tmp_path / "data") == IDS[1:59]
    assert table.scan().to_arrow()["id"].to_pylist() == IDS[1:59]
    append_iceberg_deletes(table, DataFileContent.EQUALITY_DELETES, {"id": ["id5"]}, monkeypatch)
    with pytest.raises(RefusedError, match=r"Cannot read the Iceberg table.*equality deletes"):
        read_dataset(tmp_path)


def test_ambiguous_iceberg_version_is_settled_by_its_metadata_file(tmp_path):
    table = create_iceberg_table(tmp_path, ROWS.schema)
    table.append(ROWS[:30])
    first_location = table.metadata_location
    table.append(ROWS[30:])
    write_files(tmp_path, {f"metadata/00002-{uuid.UUID(int=0)}.metadata.json": "{}"})
    with pytest.raises(RefusedError, match="metadata_location"):
        read_dataset(tmp_path)
    assert (read_ids(table.metadata_location), read_ids(first_location)) == (IDS, IDS[:30])


def test_lance_fragments_have_random_access_and_change_separately(tmp_path):
    data = tmp_path / "data.lance"
    rows = ROWS.set_column(1, "image", lance.blob_array(ROWS["image"].to_pylist()))
    dataset = lance.write_dataset(rows, data, max_rows_per_file=40, data_storage_version="2.2")
    before = get_fingerprints(data, tmp_path / "out")
    dataset.add_columns({"rating": "1"})
    dataset.delete("id IN ('id3', 'id4')")
    assert len(before.items() & get_fingerprints(data, tmp_path / "out").items()) == 1
    shard = max(discover_dataset(data, tmp_path / "out").shards, key=lambda shard: shard.row_count)
    expected, reader = ROWS[:3].to_pylist() + ROWS[5:40].to_pylist(), ShardReader()
    for size in (38, 30, 2):
        indices = sorted(Random(size).sample(range(38), size))
        assert [row.image for row in reader.read_rows(shard, indices, include_images=True)] == [
            expected[index]["image"] for index in indices
        ]


def test_lance_blob_outside_the_table_is_not_read(tmp_path):
    (file := tmp_path / "private.jpg").write_bytes(ROWS["image"][0].as_py())
    table = pa.table({"image": lance.blob_array([file.as_uri()])})
    lance.write_dataset(
        table, tmp_path / "data", data_storage_version="2.2", allow_external_blob_outside_bases=True
    )
    (row,) = read_dataset(tmp_path / "data")[1]
    assert (row.image, "outside the table" in row.damage) == (Status.UNREADABLE, True)


@pytest.mark.parametrize(
    ("marker", "name"), [(".hoodie/hoodie.properties", "Hudi"), ("snapshot/snapshot-1", "Paimon")]
)
def test_unsupported_table_format_is_refused_by_name(tmp_path, marker, name):
    write_files(tmp_path, {marker: "x", f"day=1/{uuid.UUID(int=1)}-0.parquet": ROWS})
    with pytest.raises(RefusedError, match=f"is an Apache {name} table"):
        read_dataset(tmp_path)
