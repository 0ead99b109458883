"""Arrow IPC streams and files, compared with pyarrow."""

import io
from random import Random

import pyarrow as pa
import pytest

from benchmarks.layouts import write_files
from scanner.data.reader import ShardReader
from tests.layouts import discover_dataset, read_dataset
from tests.support import make_rows

ROWS = make_rows(range(50))
ROWS = ROWS.append_column("label", pa.array(["cat", "dog"] * 25).dictionary_encode())


def serialize_rows(new_writer, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(buffer := io.BytesIO(), ROWS.schema, options=options) as writer:
        writer.write_batch(ROWS.to_batches()[0][:0])
        writer.write_table(ROWS, max_chunksize=7)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_rows_match_pyarrow_at_any_index(tmp_path, new_writer, compression):
    data = write_files(tmp_path / "data", {"a.arrow": serialize_rows(new_writer, compression)})
    (shard,), reader = discover_dataset(data, tmp_path / "out").shards, ShardReader()
    for size in (50, 20, 1):
        indices = sorted(Random(size).sample(range(50), size))
        assert [
            (row.id, row.image, row.caption, row.label)
            for row in reader.read_rows(shard, indices, include_images=True)
        ] == [tuple(row.values()) for row in ROWS.take(indices).to_pylist()]


def test_truncation_at_any_offset_is_reported(tmp_path):
    content = serialize_rows(pa.ipc.new_stream)
    for size in (*range(8, 1_200, 40), *range(1_200, len(content), 1_000), len(content) - 8):
        dataset = read_dataset(write_files(tmp_path, {"a.arrow": content[:size]}))[0]
        assert dataset.read_errors == {"a.arrow": "the Arrow file is truncated"}, size
