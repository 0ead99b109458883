"""Which files count as damaged, and how a damaged part gets its name back."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scanner.errors import StorageError
from scanner.runs.inventory import FileInventory
from scanner.runs.parts import Part, PartTracker, WrittenPart
from scanner.storage.location import MAX_SMALL_FILE_BYTES, Location
from tests.execution.fakes import create_row_range


def write_part(directory, part):
    (directory / part.name).write_table(pa.table({"row": range(part.start, part.stop)}))


@pytest.mark.parametrize("column_count", [1, 3_000], ids=["small_footer", "large_footer"])
def test_large_file_is_verified_by_its_footer(tmp_path, column_count):
    row_count = MAX_SMALL_FILE_BYTES // column_count
    values = np.random.default_rng(0).random(row_count)
    for name in ("intact", "truncated", "short"):
        pq.write_table(
            pa.table({f"c{index}": values for index in range(column_count)}), tmp_path / name
        )
    os.truncate(tmp_path / "truncated", (tmp_path / "truncated").stat().st_size - 1)
    row_counts = {"intact": row_count, "truncated": None, "short": row_count + 1, "missing": None}
    damaged_names = FileInventory().find_damaged_names(Location.parse(tmp_path), row_counts)
    assert damaged_names == {"truncated", "short", "missing"}


def test_read_error_is_not_damage(tmp_path, monkeypatch):
    def raise_storage_error(_location):
        raise StorageError("Permission denied")

    directory, part = Location.parse(tmp_path), Part("0_0", 0, 10)
    write_part(directory, part)
    monkeypatch.setattr(Location, "read_bytes", raise_storage_error)
    with pytest.raises(StorageError, match="Permission denied"):
        FileInventory().find_damaged_names(directory, {part.name: 10})


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_rows_that_are_split_differently_get_their_part_name_back(tmp_path, is_interrupted):
    root, row_range = Location.parse(tmp_path), create_row_range(0, 100)
    directories, sizes_file = [root / "scores", root / "embeddings"], root / "sizes.parquet"
    parts = [Part(row_range.key, start, stop) for start, stop in [(0, 30), (30, 80), (80, 100)]]
    for directory in directories:
        for part in parts:
            write_part(directory, part)
    PartTracker([row_range], directories, inventory := FileInventory(sizes_file))
    inventory.save()
    directories[0].remove_files([parts[0].name, parts[1].name])

    tracker = PartTracker([row_range], directories, FileInventory(sizes_file))
    assert [pending.rows for pending in tracker.pending_ranges] == [range(30), range(30, 80)]
    for start, stop in [(0, 30), (50, 80), (30, 50)]:
        part = Part(row_range.key, start, stop)
        for directory in directories:
            write_part(directory, part)
        tracker.record((row_range.slice_rows(start, stop),), [WrittenPart(part, None)])
    if is_interrupted:
        tracker = PartTracker([row_range], directories, FileInventory(sizes_file))
    tracker.restore_damaged_parts()
    assert tracker.list_file_names() == [part.name for part in parts]
    assert (directories[0] / parts[1].name).read_table()["row"].to_pylist() == [*range(30, 80)]
