"""The rules that decide which listed files are shards."""

import pytest

from benchmarks.layouts import build_tar, write_files
from scanner import RefusedError
from scanner.schema import Status
from tests.layouts import read_dataset
from tests.support import encode_image, make_image

JPEG = encode_image(make_image(0))
ROW = {"image": [JPEG], "caption": ["a cat"]}


def test_root_without_data_is_refused_with_an_example_file(tmp_path):
    write_files(tmp_path, {"data.npy": b"\xff" * 9, "dataset_info.json": '{"description": "Cats"}'})
    with pytest.raises(RefusedError, match="It holds other files, such as dataset_info"):
        read_dataset(tmp_path)


def test_each_unreadable_shard_has_an_error_message(tmp_path):
    files = {
        "good.parquet": ROW,
        "lfs.parquet": "version https://git-lfs.github.com/spec/v1\n",
        "page.tar": "\n<!DOCTYPE html><title>Sign in</title>",
        "text.parquet": "id,caption\n",
        "text.tar": "id,caption\n" * 500,
        "packed.tar": build_tar({"a.parquet": b"PAR1"}),
        "prices.parquet": {"price": [1]},
    }
    write_files(tmp_path, files)
    (tmp_path / "annexed.parquet").symlink_to("nowhere")
    dataset = read_dataset(tmp_path)[0]
    assert dataset.unreadable_shards == {
        "lfs.parquet": "a Git LFS pointer, not the data: run git lfs pull",
        "page.tar": "a web page, not the data: download it again",
        "text.parquet": "not a Parquet file",
        "text.tar": "not a tar file",
        "annexed.parquet": "a broken symbolic link, or not a regular file",
        "prices.parquet": "no column holds an image or a caption (columns: price): "
        "select one with --image-column or --caption-column",
    }
    assert dataset.warnings == ["Excluded 1 table without images, such as packed.tar."]


def test_auxiliary_tables_are_excluded_but_a_shard_without_images_is_not(tmp_path):
    files = {
        "part-0.parquet": ROW,
        "part-1.parquet": {"caption": ["a dog"]},
        "stats.parquet": {"rows": [2]},
        "metadata.parquet": {"caption": ["a"], "text": ["b"]},
        "assets/banner.png": JPEG,
        "flagged.csv": "file_name,caption\nassets/banner.png,a\n",
    }
    dataset, rows = read_dataset(write_files(tmp_path, files))
    assert [(row.image, row.caption) for row in rows] == [
        (JPEG, "a cat"),
        (Status.MISSING, "a dog"),
    ]
    assert not dataset.read_errors
    assert len(dataset.warnings) == 3
    assert len(dataset.excluded_files) == 4


def test_metadata_file_excludes_the_images_it_does_not_reference(tmp_path):
    other_jpeg = encode_image(make_image(1))
    files = {
        "train/metadata.csv": "file_name\na.jpg\n",
        "train/a.jpg": JPEG,
        "train/b.jpg": other_jpeg,
    }
    dataset, rows = read_dataset(
        write_files(tmp_path, files | {"test/a.jpg": other_jpeg, "test/a.txt": "a cat"})
    )
    assert [(row.id, row.image) for row in rows] == [
        ("test/a.jpg", other_jpeg),
        ("train/a.jpg", JPEG),
    ]
    assert dataset.warnings == ["Excluded 1 image that no row references, such as train/b.jpg."]
    with pytest.raises(RefusedError, match="Pass one of them as DATA"):
        read_dataset(write_files(tmp_path, {"train/metadata.jsonl": '{"file_name": "a.jpg"}'}))
