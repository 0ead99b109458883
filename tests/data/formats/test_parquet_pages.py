"""The reader for large Parquet pages, compared with pyarrow."""

import io
from random import Random

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scanner.data.formats.parquet_encodings import decompress_snappy_blocks, read_varint
from scanner.data.formats.parquet_pages import LargePageReader
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset
from tests.support import write_shard

RANDOM = Random(0)
FILES = [b"header" * 20 + RANDOM.randbytes(RANDOM.randrange(9_000)) for _ in range(150)]
IMAGES = [*FILES[:100], *[None] * 20, b"", *RANDOM.choices([*FILES, None], k=79)]


@pytest.fixture
def decompressed_pages(monkeypatch):
    """Treat every page as large, and record each page that is decompressed."""
    pages, decompress_page = [], LargePageReader._decompress_page

    def record_and_decompress(reader, page, resources):
        pages.append(page)
        return decompress_page(reader, page, resources)

    monkeypatch.setattr("scanner.data.formats.parquet_pages.LARGE_PAGE_BYTES", 100)
    monkeypatch.setattr(LargePageReader, "_decompress_page", record_and_decompress)
    return pages


def make_table(column_type):
    if column_type == "required":
        return pa.table([FILES], schema=pa.schema([pa.field("image", pa.binary(), False)]))
    structs = [image and {"bytes": image, "path": None} for image in IMAGES if image != b""]
    images = structs if column_type == "struct" else IMAGES
    return pa.table({"image": images, "caption": [*map(str, range(len(images)))]})


def assert_rows_match_pyarrow(path, output_directory):
    rows = pq.read_table(path).to_pylist()
    files = [row["image"]["bytes"] if type(row["image"]) is dict else row["image"] for row in rows]
    (shard,), reader = discover_dataset(path, output_directory).shards, ShardReader()
    random = Random(0)
    for sample_size in (len(rows), 30, 1, 1):
        indices = sorted(random.sample(range(len(rows)), sample_size))
        assert [
            (row.image, row.caption)
            for row in reader.read_rows(shard, indices, include_images=True)
        ] == [
            (Status.MISSING if files[index] is None else files[index], rows[index].get("caption"))
            for index in indices
        ]
    reader.close()


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli", "none"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("column_type", ["plain", "struct", "required"])
def test_values_match_pyarrow(tmp_path, decompressed_pages, codec, version, column_type):
    for dictionary_bytes in (
        0,
        100_000,
        10**9,
    ):  # no dictionary, one that overflows, and a complete one
        path = write_shard(
            tmp_path / "a.parquet",
            make_table(column_type),
            row_group_size=130,
            compression=codec,
            compression_level=1 if codec == "brotli" else None,
            data_page_version=version,
            use_dictionary=bool(dictionary_bytes),
            dictionary_pagesize_limit=dictionary_bytes or None,
            data_page_size=50_000,
            write_batch_size=16,
            write_page_checksum=True,
        )
        decompressed_pages.clear()
        assert_rows_match_pyarrow(path, tmp_path / "out")
        assert decompressed_pages


def test_pages_written_by_duckdb_match_pyarrow(tmp_path, decompressed_pages):
    duckdb.from_arrow(make_table("plain")).write_parquet(str(path := tmp_path / "a.parquet"))
    assert_rows_match_pyarrow(path, tmp_path / "out")
    assert decompressed_pages


def test_corrupt_page_affects_only_its_row_group(tmp_path, decompressed_pages):
    path = write_shard(tmp_path / "a.parquet", make_table("required"), write_page_checksum=True)
    data = path.read_bytes()
    path.write_bytes(data.replace(FILES[60][-8:], bytes(8)))
    rows = read_dataset(path)[1]
    assert [row.image for row in rows] == [*FILES[:50], *[Status.UNREADABLE] * 50, *FILES[100:]]
    assert "checksum" in rows[50].damage


def test_snappy_decompression_handles_every_tag_type():
    random = Random(0)
    data = b"".join(
        random.choice([random.randbytes(70_000), b"ab" * 50, FILES[n][:200]]) for n in range(99)
    )
    stream = io.BytesIO(pa.compress(data, "snappy", asbytes=True))
    blocks = [*decompress_snappy_blocks(stream, read_varint(stream))]
    assert b"".join(blocks) == data
    assert max(map(len, blocks)) == 64 << 10


def test_page_header_with_large_statistics_is_read(tmp_path, decompressed_pages):
    """Polars 1.30 writes a page's smallest and largest values in full."""
    options = {"use_dictionary": False, "compression": "none", "row_group_size": 1_000}
    path = write_shard(tmp_path / "a.parquet", pa.table({"image": FILES}), **options)
    binary_field = b"\x08\x00\x80\x80\x10" + bytes(1 << 18)  # its type, ID and length in Thrift
    content = path.read_bytes()
    path.write_bytes(content[:4] + binary_field + content[4:])
    assert [row.image for row in read_dataset(path)[1]] == FILES
    assert decompressed_pages[0].body_offset > len(binary_field)
