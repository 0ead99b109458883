"""A run follows its input to a new location, and refuses other data."""

import shutil

import pyarrow.parquet as pq
import pytest

import scanner
from benchmarks.layouts import LAYOUTS, write_files
from scanner.analysis.thumbnails import ImageKey, fetch_thumbnails
from scanner.runs.run import Run
from scanner.storage.location import Location
from tests.support import make_rows, query_rows, read_scores, snapshot_files

ROW_COUNT = 3 * len(LAYOUTS)


def write_layouts(directory, first_seed, layouts=LAYOUTS):
    """Write three rows per layout, with IDs and file names that do not depend on `first_seed`."""
    for index, layout in enumerate(layouts):
        rows = make_rows(range(first_seed + 3 * index, first_seed + 3 * index + 3)).to_pylist()
        rows = [row | {"id": f"id{row_index}"} for row_index, row in enumerate(rows)]
        write_files(directory / layout, LAYOUTS[layout](rows))
    return directory


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, reference):
    """A dataset and its run with one snapshot. The dataset is no longer where it was scanned."""
    directory = tmp_path_factory.mktemp("relocation")
    data = write_layouts(directory / "original", 0)
    scanner.scan(data, directory / "run", reference=reference, image_root=data / "csv")
    Run.find(Location.parse(directory / "run")).create_snapshot("2020-01-01")
    data.rename(directory / "data")
    return directory


@pytest.fixture
def run(template_directory, tmp_path):
    return shutil.copytree(template_directory / "run", tmp_path / "run")


@pytest.fixture
def data(template_directory, tmp_path):
    return shutil.copytree(template_directory / "data", tmp_path / "moved")


def test_moved_input_is_not_rescanned_and_is_found_by_other_commands(data, run, tmp_path):
    expected_scores = read_scores(run)
    assert scanner.scan(data, run).scanned_rows == 0
    assert scanner.scan(data.rename(tmp_path / "moved-again"), run).scanned_rows == 0
    assert read_scores(run) == expected_scores

    keys = [*map(ImageKey._make, query_rows(run, "SELECT shard, row, image_digest FROM scores"))]
    for directory in (run, run / "nights/2020-01-01"):
        assert len(fetch_thumbnails(Run.find(Location.parse(directory)), keys, 8)) == ROW_COUNT
    assert scanner.export(run, tmp_path / "export", where="true").rows == ROW_COUNT


@pytest.mark.slow
def test_copy_rescans_only_the_shards_with_new_file_versions(data, run):
    expected_scores = read_scores(run)
    for path in data.rglob("*"):
        if not path.is_relative_to(data / "webdataset"):
            path.touch()
    assert scanner.scan(data, run).scanned_rows == ROW_COUNT - 3
    assert read_scores(run) == expected_scores


def test_other_data_with_the_same_file_names_is_refused(data, run, tmp_path):
    files = snapshot_files(run)
    subset = write_layouts(tmp_path / "subset", 0, [*LAYOUTS][:3])
    for other_data in (write_layouts(tmp_path / "other", 100), subset, [data, subset]):
        with pytest.raises(scanner.RefusedError, match="is a scan of other DATA"):
            scanner.scan(other_data, run)
    assert snapshot_files(run) == files


@pytest.mark.slow
def test_next_scan_and_export_drop_what_is_now_outside_the_input(data, run, tmp_path):
    caption_file = data / "folder/id0.txt"
    caption = caption_file.read_text()
    caption_file.symlink_to(caption_file.rename(tmp_path / "outside.txt"))
    (data / "folder/id1.npy").symlink_to(tmp_path / "outside.txt")
    assert scanner.scan(data, run).scanned_rows == 3
    assert caption not in [row["caption"] for row in read_scores(run)]
    scanner.export(run, tmp_path / "export", where="true")
    exported = repr([pq.read_table(path).to_pylist() for path in tmp_path.glob("export/*.parquet")])
    assert "id1.jpg" in exported
    assert caption not in exported
    assert "id1.npy" not in exported
