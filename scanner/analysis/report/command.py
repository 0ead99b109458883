"""`shardscan report`: evaluates a run against a policy, and writes an HTML and a JSON report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image

from scanner.analysis.diff.schema import DiffSummary
from scanner.analysis.gate.allowances import Allowances
from scanner.analysis.gate.baseline import BaselineChanges, compare_with_baseline, is_upgraded_since
from scanner.analysis.gate.conditions import count_conditions
from scanner.analysis.gate.evaluation import Verdict, evaluate_policy
from scanner.analysis.gate.policy import Policy
from scanner.analysis.report.builder import ReportBuilder
from scanner.analysis.report.html import THUMBNAIL_SIZE, list_rows_with_images, render_html
from scanner.analysis.report.nights import REPORT_JSON_NAME, diff_with_previous_night
from scanner.analysis.report.schema import Report, Totals
from scanner.analysis.shard_stats import ShardStats, read_expected_cdf
from scanner.analysis.thumbnails import ImageKey, fetch_thumbnails
from scanner.runs.aggregator import open_aggregator
from scanner.runs.database import Database
from scanner.runs.loading import (
    find_reference_directory,
    open_run,
    resolve_thresholds,
    validate_reasons,
)
from scanner.runs.run import Run
from scanner.runs.snapshots import find_baseline, read_snapshot_outcome
from scanner.runs.thresholds import Thresholds
from scanner.storage.location import Location, PathLike
from scanner.utils.logging import log_to_stderr
from scanner.utils.text import format_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReportSummary:
    """The result of `report`.

    Attributes:
        html: The path or URL of `report.html`.
        json: The path or URL of `report.json`.
        verdict: The result of the quality gate, as in `schemas/report.json`.
        totals: The counts of the whole dataset, as in `schemas/report.json`.
    """

    html: str
    json: str
    verdict: Verdict
    totals: Totals


class ReportResult(NamedTuple):
    """The summary, and what a new snapshot must store: the allowances that applied and the diff."""

    summary: ReportSummary
    allowances: Allowances
    diff: DiffSummary | None


def report(
    run: PathLike,
    *,
    policy: PathLike | None = None,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
    quiet: bool = False,
) -> ReportSummary:
    """Evaluate a run against a policy, and write `report.html` and `report.json` into the run.

    Like `nightly`, it compares the run with the last snapshot that passed, if there is one, and
    shows what has changed since the previous one.

    Args:
        run: The run directory, as a path or URL.
        policy: A YAML policy file. Defaults to limits that clean data passes.
        false_alarm_rate: Overrides the run's false-alarm rate for this report.
        paper_rule: Overrides the run's `paper_rule` setting for this report.
        duplicate_threshold: Overrides the run's duplicate threshold for this report.
        ignore_reasons: Replaces the run's ignored reasons for this report.
        quiet: Whether to suppress progress messages.

    Returns:
        The locations of the two files, the verdict and the totals. A run that fails the policy
        raises no error: check `verdict.passed`.

    Raises:
        ShardscanError: `run` is not a run directory or is not writable, or `policy` is invalid.
    """
    with log_to_stderr(quiet=quiet):
        opened_run = open_run(run)
        thresholds = resolve_thresholds(
            opened_run,
            false_alarm_rate=false_alarm_rate,
            paper_rule=paper_rule,
            duplicate_threshold=duplicate_threshold,
            ignore_reasons=ignore_reasons,
        )
        accept_changes = (
            opened_run.state.is_snapshot
            and read_snapshot_outcome(opened_run.directory).changes_accepted
        )
        result = write_report(
            opened_run,
            find_baseline(opened_run),
            policy,
            thresholds,
            accept_changes=accept_changes,
        )
        return result.summary


def write_report(
    run: Run,
    baseline: Run | None,
    policy: PathLike | None,
    thresholds: Thresholds,
    *,
    accept_changes: bool,
) -> ReportResult:
    """Implement `report` for an open run, with `baseline` as the snapshot to compare it with.

    With `accept_changes`, the baseline determines only the allowances.
    """
    policy_file = None if policy is None else Location.parse(policy)
    loaded_policy = Policy.load(policy_file)
    validate_reasons(loaded_policy.referenced_reasons, "--policy", find_reference_directory(run))
    false_alarm_rate = thresholds.false_alarm_rate

    logger.info("Reading the scores.")
    with open_aggregator(run, thresholds, updates_cache=True) as aggregator:
        condition_counts = count_conditions(aggregator, loaded_policy.conditions)
        stats = ShardStats.from_aggregator(aggregator, read_expected_cdf(run))
        stats = replace(stats, counts_by_condition=condition_counts)
        diff = diff_with_previous_night(run, thresholds)
        changes, allowances = _compare_for_gate(
            aggregator.database, run, baseline, false_alarm_rate, accept_changes=accept_changes
        )
        verdict = evaluate_policy(run, stats, loaded_policy, false_alarm_rate, changes, allowances)
        builder = ReportBuilder(aggregator, stats)
        contents = builder.build_report(verdict, policy_file, diff)
    thumbnails = _fetch_report_thumbnails(run, contents)

    html_file, json_file = run.directory / "report.html", run.directory / REPORT_JSON_NAME
    html_file.write_bytes(render_html(contents, thumbnails).encode())
    json_file.write_bytes(f"{contents.model_dump_json(indent=2)}\n".encode())
    summary = ReportSummary(
        html=html_file.url, json=json_file.url, verdict=contents.verdict, totals=contents.totals
    )
    return ReportResult(summary, allowances, diff)


def _compare_for_gate(
    database: Database,
    run: Run,
    baseline: Run | None,
    false_alarm_rate: float,
    *,
    accept_changes: bool,
) -> tuple[BaselineChanges | None, Allowances]:
    """Return the changes that the gate evaluates, and the run's stored or derived allowances."""
    stored_allowances = Allowances.find(run)
    allowances = stored_allowances or Allowances.find(baseline) or Allowances()
    if baseline is None:
        return None, allowances
    if stored_allowances or not (allowances.dataset or is_upgraded_since(run, baseline)):
        changes = None if accept_changes else compare_with_baseline(database, run, baseline)
        return changes, allowances
    changes = compare_with_baseline(database, run, baseline, false_alarm_rate)
    return None if accept_changes else changes, allowances.apply_changes(changes)


def _fetch_report_thumbnails(run: Run, contents: Report) -> dict[ImageKey, Image.Image]:
    image_keys = {row.image_key for row in list_rows_with_images(contents)}
    if image_keys:
        logger.info("Fetching %s.", format_count(len(image_keys), "image"))
    thumbnails = fetch_thumbnails(run, image_keys, THUMBNAIL_SIZE)
    if missing_count := len(image_keys) - len(thumbnails):
        logger.warning(
            "The report omits %s: the input data has changed since the scan or is unavailable.",
            format_count(missing_count, "image"),
        )
    return thumbnails
