"""The quality gate's verdict on shard statistics."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.synthetic_run import write_run
from scanner.analysis.gate.baseline import BaselineChanges
from scanner.analysis.gate.evaluation import evaluate_policy
from scanner.analysis.gate.policy import Limits, Policy
from scanner.analysis.shard_stats import P_VALUE_THRESHOLDS_Q, ReasonGroup, ShardStats
from scanner.checks.reasons import RULE_REASONS
from scanner.runs.aggregator import open_aggregator
from scanner.runs.run import Run
from scanner.runs.state import RunState
from scanner.schema import SCORES
from scanner.storage.location import Location
from tests.support import REPOSITORY_ROOT, query_rows

FALSE_ALARM_RATE = 0.02


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gate") / "run"
    return write_run(directory, 6, 50, blurred_fractions={4: 0.9}, with_duplicates=True)


def simulate_clean_stats(shard_count, rows_per_shard, seed=0, actual_rate=FALSE_ALARM_RATE):
    """Return the statistics of rows with uniform p-values, whose false alarms have one reason."""
    p_values_SN = np.random.default_rng(seed).random((shard_count, rows_per_shard))
    flagged_counts_S = (p_values_SN <= actual_rate).sum(axis=1)
    row_counts_S = np.full(shard_count, rows_per_shard)
    is_counted_SNQ = p_values_SN[..., None] <= np.minimum(P_VALUE_THRESHOLDS_Q, actual_rate)
    reason_group = ReasonGroup(
        frozenset(["image_strange"]),
        np.arange(shard_count),
        flagged_counts_S,
        flagged_counts_S,
        is_counted_SNQ.sum(axis=1),
    )
    return ShardStats(
        shard_names=[f"s{index}" for index in range(shard_count)],
        statuses=["ok"] * shard_count,
        row_counts_S=row_counts_S,
        flagged_counts_S=flagged_counts_S,
        unreadable_counts_S=np.zeros_like(row_counts_S),
        tested_counts_S=row_counts_S,
        cumulative_counts_SQ=(p_values_SN[..., None] <= P_VALUE_THRESHOLDS_Q).sum(axis=1),
        counts_by_reason={"image_strange": flagged_counts_S},
        reason_groups=[reason_group],
    )


def count_shard_rows(run):
    with open_aggregator(run, run.state.settings.thresholds, updates_cache=False) as aggregator:
        return ShardStats.from_aggregator(aggregator)


def list_failed_rules(run, stats, policy=None, changed_shards=()):
    changes = BaselineChanges(
        baseline_url="baseline", baseline_row_count=1, losses={}, changed_shards={*changed_shards}
    )
    verdict = evaluate_policy(run, stats, policy or Policy(), FALSE_ALARM_RATE, changes)
    return [(failure.rule, failure.shard) for failure in verdict.failures]


@pytest.mark.parametrize(
    ("shard_count", "rows_per_shard", "trial_count"),
    [(6, 50, 300), (10_000, 50, 3), (10_000, 2, 3)],
)
def test_clean_data_passes_at_twice_the_nominal_rate(run, shard_count, rows_per_shard, trial_count):
    for seed in range(trial_count):
        stats = simulate_clean_stats(shard_count, rows_per_shard, seed, 2 * FALSE_ALARM_RATE)
        assert list_failed_rules(run, stats, changed_shards=stats.shard_names) == []


@pytest.mark.parametrize("shard_count", [6, 10_000])
def test_failure_identifies_the_defective_shard(run, shard_count):
    stats = simulate_clean_stats(shard_count, 50)
    stats.flagged_counts_S[3] = 35
    failures = evaluate_policy(run, stats, Policy(), FALSE_ALARM_RATE).failures
    assert {failure.shard for failure in failures} <= {"s3", None}
    assert "shard.flagged: 35 of 50 rows (70.0%) are flagged in s3, and the limit is 14%." in [
        failure.message for failure in failures
    ]


def test_drift_fails_without_excess_flagged_rows(run):
    stats = simulate_clean_stats(6, 5_000)
    stats.cumulative_counts_SQ[2, 2:] = 4_000
    assert list_failed_rules(run, stats) == [("shard.drift", "s2")]


def test_shard_stats_match_views(run):
    stats = count_shard_rows(run)
    sql = """SELECT count(*), count(*) FILTER (flagged),
             count(*) FILTER ('image_blurred' IN reasons),
             count(*) FILTER (ood_p_value <= 0.3) FROM audit GROUP BY shard ORDER BY shard"""
    counts = zip(
        stats.row_counts_S,
        stats.flagged_counts_S,
        stats.counts_by_reason["image_blurred"],
        stats.cumulative_counts_SQ[:, 3],
        strict=True,
    )
    assert list(counts) == query_rows(run.directory.url, sql)
    assert list_failed_rules(run, stats)[0] == ("shard.reasons.image_blurred", "00004.parquet")


def test_unfinished_scan_fails_unless_allowed(run):
    state = RunState.model_validate(run.state.model_dump() | {"statuses": None})
    unfinished_run, stats = Run(run.directory, state), simulate_clean_stats(2, 50)
    assert list_failed_rules(unfinished_run, stats) == [("allow_unfinished", None)]
    assert list_failed_rules(unfinished_run, stats, Policy(allow_unfinished=True)) == []


def test_unreadable_shard_fails_unless_allowed(run):
    stats = replace(simulate_clean_stats(2, 50), statuses=["ok", "the file is empty"])
    assert list_failed_rules(run, stats) == [("unreadable_shards", "s1")]
    assert list_failed_rules(run, stats, Policy(unreadable_shards=1)) == []


@pytest.mark.parametrize("shard_count", [0, 3])
def test_run_without_rows_fails(run, shard_count):
    assert list_failed_rules(run, simulate_clean_stats(shard_count, 0)) == [("min_rows", None)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(shard=Limits(flagged=0.12)), []),
        (Policy(shard=Limits(flagged=0.11)), [("shard.flagged", "s1")]),
        (Policy(shard=Limits(flagged=0.11), allow_for_chance=True), []),
        (
            Policy(set=Limits(reasons={"image_strange": 0, "any": 1}), allow_for_chance=True),
            [("set.reasons.image_strange", None)],
        ),
    ],
)
def test_explicit_limit_is_exact_unless_it_allows_for_chance(run, policy, expected):
    stats = simulate_clean_stats(2, 50, actual_rate=0)
    stats.flagged_counts_S[1] = 6
    assert list_failed_rules(run, stats, policy) == expected


@pytest.mark.parametrize("limits", [Limits(flagged=0.4), Limits(reasons={"image_strange": 0.4})])
def test_default_limits_do_not_override_a_looser_explicit_limit(run, limits):
    stats = simulate_clean_stats(6, 5_000, actual_rate=0.38)
    assert list_failed_rules(run, stats) != []
    assert list_failed_rules(run, stats, Policy(set=limits)) == []


def test_documented_policy_passes_clean_data(tmp_path, run):
    documentation = (REPOSITORY_ROOT / "docs/nightly.md").read_text()
    (text,) = re.findall(r"```yaml\n(.*?)```", documentation, re.DOTALL)
    (tmp_path / "policy.yaml").write_text(text)
    policy = Policy.load(Location.parse(tmp_path / "policy.yaml"))
    assert list_failed_rules(run, simulate_clean_stats(100, 10_000), policy) == []


@pytest.mark.parametrize("shard_count", [7, 10_000])
def test_changed_shard_has_stricter_limits(run, shard_count):
    stats = simulate_clean_stats(shard_count, 40)
    stats.flagged_counts_S[3] = 12
    assert ("shard.flagged", "s3") not in list_failed_rules(run, stats, changed_shards=["s2"])
    failed_rules = list_failed_rules(run, stats, changed_shards=["s2", "s3"])
    assert ("changed_shard.reasons.image_strange", "s3") in failed_rules
    for policy in (Policy(shard=Limits(flagged=0.4)), Policy(changed_shard=Limits(flagged=0.4))):
        assert "s3" not in dict(list_failed_rules(run, stats, policy, ["s3"])).values()


def count_rows_by_reasons(*groups):
    """Return the statistics of one shard from (reasons, row count) pairs."""
    rows = [
        {"findings": [{"reason": reason, "p_value": 0, "named": True} for reason in reasons]}
        | {"ood_p_value": 0.001 if {*reasons} - RULE_REASONS else (index + 0.5) / row_count}
        for reasons, row_count in groups
        for index in range(row_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        run = write_run(Path(directory), 1, len(rows))
        file = run.scores_directory / run.scores_directory.list_names()[0]
        rows = [old | new for old, new in zip(file.read_table().to_pylist(), rows, strict=True)]
        file.write_table(pa.Table.from_pylist(rows, SCORES))
        return count_shard_rows(run)


@pytest.mark.parametrize(
    "limits",
    [
        Limits(reasons={"image_upside_down": 1}),
        Limits(reasons={"image_upside_down": 0.9}),
        Limits(reasons={"image_upside_down": 1}, flagged=0.1),
        Limits(unreadable_rows=1, reasons={"image_upside_down": 1}),
    ],
)
def test_exempt_reason_exempts_only_its_rows(run, limits):
    policy, exempt_group = Policy(set=limits), (["image_upside_down", "image_strange"], 500)
    assert list_failed_rules(run, count_rows_by_reasons(exempt_group, ([], 500)), policy) == []
    for reasons in (["caption_empty"], ["caption_empty", "image_upside_down"]):
        stats = count_rows_by_reasons(exempt_group, (reasons, 300), ([], 200))
        failed_rules = dict(list_failed_rules(run, stats, policy))
        assert {"set.flagged", "shard.flagged"} <= failed_rules.keys()


def test_exempt_rule_leaves_drift_unchanged(run):
    stats = count_rows_by_reasons((["caption_empty"], 980), (["caption_empty", "image_noisy"], 20))
    assert list_failed_rules(run, stats, Policy(set=Limits(reasons={"caption_empty": 1}))) == []


def test_verdict_lists_limits_in_force(run):
    policy = Policy(set=Limits(reasons={"image_blurred": 1}))
    verdict = evaluate_policy(run, simulate_clean_stats(2, 50), policy, FALSE_ALARM_RATE)
    assert verdict.format_limits()[-1] == (
        "set: flagged 7%, reasons.image_blurred 100% (exact), reasons.any 5%, "
        "unreadable_rows 1%, drift 15%"
    )
