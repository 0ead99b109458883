"""`shardscan report` on the command line."""

from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.options import add_quiet_option, add_threshold_options
from scanner.errors import ExitCode
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "evaluate a policy on a run, and write RUN/report.html and RUN/report.json"
MAX_PRINTED_FAILURES = 10


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a scan")
    parser.add_argument(
        "--policy",
        metavar="FILE",
        help="a YAML file with the gate's limits (default: limits that clean data passes)",
    )
    add_threshold_options(parser)
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Write the report, and print the verdict and the first failures."""
    summary = scanner.report(**options)
    verdict, totals = summary.verdict, summary.totals
    lines = [
        f"{'Passed' if verdict.passed else 'Failed'}: {totals.flagged:,} of "
        f"{format_count(totals.rows, 'row')} flagged, where chance would flag "
        f"{totals.expected:,.0f}.",
        *(f"  {failure.message}" for failure in verdict.failures[:MAX_PRINTED_FAILURES]),
    ]
    if (omitted_count := verdict.failure_count - MAX_PRINTED_FAILURES) > 0:
        lines.append(f"  and {omitted_count:,} more.")
    lines += ["Limits in force:", *(f"  {line}" for line in verdict.format_limits())]
    lines.append(f"Wrote {summary.html} and {summary.json}.")
    print(sanitize_for_terminal("\n".join(lines)))
    return ExitCode.SUCCESS if verdict.passed else ExitCode.POLICY_FAILED
