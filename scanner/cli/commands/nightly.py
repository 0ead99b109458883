"""`shardscan nightly` on the command line."""

import json
import sys
from argparse import ArgumentError, ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import scanner
from scanner.cli.options import add_config_options
from scanner.errors import ExitCode, ShardscanError
from scanner.pipeline.config import NightlyConfig
from scanner.utils.text import sanitize_for_terminal

DESCRIPTION = "scan what changed, take a snapshot, report, diff against the previous one, and gate"
MAX_PRINTED_FAILURES = 10


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_config_options(parser, NightlyConfig)


def record_usage_error(arguments: Sequence[str], usage_text: str) -> None:
    """Store a command line that the parser rejected as a refused job, if it is `nightly`'s.

    Args:
        arguments: The command and its options. Nothing is stored unless they include `--out`.
        usage_text: The parser's output, whose last line is the error.
    """
    if [*arguments[:1]] != ["nightly"]:
        return
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--out")
    with suppress(ArgumentError, ShardscanError):
        if output_directory := parser.parse_known_args(arguments)[0].out:
            from scanner.workflows.nightly import record_refusal  # slow to import

            record_refusal(output_directory, usage_text.strip().rpartition("error: ")[2])


def run_command(**options: Any) -> int:
    """Run the job, and print its outcome: as text to stderr, and as one line of JSON to stdout."""
    summary = scanner.nightly(**options)
    # The first failure is the summary's message.
    failures = summary.verdict.failures[1:MAX_PRINTED_FAILURES] if summary.verdict else []
    lines = [f"shardscan: {summary.outcome}: {summary.message}"]
    lines += (f"  {failure.message}" for failure in failures)
    lines += (f"  {shard_name}: {change}" for shard_name, change in summary.worst_shards.items())
    if summary.upgraded_from:
        lines.append(f"Every row was scored again, after recipe version {summary.upgraded_from}.")
    if summary.verdict:
        lines += ["Limits in force:", *(f"  {line}" for line in summary.verdict.format_limits())]
    if summary.report:
        lines.append(f"Report: {summary.report}")
    print(sanitize_for_terminal("\n".join(lines)), file=sys.stderr, flush=True)
    print(json.dumps(summary.model_dump(mode="json", exclude={"verdict", "unreadable_shards"})))
    return summary.exit_code or ExitCode.SUCCESS
