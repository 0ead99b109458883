"""`shardscan cluster` on the command line."""

from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.options import add_quiet_option, add_workers_option
from scanner.errors import ExitCode
from scanner.utils.text import format_count

DESCRIPTION = "add cluster_id and nearest_similarity to a run, for semantic deduplication"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a finished scan")
    parser.add_argument(
        "--clusters",
        type=int,
        metavar="N",
        help="the number of clusters (default: the square root of the number of images)",
    )
    parser.add_argument(
        "--remove",
        action="store_true",
        help="delete both columns, so that scans stop updating them",
    )
    add_workers_option(parser)
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Cluster, and print how many rows each similarity threshold would drop."""
    summary = scanner.cluster(**options)
    if options["remove"]:
        print("The run has no clusters.")
        return ExitCode.SUCCESS
    print(
        f"The run has {format_count(summary.rows, 'image')} in "
        f"{format_count(summary.clusters, 'cluster')}, after {summary.seconds:,.1f} s."
    )
    for threshold, row_count in summary.redundant_rows.items():
        fraction = row_count / max(summary.rows, 1)
        print(f"{row_count:12,}  ({fraction:.1%}) have nearest_similarity >= {threshold}")
    return ExitCode.SUCCESS
