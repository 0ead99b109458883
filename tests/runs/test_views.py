"""What `views.sql` shows of the duplicate tables, at each threshold and for a newer manifest."""

import duckdb
import pyarrow as pa
import pytest

from benchmarks.synthetic_run import (
    create_empty_run,
    create_row_range,
    create_virtual_shard,
    generate_scores,
)
from scanner.data.shard import Dataset
from scanner.runs.parts import Part, PartTracker, compute_shard_prefix
from scanner.schema import BOILERPLATE, DUPLICATES, RECONSTRUCTIONS, STORED_DUPLICATES

# Each group lists (shard, row, is_flagged), with its kept row first.
GROUPS = [
    [("a", 0, False), ("b'", 0, True), ("c", 0, True)],
    [("b'", 1, False), ("a", 1, True), ("c", 1, True)],
    [("a", 2, False), ("b'", 2, True)],
    [("a", 3, False), ("b'", 3, False), ("c", 3, True)],  # "b'" and "c" have a second caption
]
RELEASED_DUPLICATES = DUPLICATES.remove(DUPLICATES.get_field_index("similarity"))
# One group, in row 0 of each shard. "b'" and "c" have the same pixels.
# (shard, similarity, reason, fallback_shard, fallback_reason)
GRADED_GROUP = [
    ("a", 1, None, "a", None),
    ("b'", 0.7, "duplicate_near", "b'", None),
    ("c", 0.7, "duplicate_exact", "b'", "duplicate_exact"),
]


def write_scores(run, versions):
    """Write a part for each shard name in `versions`, and return the arguments of a transition."""
    row_ranges = []
    for name, version in versions.items():
        row_range = create_row_range(run, create_virtual_shard(run.directory.url, name, 5, version))
        scores = generate_scores(name, 0, 5, version, 0)
        (run.scores_directory / row_range.to_part(has_read_error=False).name).write_table(scores)
        row_ranges.append(row_range)
    dataset = Dataset(shards=[row_range.shard for row_range in row_ranges], unreadable_shards={})
    return dataset, PartTracker(row_ranges, [run.scores_directory])


@pytest.fixture
def run(tmp_path):
    run = create_empty_run(tmp_path, detects_duplicates=True)
    run.begin_deduplication(*write_scores(run, {"a": 0, "b'": 0, "c": 0}))
    rows = [
        (shard, row, "", *group[0][:2], "", len(group), not rank, "duplicate_exact" * flag or None)
        for group in GROUPS
        for rank, (shard, row, flag) in enumerate(group)
    ]
    name = run.state.progress.manifest_name
    (run.duplicates_directory / name).write_table(
        pa.table(list(zip(*rows, strict=True)), schema=RELEASED_DUPLICATES)
    )
    (run.boilerplate_directory / name).write_table(pa.table([["image"], [5]], schema=BOILERPLATE))
    run.finish_deduplication(has_multiple_captions=True, captions_are_labels=False)
    return run


@pytest.fixture
def graded_run(run):
    rows = [
        (shard, 0, shard, "a", 0, "a", similarity, reason, fallback, 0, fallback, fallback_reason)
        for shard, similarity, reason, fallback, fallback_reason in GRADED_GROUP
    ]
    (run.duplicates_directory / run.state.progress.manifest_name).write_table(
        pa.table(list(zip(*rows, strict=True)), schema=STORED_DUPLICATES)
    )
    return run


def query_with_plain_duckdb(run, sql):
    with duckdb.connect() as connection:
        connection.execute((run.directory / "views.sql").read_bytes().decode())
        return connection.execute(sql).fetchall()


def list_duplicate_shards(run, threshold):
    sql = f"""SET VARIABLE duplicate_threshold = {threshold};
              SELECT shard FROM audit WHERE reasons::VARCHAR LIKE '%duplicate%' ORDER BY shard"""
    return [shard for (shard,) in query_with_plain_duckdb(run, sql)]


def test_rows_below_the_threshold_fall_back_to_their_own_pixels(graded_run):
    graded_run.publish_finished(*write_scores(graded_run, {"a": 0, "b'": 0, "c": 0}))
    assert query_with_plain_duckdb(graded_run, "FROM duplicates ORDER BY shard") == [
        ("b'", 0, "b'", "b'", 0, "b'", 2, True, None, 1),
        ("c", 0, "c", "b'", 0, "b'", 2, False, "duplicate_exact", 1),
    ]
    sql = "SET VARIABLE duplicate_threshold = 0.7; FROM duplicates ORDER BY shard"
    assert query_with_plain_duckdb(graded_run, sql) == [
        ("a", 0, "a", "a", 0, "a", 3, True, None, 1),
        ("b'", 0, "b'", "a", 0, "a", 3, False, "duplicate_near", 0.7),
        ("c", 0, "c", "a", 0, "a", 3, False, "duplicate_exact", 0.7),
    ]
    assert list_duplicate_shards(graded_run, 0.7) == ["b'", "c"]
    assert list_duplicate_shards(graded_run, 0.71) == ["c"]


@pytest.mark.parametrize(
    ("remaining_shards", "threshold", "expected_shards"),
    [
        (["a", "c"], 0.7, ["c"]),
        (["a", "c"], 0.8, []),
        (["b'", "c"], 0.7, []),
        (["b'", "c"], 0.8, ["c"]),
    ],
)
def test_group_that_lost_its_kept_row_is_omitted_at_each_threshold(
    graded_run, remaining_shards, threshold, expected_shards
):
    graded_run.publish_progress(*write_scores(graded_run, dict.fromkeys(remaining_shards, 0)))
    assert list_duplicate_shards(graded_run, threshold) == expected_shards


def test_released_table_has_no_similarity_and_ignores_the_threshold(run):
    run.publish_finished(*write_scores(run, {"a": 0, "b'": 0, "c": 0}))
    stored_rows = (run.duplicates_directory / run.state.progress.manifest_name).read_table()
    sql = "SET VARIABLE duplicate_threshold = 1; FROM duplicates"
    expected_rows = {(*row.values(), None) for row in stored_rows.to_pylist()}
    assert set(query_with_plain_duckdb(run, sql)) == expected_rows


def test_added_shard_keeps_both_tables(run):
    run.publish_progress(*write_scores(run, {"0": 0, "a": 0, "b'": 0, "c": 0}))
    sql = "SELECT count(*) FROM audit WHERE list_contains(reasons, 'duplicate_exact')"
    assert query_with_plain_duckdb(run, sql) == [(6,)]
    assert query_with_plain_duckdb(run, "FROM boilerplate") == [("image", 5)]


@pytest.mark.parametrize("versions", [{"a": 0, "c": 0}, {"a": 0, "b'": 1, "c": 0}])
def test_removed_or_changed_shard_flags_no_wrong_row(run, versions):
    run.publish_progress(*write_scores(run, versions))
    sql = "SELECT shard, row, kept_shard, group_rows FROM duplicates ORDER BY ALL"
    assert query_with_plain_duckdb(run, sql) == [("a", 0, "a", 2), ("c", 0, "a", 2)]
    sql = "SELECT shard, row FROM audit WHERE list_contains(reasons, 'duplicate_exact')"
    assert query_with_plain_duckdb(run, sql) == [("c", 0)]


def test_reconstructions_of_unchanged_shards_are_kept(run):
    names = {shard: Part(f"{compute_shard_prefix(shard)}0", 4, 5).name for shard in "ac"}
    for shard, name in names.items():
        table = pa.table([[shard], [4], [1.0], [0.0]], schema=RECONSTRUCTIONS)
        (run.reconstructions_directory / name).write_table(table)
    run.record_reconstruction_files([*names.values()])
    run.finish_reconstruction(is_complete=True)
    dataset, part_tracker = write_scores(run, {"a": 0, "b'": 0, "c": 1})
    run.begin_reconstruction(dataset, part_tracker)
    sql = "SELECT shard, row FROM scores WHERE sd_recon_error IS NOT NULL"
    assert query_with_plain_duckdb(run, sql) == [("a", 4)]
    assert not run.is_reconstructed(dataset, part_tracker)

    (run.reconstructions_directory / names["a"]).write_bytes(b"")
    run.begin_reconstruction(dataset, part_tracker)
    assert query_with_plain_duckdb(run, sql) == []


def test_tables_whose_manifest_is_lost_are_omitted(run):
    run.manifests_directory.remove_files([run.state.progress.manifest_name])
    run.publish_progress(*write_scores(run, {"a": 0, "b'": 1}))
    assert query_with_plain_duckdb(run, "FROM duplicates") == []
