"""`shardscan score` on the command line."""

from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.options import MappingAction, add_quiet_option, add_workers_option
from scanner.errors import ExitCode
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "add columns to a run from its stored embeddings; later scans score their new rows"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the --out of a finished scan")
    for flag, keyword, metavar, description in (
        ("--prompt", "prompts", "NAME=TEXT", "the cosine of each image with TEXT"),
        ("--examples", "examples", "NAME=FILE", "a classifier, from a CSV of ids marked yes or no"),
        ("--head", "heads", "NAME=FILE", "a linear or MLP head: .safetensors, .pth or .npz"),
    ):
        help_text = f"{description}; may be repeated"
        parser.add_argument(
            flag, dest=keyword, action=MappingAction, metavar=metavar, help=help_text
        )
    parser.add_argument(
        "--aesthetic",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="LAION's aesthetic predictor, as aesthetic_score; it is downloaded without FILE",
    )
    parser.add_argument(
        "--activation",
        metavar="F",
        help="between the layers of --head: relu, gelu, silu, tanh, sigmoid or none "
        "(default: relu)",
    )
    parser.add_argument(
        "--no-normalize",
        dest="normalize",
        action="store_false",
        help="--head takes the raw embedding, instead of one of unit length",
    )
    parser.add_argument(
        "--remove", action="append", metavar="NAME", help="delete a column; may be repeated"
    )
    add_workers_option(parser)
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Score, and print the run's added columns and each classifier's validation."""
    summary = scanner.score(**options)
    lines = []
    if summary.scored_rows:
        lines.append(
            f"Scored {format_count(summary.scored_rows, 'row')} in {summary.seconds:,.1f} s."
        )
    lines += (
        f"{name}: precision {result.precision:.1%} and recall {result.recall:.1%} at a threshold "
        f"of 0.5, cross-validated on {result.yes:,} yes and {result.no:,} no."
        for name, result in summary.validation.items()
    )
    lines.append(f"The run has {format_count(len(summary.columns), 'added column')}.")
    width = max(map(len, summary.columns), default=0)
    lines += (f"  {name:{width}}  {description}" for name, description in summary.columns.items())
    print(sanitize_for_terminal("\n".join(lines)))
    return ExitCode.SUCCESS
