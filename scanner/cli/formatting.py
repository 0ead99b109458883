"""Output that several commands print."""

import shlex
import shutil
import sys
from pathlib import Path

import scanner
from scanner.errors import ExitCode
from scanner.utils.text import format_count, format_counts, sanitize_for_terminal

SUGGESTED_SQL = (
    "SELECT id, reasons, caption FROM audit WHERE flagged ORDER BY ood_score DESC LIMIT 20"
)


def print_scan_summary(summary: "scanner.ScanSummary") -> ExitCode:
    """Print a scan's counts and a suggested query, and return the exit code."""
    if summary.scanned_rows:
        print(
            f"Scanned {format_count(summary.scanned_rows, 'row')} in {summary.seconds:,.0f} s "
            f"({summary.scanned_rows / summary.seconds:,.1f} rows/s) with {summary.model}."
        )
    else:
        print("Nothing to scan: the run is up to date.")
    size = f"{format_count(summary.rows, 'row')} from {format_count(summary.shards, 'shard')}"
    print(f"The run has {size}: {format_counts(summary.statuses)}.")
    if summary.reasons is not None:
        flagged_count = sum(summary.reasons.values())
        print(
            f"Flagged {format_count(flagged_count, 'row')} ({flagged_count / summary.rows:.1%}), "
            f"at a false-alarm rate of {100 * summary.false_alarm_rate:g}%"
            f"{', each counted under its first reason:' if flagged_count else '.'}"
        )
        for reason, row_count in summary.reasons.items():
            print(f"{row_count:12,}  {reason}")
    exit_code = print_unreadable_shards(summary.unreadable_shards)
    print(f'Try:\n  {get_program_name()} query {shlex.quote(summary.run)} "{SUGGESTED_SQL}"')
    return exit_code


def print_unreadable_shards(errors_by_shard: dict[str, str]) -> ExitCode:
    """Print the first few shard errors, if there are any, and return the exit code."""
    if not errors_by_shard:
        return ExitCode.SUCCESS
    from scanner.data.shard import format_shard_errors

    heading = f"{format_count(len(errors_by_shard), 'shard')} could not be read:"
    print(sanitize_for_terminal(f"{heading}\n{format_shard_errors(errors_by_shard)}"))
    return ExitCode.UNREADABLE_SHARDS


def get_program_name() -> str:
    """Return `shardscan`, or its path if it is not on the PATH, as after `make demo`."""
    program_path = sys.argv[0]
    needs_path = Path(program_path).name == "shardscan" and shutil.which("shardscan") is None
    return shlex.quote(program_path) if needs_path else "shardscan"
