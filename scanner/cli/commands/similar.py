"""`shardscan similar` on the command line."""

import sys
from argparse import SUPPRESS, ArgumentParser
from typing import TYPE_CHECKING, Any

from scanner.cli.options import add_format_option, add_threshold_options
from scanner.errors import ExitCode

if TYPE_CHECKING:
    from scanner.runs.database import OutputFormat

DESCRIPTION = (
    "find the rows nearest to a row, an image or a text, or the images in both of two runs"
)


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a scan")
    query_group = parser.add_argument_group("query (specify one)")
    query_group.add_argument("--id", metavar="ID", help="the row with this id")
    query_group.add_argument(
        "--shard", metavar="SHARD", help="with --row, or with an --id that is not unique"
    )
    query_group.add_argument(
        "--row", type=int, metavar="N", help="the row at this index in its shard"
    )
    query_group.add_argument("--image", metavar="FILE", help="an image file")
    query_group.add_argument("--text", metavar="TEXT", help="a description")
    query_group.add_argument(
        "--against", metavar="OTHER_RUN", help="the images of RUN that are also in OTHER_RUN"
    )
    parser.add_argument("--captions", action="store_true", help="search captions, not images")
    parser.add_argument(
        "--limit",
        type=int,
        default=SUPPRESS,
        metavar="N",
        help="the maximum number of results; with --against, for each row of RUN (default: 10)",
    )
    add_threshold_options(parser, names=["duplicate_threshold"])
    add_format_option(parser, "csv", "jsonl")


def run_command(run: str, output_format: "OutputFormat", **options: Any) -> int:
    """Print the matching rows."""
    from scanner.analysis.similar.command import print_similar

    print_similar(run, output_format, sys.stdout, **options)
    return ExitCode.SUCCESS
