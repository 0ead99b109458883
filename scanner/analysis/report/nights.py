"""The part of a report that refers to earlier nights: what has changed, and the trend."""

import json
import logging

from scanner.analysis.diff.command import diff_runs
from scanner.analysis.diff.schema import DiffSummary
from scanner.analysis.gate.evaluation import Verdict
from scanner.analysis.report.queries import ROW_COLUMNS
from scanner.analysis.report.schema import (
    ChangedShard,
    NewRow,
    Night,
    NightChanges,
    RisenReason,
    Totals,
)
from scanner.errors import OutageError, RefusedError, StorageError
from scanner.runs.aggregator import Aggregator
from scanner.runs.inventory import read_bytes_if_present
from scanner.runs.run import Run
from scanner.runs.snapshots import list_earlier_snapshots, read_snapshot_outcome
from scanner.runs.statistics_cache import pack_parts
from scanner.runs.thresholds import Thresholds
from scanner.utils.concurrency import map_in_threads

logger = logging.getLogger(__name__)

REPORT_JSON_NAME = "report.json"
MAX_LISTED_REASONS, MAX_LISTED_SHARDS = 6, 6
FLAGGED_EXAMPLE_COUNT, UNFLAGGED_EXAMPLE_COUNT = 12, 6
# Takes a row of each shard in turn.
_EXAMPLES_SQL = f"""\
SELECT * EXCLUDE (flagged, shard_rank) FROM (
  SELECT {ROW_COLUMNS}, reasons, flagged,
    row_number() OVER (PARTITION BY shard, flagged ORDER BY hash(shard, row)) AS shard_rank
  FROM audit
)
QUALIFY row_number() OVER (PARTITION BY flagged ORDER BY shard_rank, shard)
  <= if(flagged, {FLAGGED_EXAMPLE_COUNT}, {UNFLAGGED_EXAMPLE_COUNT})
ORDER BY shard, row"""


def diff_with_previous_night(run: Run, thresholds: Thresholds) -> DiffSummary | None:
    """Compare `run` with the last earlier night whose files are intact, if there is one."""
    for snapshot in reversed(list_earlier_snapshots(run)):
        try:
            return diff_runs(snapshot, run, thresholds)
        except OutageError:
            raise
        except (RefusedError, StorageError) as error:
            logger.warning("The diff skips %s: %s", snapshot.directory, error)
    return None


def summarize_changes(aggregator: Aggregator, diff: DiffSummary) -> NightChanges:
    """Return the section `changes`, given the diff whose new run is that of `aggregator`."""
    rows, risen_reasons = diff.rows, []
    for reason, rate in diff.reasons.items():
        old, new = rate.old or 0, rate.new or 0
        if rate.change > 0 and round(new * rows.new) > round(old * rows.old):
            risen_reasons.append(RisenReason(reason=reason, old=old, new=new))
    new_shards = [entry.shard for entry in diff.shards if entry.rows.added or entry.rows.changed]
    # The last block of each, which has the rows that were appended to a large shard.
    part_names = [
        name
        for shard in new_shards[:MAX_LISTED_SHARDS]
        for name in next(pack_parts(reversed(aggregator.list_parts([shard]))))
    ]
    examples = []
    if part_names:
        examples = aggregator.select_parts(part_names).fetch_table(_EXAMPLES_SQL).to_pylist()
    return NightChanges(
        previous_night=diff.old.rpartition("/")[2],
        added_rows=rows.added,
        removed_rows=rows.removed,
        changed_rows=rows.changed,
        old_flagged=diff.flagged.old or 0,
        new_flagged=diff.flagged.new or 0,
        risen_reasons=risen_reasons[:MAX_LISTED_REASONS],
        shard_count=len(diff.shards),
        shards=[
            ChangedShard(shard=entry.shard, summary=entry.summary)
            for entry in diff.shards[:MAX_LISTED_SHARDS]
        ],
        examples=[NewRow(**row) for row in examples],
    )


def list_nights(run: Run, totals: Totals, verdict: Verdict) -> list[Night]:
    """Return the section `history`, whose last entry is `run` with `totals` and `verdict`."""
    earlier_nights = map_in_threads(_describe_night, list_earlier_snapshots(run))
    night = Night(
        name="this report", rows=totals.rows, flagged=totals.flagged, passed=verdict.passed
    )
    return [*filter(None, earlier_nights), night]


def _describe_night(snapshot: Run) -> Night | None:
    """A run without a duplicate search stores no reason counts, so its report supplies them."""
    if (reason_counts := snapshot.state.statistics.reason_counts) is not None:
        flagged_count = sum(reason_counts.values())
    else:
        try:
            contents = json.loads(read_bytes_if_present(snapshot.directory / REPORT_JSON_NAME))
            flagged_count = int(contents["totals"]["flagged"])
        except (ValueError, KeyError, TypeError):
            return None
    outcome = read_snapshot_outcome(snapshot.directory).outcome
    return Night(
        name=snapshot.directory.name,
        rows=snapshot.state.row_count,
        flagged=flagged_count,
        passed=None if outcome is None else outcome != "policy_failed",
    )
