"""Evaluates a run's shard statistics against a policy.

A limit that allows for chance fails only on a statistically significant excess: by a one-sided
binomial test, or for drift by the Dvoretzky-Kiefer-Wolfowitz bound. FAMILYWISE_ALPHA is divided
evenly among all tests of all shards (Bonferroni), so it holds for any number of shards.

The models are part of `schemas/report.json`, so their names and fields are public.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import bdtrc

from scanner.analysis.gate.allowances import Allowances
from scanner.analysis.gate.baseline import BaselineChanges, LossKey
from scanner.analysis.gate.limits import LimitKey, Scope, ScopeLimits
from scanner.analysis.gate.policy import ANY_REASON, Policy
from scanner.analysis.shard_stats import READABLE_SHARD_STATUSES, Counts, ShardStats
from scanner.checks.common_reasons import GENERIC_REASONS
from scanner.checks.reasons import REASON_CATALOG
from scanner.runs.run import Run
from scanner.schema import Floats
from scanner.storage.location import Location
from scanner.utils.text import format_count

FAMILYWISE_ALPHA = 0.001
MAX_LISTED_FAILURES = 1_000
_LOSS_DESCRIPTIONS: dict[LossKey, str] = {
    "rows": "been removed",
    "captions": "lost their caption",
    "labels": "lost their label",
}
# Since recipe version 5, these can raise false alarms beyond the rate: the label check by design,
# and the scorers on data that is harder than their calibration set.
_EXTRA_FALSE_ALARM_REASONS = ("image_blurred", "image_watermarked", "pair_wrong_label")
# A failure of one of these rules does not identify a defect.
_GENERIC_RULE_SUFFIXES = tuple(f".{name}" for name in ("flagged", "drift", *GENERIC_REASONS))


class Failure(BaseModel):
    """One violation of the policy."""

    model_config = ConfigDict(frozen=True)

    rule: str = Field(description="The policy key, such as shard.reasons.image_blurred.")
    shard: str | None = Field(description="Null for a rule on the whole dataset.")
    figure: float = Field(description="The measured value.")
    limit: float
    message: str


class Limit(BaseModel):
    """A limit that was in force, whether explicit or a default."""

    model_config = ConfigDict(frozen=True)

    fraction: float = Field(description="The maximum fraction of rows.")
    allow_for_chance: bool = Field(description="Whether only a significant excess fails.")


class Verdict(BaseModel):
    """The result of evaluating a run against a policy."""

    model_config = ConfigDict(frozen=True)

    passed: bool
    failure_count: int
    failures: list[Failure] = Field(
        description=f"The first {MAX_LISTED_FAILURES:,} failures, most severe first."
    )
    baseline: str | None = Field(
        default=None,
        description="The night that `lost` and `changed_shard` refer to. Null if they did not "
        "apply, because no earlier night has passed or the changes were accepted.",
    )
    limits: dict[str, Limit] = Field(default={}, description="The limits in force, by policy key.")
    allowances: dict[str, float] = Field(
        default={},
        description="The fractions that are added to the dataset's default limits, for `flagged` "
        "and by reason: for an upgrade, and for false alarms beyond the rate.",
    )

    def format_limits(self) -> list[str]:
        """Return a line for each section of `limits`, such as "set: flagged 7%, drift 15%"."""
        entries: dict[str, list[str]] = {}
        for rule, limit in self.limits.items():
            section, _, key = rule.partition(".")
            suffix = "" if limit.allow_for_chance else " (exact)"
            entries.setdefault(section, []).append(f"{key} {limit.fraction * 100:g}%{suffix}")
        if self.allowances:
            entries["added to the defaults"] = [
                f"{key} {fraction * 100:.3g}%" for key, fraction in self.allowances.items()
            ]
        return [f"{section}: {', '.join(texts)}" for section, texts in entries.items()]


class _CountTest(NamedTuple):
    key: LimitKey
    reason: str | None
    predicate_text: str
    counts_S: Counts
    allowances_S: Floats


def evaluate_policy(
    run: Run,
    stats: ShardStats,
    policy: Policy,
    false_alarm_rate: float,
    changes: BaselineChanges | None = None,
    allowances: Allowances = Allowances(),  # noqa: B008
) -> Verdict:
    """Evaluate every rule of `policy`.

    Args:
        run: Supplies the scan's completion state and the size of the calibration sample.
        stats: The run's row counts.
        policy: The limits to apply.
        false_alarm_rate: The rate at which `stats` was counted. It raises the default limits.
        changes: The differences from the baseline. Without them, `lost` and `changed_shard` do
            not apply.
        allowances: What an upgrade has added to the default limits.

    Returns:
        The verdict. It lists the failures of run-level rules first, then those of `lost`, `shard`,
        `changed_shard` and `set`.
    """
    failures = list(_check_run_rules(run.state.is_finished, stats, policy))
    limits_by_rule: dict[str, Limit] = {}
    selectors: dict[Scope, Callable[[ShardStats], ShardStats]] = {"shard": lambda stats: stats}
    if changes:
        failures += _check_loss_limits(changes, policy)
        limits_by_rule = {
            f"lost.{key}": Limit(fraction=fraction, allow_for_chance=False)
            for key, fraction in policy.lost
        }
        selectors["changed_shard"] = lambda stats: stats.select_shards(changes.changed_shards)
    selectors["set"] = ShardStats.aggregate_shards

    calibration_row_count = run.state.reference.calibration_row_count
    dataset_stats = stats.aggregate_shards()
    false_alarm_fractions = {
        reason: min(false_alarm_rate, counts_S.item() / dataset_stats.row_counts_S.item())
        for reason, counts_S in dataset_stats.counts_by_reason.items()
        if reason in _EXTRA_FALSE_ALARM_REASONS and run.state.config.output_columns
    }
    for scope, select_stats in selectors.items():
        limits = ScopeLimits(policy, scope, false_alarm_rate)
        limits_by_rule.update(_list_limits(limits))
        scope_stats = select_stats(stats.exempt_reasons(limits.exempt_reasons))
        tests = _build_count_tests(scope_stats, limits, allowances, false_alarm_fractions)
        if scope == "set":
            dataset_allowances = {
                test.reason or test.key: round(test.allowances_S.item(), 6)
                for test in tests
                if test.allowances_S.any()
            }
        failures += _sort_by_severity(
            [
                *_check_count_limits(scope_stats, limits, tests),
                *_check_drift_limit(scope_stats, limits, calibration_row_count),
            ]
        )
    return Verdict(
        passed=not failures,
        failure_count=len(failures),
        failures=failures[:MAX_LISTED_FAILURES],
        baseline=changes.baseline_url if changes else None,
        limits=limits_by_rule,
        allowances=dataset_allowances,
    )


def _check_loss_limits(changes: BaselineChanges, policy: Policy) -> Iterator[Failure]:
    for key, shard_counts in changes.losses.items():
        lost_count, row_count = shard_counts.total(), changes.baseline_row_count
        fraction, limit = lost_count / max(row_count, 1), getattr(policy.lost, key)
        if fraction > limit:
            ((shard, shard_count),) = shard_counts.most_common(1)
            shard_text = f", {shard_count:,} of them in {shard}" if shard else ""
            detail = (
                f"{lost_count:,} of {format_count(row_count, 'row')} ({fraction:.1%}) have "
                f"{_LOSS_DESCRIPTIONS[key]} since the night {Location(changes.baseline_url).name}"
                f"{shard_text}, and the limit is {limit * 100:g}%. If that is intended, run "
                "nightly once with --accept-changes."
            )
            yield _create_failure(f"lost.{key}", None, fraction, limit, detail)


def _check_run_rules(is_finished: bool, stats: ShardStats, policy: Policy) -> Iterator[Failure]:
    if not (is_finished or policy.allow_unfinished):
        remaining_shards = format_count(stats.statuses.count("unfinished"), "shard")
        detail = f"the scan is unfinished, with {remaining_shards} remaining."
        yield _create_failure("allow_unfinished", None, 1, 0, detail)

    row_count = int(stats.row_counts_S.sum())
    if row_count < policy.min_rows:
        detail = (
            f"the run has {format_count(row_count, 'row')}, and the minimum is {policy.min_rows:,}."
        )
        yield _create_failure("min_rows", None, row_count, policy.min_rows, detail)

    read_errors = {
        shard: status
        for shard, status in zip(stats.shard_names, stats.statuses, strict=True)
        if status not in READABLE_SHARD_STATUSES
    }
    error_count, limit = len(read_errors), policy.unreadable_shards
    if error_count > limit:
        for shard, read_error in read_errors.items():
            detail = f"{shard} is 1 of {error_count:,}, and the limit is {limit:,}: {read_error}"
            yield _create_failure("unreadable_shards", shard, error_count, limit, detail)


def _build_count_tests(
    stats: ShardStats,
    limits: ScopeLimits,
    allowances: Allowances,
    false_alarm_fractions: dict[str, float],
) -> list[_CountTest]:
    """Return the tests. `flagged` gets each reason's allowance, or at least its false alarms."""
    tests, exempt_reasons = [], limits.exempt_reasons
    zeros_S = flagged_allowances_S = np.zeros(len(stats.shard_names))
    for reason, counts_S in stats.counts_by_reason.items():
        allowances_S = allowances.get_fractions(reason, stats.shard_names)
        text = f"have the reason {reason}"
        tests.append(_CountTest("reasons", reason, text, counts_S, allowances_S))
        if reason not in exempt_reasons:
            min_fraction = false_alarm_fractions.get(reason, 0)
            flagged_allowances_S = flagged_allowances_S + allowances_S.clip(min=min_fraction)
    return [
        *tests,
        _CountTest("flagged", None, "are flagged", stats.flagged_counts_S, flagged_allowances_S),
        _CountTest("unreadable_rows", None, "are unreadable", stats.unreadable_counts_S, zeros_S),
        *(
            _CountTest("where", sql, f"have {sql}", stats.counts_by_condition[sql], zeros_S)
            for sql in limits.conditions
        ),
    ]


def _check_count_limits(
    stats: ShardStats, limits: ScopeLimits, tests: list[_CountTest]
) -> Iterator[Failure]:
    alpha = _compute_test_alpha(stats)
    for key, reason, predicate_text, counts_S, allowances_S in tests:
        limits_S = limits.apply_allowances(key, reason, allowances_S)
        fractions_S = counts_S / np.maximum(stats.row_counts_S, 1)
        is_failing_S = fractions_S > limits_S
        if limits.resolve_limit(key, reason).allows_for_chance:
            is_failing_S &= bdtrc(counts_S - 1, stats.row_counts_S, limits_S) < alpha
        rule = _format_rule(limits.scope, key, reason)
        for index in np.flatnonzero(is_failing_S).tolist():
            measurement = (
                f"{counts_S[index]:,} of {format_count(stats.row_counts_S[index], 'row')} "
                f"({fractions_S[index]:.1%}) {predicate_text}"
            )
            yield _create_limit_failure(
                rule, stats.shard_names[index], fractions_S[index], limits_S[index], measurement
            )


def _check_drift_limit(
    stats: ShardStats, limits: ScopeLimits, calibration_row_count: int
) -> Iterator[Failure]:
    limit = limits.resolve_limit("drift")
    # The reference's calibration rows are also a sample, so they add sampling error.
    variance_S = 1 / np.maximum(stats.tested_counts_S, 1) + 1 / max(calibration_row_count, 1)
    margin_S = np.sqrt(variance_S * math.log(1 / _compute_test_alpha(stats)) / 2)
    drift_S = stats.drift_S
    is_failing_S = drift_S > limit.fraction + margin_S * limit.allows_for_chance
    for index in np.flatnonzero(is_failing_S).tolist():
        measurement = f"at least {drift_S[index]:.1%} of rows have drifted from the reference"
        yield _create_limit_failure(
            f"{limits.scope}.drift",
            stats.shard_names[index],
            drift_S[index],
            limit.fraction,
            measurement,
        )


def _compute_test_alpha(stats: ShardStats) -> float:
    """Divide FAMILYWISE_ALPHA among the three scopes, the tests of a shard, and the shards."""
    tests_per_shard = len(REASON_CATALOG) + 3  # flagged, unreadable_rows and drift
    return (
        FAMILYWISE_ALPHA / len(get_args(Scope)) / tests_per_shard / max(len(stats.shard_names), 1)
    )


def _list_limits(limits: ScopeLimits) -> Iterator[tuple[str, Limit]]:
    rules: list[tuple[LimitKey, str | None]] = [
        ("flagged", None),
        *(("reasons", reason) for reason in [*limits.listed_reasons, ANY_REASON]),
        ("unreadable_rows", None),
        ("drift", None),
        *(("where", condition) for condition in limits.conditions),
    ]
    for key, reason in rules:
        fraction, allows_for_chance = limits.resolve_limit(key, reason)
        limit = Limit(fraction=fraction, allow_for_chance=allows_for_chance)
        yield _format_rule(limits.scope, key, reason), limit


def _format_rule(scope: Scope, key: LimitKey, reason: str | None) -> str:
    if key == "where":
        return f"{scope}.where({reason})"
    return f"{scope}.{key}.{reason}" if reason else f"{scope}.{key}"


def _create_failure(
    rule: str, shard: str | None, value: float, limit: float, detail: str
) -> Failure:
    return Failure(rule=rule, shard=shard, figure=value, limit=limit, message=f"{rule}: {detail}")


def _create_limit_failure(
    rule: str, shard_name: str, fraction: float, limit: float, measurement: str
) -> Failure:
    detail = f"{measurement} in {shard_name or 'the dataset'}, and the limit is {limit * 100:g}%."
    return _create_failure(rule, shard_name or None, fraction, limit, detail)


def _sort_by_severity(failures: list[Failure]) -> list[Failure]:
    """Group by shard, largest excess first. Within a shard, specific rules precede generic ones."""
    by_excess = sorted(failures, key=lambda failure: failure.limit - failure.figure)
    shards = dict.fromkeys(failure.shard for failure in by_excess)
    shard_ranks = {shard: rank for rank, shard in enumerate(shards)}
    return sorted(
        by_excess,
        key=lambda failure: (
            shard_ranks[failure.shard],
            failure.rule.endswith(_GENERIC_RULE_SUFFIXES),
        ),
    )
