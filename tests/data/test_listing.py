"""Listing of the input roots."""

import os

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner import RefusedError, StorageError
from tests.layouts import read_dataset
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))
ROW = {"image": [JPEG], "caption": ["a cat"]}


def list_shard_names(*roots):
    return sorted(read_dataset(roots)[0].shard_names)


def test_hidden_temporary_and_output_files_are_not_shards(tmp_path):
    files = ["a.parquet", "_día=[1]/B.PARQUET", "._a.parquet", "_temporary/c.parquet"]
    files += ["_logs/0.checkpoint.parquet", "old/scores/d.parquet", "a.parquet.part"]
    write_files(tmp_path, dict.fromkeys(files, ROW))
    write_files(tmp_path, dict.fromkeys(["notes.txt", "_SUCCESS", "old/shardscan-run.json"], "{}"))
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "_temporary")
    dataset = read_dataset(tmp_path)[0]
    assert sorted(dataset.shard_names) == ["_día=[1]/B.PARQUET", "a.parquet", "linked/c.parquet"]
    assert dataset.excluded_files == [
        "notes.txt",
        "_SUCCESS",
        "_logs/0.checkpoint.parquet",
        "a.parquet.part",
    ]


def test_shard_names_are_relative_to_the_common_parent(tmp_path):
    write_files(tmp_path, {"set/a.parquet": ROW, "set2/a.parquet": ROW})
    assert list_shard_names(tmp_path / "set/a.parquet") == ["a.parquet"]
    assert list_shard_names(tmp_path / "set", tmp_path / "set/a.parquet") == ["a.parquet"]
    assert list_shard_names(f"file://{tmp_path}/set2/", tmp_path / "set") == [
        "set/a.parquet",
        "set2/a.parquet",
    ]


def test_unreadable_directory_fails_the_listing(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.parquet": ROW, "locked/b.parquet": ROW})
    scandir = os.scandir

    def scandir_or_deny(path):  # chmod has no effect when the tests run as root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="locked: Permission"):  # noqa: PT012
        patch.setattr(os, "scandir", scandir_or_deny)
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("roots", "message"),
    [
        ([], "No DATA"),
        ([""], "A path is empty"),
        (["/nowhere/*.parquet"], "matches no file"),
        (["/a", "memory://b"], "one storage protocol"),
    ],
)
def test_invalid_roots_are_refused(roots, message):
    with pytest.raises(RefusedError, match=message):
        read_dataset(roots)


def test_non_data_files_from_a_shell_glob_are_ignored(tmp_path):
    write_files(
        tmp_path, {"0.tar": build_tar({"a.jpg": JPEG}), "0.parquet": {"key": ["a"]}, "_SUCCESS": ""}
    )
    write_files(
        tmp_path, {"0_stats.json": '{"count": 1}', "README.md": "Photos.", "LICENSE": "Free."}
    )
    assert list_shard_names(*tmp_path.iterdir()) == ["0.tar"]
    assert read_dataset(tmp_path / "LICENSE")[0].unreadable_shards == {
        "LICENSE": "not a Parquet file"
    }
