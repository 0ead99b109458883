"""The files that commit c264d3a stored, in format version 1, still open and give the same rows.

`scripts/write_golden_files.py` wrote the archive. Never regenerate it with later code.
"""

import fcntl
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import scanner
from scanner.checks.columns import OUTPUT_COLUMNS
from scanner.runs.parts import RECIPE_VERSION
from scanner.runs.run import Run
from scanner.storage.location import Location
from scanner.utils.progress import Progress
from scripts.write_golden_files import GOLDEN_DIRECTORY, ROWS_PER_SHARD, VIEWS
from tests.support import query_rows, snapshot_files

ARCHIVE = Path(__file__).with_name("golden") / "format-1.tar.xz"
DATA, RUN = GOLDEN_DIRECTORY / "data", GOLDEN_DIRECTORY / "run"
EXACT_COLUMNS = ["shard", "row", "id", "status", "caption", "width", "height", "image_digest"]
SCORE_COLUMNS = ["image_norm", "image_loglik", "caption_norm", "clip_score"]


@pytest.fixture(autouse=True)
def _restore_golden_files():
    with GOLDEN_DIRECTORY.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes need the same directory
        shutil.rmtree(GOLDEN_DIRECTORY, ignore_errors=True)
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(GOLDEN_DIRECTORY, filter="data")
        yield
        shutil.rmtree(GOLDEN_DIRECTORY)


def read_expected(name, view):
    return pq.read_table(GOLDEN_DIRECTORY / "expected" / name / f"{view}.parquet")


def assert_same_views(run, name):
    for view in VIEWS:
        expected = read_expected(name, view)
        actual = scanner.query(run, f"FROM {view} ORDER BY ALL").select(expected.column_names)
        assert actual.to_pylist() == expected.to_pylist(), view


def assert_same_scores(run, name, columns):
    """Recomputed scores agree only to rounding, because processors differ."""
    actual, expected = scanner.query(run, "FROM audit ORDER BY ALL"), read_expected(name, "audit")
    assert actual.select(EXACT_COLUMNS).to_pylist() == expected.select(EXACT_COLUMNS).to_pylist()
    for column in columns:
        np.testing.assert_allclose(actual[column], expected[column], 1e-3, 1e-3, err_msg=column)


def count_content_types(run):
    return query_rows(run, "SELECT count(content_type) FROM audit")[0][0]


def test_run_and_snapshots_give_the_stored_rows():
    first_snapshot, second_snapshot = sorted((RUN / "nights").iterdir())
    assert_same_views(RUN, "run")
    assert_same_views(second_snapshot, "run")
    assert_same_views(first_snapshot, "first-night")
    assert scanner.diff(first_snapshot, second_snapshot).rows.added == ROWS_PER_SHARD
    assert scanner.report(RUN).totals.rows == 3 * ROWS_PER_SHARD


def test_new_columns_are_null():
    scores = scanner.query(RUN, "FROM scores").select(OUTPUT_COLUMNS.names)
    assert scores.schema.types == OUTPUT_COLUMNS.types
    assert {column.null_count for column in scores.columns} == {3 * ROWS_PER_SHARD}


def test_similar_and_inspect_need_no_upgrade():
    assert scanner.similar(RUN, id="0-0").to_pylist()[0]["id"] == "0-159"
    assert scanner.inspect(RUN)
    pairs = scanner.similar(min((RUN / "nights").iterdir()), against=RUN).to_pylist()
    duplicates = read_expected("first-night", "duplicates").to_pylist()
    expected_pairs = {(row["id"], row["kept_id"]) for row in duplicates}
    assert any(row_id != kept_id for row_id, kept_id in expected_pairs)
    assert expected_pairs <= {(pair["id"], pair["other_id"]) for pair in pairs}
    assert {pair["similarity"] for pair in pairs} == {None}


@pytest.mark.parametrize("name", ["run", "interrupted-fit", "interrupted-scan"])
def test_run_state_serializes_to_the_stored_fields(name):
    stored_fields = json.loads((GOLDEN_DIRECTORY / name / "shardscan-run.json").read_text())
    state = Run.find(Location.parse(GOLDEN_DIRECTORY / name)).state
    assert {"format_version": 1} | state.model_dump(mode="json") == stored_fields


def test_nightly_upgrades_the_run_once_and_keeps_its_snapshots(capsys):
    old_snapshots, reference_files = (
        sorted(RUN.glob("nights/*")),
        snapshot_files(RUN, "reference/*"),
    )
    summary = scanner.nightly(DATA, RUN, workers=1, quiet=True)
    warnings = capsys.readouterr().err
    assert warnings.count(f"from recipe version 4 to {RECIPE_VERSION}") == 1
    assert "damaged" not in warnings
    assert (summary.outcome, summary.upgraded_from) == ("passed", 4)
    assert summary.scanned_rows == 3 * ROWS_PER_SHARD
    assert (summary.rows.added, summary.rows.removed, summary.rows.changed) == (0, 0, 0)
    assert json.loads((RUN / "diff.json").read_text())["recipe_versions"] == [4, RECIPE_VERSION]
    assert snapshot_files(RUN, "reference/*") == reference_files
    assert_same_scores(RUN, "run", [*SCORE_COLUMNS, "rank"])
    assert count_content_types(RUN) == 3 * (ROWS_PER_SHARD - 1)

    summary = scanner.nightly(DATA, RUN)
    assert (summary.outcome, summary.upgraded_from, summary.scanned_rows) == ("passed", None, 0)
    assert "Upgrading" not in capsys.readouterr().err
    for snapshot, name in zip(old_snapshots, ["first-night", "run"], strict=True):
        assert_same_views(snapshot, name)
        assert count_content_types(snapshot) == 0


@pytest.mark.slow
def test_interrupted_upgrade_of_moved_data_keeps_the_old_views_and_resumes(monkeypatch):
    def raise_interrupt(_progress, count, **_):
        if count:
            raise KeyboardInterrupt

    shutil.rmtree(RUN / "nights")  # so that only the run refers to its parts
    moved_data = DATA.rename(DATA.with_name("moved"))
    monkeypatch.setattr(Progress, "advance", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        scanner.scan(moved_data, RUN, workers=1)
    monkeypatch.undo()
    assert_same_views(RUN, "run")
    assert count_content_types(RUN) == 0

    summary = scanner.scan(moved_data, RUN, workers=1)
    assert summary.scanned_rows < summary.rows
    assert_same_scores(RUN, "run", SCORE_COLUMNS)
    assert count_content_types(RUN) == 3 * (ROWS_PER_SHARD - 1)
    assert sum(pq.read_metadata(path).num_rows for path in RUN.glob("scores/*")) == summary.rows


def test_reference_gives_the_stored_scores(tmp_path):
    scanner.scan(DATA, tmp_path, reference=GOLDEN_DIRECTORY / "reference", workers=1)
    columns = [*SCORE_COLUMNS, "recon_error", "mcm", "negative_score", "ood_score"]
    assert_same_scores(tmp_path, "run", columns)


def test_export_is_complete_and_is_not_written_again():
    parts = snapshot_files(GOLDEN_DIRECTORY / "export", "*.parquet")
    summary = scanner.export(RUN, GOLDEN_DIRECTORY / "export")
    clean_count = read_expected("run", "audit")["flagged"].to_pylist().count(False)
    assert (summary.rows, summary.copied_rows) == (clean_count, 0)
    assert snapshot_files(GOLDEN_DIRECTORY / "export", "*.parquet") == parts


@pytest.mark.parametrize("name", ["interrupted-fit", "interrupted-scan"])
def test_unfinished_run_is_upgraded(name, capsys):
    run = GOLDEN_DIRECTORY / name
    assert snapshot_files(run, "sample/*")
    summary = scanner.scan(DATA, run, workers=1)
    assert "from recipe version 4" in capsys.readouterr().err
    assert summary.scanned_rows == summary.rows
    assert_same_scores(run, "resumed", SCORE_COLUMNS)
    assert count_content_types(run) == 3 * (ROWS_PER_SHARD - 1)
    assert not snapshot_files(run, "sample/*")
