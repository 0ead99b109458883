"""`shardscan export` on the command line."""

from argparse import SUPPRESS, ArgumentParser
from typing import Any

import scanner
from scanner.cli.formatting import print_unreadable_shards
from scanner.cli.options import add_quiet_option, add_threshold_options
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "copy the source rows that match a condition, by default the clean ones"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a finished scan")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a new directory or URL to write to"
    )
    parser.add_argument(
        "--where",
        default=SUPPRESS,
        metavar="SQL",
        help="a condition on the audit view (default: NOT flagged)",
    )
    parser.add_argument(
        "--format",
        choices=["parquet", "webdataset", "imagefolder"],
        default=SUPPRESS,
        help="Parquet files, WebDataset tars, or image files with captions (default: parquet)",
    )
    parser.add_argument(
        "--with-scores", action="store_true", help="add the audit view's columns to each row"
    )
    parser.add_argument(
        "--tar-rows",
        type=int,
        metavar="N",
        help="the most rows in a tar (default: about 256 MB, and at most 10000)",
    )
    add_threshold_options(parser)
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="the number of worker processes (default: one for each 2 GB, at most one per core)",
    )
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Export, and print the summary."""
    summary = scanner.export(**options)
    if summary.copied_rows:
        print(f"Copied {format_count(summary.copied_rows, 'row')} in {summary.seconds:,.0f} s.")
    size = f"{format_count(summary.files, 'file')} ({summary.bytes / 1e6:,.1f} MB)"
    print(
        sanitize_for_terminal(f"{summary.out} has {format_count(summary.rows, 'row')} in {size}.")
    )
    return print_unreadable_shards(summary.unreadable_shards)
