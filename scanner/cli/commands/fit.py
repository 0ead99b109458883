"""`shardscan fit` on the command line."""

import shlex
from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.formatting import get_program_name, print_unreadable_shards
from scanner.cli.options import add_config_options
from scanner.pipeline.config import FitConfig
from scanner.utils.text import format_count

DESCRIPTION = "fit a reference that many scans can share"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_config_options(parser, FitConfig)


def run_command(**options: Any) -> int:
    """Fit, and print the summary."""
    summary = scanner.fit(**options)
    sample_size = " and ".join(
        format_count(row_count, modality) for modality, row_count in summary.rows.items()
    )
    print(
        f"Fitted {summary.model} on {sample_size}. "
        f"The reference's fingerprint is {summary.fingerprint}."
    )
    exit_code = print_unreadable_shards(summary.unreadable_shards)
    reference = shlex.quote(summary.reference)
    print(f"Try:\n  {get_program_name()} scan DATA --out RUN --reference {reference}")
    return exit_code
