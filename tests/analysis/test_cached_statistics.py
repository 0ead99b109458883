"""Counts, reports and diffs that use `statistics/` equal those of the views, at a lower cost."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import scanner
from benchmarks.synthetic_run import (
    create_empty_run,
    create_row_range,
    create_virtual_shard,
    generate_scores,
    track_parts,
    write_dataset_tables,
    write_run,
)
from scanner.errors import DamagedRunError
from scanner.runs.aggregator import Aggregator
from scanner.runs.garbage_collection import delete_unreferenced_files
from scanner.runs.loading import open_run
from scanner.runs.manifest import list_part_names
from scanner.runs.reason_counts import count_primary_reasons
from scanner.runs.snapshots import add_snapshot, delete_snapshot
from scanner.runs.state import RunSettings
from scanner.schema import RECONSTRUCTIONS
from scanner.storage.location import Location
from tests.analysis.support import assert_sql_reproduces_report
from tests.edited_runs import update_run_state
from tests.support import query_rows, snapshot_files

SHARD_ROWS, PART_ROWS = 600, 300
FIRST_SEEDS = {1: 0, 3: 0, 5: 0}  # by shard index
RULE_FINDING = {"reason": "image_corrupt", "p_value": 0, "named": True}


@pytest.fixture(autouse=True, scope="module")
def _use_small_batches():
    """A block has three parts, so a shard can span two blocks, and two batches."""
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr("scanner.runs.statistics_cache.MAX_BLOCK_ROWS", 3 * PART_ROWS)
    monkeypatch.setattr("scanner.runs.reason_counts.JOIN_BATCH_ROWS", 4 * PART_ROWS)
    monkeypatch.setattr("scanner.runs.aggregator.REDUCE_BATCH_SIZE", 2)
    monkeypatch.setattr("scanner.analysis.report.command.fetch_thumbnails", lambda *_: {})
    yield
    monkeypatch.undo()


def write_shard_parts(run, index, seed):
    """Every 50th row is unreadable and has no caption. Every 7th has one of three captions."""
    name, rows = f"{index:05}.parquet", np.arange(SHARD_ROWS)
    row_range = create_row_range(run, create_virtual_shard(Path("/"), name, SHARD_ROWS, seed))
    scores = generate_scores(name, index, SHARD_ROWS, seed, 0.02, with_output_columns=True)
    captions = [f" Stock {row % 3}" if row % 7 == 0 else f"shard {index}, {row}" for row in rows]
    columns = {
        "status": np.where(rows % 50, "ok", "corrupt"),
        "caption": pc.if_else(rows % 50 > 0, captions, None),
        "findings": [
            findings if row % 50 else [RULE_FINDING, *findings]
            for row, findings in enumerate(scores["findings"].to_pylist())
        ],
    }
    scores = pa.table({name: scores[name] for name in scores.column_names} | columns, scores.schema)
    for start in range(0, SHARD_ROWS, PART_ROWS):
        part = row_range.slice_rows(start, start + PART_ROWS).to_part(has_read_error=False)
        if not (file := run.scores_directory / part.name).exists():
            file.write_table(scores.slice(start, PART_ROWS))
    return row_range


def finish_scan(run, seeds, boilerplate_caption="stock 0"):
    """Publish shards, with other duplicates for each row count, and return a snapshot's URL."""
    dataset, tracker = track_parts(run, [write_shard_parts(run, *item) for item in seeds.items()])
    run.begin_deduplication(dataset, tracker)
    positions = np.random.default_rng(0).permutation(dataset.row_count)
    write_dataset_tables(run, positions[:200], positions[200:400], [boilerplate_caption])
    run.publish_finished(dataset, tracker)
    delete_unreferenced_files(run)
    run.record_reason_counts(count_primary_reasons(run))
    return add_snapshot(run).directory.url


@pytest.fixture(scope="module")
def first_night(tmp_path_factory, _use_small_batches):
    """The directory of a run with one snapshot and a complete cache, and its report."""
    directory = tmp_path_factory.mktemp("first-night")
    run = create_empty_run(directory, detects_duplicates=True, with_output_columns=True)
    run.apply_calibration(SimpleNamespace(calibration_rows=10**4, largest_error=0.7))
    return directory, read_report(finish_scan(run, FIRST_SEEDS))


@pytest.fixture
def run(first_night, tmp_path):
    """A copy that keeps the modification times, as a moved run does."""
    return open_run(shutil.copytree(first_night[0], tmp_path / "run"))


@pytest.fixture
def expected_contents(first_night):
    return first_night[1]


@pytest.fixture
def cache_directory(run):
    return Path(run.directory.url, "statistics")


def read_report(run_url, **thresholds):
    contents = Location(scanner.report(run_url, quiet=True, **thresholds).json).read_json()
    return contents | {"created": None, "run": None}


def record_selected_parts(monkeypatch):
    """Return a list that receives the parts to which `scores` is restricted, for each query."""
    selections = []
    select_parts = Aggregator.select_parts

    def record_selection(aggregator, part_names, *arguments):
        selections.append(set(part_names))
        return select_parts(aggregator, part_names, *arguments)

    monkeypatch.setattr(Aggregator, "select_parts", record_selection)
    return selections


@pytest.mark.parametrize(
    ("seeds", "settings"),
    [
        ({1: 0, 2: 0, 3: 0, 5: 1}, {}),
        ({3: 0, 5: 0}, {"duplicate_threshold": 0.99}),
        ({**FIRST_SEEDS, 6: 0}, {"false_alarm_rate": 0.03, "paper_rule": True}),
    ],
)
def test_second_night_equals_the_views_and_a_fresh_computation(
    run, cache_directory, seeds, settings
):
    (old_url,) = map(str, Path(run.snapshots_directory.url).iterdir())
    run.apply_settings(RunSettings(**settings))
    new_url = finish_scan(run, seeds, "stock 1")
    contents, changes = read_report(new_url), scanner.diff(old_url, new_url)

    assert_sql_reproduces_report(new_url, contents, contents["sql"])
    assert {"caption_boilerplate", "image_corrupt"} <= {e["reason"] for e in contents["examples"]}
    for column, counts in (
        ("status", run.state.statistics.status_counts),
        ("reasons[1]", run.state.statistics.reason_counts),
    ):
        sql = f"SELECT {column}, count(*) FROM audit WHERE {column} IS NOT NULL GROUP BY 1"
        assert [*counts.items()] == query_rows(new_url, f"{sql} ORDER BY 2 DESC, 1")
    sql = "SELECT avg(flagged::INT) AS flagged, avg(clip_score) AS mean FROM audit"
    assert scanner.query(old_url, sql, **settings).to_pylist() == [
        pytest.approx(
            {"flagged": changes.flagged.old, "mean": changes.scores["clip_score"].old}, abs=1e-6
        )
    ]

    shutil.rmtree(cache_directory)
    assert scanner.diff(old_url, new_url) == changes
    assert read_report(new_url) == contents


def test_overridden_threshold_applies_and_leaves_the_cache_unchanged(
    run, expected_contents, cache_directory
):
    expected_files, url = snapshot_files(cache_directory), run.directory.url
    contents = read_report(url, duplicate_threshold=1)
    assert contents["totals"]["flagged"] < expected_contents["totals"]["flagged"]
    assert {row["similarity"] for row in contents["duplicates"]} == {1}
    assert "duplicate_near, similarity 1" in Path(url, "report.html").read_text()
    (totals,) = scanner.query(url, contents["sql"]["totals"]).to_pylist()
    assert totals["flagged"] == contents["totals"]["flagged"]
    assert snapshot_files(cache_directory) == expected_files


@pytest.mark.parametrize("is_stored", [False, True])
def test_ignored_reasons_are_absent_from_every_section(run, is_stored):
    reasons, url = ("caption_boilerplate", "image_blurred"), run.directory.url
    if is_stored:
        run.apply_settings(RunSettings(ignore_reasons=reasons))
        finish_scan(run, FIRST_SEEDS)
    contents = read_report(url, ignore_reasons=None if is_stored else reasons)
    assert_sql_reproduces_report(url, contents, contents["sql"])
    assert {row["reason"] for row in contents["reasons"] + contents["examples"]}.isdisjoint(reasons)


def test_review_invalidates_the_cache(run, expected_contents, tmp_path):
    url = run.directory.url
    rows = query_rows(url, "SELECT id, flagged FROM audit WHERE row % 3 = 0")
    lines = [f"{row_id},{'keep' if flagged else 'drop'}" for row_id, flagged in rows]
    (tmp_path / "review.csv").write_text("\n".join(lines))
    scanner.review(url, tmp_path / "review.csv")
    contents = read_report(url)
    assert_sql_reproduces_report(url, contents, contents["sql"])
    flag_change = sum(-1 if flagged else 1 for _, flagged in rows)
    assert contents["totals"]["flagged"] == expected_contents["totals"]["flagged"] + flag_change
    kept_ids = {row_id for row_id, flagged in rows if flagged}
    assert kept_ids.isdisjoint(row["id"] for row in contents["examples"])


def test_ignored_reason_does_not_fail_the_gate_as_drift(tmp_path):
    write_run(tmp_path, 2, SHARD_ROWS, blurred_fractions={0: 0.8})
    reasons = ["image_blurred", "image_strange"]  # a blurred row's second finding
    assert "shard.drift" in [failure.rule for failure in scanner.report(tmp_path).verdict.failures]
    assert scanner.report(tmp_path, ignore_reasons=reasons).verdict.passed


def test_report_leads_with_the_changes_since_the_previous_night(run, expected_contents):
    assert (expected_contents["changes"], len(expected_contents["history"])) == (None, 1)
    (old_name,) = run.list_snapshot_names()
    (run.snapshots_directory / old_name / "nightly.json").write_json({"outcome": "policy_failed"})
    assert read_report(run.directory.url)["changes"] is None  # the run is still that night
    new_url = finish_scan(run, {2: 0, 3: 0, 4: 0, 5: 0}, "stock 1")
    contents = read_report(new_url)
    changes, diff = (
        contents["changes"],
        scanner.diff(run.snapshots_directory.url + f"/{old_name}", new_url),
    )
    assert read_report(run.directory.url)["changes"] == changes
    assert (changes["previous_night"], changes["added_rows"], changes["removed_rows"]) == (
        old_name,
        2 * SHARD_ROWS,
        SHARD_ROWS,
    )
    assert (
        [entry["reason"] for entry in changes["risen_reasons"]]
        == [reason for reason, rate in diff.reasons.items() if rate.change > 0]
        != []
    )
    assert {row["shard"] for row in changes["examples"]} == {"00002.parquet", "00004.parquet"}
    assert [bool(row["reasons"]) for row in changes["examples"]].count(True) == 12
    assert [(night["flagged"], night["rows"]) for night in contents["history"]] == [
        (report["totals"]["flagged"], report["totals"]["rows"])
        for report in (expected_contents, contents)
    ]
    page = Path(new_url, "report.html").read_text()
    assert page.index(f"Since the night {old_name}") < page.index('id="reasons"')
    assert (page.count("<circle"), contents["history"][0]["passed"]) == (2, False)


def test_new_reconstructions_are_counted_once(run, expected_contents):
    columns = [
        ["00001.parquet", "00005.parquet"] * 2,
        [1, 1, 2, 2],
        [1.0] * 4,
        [0, 0.01, 0.03, 0.04],
    ]
    (run.reconstructions_directory / "sd.parquet").write_table(
        pa.table(columns, schema=RECONSTRUCTIONS)
    )
    run.record_reconstruction_files(["sd.parquet"])
    run.finish_reconstruction(is_complete=True)
    contents = read_report(run.directory.url)
    assert len(contents["reasons"]) == len(expected_contents["reasons"]) + 1
    assert_sql_reproduces_report(run.directory.url, contents, contents["sql"])


def test_kept_column_whose_type_differs_between_parts(run, expected_contents):
    for index, name in enumerate(list_part_names(run.read_manifest())):
        file = run.scores_directory / name
        file.write_table(
            file.read_table().append_column("rank", [["a" if index > 3 else 1] * PART_ROWS])
        )
    choices = run.state.config.column_options.model_dump() | {"keep": ["rank"]}
    update_run_state(run.directory.url, choices=choices, kept_types_differ=True)
    assert read_report(run.directory.url)["examples"] == expected_contents["examples"]


def test_added_shard_is_the_only_one_that_is_counted(run, monkeypatch):
    (old_url,) = map(str, Path(run.snapshots_directory.url).iterdir())
    old_parts = set(run.scores_directory.list_names())
    selections = record_selected_parts(monkeypatch)
    new_url = finish_scan(run, {0: 0, **FIRST_SEEDS})
    read_report(new_url)
    # The duplicates that are shown come from any part, and new rows may widen a histogram.
    assert sum(bool(parts & old_parts) for parts in selections) <= 3 < len(selections)
    selections.clear()
    monkeypatch.delattr("scanner.runs.reason_counts._join_rows")
    assert scanner.diff(old_url, new_url).rows.added == SHARD_ROWS
    assert selections == []


def test_truncated_files_are_rewritten(run, expected_contents, cache_directory):
    paths = [path for path in cache_directory.iterdir() if ".statuses." not in path.name]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-20])
    assert read_report(run.directory.url) == expected_contents
    assert all(path.read_bytes().endswith(b"PAR1") for path in paths)


def test_cache_that_cannot_be_accessed_is_ignored(run, expected_contents, cache_directory):
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert read_report(run.directory.url) == expected_contents


def test_moved_run_uses_its_cache(run, expected_contents, cache_directory):
    expected_files = snapshot_files(cache_directory)
    assert read_report(run.directory.url) == expected_contents
    assert snapshot_files(cache_directory) == expected_files


def test_unfinished_run_writes_no_cache(run, cache_directory):
    shutil.rmtree(cache_directory)
    assert not read_report(update_run_state(run.directory.url, statuses=None))["finished"]
    assert not cache_directory.exists()


def test_part_that_is_replaced_in_place_is_read_again(run):
    file = run.scores_directory / run.scores_directory.list_names()[0]
    scores = file.read_table()
    file.write_table(scores.set_column(3, scores.field("status"), [["crashed"] * PART_ROWS]))
    ((expected_count,),) = query_rows(
        run.directory.url, "SELECT countif(status <> 'ok') FROM scores"
    )
    assert read_report(run.directory.url)["totals"]["unreadable"] == expected_count > PART_ROWS
    file.write_bytes(b"")
    with pytest.raises(DamagedRunError):
        read_report(run.directory.url)


def test_tables_of_removed_shards_and_snapshots_are_deleted(run, cache_directory):
    def read_cached_text():
        return "".join(
            str(Location(str(path)).read_table().to_pydict()) for path in cache_directory.iterdir()
        )

    assert "shard 1," in read_cached_text()
    finish_scan(run, {3: 0, 5: 0})
    assert "shard 1," not in read_cached_text()
    assert "00001.parquet" in read_cached_text()  # the first snapshot's counts
    delete_snapshot(run, run.list_snapshot_names()[0])
    delete_unreferenced_files(run)
    assert "00001.parquet" not in read_cached_text()


def test_small_blocks_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr("scanner.runs.statistics_cache.MAX_BLOCK_ROWS", 100 * SHARD_ROWS)
    monkeypatch.setattr("scanner.runs.statistics_cache.MAX_SMALL_BLOCKS", 2)
    run, row_ranges, block_counts = create_empty_run(tmp_path), [], []
    for index in range(4):
        row_ranges.append(write_shard_parts(run, index, 0))
        run.publish_finished(*track_parts(run, row_ranges))
        delete_unreferenced_files(run)
        block_counts.append(len([*tmp_path.glob("statistics/*.statuses.parquet")]))
    assert block_counts == [1, 2, 3, 1]
    assert run.state.row_count == 4 * SHARD_ROWS


def test_cache_on_s3(run, expected_contents, s3, s3_server, monkeypatch):
    s3_server.upload(Path(run.directory.url), s3)
    assert read_report(s3.url) == expected_contents
    monkeypatch.delattr("scanner.runs.reason_counts._join_rows")
    selections = record_selected_parts(monkeypatch)
    assert read_report(s3.url) == expected_contents
    assert len(selections) == 2  # for the boilerplate examples and the duplicates
