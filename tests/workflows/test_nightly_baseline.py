"""The nightly gate's comparison with the last night that passed, on synthetic score parts."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

import scanner
from benchmarks.synthetic_run import (
    create_empty_run,
    create_row_range,
    create_virtual_shard,
    generate_scores,
)
from scanner.data.shard import Dataset
from scanner.runs.parts import PartTracker
from scanner.runs.run import Run
from scanner.schema import SCORES
from scanner.storage.location import Location
from tests.support import make_rows, query_rows, write_shard

ROWS = [row | {"label_class": "dog"} for row in generate_scores("", 0, 300, 0, 0).to_pylist()]
SHARDS = {"a": ROWS[:100], "b": ROWS[100:200]}


def replace_values(rows, **values):
    return [row | values for row in rows]


def remove_ids(shards):
    return {name: replace_values(rows, id=None) for name, rows in shards.items()}


@pytest.fixture
def run_nightly(tmp_path, monkeypatch):
    """A function that runs a job whose scan publishes the rows of each shard, or its read error."""
    monkeypatch.setattr("scanner.analysis.report.command.fetch_thumbnails", lambda *_: {})

    def publish_shards(shards):
        run = Run.find(Location.parse(tmp_path / "run")) or create_empty_run(tmp_path / "run")
        read_errors = {name: rows for name, rows in shards.items() if isinstance(rows, str)}
        row_ranges = []
        for name in sorted(shards.keys() - read_errors.keys()):
            rows = [
                row | {"shard": name, "row": index, "id": row["id"] or f"{name}:{index}"}
                for index, row in enumerate(shards[name])
            ]
            shard = create_virtual_shard(tmp_path, name, len(rows), rows)
            row_ranges.append(row_range := create_row_range(run, shard))
            file = run.scores_directory / row_range.to_part(has_read_error=False).name
            file.write_table(pa.Table.from_pylist(rows, SCORES))
        dataset = Dataset(shards=[item.shard for item in row_ranges], unreadable_shards=read_errors)
        run.publish_finished(dataset, PartTracker(row_ranges, [run.scores_directory]))
        return SimpleNamespace(scanned_rows=0, unreadable_shards=read_errors)

    def run_job(shards, policy_text=None, **options):
        monkeypatch.setattr("scanner.workflows.nightly.run_scan", lambda _: publish_shards(shards))
        if policy_text:
            options["policy"] = tmp_path / "policy.yaml"
            options["policy"].write_text(policy_text)
        return scanner.nightly(tmp_path / "absent", tmp_path / "run", quiet=True, **options)

    return run_job


def count_losses(summary, baseline_row_count=200):
    assert summary.verdict, summary.message
    failures = summary.verdict.failures
    return {failure.rule: round(failure.figure * baseline_row_count) for failure in failures}


def test_losses_are_counted_across_shards(run_nightly):
    assert run_nightly(SHARDS).outcome == "passed"
    assert count_losses(run_nightly({"a": ROWS[:100]})) == {"lost.rows": 100}
    rows = [
        *replace_values(ROWS[:3], caption=None),
        *replace_values(ROWS[3:7], caption=" ", label_class=None),
        *ROWS[10:],  # 100 new rows
    ]
    summary = run_nightly({"x": rows[::2], "y": rows[1::2]})
    assert count_losses(summary) == {"lost.rows": 3, "lost.captions": 7, "lost.labels": 4}
    assert scanner.report(summary.run, quiet=True).verdict == summary.verdict


def test_rows_without_ids_are_matched_by_content(run_nightly):
    run_nightly(remove_ids(SHARDS))
    assert count_losses(run_nightly(remove_ids({"a": ROWS[:100], "b": ROWS[200:]}))) == {
        "lost.rows": 100
    }
    assert run_nightly(remove_ids({"x": ROWS[199:70:-1], "y": ROWS[:71]})).outcome == "passed"


def test_edited_rows_are_not_lost(run_nightly):
    run_nightly(SHARDS)
    edited_rows = replace_values(ROWS[:50], image_digest=1) + replace_values(
        ROWS[50:100], caption="edited"
    )
    shards = {"x": edited_rows, "b": replace_values(ROWS[100:200], image_digest=2, caption="new")}
    assert run_nightly(shards).outcome == "passed"


@pytest.mark.slow
def test_baseline_is_retained_until_changes_are_accepted(tmp_path, run_nightly):
    first = run_nightly(SHARDS, keep_nights=1)
    outcome_file = Path(first.night) / "nightly.json"  # as older versions wrote it
    outcome_file.write_text(json.dumps({"outcome": "passed"}))
    for _ in range(2):
        failed = run_nightly({"a": ROWS[:100]})
        assert (failed.outcome, failed.verdict.baseline) == ("policy_failed", first.night)

    accepted = run_nightly({"a": ROWS[:100]}, accept_changes=True, keep_nights=2)
    assert accepted.outcome == "passed"
    assert not Path(first.night).exists()
    assert scanner.report(accepted.night, quiet=True).verdict == accepted.verdict
    assert count_losses(run_nightly({"a": ROWS[:99]}), 100) == {"lost.rows": 1}
    assert run_nightly({"a": ROWS[:99]}, "lost: {rows: 1%}").outcome == "passed"


def test_tolerated_unreadable_shard_does_not_hide_its_removal(run_nightly):
    run_nightly(SHARDS)
    summary = run_nightly(SHARDS | {"b": "the file is empty"}, "unreadable_shards: 1")
    assert (summary.outcome, summary.is_baseline) == ("unreadable_shards", False)
    assert count_losses(run_nightly({"a": ROWS[:100]})) == {"lost.rows": 100}


def test_new_shard_with_blurred_rows_fails(run_nightly):
    run_nightly(SHARDS)
    findings = [{"reason": "image_blurred", "p_value": 1e-9, "named": True}]
    rows = replace_values(ROWS[200:214], findings=findings) + ROWS[214:240]
    summary = run_nightly(SHARDS | {"c": rows})
    assert summary.message.startswith("changed_shard.reasons.image_blurred: 14 of 40 rows")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["scores/*", "shards/*", "nights/*/shardscan-run.json"])
def test_damaged_baseline_does_not_stop_later_nights(tmp_path, run_nightly, monkeypatch, pattern):
    run_nightly(SHARDS)
    for path in (tmp_path / "run").glob(pattern):
        os.truncate(path, 10)
    if not pattern.startswith("nights"):
        assert count_losses(run_nightly({"x": ROWS[:150]})) == {"lost.rows": 50}
    assert run_nightly({"x": ROWS[:200]}).outcome == "passed"


@pytest.mark.slow
def test_real_scan_has_no_drift_on_fitted_rows_and_detects_dropped_columns(tmp_path, tiny_model):
    """Calibration excludes the copies and the file names, which have low p-values."""
    rows = make_rows(range(300)).to_pylist()
    rows[::4] = [row | {"caption": f"IMG_{row['id']}.jpg"} for row in rows[::4]]
    table = pa.Table.from_pylist(replace_values(rows + [rows[0]] * 40, label="dog"))
    shard, run = write_shard(tmp_path / "data/a.parquet", table), tmp_path / "run"
    (policy := tmp_path / "policy.yaml").write_text("set: {flagged: 1, drift: 1%}")
    options = {"policy": policy, "duplicates": False, "workers": 1}
    assert scanner.nightly(shard.parent, run, model=tiny_model, **options).outcome == "passed"
    assert scanner.diff(run, run).drift.new < 0.01
    assert query_rows(run, "SELECT avg((ood_p_value <= 0.3)::INT) > 0.4 FROM scores") == [(True,)]

    write_shard(shard, table.drop_columns(["caption", "label"]))
    summary = scanner.nightly(shard.parent, run, **options)
    assert count_losses(summary, 340).items() >= {("lost.captions", 340), ("lost.labels", 340)}
