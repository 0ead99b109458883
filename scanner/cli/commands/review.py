"""`shardscan review` on the command line."""

from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.options import add_quiet_option
from scanner.errors import ExitCode
from scanner.utils.text import format_count, format_counts

DESCRIPTION = "store keep and drop decisions in a run, which overrule its flags from then on"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a finished scan")
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a CSV with the column decision (keep, drop or clear), and id, or shard and row",
    )
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Store the decisions, and print their counts."""
    summary = scanner.review(**options)
    decision_count = sum(summary.decisions.values())
    print(f"Stored {format_count(decision_count, 'decision')}: {format_counts(summary.decisions)}.")
    print(
        f"In all, reviews keep {format_count(summary.kept_rows, 'row')} of the run, "
        f"and drop {summary.dropped_rows:,}."
    )
    return ExitCode.SUCCESS
