"""`shardscan demo` on the command line."""

from argparse import ArgumentParser

import scanner
from scanner.cli.commands import query
from scanner.cli.formatting import print_scan_summary

DESCRIPTION = "scan a few sample images and defective rows, and show which are flagged"
DEMO_SQL = "SELECT id, reasons FROM audit ORDER BY flagged, row"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--out", metavar="DIR", default="shardscan-demo", help="default: %(default)s"
    )


def run_command(out: str) -> int:
    """Run the demo, and print each row's reasons and the scan's summary."""
    summary = scanner.demo(out)
    query.run_command(summary.run, DEMO_SQL, "table", out=None)
    return print_scan_summary(summary)
