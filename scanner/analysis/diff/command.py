"""`shardscan diff`: reports what changed between two runs, and in which shards."""

import logging
import shlex
from collections.abc import Sequence

from scanner.analysis.diff.comparison import compare_runs
from scanner.analysis.diff.schema import DiffSummary
from scanner.analysis.shard_stats import read_expected_cdf
from scanner.errors import RefusedError
from scanner.runs.aggregator import open_aggregator
from scanner.runs.loading import open_run, resolve_thresholds, warn_if_unfinished
from scanner.runs.run import Run
from scanner.runs.thresholds import Thresholds
from scanner.storage.location import PathLike
from scanner.utils.logging import log_to_stderr

__all__ = ["DiffSummary", "diff"]

logger = logging.getLogger(__name__)


def diff(
    old: PathLike,
    new: PathLike,
    *,
    false_alarm_rate: float | None = None,
    paper_rule: bool | None = None,
    duplicate_threshold: float | None = None,
    ignore_reasons: str | Sequence[str] | None = None,
) -> DiffSummary:
    """Compare two runs, or two nightly snapshots of a run, that have the same reference.

    Args:
        old: The baseline run directory, or a snapshot such as RUN/nights/DATE.
        new: The run directory or snapshot to compare with `old`.
        false_alarm_rate: The rate at which both runs are evaluated. Defaults to that of `new`.
        paper_rule: The `paper_rule` setting for both runs. Defaults to that of `new`.
        duplicate_threshold: The duplicate threshold for both runs. Defaults to that of `new`.
        ignore_reasons: The reasons to ignore in both runs. Defaults to those of `new`.

    Returns:
        The changes of the whole dataset and of each shard, as in `schemas/diff.json`.

    Raises:
        ShardscanError: A path is not a run directory, a run has no scores, or the runs have
            different references.
    """
    with log_to_stderr():
        old_run, new_run = open_run(old), open_run(new)
        thresholds = resolve_thresholds(
            new_run,
            false_alarm_rate=false_alarm_rate,
            paper_rule=paper_rule,
            duplicate_threshold=duplicate_threshold,
            ignore_reasons=ignore_reasons,
        )
        return diff_runs(old_run, new_run, thresholds)


def diff_runs(old_run: Run, new_run: Run, thresholds: Thresholds) -> DiffSummary:
    """Implement `diff` for open runs."""
    _validate_comparable(old_run, new_run)
    with (
        open_aggregator(old_run, thresholds, updates_cache=False) as old_aggregator,
        open_aggregator(new_run, thresholds, updates_cache=False) as new_aggregator,
    ):
        dataset_changes, shard_changes = compare_runs(
            old_aggregator,
            new_aggregator,
            _find_unchanged_shards(old_run, new_run),
            read_expected_cdf(new_run),
        )
    return DiffSummary(
        **dict(dataset_changes),
        old=old_run.directory.url,
        new=new_run.directory.url,
        reference=str(new_run.state.reference.fingerprint),
        recipe_versions=(old_run.state.config.recipe_version, new_run.state.config.recipe_version),
        false_alarm_rate=thresholds.false_alarm_rate,
        duplicate_threshold=thresholds.duplicate_threshold,
        ignore_reasons=thresholds.ignore_reasons,
        finished=old_run.state.is_finished and new_run.state.is_finished,
        shards=shard_changes,
    )


def _validate_comparable(old_run: Run, new_run: Run) -> None:
    for run in (old_run, new_run):
        if run.state.reference.fingerprint is None:
            raise RefusedError(f"{run.directory} has no scores yet. Finish its scan first.")
        warn_if_unfinished(run)
    old_fingerprint = old_run.state.reference.fingerprint
    new_fingerprint = new_run.state.reference.fingerprint
    if old_fingerprint != new_fingerprint:
        raise RefusedError(
            f"The runs have different references ({old_fingerprint} and {new_fingerprint}), so "
            "their scores cannot be compared. Scan the new data into another --out with "
            f"--reference {shlex.quote(old_run.reference_directory.url)}"
        )
    old_version, new_version = (run.state.config.recipe_version for run in (old_run, new_run))
    if old_version != new_version:
        logger.warning(
            f"The diff compares recipe versions {old_version} and {new_version}, so scores and "
            "reasons can differ in rows that have not changed."
        )


def _find_unchanged_shards(old_run: Run, new_run: Run) -> set[str]:
    """Equal part names imply equal rows, unless the shard is unfinished or has a read error."""
    old_entries, new_entries = (
        {
            (entry["shard"], tuple(entry["files"]))
            for entry in run.read_manifest().to_pylist()
            if entry["status"] == "ok"
        }
        for run in (old_run, new_run)
    )
    return {shard for shard, _ in old_entries & new_entries}
