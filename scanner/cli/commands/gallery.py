"""`shardscan gallery` on the command line."""

import shlex
from argparse import SUPPRESS, ArgumentParser
from typing import Any

import scanner
from scanner.cli.formatting import get_program_name
from scanner.cli.options import add_quiet_option, add_threshold_options
from scanner.errors import ExitCode
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "write an offline HTML page of the rows that match a condition, to mark keep or drop"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a scan")
    parser.add_argument("--out", required=True, metavar="FILE", help="the .html file to write")
    parser.add_argument(
        "--where",
        default=SUPPRESS,
        metavar="SQL",
        help="a condition on the audit view (default: flagged)",
    )
    parser.add_argument(
        "--order-by",
        metavar="SQL",
        help="show the first rows in this order, such as 'ood_score DESC' (default: a random "
        "sample, if more than --limit match)",
    )
    parser.add_argument(
        "--limit",
        type=int,
        default=SUPPRESS,
        metavar="N",
        help="the maximum number of rows (default and maximum: 2000)",
    )
    add_threshold_options(parser)
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Write the page, and print how to store its decisions."""
    summary = scanner.gallery(**options)
    contents = format_count(summary.matching_rows, "matching row")
    if summary.rows < summary.matching_rows:
        selection = "the first" if options["order_by"] else "a random"
        contents = f"{selection} {summary.rows:,} of {contents}"
    command = f"{get_program_name()} review {shlex.quote(summary.run)} FILE.csv"
    lines = [
        f"Wrote {summary.out}, with {contents}.",
        f"Mark rows, save the CSV, and run:  {command}",
    ]
    print(sanitize_for_terminal("\n".join(lines if summary.rows else lines[:1])))
    return ExitCode.SUCCESS
