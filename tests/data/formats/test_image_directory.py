"""Shards that are directories of image files."""

import os

from benchmarks.layouts import write_files
from scanner.schema import Status
from tests.layouts import read_dataset, read_samples
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))


def test_images_are_joined_with_their_caption_files(tmp_path):
    files = {
        "_DSC1.JPG": JPEG,
        "_DSC1.TXT": "\ufefftwo\r\nlines\r\n",
        "a.b.jpg": JPEG,
        "a.b.png": JPEG,
        "a.b.jpg.txt": "first",
        "a.b.png.txt": "second",
        "no_extension": JPEG,
        "LICENSE": "Free.",
        "README.txt": "Photos.",
        os.fsdecode(b"caf\xe9.jpg"): JPEG,
        "__MACOSX/x.jpg": b"\0",
    }
    write_files(tmp_path, files)
    (tmp_path / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert read_dataset(tmp_path)[0].shard_names == {"."}
    assert read_samples(tmp_path) == [
        ("_DSC1.JPG", JPEG, "two\nlines"),
        ("a.b.jpg", JPEG, "first"),
        ("a.b.png", JPEG, "second"),
        ("caf\\xe9.jpg", JPEG, None),
        ("dangling.jpg", Status.NOT_FOUND, None),
        ("no_extension", JPEG, None),
        ("pipe.jpg", Status.NOT_FOUND, None),
    ]
    assert read_samples(tmp_path / "a.b.png") == [("a.b.png", JPEG, "second")]


def test_many_small_directories_share_a_shard_and_can_be_labels(tmp_path):
    write_files(tmp_path, {f"items/{n}/0.jpg": JPEG for n in range(101)} | {"cat/0.jpg": JPEG})
    dataset, rows = read_dataset(tmp_path, label="folder")
    assert [(shard.name, shard.row_count) for shard in dataset.shards] == [
        ("cat", 1),
        ("items", 101),
    ]
    assert [(row.id, row.label) for row in rows[:2]] == [
        ("cat/0.jpg", "cat"),
        ("items/0/0.jpg", "0"),
    ]
    assert {row.label for row in read_dataset(tmp_path)[1]} == {None}
