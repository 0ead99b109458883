"""Builds the contents of a report from a run's views and shard statistics."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from scanner.analysis.diff.schema import DiffSummary
from scanner.analysis.gate.evaluation import Verdict
from scanner.analysis.report import queries
from scanner.analysis.report.clusters import describe_clusters
from scanner.analysis.report.configuration import describe_configuration
from scanner.analysis.report.histograms import ScoreBins, describe_plotted_scores
from scanner.analysis.report.nights import list_nights, summarize_changes
from scanner.analysis.report.schema import (
    Category,
    Clusters,
    Copy,
    Distribution,
    Example,
    Rate,
    Reason,
    Report,
    Row,
    Shard,
    Totals,
    UnreadableShard,
)
from scanner.analysis.report.shown_rows import select_duplicate_rows, select_examples
from scanner.analysis.shard_stats import ShardStats
from scanner.analysis.shard_totals import load_shard_totals
from scanner.checks.common_reasons import ABOVE_LARGEST_ERROR
from scanner.checks.reasons import RULE_REASONS, describe_reason
from scanner.runs.aggregator import Aggregator
from scanner.storage.location import Location


class ReportBuilder:
    """Runs the query of each report section, and records its SQL for display.

    Args:
        aggregator: The run to report on, at the report's thresholds.
        stats: The run's shard statistics at those thresholds.
    """

    def __init__(self, aggregator: Aggregator, stats: ShardStats) -> None:
        self._aggregator = aggregator
        self._run = aggregator.run
        self._thresholds = aggregator.thresholds
        self._false_alarm_rate = aggregator.thresholds.false_alarm_rate
        self._stats = stats
        self._sql_by_section = {
            "totals": queries.TOTALS_SQL,
            "reasons": queries.REASONS_SQL,
            "worst_shards": queries.WORST_SHARDS_SQL,
            "unreadable_rows": queries.UNREADABLE_ROWS_SQL,
            "unreadable_shards": queries.UNREADABLE_SHARDS_SQL,
        }

    def build_report(
        self, verdict: Verdict, policy_file: Location | None, diff: DiffSummary | None
    ) -> Report:
        """Build every section.

        Args:
            verdict: The result of the quality gate.
            policy_file: The policy that produced `verdict`, or None for the default policy.
            diff: The differences from the previous night, if there is one.
        """
        state, rates = self._run.state, self._build_rates()
        totals = self._build_totals(rates)
        return Report(
            passed=verdict.passed,
            run=self._run.directory.url,
            created=datetime.now(UTC).replace(microsecond=0),
            finished=state.is_finished,
            false_alarm_rate=self._false_alarm_rate,
            duplicate_threshold=self._thresholds.duplicate_threshold,
            ignore_reasons=self._thresholds.ignore_reasons,
            policy=policy_file.url if policy_file else None,
            verdict=verdict,
            totals=totals,
            changes=summarize_changes(self._aggregator, diff) if diff else None,
            history=list_nights(self._run, totals, verdict),
            reasons=self._build_reasons(),
            examples=self._build_examples(),
            duplicates=self._build_duplicates(),
            composition=self._build_composition(),
            clusters=self._build_clusters(),
            distributions=self._build_distributions(totals.rows),
            rates=rates,
            worst_shards=self._build_worst_shards(),
            unreadable_rows=self._build_unreadable_rows() if totals.unreadable else [],
            unreadable_shards=self._build_unreadable_shards(),
            recipe=describe_configuration(state, self._thresholds),
            sql=self._collect_sql(),  # Must be last: the other sections record their SQL.
        )

    def _build_totals(self, rates: list[Rate]) -> Totals:
        dataset_stats = self._stats.aggregate_shards()
        (rate,) = (rate for rate in rates if rate.false_alarm_rate == self._false_alarm_rate)
        return Totals(
            rows=dataset_stats.row_counts_S.item(),
            shards=len(self._stats.shard_names),
            flagged=dataset_stats.flagged_counts_S.item(),
            unreadable=dataset_stats.unreadable_counts_S.item(),
            judged=dataset_stats.tested_counts_S.item(),
            expected=rate.expected,
            drift=dataset_stats.drift_S.item(),
        )

    def _build_reasons(self) -> list[Reason]:
        query = queries.build_expected_false_alarms_query(self._false_alarm_rate)
        estimates = {
            row["reason"]: row["expected"] for row in self._query_section("expected", query)
        }

        def get_expected_false_alarms(reason: str) -> float | None:
            if reason == ABOVE_LARGEST_ERROR:  # This reason has no p-value.
                return None
            if reason in RULE_REASONS or not self._false_alarm_rate:
                return 0
            return estimates.get(reason, 0) if estimates else None

        return [
            Reason(
                reason=reason,
                meaning=describe_reason(reason),
                rows=counts_S.sum().item(),
                expected=get_expected_false_alarms(reason),
            )
            for reason, counts_S in self._stats.counts_by_reason.items()
        ]

    def _build_examples(self) -> list[Example]:
        rows, self._sql_by_section["examples"] = select_examples(self._aggregator, self._stats)
        return [Example(**row) for row in rows.to_pylist()]

    def _build_duplicates(self) -> list[Copy] | None:
        state = self._run.state
        is_deduplicated = (
            state.config.detects_duplicates
            and state.progress.deduplicated_manifest_name
            and state.progress.deduplicated_manifest_name == state.progress.manifest_name
        )
        if not is_deduplicated:
            return None
        rows, self._sql_by_section["duplicates"] = select_duplicate_rows(self._aggregator)
        return [Copy(**row) for row in rows.to_pylist()]

    def _build_composition(self) -> list[Category]:
        config = self._run.state.config
        if not config.output_columns:
            return []
        query = queries.build_composition_query(config.output_names)
        return [Category(**row) for row in self._query_section("composition", query)]

    def _build_clusters(self) -> Clusters | None:
        if self._run.state.curation.cluster_parts is None:
            return None
        clusters, sql_by_section = describe_clusters(self._aggregator)
        self._sql_by_section |= sql_by_section
        return clusters

    def _build_distributions(self, row_count: int) -> list[Distribution]:
        scores = [*describe_plotted_scores(self._run.state)]
        query = queries.build_score_ranges_query(scores, row_count)
        (score_ranges,) = self._run_split_query("sample", query)
        bins = ScoreBins(self._run, score_ranges)
        if not bins.edges_by_score:
            return []
        self._sql_by_section["distributions"] = queries.build_histograms_sql(bins.edges_by_score)
        histograms = {score: Counter[float]() for score in bins.edges_by_score}
        sql = queries.build_histograms_sql(bins.counted_edges_by_score)
        for table in self._aggregator.query_blocks("histograms", sql):
            for score, histogram in table.to_pylist()[0].items():
                histograms[score].update(dict(histogram or ()))
        return [bins.build_distribution(*item) for item in histograms.items()]

    def _build_rates(self) -> list[Rate]:
        flagged_counts = self._stats.flagged_counts_by_rate
        label_column = self._run.state.config.output_names["label_error_probability"]
        self._sql_by_section["rates"] = queries.build_flagged_by_rate_sql(
            [*flagged_counts],
            label_column,
            self._thresholds.ignore_reasons,
            has_decisions=self._aggregator.views.has_decisions,
        )
        label_counts = load_shard_totals(self._aggregator)["tested_label_count"].to_numpy()
        test_count = int(self._stats.tested_counts_S.sum() + label_counts.sum())
        return [
            Rate(false_alarm_rate=rate, flagged=flagged_count, expected=rate * test_count)
            for rate, flagged_count in flagged_counts.items()
        ]

    def _build_worst_shards(self) -> list[Shard]:
        stats, drift_S = self._stats, self._stats.drift_S
        smoothed_fractions_S = stats.flagged_counts_S / (
            stats.row_counts_S + queries.SHARD_PSEUDOCOUNT
        )
        worst_indices = (-smoothed_fractions_S).argsort(kind="stable")[: queries.MAX_LIST_LENGTH]

        def find_most_frequent_reason(index: int) -> str:
            counts = stats.counts_by_reason
            return min(counts, key=lambda reason: (-counts[reason][index], reason))

        return [
            Shard(
                shard=stats.shard_names[index],
                rows=stats.row_counts_S[index].item(),
                flagged=stats.flagged_counts_S[index].item(),
                unreadable=stats.unreadable_counts_S[index].item(),
                drift=drift_S[index].item(),
                commonest_reason=find_most_frequent_reason(index),
            )
            for index in worst_indices.tolist()
            if stats.flagged_counts_S[index]
        ]

    def _build_unreadable_rows(self) -> list[Row]:
        sql = queries.UNREADABLE_ROWS_SQL
        tables = self._aggregator.query_blocks("unreadable", sql)
        return [
            Row(**row) for row in self._aggregator.reduce_tables(sql, "scores", tables).to_pylist()
        ]

    def _build_unreadable_shards(self) -> list[UnreadableShard]:
        rows = self._aggregator.database.fetch_table(queries.UNREADABLE_SHARDS_SQL).to_pylist()
        return [UnreadableShard(**row) for row in rows]

    def _collect_sql(self) -> dict[str, str]:
        """Return each section's SQL, prefixed with the settings that this report overrides."""
        prefix = self._thresholds.build_override_sql(self._run.state.settings.thresholds)
        return {section: prefix + sql for section, sql in self._sql_by_section.items()}

    def _query_section(self, section: str, query: queries.SplitQuery) -> list[dict[str, Any]]:
        self._sql_by_section[section] = query.sql
        return self._run_split_query(section, query)

    def _run_split_query(self, table_name: str, query: queries.SplitQuery) -> list[dict[str, Any]]:
        tables = self._aggregator.query_blocks(table_name, query.partial_sql)
        return list(self._aggregator.query_table(query.final_sql, query.name, tables).to_pylist())
