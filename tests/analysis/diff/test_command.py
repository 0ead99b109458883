"""`shardscan diff` on synthetic runs."""

import json

import pytest

import scanner
from benchmarks.synthetic_run import write_run
from tests.analysis.support import run_cli_in_process
from tests.edited_runs import update_run_state
from tests.support import query_rows, run_cli


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory):
    """An old and a new run. All rows of a shard with a blurred fraction are generated anew."""
    directory = tmp_path_factory.mktemp("diff")
    write_run(directory / "old", 5, 200)
    write_run(directory / "new", 6, 200, blurred_fractions={2: 0.1, 3: 0.6})
    return directory / "old", directory / "new"


def test_json_lists_worst_shard_first_and_matches_views(run_directories):
    stdout, _ = run_cli("diff", *run_directories, "--format", "json", "--false-alarm-rate", 0.05)
    diff = json.loads(stdout)
    assert [(entry["shard"], entry["change"]) for entry in diff["shards"]] == [
        ("00003.parquet", "changed"),
        ("00002.parquet", "changed"),
        ("00005.parquet", "added"),
    ]
    assert diff["rows"] == {"old": 1000, "new": 1200, "added": 200, "removed": 0, "changed": 400}
    sql = """SET VARIABLE false_alarm_rate = 0.05;
             SELECT avg(flagged::INT), avg(('image_blurred' IN reasons)::INT), avg(recon_error),
                    stddev_pop(recon_error) FROM audit"""
    (old,), (new,) = (query_rows(directory, sql) for directory in run_directories)
    for index, rate in enumerate([diff["flagged"], diff["reasons"]["image_blurred"]]):
        expected = {"old": old[index], "new": new[index], "change": new[index] - old[index]}
        assert rate == pytest.approx(expected, abs=1e-6)
    shift = diff["scores"]["recon_error"]["shift"]
    assert shift == pytest.approx((new[2] - old[2]) / old[3], abs=1e-6)
    assert next(iter(diff["shards"][0]["reasons"])) == "image_blurred"


def test_table_lists_worst_shard_first(run_directories, capsys):
    assert run_cli_in_process("diff", *run_directories) == 0
    _, _, heading, first_shard_line, *_ = capsys.readouterr().out.splitlines()
    assert heading.startswith("3 shards")
    assert first_shard_line.startswith("  00003.parquet (changed): 200 rows changed; flagged")


def test_improvement_has_zero_severity(run_directories):
    summary = scanner.diff(*reversed(run_directories))
    assert (summary.rows.removed, summary.shards[0].change) == (200, "removed")
    assert {shard.severity for shard in summary.shards} == {0}


def test_identical_runs_have_no_changed_shards(run_directories):
    assert scanner.diff(run_directories[0], run_directories[0]).shards == []


def test_different_references_are_rejected_with_hint(tmp_path, run_directories):
    write_run(tmp_path, 1, 5)
    update_run_state(tmp_path, reference="another")
    with pytest.raises(scanner.RefusedError, match=f"--reference {run_directories[0]}/reference"):
        scanner.diff(run_directories[0], tmp_path)
