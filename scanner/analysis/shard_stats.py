"""Per-shard row counts of a run: the common input of the gate, the report and the diff.

Shape suffixes: S shards, K some of the shards, Q p-value thresholds.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanner.analysis.shard_totals import load_shard_totals
from scanner.checks.base import get_reason_modality
from scanner.checks.common_reasons import GENERIC_REASONS
from scanner.checks.reasons import RULE_REASONS
from scanner.checks.reference.store import DRIFT_P_VALUES, REFERENCE_METADATA
from scanner.runs.aggregator import Aggregator
from scanner.runs.reason_counts import COUNT_COLUMNS, OVERRULED_MARKER, count_reasons
from scanner.runs.run import Run

Counts = NDArray[np.int64]
P_VALUE_THRESHOLDS_Q = np.array(DRIFT_P_VALUES)
# The values of `shards.status` that are not an error message.
READABLE_SHARD_STATUSES = ("ok", "unfinished")


class ReasonGroup(NamedTuple):
    """Rows that have exactly one set of reasons, in K different shards.

    The counts are defined as those of `ShardStats`. `is_overruled` is whether the rows have a
    statistical finding that is ignored, or that a review has overruled.
    """

    reasons: frozenset[str]
    shard_indices_K: Counts
    row_counts_K: Counts
    tested_counts_K: Counts
    cumulative_counts_KQ: Counts
    is_overruled: bool = False


@dataclass(frozen=True, kw_only=True)
class ShardStats:
    """Row counts for every shard of the `shards` view, ordered by shard name.

    Attributes:
        shard_names: The `shard` column of the view.
        statuses: The `status` column of the view.
        row_counts_S: Rows in `scores`.
        flagged_counts_S: Rows that have at least one reason.
        unreadable_counts_S: Rows whose status is not `ok`.
        tested_counts_S: Rows that have an `ood_p_value`.
        cumulative_counts_SQ: Rows whose `ood_p_value` is at most each of P_VALUE_THRESHOLDS_Q.
        counts_by_reason: Rows per shard for each reason, most frequent reason first. A row counts
            once for each of its reasons.
        reason_groups: The flagged or overruled rows by their set of reasons, for `exempt_reasons`.
        counts_by_condition: Rows per shard for each SQL condition of a policy.
        flagged_counts_by_rate: That of `ReasonCounts`, for the whole run without exemptions.
        expected_cdf: The fractions of `cumulative_counts_SQ` at which there is no drift.
    """

    shard_names: list[str]
    statuses: list[str]
    row_counts_S: Counts
    flagged_counts_S: Counts
    unreadable_counts_S: Counts
    tested_counts_S: Counts
    cumulative_counts_SQ: Counts
    counts_by_reason: dict[str, Counts]
    reason_groups: Sequence[ReasonGroup] = ()
    counts_by_condition: dict[str, Counts] = field(default_factory=dict)
    flagged_counts_by_rate: dict[float, int] = field(default_factory=dict)
    expected_cdf: Sequence[float] = DRIFT_P_VALUES

    @classmethod
    def from_aggregator(
        cls, aggregator: Aggregator, expected_cdf: Sequence[float] = DRIFT_P_VALUES
    ) -> Self:
        """Count the rows of a run, or load their cached counts."""
        manifest, shard_totals = aggregator.views.manifest, load_shard_totals(aggregator)
        reason_counts = count_reasons(aggregator)
        shard_names, shard_count = manifest["shard"].combine_chunks(), len(manifest)
        unreadable_counts_S = np.zeros(shard_count, np.int64)
        total_indices = pc.index_in(shard_totals["shard"], shard_names).to_numpy()
        np.add.at(unreadable_counts_S, total_indices, shard_totals["unreadable_count"].to_numpy())

        row_counts_S, tested_counts_S, flagged_counts_S = np.zeros((3, shard_count), np.int64)
        cumulative_counts_SQ = np.zeros((shard_count, len(P_VALUE_THRESHOLDS_Q)), np.int64)
        counts_by_reason = defaultdict[str, Counts](lambda: np.zeros(shard_count, np.int64))
        reason_groups = []
        for group in _split_reason_groups(reason_counts.groups, shard_names):
            row_counts_S[group.shard_indices_K] += group.row_counts_K
            tested_counts_S[group.shard_indices_K] += group.tested_counts_K
            cumulative_counts_SQ[group.shard_indices_K] += group.cumulative_counts_KQ
            if group.reasons or group.is_overruled:
                reason_groups.append(group)
            if group.reasons:
                flagged_counts_S[group.shard_indices_K] += group.row_counts_K
            for reason in group.reasons:
                counts_by_reason[reason][group.shard_indices_K] += group.row_counts_K

        return cls(
            shard_names=shard_names.to_pylist(),
            statuses=manifest["status"].to_pylist(),
            row_counts_S=row_counts_S,
            flagged_counts_S=flagged_counts_S,
            unreadable_counts_S=unreadable_counts_S,
            tested_counts_S=tested_counts_S,
            cumulative_counts_SQ=cumulative_counts_SQ,
            counts_by_reason=dict(
                sorted(counts_by_reason.items(), key=lambda item: (-item[1].sum(), item[0]))
            ),
            reason_groups=reason_groups,
            flagged_counts_by_rate=reason_counts.flagged_counts_by_rate,
            expected_cdf=expected_cdf,
        )

    def exempt_reasons(self, reasons: Set[str]) -> Self:
        """Return the counts without the effects of `reasons`, whose own counts are unchanged.

        A row stays flagged if it has another reason, except for the generic reason of the same
        modality, which a defect often causes too. A row with an exempt statistical reason has a
        low p-value because of it, so it does not count toward drift. Nor does an overruled row.
        """
        if not (reasons or any(group.is_overruled for group in self.reason_groups)):
            return self
        stats = replace(
            self,
            flagged_counts_S=self.flagged_counts_S.copy(),
            tested_counts_S=self.tested_counts_S.copy(),
            cumulative_counts_SQ=self.cumulative_counts_SQ.copy(),
            counts_by_reason={
                reason: counts_S.copy() for reason, counts_S in self.counts_by_reason.items()
            },
        )
        for group in self.reason_groups:
            exempt_reasons, indices_K = group.reasons & reasons, group.shard_indices_K
            modalities = set(map(get_reason_modality, exempt_reasons))
            implied_reasons = {
                reason
                for reason in group.reasons & GENERIC_REASONS - exempt_reasons
                if get_reason_modality(reason) in modalities
            }
            for reason in implied_reasons:
                stats.counts_by_reason[reason][indices_K] -= group.row_counts_K
            if group.reasons and group.reasons == exempt_reasons | implied_reasons:
                stats.flagged_counts_S[indices_K] -= group.row_counts_K
            if group.is_overruled or (exempt_reasons | implied_reasons) - RULE_REASONS:
                stats.tested_counts_S[indices_K] -= group.tested_counts_K
                stats.cumulative_counts_SQ[indices_K] -= group.cumulative_counts_KQ
        return stats

    def select_shards(self, shard_names: Set[str]) -> Self:
        """Return the counts of the named shards only."""
        indices = [index for index, name in enumerate(self.shard_names) if name in shard_names]
        return self._map_counts(
            [self.shard_names[index] for index in indices],
            [self.statuses[index] for index in indices],
            lambda counts: counts[indices],
        )

    def aggregate_shards(self) -> Self:
        """Return the dataset's totals as a single shard, whose name and status are empty."""
        return self._map_counts([""], [""], _sum_shards)

    @property
    def drift_S(self) -> NDArray[np.float64]:
        """A lower bound on the fraction of rows that are more anomalous than the reference's.

        It is the largest excess of the p-values' empirical CDF over `expected_cdf`: the one-sided
        Kolmogorov-Smirnov distance.
        """
        cdf_SQ = self.cumulative_counts_SQ / np.maximum(self.tested_counts_S, 1)[:, None]
        return np.asarray((cdf_SQ - self.expected_cdf).max(axis=1).clip(min=0))

    def _map_counts(
        self, shard_names: list[str], statuses: list[str], transform: Callable[[Counts], Counts]
    ) -> Self:
        """Apply `transform` to the shard axis of every array. The result has no reason groups."""
        return type(self)(
            shard_names=shard_names,
            statuses=statuses,
            expected_cdf=self.expected_cdf,
            row_counts_S=transform(self.row_counts_S),
            flagged_counts_S=transform(self.flagged_counts_S),
            unreadable_counts_S=transform(self.unreadable_counts_S),
            tested_counts_S=transform(self.tested_counts_S),
            cumulative_counts_SQ=transform(self.cumulative_counts_SQ),
            counts_by_reason={
                reason: transform(counts_S) for reason, counts_S in self.counts_by_reason.items()
            },
            counts_by_condition={
                sql: transform(counts_S) for sql, counts_S in self.counts_by_condition.items()
            },
        )


def read_expected_cdf(run: Run) -> Sequence[float]:
    """Return the p-values' CDF at DRIFT_P_VALUES for data like the sample of the run's reference.

    P-values are uniform only on the calibration rows. The sample also has the duplicates, rule
    violations and outliers that calibration excluded, and those are not a change in the data.
    """
    metadata = REFERENCE_METADATA.read(run.reference_directory)
    sample_cdf = metadata.sample_cdf if metadata else ()
    return tuple(map(max, DRIFT_P_VALUES, sample_cdf or DRIFT_P_VALUES))


def _split_reason_groups(groups: pa.Table, shard_names: pa.Array) -> Iterator[ReasonGroup]:
    """Convert `ReasonCounts.groups`, and sum the counts of a shard that repeats in a group."""
    if not len(groups):
        return
    shards, reasons = groups["shard"].combine_chunks(), groups["reasons"].combine_chunks()
    shard_indices = pc.index_in(shards.dictionary, shard_names).take(shards.indices).to_numpy()
    reason_indices = reasons.indices.to_numpy()
    count_columns = [groups[name].to_numpy() for name in COUNT_COLUMNS]
    order = np.lexsort([shard_indices, reason_indices])
    for rows in np.split(order, np.flatnonzero(np.diff(reason_indices[order])) + 1):
        shard_indices_K, starts_K = np.unique(shard_indices[rows], return_index=True)
        counts = np.column_stack([column[rows] for column in count_columns])
        counts = np.add.reduceat(counts, starts_K, dtype=np.uint32)
        names = frozenset(json.loads(reasons[rows[0]].as_py()))
        yield ReasonGroup(
            reasons=names - {OVERRULED_MARKER},
            is_overruled=OVERRULED_MARKER in names,
            shard_indices_K=shard_indices_K,
            row_counts_K=counts[:, 0],
            tested_counts_K=counts[:, 1],
            cumulative_counts_KQ=counts[:, 2:],
        )


def _sum_shards(counts: Counts) -> Counts:
    return np.asarray(counts.sum(axis=0, keepdims=True))
