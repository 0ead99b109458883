"""Scans into an existing run: which rows are rescored or dropped, and which scans are refused."""

import os
import shutil
import subprocess
import sys

import pytest

import scanner
from benchmarks.tiny_model import save_tiny_model
from scanner.checks.reference.store import BUILTIN_REFERENCE
from tests.edited_runs import update_run_state
from tests.support import query_rows, read_scores, snapshot_files, write_shard, write_shards


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, reference):
    """A data set and its finished run, which `data` copies back to where they were scanned."""
    directory = tmp_path_factory.mktemp("rescan") / "working"
    data = write_shards(directory / "data", [30, 20, 10])
    scanner.scan(data, directory / "run", reference=reference)
    return directory.rename(directory.with_name("template"))


def assert_scan_is_refused(run, message_pattern, data, **options):
    files = snapshot_files(run)
    with pytest.raises(scanner.ShardscanError, match=message_pattern) as error_info:
        scanner.scan(data, run, **options)
    assert error_info.value.exit_code == 2
    assert snapshot_files(run) == files


def test_rescan_of_unchanged_data_loads_no_model(data, run):
    expected_scores, parts = read_scores(run), snapshot_files(run, "scores/*")
    program = f"""
import os, sys, scanner
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and os._exit(1))
assert scanner.scan({f"{data}/../data/"!r}, {str(run)!r}).scanned_rows == 0
assert not {{"torch", "ray", "open_clip"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert read_scores(run) == expected_scores
    assert snapshot_files(run, "scores/*") == parts


def test_duplicate_threshold_is_stored_without_a_search(data, run):
    tables = snapshot_files(run, "duplicates/*")
    assert scanner.scan(data, run, duplicate_threshold=0.95).scanned_rows == 0
    assert scanner.scan(data, run).duplicate_threshold == 0.95
    assert "getvariable('duplicate_threshold'), 0.95" in (run / "views.sql").read_text()
    assert snapshot_files(run, "duplicates/*") == tables
    with pytest.raises(scanner.RefusedError, match=r"from 0\.5 to 1, not 0\.4"):
        scanner.query(run, "FROM duplicates", duplicate_threshold=0.4)


@pytest.mark.slow
def test_rescan_applies_changed_added_and_deleted_shards(
    tmp_path, data, run, reference, hooks, capsys
):
    write_shard(data / "b.parquet", range(100, 105))
    write_shard(data / "new/d.parquet", range(200, 207))
    (data / "c.parquet").unlink()

    assert scanner.scan(data, run).scanned_rows == len(hooks.get_decoder_pids()) == 12
    assert "1 deleted shard, such as c.parquet" in capsys.readouterr().err

    scanner.scan(data, tmp_path, reference=reference)
    assert read_scores(run) == read_scores(tmp_path)
    expected_shards = [("a.parquet", "ok", 30), ("b.parquet", "ok", 5), ("new/d.parquet", "ok", 7)]
    assert query_rows(run, "SELECT shard, status, rows FROM shards") == expected_shards
    for name in ("scores", "embeddings"):
        assert query_rows(run, f"SELECT count(*) FROM '{run}/{name}/*.parquet'") == [(42,)]


def test_change_with_same_size_and_mtime_is_detected(data, run):
    shard = data / "a.parquet"
    stat = shard.stat()
    shard.write_bytes(shard.read_bytes().replace(b"id0", b"ix0"))
    os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert scanner.scan(data, run).scanned_rows == 30
    assert read_scores(run)[0]["id"] == "ix0"


def test_deleted_part_is_recomputed(data, run):
    expected_scores = read_scores(run)
    min((run / "embeddings").iterdir()).unlink()
    assert 0 < scanner.scan(data, run).scanned_rows <= 30
    assert read_scores(run) == expected_scores
    assert query_rows(run, "SELECT count(*) FROM embeddings") == [(60,)]


def test_temporarily_unreadable_shard_keeps_its_parts(tmp_path, data, run):
    expected_scores = read_scores(run)
    moved_shard = shutil.move(data / "b.parquet", tmp_path / "moved")
    (data / "b.parquet").symlink_to(tmp_path / "missing")
    assert list(scanner.scan(data, run).unreadable_shards) == ["b.parquet"]
    assert len(read_scores(run)) == 40
    (data / "b.parquet").unlink()
    shutil.move(moved_shard, data / "b.parquet")
    assert scanner.scan(data, run).scanned_rows == 0
    assert read_scores(run) == expected_scores


def test_different_data_roots_are_refused(tmp_path, data, run):
    other_data = write_shards(tmp_path, [5])
    assert_scan_is_refused(run, f"adds {other_data} and lacks {data}", other_data)
    assert_scan_is_refused(run, f"adds {other_data}", [data, other_data])
    assert_scan_is_refused(run, f"lacks {data}", data / "a.parquet")


def test_empty_or_failed_listing_is_refused(data, run):
    (data / "mount").symlink_to(data / "unmounted")
    assert_scan_is_refused(run, "broken symbolic link", data)
    (data / "mount").unlink()
    for shard in data.iterdir():
        shard.write_bytes(b"")
    assert_scan_is_refused(run, "a.parquet: the file is empty", data)
    shutil.rmtree(data)
    assert_scan_is_refused(run, "does not exist", data)
    data.mkdir()
    assert_scan_is_refused(run, "holds no shards", data)


def test_different_scoring_config_is_refused_with_the_differences(tmp_path, data, run):
    retrained_model = save_tiny_model(tmp_path / "tiny", seed=1)
    for message_pattern, options in [
        (r"--model is ViT-B-16 .* the run's is tiny .* another --out", {"model": "ViT-B-16"}),
        ("--model is tiny .* the run's is tiny", {"model": retrained_model}),
        (r"--reference is \w+, and the run's is \w+", {"reference": BUILTIN_REFERENCE.url}),
        ("--sample-rows is 500", {"sample_rows": 500}),
        ("the run keeps embeddings", {"embeddings": False}),
        ("the run detects duplicates", {"duplicates": False}),
    ]:
        assert_scan_is_refused(run, message_pattern, data, **options)
    shutil.copytree(BUILTIN_REFERENCE.url, run / "reference", dirs_exist_ok=True)
    assert_scan_is_refused(run, "has been replaced", data)


def test_moved_model_is_the_same_scoring_config(tmp_path, data, run, tiny_model):
    moved_model = shutil.copytree(tiny_model, tmp_path / "moved")
    assert scanner.scan(data, run, model=moved_model).scanned_rows == 0


@pytest.mark.parametrize("key", ["format_version", "recipe_version"])
def test_run_from_another_version_is_refused(data, run, key):
    update_run_state(run, **{key: 99})
    assert_scan_is_refused(run, "version 99", data)


def test_output_with_unrelated_files_is_refused(data, run, reference):
    assert_scan_is_refused(data.parent, "is inside the output directory", data)
    assert_scan_is_refused(reference, "holds other files", data)
    assert_scan_is_refused(run / "views.sql", "is a file", data)
