"""The Parquet files that an export writes."""

import io
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.layouts import write_files
from scanner.data.columns import ColumnMapping
from scanner.data.formats.parquet_encodings import read_thrift_struct
from scanner.data.formats.parquet_pages import COMPRESSED_SIZE_FIELD
from scanner.pipeline.export import writer
from scanner.pipeline.export.writer import build_parquet_files
from tests.layouts import read_samples
from tests.support import make_rows


def test_footer_records_roles_that_column_names_leave_ambiguous(tmp_path):
    rows = make_rows(range(2)).append_column("text", [["first", "second"]])
    (content,) = build_parquet_files(rows.to_batches(), ColumnMapping("image", "text", None))
    write_files(tmp_path, {"a.parquet": content})
    assert [(row_id, caption) for row_id, _, caption in read_samples(tmp_path)] == [
        ("a.parquet:0", "first"),
        ("a.parquet:1", "second"),
    ]
    assert read_samples(tmp_path, caption="id")[0][2] == "id0"


def test_file_row_group_and_page_sizes_are_bounded(monkeypatch):
    monkeypatch.setattr(writer, "TARGET_FILE_BYTES", 8 << 20)
    monkeypatch.setattr(writer, "TARGET_ROW_GROUP_BYTES", 4 << 20)
    table = pa.table({"image": [Random(seed).randbytes(100_000) for seed in range(200)]})
    files = list(build_parquet_files(table.to_batches(4), ColumnMapping("image")))
    assert pa.concat_tables(pq.read_table(pa.BufferReader(file)) for file in files) == table
    assert [pq.read_metadata(pa.BufferReader(file)).num_row_groups for file in files] == [2, 2, 1]
    first_page_header = read_thrift_struct(io.BytesIO(files[0][4:1000]))
    assert first_page_header[COMPRESSED_SIZE_FIELD] < 1.5 * 2**20
