"""Reading IDs, captions and partitions from Parquet shards."""

import os
import uuid

import pyarrow as pa
import pytest

from benchmarks.layouts import write_files
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset, read_samples
from tests.support import encode_image, make_image, write_shard

JPEG = encode_image(make_image(0))
ROW = {"image": [JPEG], "caption": ["a cat"]}


def test_partition_is_detected_as_label_but_not_as_id(tmp_path):
    (row,) = read_dataset(write_files(tmp_path, {"id=7/label=sea%20lion/a.parquet": ROW}))[1]
    assert (row.id, row.label) == ("id=7/label=sea%20lion/a.parquet:0", "sea lion")


def test_file_over_the_size_limit_is_not_read(tmp_path):
    write_files(tmp_path, {"a.jpg": JPEG, "a.txt": ""})
    for name in ("a.jpg", "a.txt"):
        os.truncate(tmp_path / name, 1 << 40)
    (row,) = read_dataset(tmp_path)[1]
    assert (row.image, row.caption, row.caption_fault) == ("too_large", None, "caption_too_long")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([2**60 + 1, None]), ["1152921504606846977", "s.parquet:1"]),
        (pa.array(["x", "x"]).dictionary_encode(), ["x", "x"]),
        (pa.array([b"caf\xe9", b"ok"]).view(pa.string()), ["caf\\xe9", "ok"]),
        (pa.array([bytes(16)] * 2, pa.uuid()), [str(uuid.UUID(int=0))] * 2),
        (pa.array([0, 1]), ["0", "1"]),
    ],
)
def test_ids_are_converted_to_text(tmp_path, ids, expected):
    rows = pa.table({"ID": ids, "Image": pa.array([b"a", None], pa.large_binary())})
    samples = read_samples(write_shard(tmp_path / "s.parquet", rows))
    assert samples == [(expected[0], b"a", None), (expected[1], Status.MISSING, None)]


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (pa.array([[None, " ", "b", "c"], [], None]), ["b", None, None]),
        (pa.array([["a"], ["b"], ["c"]], pa.list_(pa.large_string(), 1)), ["a", "b", "c"]),
        (pa.array([[b"a"], [b"\xff"], [b""]]), ["a", "\\xff", None]),
        (pa.array(["\ufeff猫\0", "", None], pa.string_view()), ["\ufeff猫\0", "", None]),
    ],
)
def test_captions_are_converted_to_text(tmp_path, captions, expected):
    write_files(tmp_path, {"a.parquet": {"image": [JPEG] * 3, "caption": captions}})
    assert [row.caption for row in read_dataset(tmp_path)[1]] == expected


def test_rows_can_be_read_without_any_column(tmp_path):
    write_files(tmp_path, {"s.parquet": {"image": [JPEG] * 60}})
    (shard,) = discover_dataset(tmp_path, tmp_path / "out").shards
    rows = ShardReader().read_rows(shard, [55, 57], include_images=False)
    assert [(row.id, row.damage) for row in rows] == [
        ("s.parquet:55", None),
        ("s.parquet:57", None),
    ]


def test_large_row_group_is_streamed(tmp_path):
    images = pa.array([os.urandom(50_000) for _ in range(2000)])
    options = {"row_group_size": 2000, "use_dictionary": False, "write_batch_size": 8}
    write_shard(tmp_path / "s.parquet", pa.table({"image": images}), **options)
    (shard,) = discover_dataset(tmp_path, tmp_path / "out").shards
    baseline_bytes = pa.total_allocated_bytes()
    allocated_bytes = [
        pa.total_allocated_bytes()
        for _ in ShardReader().read_rows(shard, range(2000), include_images=True)
    ]
    assert max(allocated_bytes) - baseline_bytes < images.nbytes / 5
