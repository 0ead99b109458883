"""`shardscan query` on the command line."""

import sys
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any, Literal

from scanner.cli.options import add_format_option, add_threshold_options
from scanner.errors import ExitCode, RefusedError

if TYPE_CHECKING:
    from scanner.runs.database import OutputFormat

DESCRIPTION = "run DuckDB SQL over a run's views, such as audit, scores and duplicates"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a scan")
    parser.add_argument("sql", metavar="SQL")
    add_format_option(parser, "csv", "jsonl", "parquet")
    parser.add_argument("--out", metavar="FILE", help="the file or URL to write, instead of stdout")
    add_threshold_options(parser)


def run_command(
    run: str,
    sql: str,
    output_format: "OutputFormat | Literal['parquet']",
    out: str | None,
    **options: Any,
) -> int:
    """Stream the query's result to `out` or to stdout."""
    from scanner.analysis.query import print_query, save_query

    if out is not None:
        if output_format == "table":
            raise RefusedError("--out needs --format csv, jsonl or parquet.")
        save_query(run, sql, output_format, out, **options)
    elif output_format == "parquet":
        raise RefusedError("--format parquet needs --out FILE.")
    else:
        print_query(run, sql, output_format, sys.stdout, **options)
    return ExitCode.SUCCESS
