"""Symbolic links in each layout: only shards are read through one that leaves the roots."""

import os
import tarfile
from contextlib import closing

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner.data.reader import ShardReader
from scanner.schema import Status
from tests.layouts import discover_dataset, read_dataset, read_samples
from tests.support import encode_image, make_image

JPEG, SECRET_JPEG = (encode_image(make_image(seed)) for seed in range(2))
ROW = {"id": ["a"], "image": [JPEG], "caption": ["a cat"]}
OUTSIDE_FILES = {
    "secret.jpg": SECRET_JPEG,
    "secret.txt": "secret",
    "secret.json": '{"caption": "secret"}',
    "metadata.csv": "file_name,caption\na.jpg,secret\n",
}


def create_links(directory, targets):
    for name, target in targets.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to(target)


@pytest.fixture
def data(tmp_path):
    """A directory with one uncaptioned image, beside `data-outside`, which has the same prefix."""
    write_files(tmp_path / "data-outside", OUTSIDE_FILES)
    return write_files(tmp_path / "data", {"a.jpg": JPEG})


@pytest.mark.parametrize(
    "targets",
    [
        {"a.txt": "../data-outside/secret.txt"},
        {"a.json": "../data-outside/secret.json"},
        {"a.txt": ".hidden", ".hidden": "../data-outside/secret.txt"},
        {"a.txt": ".hidden/secret.txt", ".hidden": "../data-outside"},
        {"no_extension": "../data-outside/secret.jpg"},
        {"metadata.csv": "../data-outside/metadata.csv"},
        {"captions.csv": "../data-outside/metadata.csv"},
        {"directory": "../data-outside"},
        {"parent": ".."},
    ],
)
def test_link_out_of_an_image_directory_is_excluded_and_reported(data, targets):
    create_links(data, targets)
    dataset, rows = read_dataset(data)
    assert [(row.id, row.image, row.caption) for row in rows] == [("a.jpg", JPEG, None)]
    (warning,) = dataset.warnings
    assert f"1 symbolic link pointing outside DATA, such as {next(iter(targets))}." in warning
    assert not dataset.read_errors


def test_linked_image_has_a_row_and_is_read_only_under_the_image_root(data, tmp_path):
    create_links(
        data, {"b.jpg": "../data-outside/secret.jpg", "b.txt": "../data-outside/secret.txt"}
    )
    assert read_samples(data)[1] == ("b.jpg", Status.OUTSIDE_ROOT, None)
    assert read_samples(data, image_root=str(tmp_path))[1] == ("b.jpg", SECRET_JPEG, "secret")


def test_links_within_the_roots_and_roots_that_are_links_are_read(data, tmp_path):
    write_files(tmp_path, {"second/b.jpg": JPEG, "second/b.txt": "a cat"})
    create_links(data, {"a.txt": "../second/b.txt", "cycle.txt": "cycle.txt"})
    create_links(tmp_path, {"link": "data", "files/c.jpg": "../data/a.jpg"})
    assert read_samples([tmp_path / "link", tmp_path / "second"]) == [
        ("link/a.jpg", JPEG, "a cat"),
        ("second/b.jpg", JPEG, "a cat"),
    ]
    create_links(tmp_path, {"files/c.txt": "../data-outside/secret.txt"})
    assert read_samples(tmp_path / "files/c.jpg") == [("c.jpg", JPEG, None)]


def test_chain_of_links_longer_than_path_max_is_not_read(data):
    directory_fd, name = os.open(data, os.O_RDONLY), "." + "d" * 240
    for _ in range(20):
        os.mkdir(name, dir_fd=directory_fd)
        os.symlink(name, ".s", dir_fd=directory_fd)
        parent_fd, directory_fd = directory_fd, os.open(name, os.O_RDONLY, dir_fd=directory_fd)
        os.close(parent_fd)
    os.symlink(f"{data}-outside/secret.txt", "link", dir_fd=directory_fd)
    os.close(directory_fd)
    create_links(data, {"a.txt": ".s/" * 20 + "link"})
    assert (data / "a.txt").read_text() == "secret"
    assert read_samples(data) == [("a.jpg", JPEG, None)]


def test_linked_shards_are_read(tmp_path):
    tar = build_tar({"a.jpg": JPEG, "a.txt": "a cat"})
    files = {"a.parquet": ROW, "a.tar": tar, "a.csv": "id,caption\na,a cat\n"}
    write_files(tmp_path / "store", files | {"secret.jpg": SECRET_JPEG})
    targets = {"0": "a.parquet", "1.parquet": "a.parquet", "2.tar": "a.tar", "directory": ""}
    create_links(tmp_path / "data", {name: f"../store/{file}" for name, file in targets.items()})
    assert read_samples(tmp_path / "data") == [("a", JPEG, "a cat")] * 5
    create_links(tmp_path, {"tables/metadata.csv": "../store/a.csv"})
    assert read_samples(tmp_path / "tables") == [("a", Status.OK, "a cat")]


def test_root_of_excluded_links_and_unlistable_linked_directory_refuse_nothing(data, tmp_path):
    create_links(tmp_path, {"second/link": "../data-outside", "data-outside/broken": "absent"})
    create_links(tmp_path, {"third/link.txt": "../data-outside/secret.txt"})
    dataset, rows = read_dataset([data, tmp_path / "second", tmp_path / "third"])
    assert [row.id for row in rows] == ["data/a.jpg"]
    assert [*dataset.unreadable_shards] == ["second/link"]


def test_tar_link_members_are_not_resolved_on_the_file_system(data):
    members = {"a.jpg": JPEG}
    for name, link_type in (("b", tarfile.SYMTYPE), ("c", tarfile.LNKTYPE)):
        for extension in ("jpg", "txt"):
            member = members[f"{name}.{extension}"] = tarfile.TarInfo(f"{name}.{extension}")
            member.type, member.linkname = link_type, f"{data}-outside/secret.{extension}"
    write_files(data, {"a.tar": build_tar(members)})
    assert sorted(read_samples(data / "a.tar")) == [
        ("a", JPEG, None),
        ("b", Status.NOT_FOUND, None),
        ("c", Status.NOT_FOUND, None),
    ]


@pytest.mark.parametrize("extension", ["jpg", "txt"])
def test_link_created_after_discovery_is_a_read_error(data, tmp_path, extension):
    write_files(data, {"a.txt": "a cat"})
    (shard,) = discover_dataset(data, tmp_path / "run").shards
    create_links(data, {f"a.{extension}": f"../data-outside/secret.{extension}"})
    with closing(ShardReader()) as reader:
        (row,) = reader.read_rows(shard, [0], include_images=True)
    assert (row.image, row.caption) == (Status.UNREADABLE, None)


@pytest.mark.parametrize("table", [{}, {"metadata.csv": "file_name\na.jpg\n"}])
def test_fingerprint_depends_on_whether_a_link_is_read(data, tmp_path, table):
    """The link's target has the same version either way, yet the stored rows must be replaced."""
    write_files(data, table)
    (shard,) = discover_dataset(data, tmp_path / "run").shards
    create_links(data, {"a.jpg": (data / "a.jpg").rename(tmp_path / "moved.jpg")})
    assert discover_dataset(data, tmp_path / "run").shards[0].fingerprint != shard.fingerprint


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "a cat"), ("metadata.csv", "file_name,text\na.jpg,a cat\n")]
)
def test_hugging_face_shared_blob_store_is_read(tmp_path, name, content):
    write_files(tmp_path, {"blobs/ab/ab12": JPEG, "datasets--a--b/blobs/2": content})
    create_links(tmp_path, {"datasets--a--b/blobs/1": "../../blobs/ab/ab12"})
    snapshot = tmp_path / "datasets--a--b/snapshots/commit"
    create_links(snapshot / "train", {"a.jpg": "../../../blobs/1", name: "../../../blobs/2"})
    assert read_samples(snapshot) == [("train/a.jpg", JPEG, "a cat")]


def test_other_blobs_are_not_read(tmp_path):
    write_files(tmp_path, dict.fromkeys(["blobs/ab/ab12", "other/blobs/1", "secret"], SECRET_JPEG))
    create_links(tmp_path, {"repository/blobs/1": "../../secret"})
    snapshot = tmp_path / "repository/snapshots/commit"
    targets = ["../../blobs/1", "../../../other/blobs/1", "../../../blobs/ab/ab12"]
    create_links(snapshot, {f"{index}.jpg": target for index, target in enumerate(targets)})
    assert [image for _, image, _ in read_samples(snapshot)] == [Status.OUTSIDE_ROOT] * 3
