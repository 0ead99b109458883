"""The gate across an upgrade whose scorers flag unchanged rows, on synthetic score parts."""

from pathlib import Path

import pytest

import scanner
from benchmarks.synthetic_run import generate_scores, write_run
from scanner.runs.parts import RECIPE_VERSION
from tests.edited_runs import update_run_state
from tests.workflows.test_nightly_baseline import replace_values, run_nightly

__all__ = ["run_nightly"]  # a fixture

ROWS = replace_values(generate_scores("", 0, 1000, 0, 0).to_pylist(), label_class="dog")
OLD_SHARDS = {"photos": ROWS[:400], "shop": ROWS[400:600]}


def add_reason(rows, row_count, reason="image_watermarked", **values):
    findings = [{"reason": reason, "p_value": 1e-4, "named": True}]
    return replace_values(rows[:row_count], findings=findings, **values) + rows[row_count:]


PHOTOS, SHOP = OLD_SHARDS["photos"], add_reason(OLD_SHARDS["shop"], 150)
SHARDS = {"photos": PHOTOS, "shop": SHOP}  # 25% of the rows are watermarked


def list_failures(summary):
    assert summary.verdict, summary.message
    return {(failure.rule, failure.shard) for failure in summary.verdict.failures}


@pytest.fixture
def baseline(tmp_path, run_nightly):
    """A night that passed under recipe version 4."""
    write_run(tmp_path / "run", 1, 1)
    update_run_state(tmp_path / "run", recipe_version=4)
    summary = run_nightly(OLD_SHARDS)
    assert summary.outcome == "passed"
    update_run_state(tmp_path / "run", recipe_version=RECIPE_VERSION)
    return summary.night


def test_upgrade_passes_and_its_allowances_outlive_the_baseline(run_nightly, baseline):
    summary = run_nightly(SHARDS, keep_nights=1)
    assert (summary.outcome, summary.upgraded_from) == ("passed", 4)
    assert summary.verdict.allowances == pytest.approx(
        {"image_watermarked": 0.25, "flagged": 0.25}, abs=0.005
    )
    assert not Path(baseline).exists()
    assert scanner.report(summary.night, quiet=True).verdict.passed
    assert run_nightly(SHARDS | {"new": add_reason(ROWS[600:800], 50)}).outcome == "passed"
    summary = run_nightly(SHARDS | {"new": add_reason(ROWS[600:800], 120)})
    assert ("shard.reasons.image_watermarked", "new") in list_failures(summary)


def test_upgrade_night_fails_on_real_changes_only(run_nightly, baseline):
    shards = {
        "photos": add_reason(PHOTOS, 100, "pair_wrong_label", label_class="cat"),
        "shop": SHOP[1:] + add_reason(ROWS[900:920], 15),
        "new": add_reason(ROWS[600:700], 90),
    }
    failures = list_failures(run_nightly(shards))
    assert failures >= {
        ("lost.rows", None),
        ("shard.reasons.pair_wrong_label", "photos"),
        ("changed_shard.reasons.image_watermarked", "new"),
    }
    assert "shop" not in {shard for _, shard in failures}


@pytest.mark.slow
def test_explicit_limits_are_not_raised(run_nightly, baseline):
    summary = run_nightly(SHARDS, "set: {reasons: {image_watermarked: 4%}}")
    assert list_failures(summary) == {("set.reasons.image_watermarked", None)}


@pytest.mark.slow
def test_allowances_survive_accepted_changes_and_resharding(run_nightly, baseline):
    assert run_nightly(SHARDS | {"photos": PHOTOS[9:]}, accept_changes=True).outcome == "passed"
    assert run_nightly({"photos": SHOP, "x": PHOTOS[9:]}).outcome == "passed"
    summary = run_nightly({"photos": SHOP, "x": PHOTOS[9:] + add_reason(ROWS[600:700], 100)})
    assert ("changed_shard.reasons.image_watermarked", "x") in list_failures(summary)


@pytest.mark.slow
def test_same_findings_fail_without_an_upgrade(run_nightly):
    run_nightly(OLD_SHARDS)
    assert ("set.reasons.image_watermarked", None) in list_failures(run_nightly(SHARDS))
