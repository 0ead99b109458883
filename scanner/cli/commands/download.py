"""`shardscan download` on the command line."""

from argparse import ArgumentParser

import scanner
from scanner.errors import ExitCode

DESCRIPTION = "cache a model's weights and tokenizer, so that scans need no network"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="any value of scan's --model")


def run_command(model: str) -> int:
    """Download the weights, and print their path."""
    print(scanner.download(model))
    return ExitCode.SUCCESS
