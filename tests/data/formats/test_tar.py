"""WebDataset tars, other tars of images, and corrupt tars."""

import bz2
import gzip
import lzma
import tarfile

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner import RefusedError
from scanner.data.columns import ColumnOptions
from scanner.data.formats.archive_index import write_archive_indexes
from scanner.data.index import IndexCache
from scanner.data.inspector import ShardInspector
from scanner.data.listing import FileListing, parse_roots
from scanner.data.reader import ShardReader
from scanner.schema import Status
from scanner.storage.location import Location
from tests.layouts import discover_dataset, read_dataset, read_samples
from tests.support import (
    encode_image,
    make_image,
)

IMAGE_A, IMAGE_B, IMAGE_C = (encode_image(make_image(seed)) for seed in range(3))
MEMBERS = {
    "a.jpg": IMAGE_A,
    "a.txt": "one",
    "b.jpg": IMAGE_B,
    "b.txt": "two",
    "c.jpg": IMAGE_C,
    "c.txt": "three",
}
SAMPLES = [("a", IMAGE_A, "one"), ("b", IMAGE_B, "two"), ("c", IMAGE_C, "three")]


def make_link(name, link_type, target):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = link_type, target
    return name, entry


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"a.jpg": IMAGE_A, "a.txt": "one", "b.PNG": IMAGE_B, "b.txt": "two"}, SAMPLES[:2]),
        ({"a.jpg": IMAGE_A, "a.mask.png": IMAGE_C, "a.txt": "one"}, SAMPLES[:1]),
        (
            {"a.image.jpg": IMAGE_A, "a.en.txt": "one", "b.image.jpg": IMAGE_B, "b.en.txt": "two"},
            SAMPLES[:2],
        ),
        ({"a.img": IMAGE_A, "a.caption": "one", "a.json": '{"caption": "other"}'}, SAMPLES[:1]),
        ({"a.jpg": IMAGE_A, "a.jpg.txt": "one", "._a.jpg": "x", "README.txt": "x"}, SAMPLES[:1]),
        (
            {"a.jpg": IMAGE_A, "a.json": '{"captions": ["one", "x"]}', "info.json": "[]"},
            SAMPLES[:1],
        ),
        (
            {"a.jpg": IMAGE_A, "a.txt": "one", "b.txt": "two"},
            [SAMPLES[0], ("b", Status.MISSING, "two")],
        ),
        (
            {"p.0.jpg": IMAGE_A, "p.0.txt": "one", "p.1.jpg": IMAGE_B, "p.1.txt": "two"},
            [("p.0", IMAGE_A, "one"), ("p.1", IMAGE_B, "two")],
        ),
        (
            [("a.jpg", IMAGE_A), ("a.txt", "one"), ("a.jpg", IMAGE_B), ("a.txt", "two")],
            [("a", IMAGE_A, "one"), ("a", IMAGE_B, "two")],
        ),
        (
            [("a.jpg", IMAGE_A), make_link("b.jpg", tarfile.LNKTYPE, "a.jpg")],
            [("a", IMAGE_A, None), ("b", IMAGE_A, None)],
        ),
        (
            {"a.image_0.jpg": IMAGE_A, "a.caption1.txt": "one", "b.jpg": IMAGE_B, "b.txt": "two"},
            SAMPLES[:2],
        ),
        ({"a.jpg": IMAGE_A, "a.caption2.txt": "two", "a.caption1.txt": "one"}, SAMPLES[:1]),
        ({"a.jpg": IMAGE_A, "a.txt": "one", "a.depth0.png": IMAGE_B}, SAMPLES[:1]),
        (
            {"cat.0.jpg": IMAGE_A, "cat.1.jpg": IMAGE_B},
            [("cat.0", IMAGE_A, None), ("cat.1", IMAGE_B, None)],
        ),
        (
            {"a.jpg": IMAGE_A, "a.txt": "one", "b.jpg": IMAGE_B, "b.caption": "two"},
            SAMPLES[:2],
        ),
        ({"a.jpg": IMAGE_A, "a-masklabel.png": IMAGE_B, "captions/a.txt": "one"}, SAMPLES[:1]),
        ({f"{'é' * 90}/a.jpg": IMAGE_A}, [(f"{'é' * 90}/a", IMAGE_A, None)]),
    ],
)
def test_members_are_joined_into_rows(tmp_path, members, expected):
    assert read_samples(write_files(tmp_path, {"0.tar": build_tar(members)})) == expected


def test_link_to_a_file_outside_the_tar_is_not_followed(tmp_path):
    write_files(tmp_path, {"outside.jpg": IMAGE_A})
    link = make_link("a.jpg", tarfile.SYMTYPE, str(tmp_path / "outside.jpg"))
    data = write_files(tmp_path / "data", {"0.tar": build_tar([link])})
    assert read_samples(data) == [("a", Status.NOT_FOUND, None)]


def test_two_images_per_sample_are_refused_until_one_is_selected(tmp_path):
    write_files(
        tmp_path, {"0.tar": build_tar({"a.jpg": IMAGE_A, "a.png": IMAGE_B, "a.cls": "7\n"})}
    )
    with pytest.raises(RefusedError, match=r"jpg and png could each be the image.*--image-column"):
        read_dataset(tmp_path)
    (row,) = read_dataset(tmp_path, image="png")[1]
    assert (row.image, row.label) == (IMAGE_B, "7")


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed_tar_is_read_and_its_truncation_is_reported(tmp_path, compress):
    dataset, _ = read_dataset(
        write_files(tmp_path, {"0.tar": (data := compress(build_tar(MEMBERS)))})
    )
    assert (read_samples(tmp_path), dataset.read_errors) == (SAMPLES, {})
    assert (
        "cut short"
        in read_dataset(write_files(tmp_path, {"0.tar": data[:-200]}))[0].read_errors["0.tar"]
    )


def test_concatenated_tars_are_read_completely(tmp_path):
    items = [*MEMBERS.items()]
    write_files(
        tmp_path, {"0.tar": build_tar(items[:2]) + build_tar(items[2:]), "1.tar": build_tar({})}
    )
    assert (read_samples(tmp_path), read_dataset(tmp_path)[0].read_errors) == (SAMPLES, {})


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_truncation_at_any_offset_is_reported_and_gives_no_wrong_value(tmp_path, tar_format):
    data = build_tar(MEMBERS, tar_format)
    content_size = -(-len(data.rstrip(b"\0")) // 512) * 512
    for size in range(128, content_size + 1, 128):
        dataset, rows = read_dataset(write_files(tmp_path, {"0.tar": data[:size]}))
        assert dataset.read_errors == {"0.tar": "the tar is cut short"}, size
        assert len(rows) == sum(data.index(image) <= size for _, image, _ in SAMPLES), size
        for row, (name, image, caption) in zip(rows, SAMPLES, strict=False):
            assert row.id == name
            assert row.image == (image if image in data[:size] else Status.TRUNCATED)
            assert row.caption in (caption, None)


def test_rows_after_a_corrupt_header_are_read(tmp_path):
    data = bytearray(build_tar(MEMBERS, tarfile.USTAR_FORMAT))
    offset = data.index(b"b.jpg")
    data[offset : offset + 8] = b"garbage!"
    dataset, _ = read_dataset(write_files(tmp_path, {"0.tar": bytes(data)}))
    assert f"damaged after byte {offset:,}" in dataset.read_errors["0.tar"]
    assert read_samples(tmp_path) == [SAMPLES[0], ("b", Status.MISSING, "two"), SAMPLES[2]]

    preallocated = bytes(data[:offset]) + bytes(2 << 20)
    assert (
        "damaged after"
        in read_dataset(write_files(tmp_path, {"0.tar": preallocated}))[0].read_errors["0.tar"]
    )


def test_tar_modified_after_discovery_gives_unreadable_rows(tmp_path):
    data = write_files(tmp_path / "data", {"0.tar": build_tar(MEMBERS)})
    (shard,) = discover_dataset(data, tmp_path / "out").shards
    write_files(data, {"0.tar": build_tar([*MEMBERS.items()][::-1])})
    rows = ShardReader().read_rows(shard, range(3), include_images=True)
    assert {(row.image, row.damage) for row in rows} == {
        (Status.UNREADABLE, "the file changed during the scan")
    }


def test_write_archive_indexes_matches_discovery_and_skips_unreadable_tars(tmp_path):
    files = {
        "ambiguous.tar": build_tar({"a.jpg": IMAGE_A, "a.png": IMAGE_B}),
        "text.tar": "id,caption\n" * 500,
        "valid.tar": build_tar(MEMBERS),
    }
    data = write_files(tmp_path / "data", files)
    index_cache, options = IndexCache(Location.parse(tmp_path / "worker")), ColumnOptions()
    listing = FileListing(parse_roots(data), output_directory=index_cache.directory.parent)
    inspector = ShardInspector(listing, options, index_cache, {})
    tars = [inspector.identify_archive(url) for url in sorted(listing.versions)]
    write_archive_indexes(tars, index_cache.directory, options)

    (shard,) = discover_dataset(data / "valid.tar", tmp_path / "driver").shards
    expected = shard.table.location
    assert index_cache.directory.list_names() == [expected.name]
    assert (index_cache.directory / expected.name).read_bytes() == expected.read_bytes()
