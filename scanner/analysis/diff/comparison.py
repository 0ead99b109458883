"""Compares the statistics of two runs, for the whole dataset and for each shard."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scanner.analysis.diff.row_changes import RowChangeCounts, count_row_changes
from scanner.analysis.diff.schema import Changes, ChangeType, Rate, Rows, Score, ShardChanges
from scanner.analysis.shard_stats import READABLE_SHARD_STATUSES, ShardStats
from scanner.analysis.shard_totals import COMPARED_SCORES, compute_moments, load_shard_totals
from scanner.runs.aggregator import Aggregator
from scanner.utils.text import format_count

STANDARD_ERROR_MARGIN = 3
SUMMARY_SHIFT_THRESHOLD = 0.5  # In standard deviations. A shard's summary omits smaller shifts.
DECIMALS = 6


@dataclass(kw_only=True)
class _Statistics:
    """The statistics of a shard, or of the dataset, in one run. An absent shard has no status."""

    status: str | None = None
    row_count: int = 0
    flagged_count: int = 0
    drift: float = 0
    reason_counts: dict[str, int] = field(default_factory=dict)
    score_means: dict[str, float | None] = field(default_factory=dict)
    score_stds: dict[str, float | None] = field(default_factory=dict)

    @property
    def has_read_error(self) -> bool:
        return self.status is not None and self.status not in READABLE_SHARD_STATUSES

    def to_fraction(self, count: int) -> float | None:
        return count / self.row_count if self.row_count else None


def compare_runs(
    old_aggregator: Aggregator,
    new_aggregator: Aggregator,
    unchanged_shards: set[str],
    expected_cdf: Sequence[float],
) -> tuple[Changes, list[ShardChanges]]:
    """Compare two runs that have the same reference.

    Args:
        old_aggregator: The old run.
        new_aggregator: The new run, opened with the same thresholds.
        unchanged_shards: Shards that are known to have the same rows in both runs. They are not
            compared row by row.
        expected_cdf: The result of `read_expected_cdf`, from which drift is measured.

    Returns:
        The changes of the whole dataset, and those of each shard that differs, most severe first.
    """
    old_dataset, old_shards = _collect_statistics(old_aggregator, expected_cdf)
    new_dataset, new_shards = _collect_statistics(new_aggregator, expected_cdf)
    shard_pairs = {
        shard: (old_shards[shard], new_shards[shard])
        for shard in sorted({*old_shards, *new_shards})
    }

    row_changes: dict[str, RowChangeCounts] = {}
    row_counts_to_compare: dict[str, int] = {}
    for shard, (old, new) in shard_pairs.items():
        if shard in unchanged_shards:
            row_changes[shard] = RowChangeCounts()
        elif old.row_count and new.row_count:
            row_counts_to_compare[shard] = max(old.row_count, new.row_count)
        else:
            row_changes[shard] = RowChangeCounts(added=new.row_count, removed=old.row_count)
    row_changes |= count_row_changes(
        old_aggregator.select_shards, new_aggregator.select_shards, row_counts_to_compare
    )

    shard_changes = [
        _compute_shard_changes(shard, old, new, row_changes[shard], old_dataset)
        for shard, (old, new) in shard_pairs.items()
        if any(row_changes[shard])
        or old.status != new.status
        or old.reason_counts != new.reason_counts
    ]
    shard_changes.sort(
        key=lambda changes: (
            -changes.severity,
            -changes.rows.changed - changes.rows.removed,
            -changes.flagged.change,
        )
    )
    total_row_changes = RowChangeCounts(*map(sum, zip(*row_changes.values(), strict=True)))
    return _compute_changes(old_dataset, new_dataset, total_row_changes, old_dataset), shard_changes


def _collect_statistics(
    aggregator: Aggregator, expected_cdf: Sequence[float]
) -> tuple[_Statistics, defaultdict[str, _Statistics]]:
    """Return the statistics of the dataset and of each shard."""
    shard_stats = ShardStats.from_aggregator(aggregator, expected_cdf)
    statistics = defaultdict[str, _Statistics](_Statistics)  # The key "" is the whole dataset.
    for stats in (shard_stats, shard_stats.aggregate_shards()):
        for shard, status, row_count, flagged_count, drift in zip(
            stats.shard_names,
            stats.statuses,
            stats.row_counts_S.tolist(),
            stats.flagged_counts_S.tolist(),
            stats.drift_S.tolist(),
            strict=True,
        ):
            statistics[shard] = _Statistics(
                status=status, row_count=row_count, flagged_count=flagged_count, drift=drift
            )
        for reason, counts_S in stats.counts_by_reason.items():
            for index in counts_S.nonzero()[0]:
                statistics[stats.shard_names[index]].reason_counts[reason] = int(counts_S[index])
    shard_totals = load_shard_totals(aggregator)
    for score in COMPARED_SCORES:
        means_by_shard, std = compute_moments(shard_totals, score)
        statistics[""].score_stds[score] = std
        for shard, mean in means_by_shard.items():
            statistics[shard].score_means[score] = mean
    return statistics.pop(""), statistics


def _compute_changes(
    old: _Statistics, new: _Statistics, row_changes: RowChangeCounts, old_dataset: _Statistics
) -> Changes:
    """Compare `new` with `old`, or with `old_dataset` if `old` has no rows."""
    baseline = old if old.row_count else old_dataset
    operands = (old, new, baseline)

    def compare_reason(reason: str) -> Rate:
        return _create_rate(
            *(stats.to_fraction(stats.reason_counts.get(reason, 0)) for stats in operands)
        )

    def compare_score(score: str) -> Score:
        old_mean, new_mean, baseline_mean = (stats.score_means.get(score) for stats in operands)
        std = old_dataset.score_stds[score]
        shift = None
        if baseline_mean is not None and new_mean is not None and std:
            shift = (new_mean - baseline_mean) / std
        return Score(
            old=_round_optional(old_mean),
            new=_round_optional(new_mean),
            shift=_round_optional(shift),
        )

    reason_rates = {
        reason: compare_reason(reason)
        for reason in sorted({*old.reason_counts, *new.reason_counts})
    }
    return Changes(
        rows=Rows(old=old.row_count, new=new.row_count, **row_changes._asdict()),
        flagged=_create_rate(*(stats.to_fraction(stats.flagged_count) for stats in operands)),
        drift=_create_rate(*(stats.drift if stats.row_count else None for stats in operands)),
        reasons=dict(sorted(reason_rates.items(), key=lambda item: -item[1].change)),
        scores={score: compare_score(score) for score in COMPARED_SCORES},
    )


def _compute_shard_changes(
    shard: str,
    old: _Statistics,
    new: _Statistics,
    row_changes: RowChangeCounts,
    old_dataset: _Statistics,
) -> ShardChanges:
    changes = _compute_changes(old, new, row_changes, old_dataset)
    changed_reasons = {reason: rate for reason, rate in changes.reasons.items() if rate.change}
    changes = changes.model_copy(update={"reasons": changed_reasons})

    baseline, severity = old if old.row_count else old_dataset, 0.0
    if new.row_count and baseline.row_count:
        standard_error = _compute_pooled_standard_error(new, baseline)
        severity = max(changes.flagged.change - STANDARD_ERROR_MARGIN * standard_error, 0)

    change_type: ChangeType = "changed"
    if new.has_read_error and not old.has_read_error:
        change_type, severity = "unreadable", 1
    elif old.status is None:
        change_type = "added"
    elif new.status is None:
        change_type = "removed"
    return ShardChanges(
        **dict(changes),
        shard=shard,
        change=change_type,
        status=new.status,
        severity=round(severity, DECIMALS),
        summary=_summarize_changes(changes, new.status),
    )


def _compute_pooled_standard_error(new: _Statistics, baseline: _Statistics) -> float:
    """Return the standard error of the difference between the two flagged fractions."""
    fraction = (new.flagged_count + baseline.flagged_count) / (new.row_count + baseline.row_count)
    return math.sqrt(fraction * (1 - fraction) * (1 / new.row_count + 1 / baseline.row_count))


def _summarize_changes(changes: Changes, status: str | None) -> str:
    clauses = [] if status in (None, "ok") else [str(status)]
    for change_type in RowChangeCounts._fields:
        if row_count := getattr(changes.rows, change_type):
            clauses.append(f"{format_count(row_count, 'row')} {change_type}")
    if changes.flagged.new is not None:
        clauses.append(f"flagged {_format_rate(changes.flagged)}")
    if changes.reasons:
        reason, rate = max(changes.reasons.items(), key=lambda item: abs(item[1].change))
        clauses.append(f"{reason} {_format_rate(rate)}")
    shifts = {name: score.shift for name, score in changes.scores.items() if score.shift}
    if shifts:
        score_name, shift = max(shifts.items(), key=lambda item: abs(item[1]))
        if abs(shift) > SUMMARY_SHIFT_THRESHOLD:
            clauses.append(f"{score_name} {shift:+.1f} sd")
    return "; ".join(clauses)


def _create_rate(old: float | None, new: float | None, baseline: float | None) -> Rate:
    change = 0 if new is None else new - (baseline or 0)
    return Rate(old=_round_optional(old), new=_round_optional(new), change=round(change, DECIMALS))


def _format_rate(rate: Rate) -> str:
    return f"{rate.new:.1%}" if rate.old is None else f"{rate.old:.1%} to {rate.new:.1%}"


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round(value, DECIMALS)
