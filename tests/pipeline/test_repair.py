"""A scan rebuilds a run's missing and truncated files, and other commands say to rescan."""

import os

import pyarrow.parquet as pq
import pytest

import scanner
from scanner.errors import DamagedRunError
from scanner.pipeline.stages import deduplicate, fit_reference
from scanner.runs import duplicate_groups
from scanner.runs.loading import open_run
from scanner.runs.snapshots import add_snapshot
from scanner.storage.location import Location
from tests.support import query_rows, read_scores, snapshot_files, write_shard

VIEWS = ("audit", "embeddings", "duplicates", "boilerplate", "shards")
WARNING = "Repairing damaged output"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, reference):
    """A data set with duplicates and its finished run, which `data` copies back."""
    directory = tmp_path_factory.mktemp("repair") / "working"
    write_shard(directory / "data/a.parquet", range(1000, 1010))
    write_shard(directory / "data/b.parquet", [1000, 1001, 2000])
    write_shard(directory / "data/c.parquet", [3000, 3001])
    scanner.scan(directory / "data", directory / "run", reference=reference)
    return directory.rename(directory.with_name("template"))


def read_views(run):
    return {view: query_rows(run, f"FROM {view} ORDER BY ALL") for view in VIEWS}


def get_part_path(run, directory_name, shard_index):
    return run / directory_name / open_run(run).read_manifest()["files"][shard_index][0].as_py()


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 20)


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("has_sizes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_damaged_parts_are_rebuilt_with_the_same_rows(data, run, capsys, has_sizes):
    expected_views, snapshot = read_views(run), add_snapshot(open_run(run)).directory.url
    intact_parts = snapshot_files(run, f"*/{get_part_path(run, 'scores', 0).name}")
    truncate_file(get_part_path(run, "scores", 1))
    get_part_path(run, "signatures", 1).unlink()
    get_part_path(run, "embeddings", 2).write_bytes(b"")
    if not has_sizes:
        (run / "sizes.parquet").unlink()
    for path in (run, snapshot):
        with pytest.raises(DamagedRunError, match=r"3 files are missing or truncated.* rescan"):
            scanner.query(path, "SELECT max(image_norm) FROM scores")

    assert scanner.scan(data, run).scanned_rows == 5
    assert f"{WARNING}: 3 files" in capsys.readouterr().err
    assert read_views(run) == read_views(snapshot) == expected_views
    assert intact_parts.items() <= snapshot_files(run).items()
    assert scanner.scan(data, run).scanned_rows == 0
    assert WARNING not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "damage_file"),
    [
        ("shards/*", truncate_file),
        ("shards/*", os.unlink),
        ("boilerplate/*", truncate_file),
        ("views.sql", truncate_file),
        ("views.sql", os.unlink),
    ],
)
def test_derived_file_is_rebuilt_without_scoring_or_searching(
    data, run, capsys, pattern, damage_file
):
    (path,) = run.glob(pattern)
    expected_content = path.read_bytes()
    damage_file(path)
    if pattern != "views.sql":
        with pytest.raises(DamagedRunError, match=f"{path} is missing or truncated.* rescan"):
            scanner.report(run)
    assert scanner.scan(data, run).scanned_rows == 0
    stderr = capsys.readouterr().err
    assert f"{WARNING}: {path}" in stderr
    assert "Searching" not in stderr
    assert ("Starting" in stderr) == pattern.startswith("boilerplate")  # to connect the edges
    assert path.read_bytes() == expected_content


def test_damaged_duplicates_table_and_search_file_are_rebuilt(data, run, capsys, monkeypatch):
    expected_views = read_views(run)
    truncate_file(next(run.glob("duplicates/*")))
    with monkeypatch.context() as patch:
        patch.setattr(duplicate_groups, "write_duplicates_table", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            scanner.scan(data, run)
    assert len(read_scores(run)) == 15
    truncate_file(edges_path := next(run.glob("search/*_groups_*")))
    assert scanner.scan(data, run).scanned_rows == 0
    assert f"{WARNING}: {edges_path}" in capsys.readouterr().err
    assert read_views(run) == expected_views


@pytest.mark.parametrize("has_sizes", [True, False])
def test_parts_are_opened_only_if_their_sizes_are_unknown(data, run, monkeypatch, has_sizes):
    directory_names, read_bytes = [], Location.read_bytes

    def record_read(location):
        directory_names.append(location.parent.name)
        return read_bytes(location)

    if not has_sizes:
        truncate_file(run / "sizes.parquet")
    monkeypatch.setattr(Location, "read_bytes", record_read)
    for _ in range(2):
        assert scanner.scan(data, run).scanned_rows == 0
    for name in ("scores", "embeddings", "signatures"):
        assert directory_names.count(name) == (0 if has_sizes else 3)


def test_invalid_sql_is_not_attributed_to_damage(run):
    truncate_file(get_part_path(run, "signatures", 0))
    with pytest.raises(scanner.RefusedError, match=r"other\.parquet") as error_info:
        scanner.query(run, f"FROM '{run}/other.parquet'")
    assert not isinstance(error_info.value, DamagedRunError)


def test_similar_says_to_rescan(run, template_directory):
    truncate_file(get_part_path(run, "embeddings", 2))
    truncate_file(get_part_path(run, "signatures", 2))
    for options in ({"id": "id1005"}, {"id": "id3000"}, {"against": template_directory / "run"}):
        with pytest.raises(DamagedRunError, match="rescan"):
            scanner.similar(run, **options)


@pytest.mark.parametrize("damaged_file", ["part", "manifest", "metadata"])
def test_damaged_snapshot_stops_no_scan_and_costs_no_other_its_files(data, run, damaged_file):
    damaged_snapshot = add_snapshot(open_run(run))
    paths = {
        "part": get_part_path(run, "scores", 2),
        "manifest": next(run.glob("shards/*")),
        "metadata": next(run.glob("nights/*/shardscan-run.json")),
    }
    (data / "c.parquet").unlink()
    scanner.scan(data, run)
    expected_scores, snapshot = read_scores(run), add_snapshot(open_run(run))
    original_content = paths[damaged_file].read_bytes()
    truncate_file(paths[damaged_file])

    (data / "c.parquet").write_bytes(b"")
    assert scanner.scan(data, run).scanned_rows == 0
    (data / "c.parquet").unlink()
    assert scanner.scan(data, run).scanned_rows == 0
    assert read_scores(snapshot.directory.url) == expected_scores
    paths[damaged_file].write_bytes(original_content)
    assert len(read_scores(damaged_snapshot.directory.url)) == 15


def test_interrupted_incremental_scan_keeps_the_duplicate_flags(data, run, monkeypatch):
    sql = (
        "SELECT shard, row FROM audit WHERE list_contains(reasons, 'duplicate_exact') ORDER BY ALL"
    )
    expected_rows = query_rows(run, sql)
    assert len(expected_rows) == 2
    (data / "c.parquet").unlink()
    monkeypatch.setattr(deduplicate, "IndexUpdate", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        scanner.scan(data, run)
    assert not open_run(run).state.is_finished
    assert query_rows(run, sql) == expected_rows


@pytest.mark.slow
def test_truncated_sample_part_is_embedded_again(
    tmp_path, reference_data, tiny_model, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(fit_reference.ReferenceFitter, "_fit_whitenings", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            scanner.scan(reference_data, tmp_path, model=tiny_model)
    path = max(tmp_path.glob("sample/*"), key=lambda path: pq.read_metadata(path).num_rows)
    truncate_file(path)
    assert scanner.scan(reference_data, tmp_path).statuses == {"ok": 320}
    assert capsys.readouterr().err.count(f"{WARNING}: {path}") == 1
