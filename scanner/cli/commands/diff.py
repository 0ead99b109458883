"""`shardscan diff` on the command line."""

from argparse import ArgumentParser
from typing import Any

import scanner
from scanner.cli.options import add_format_option, add_threshold_options
from scanner.errors import ExitCode
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "show what changed between two runs with the same reference, and in which shards"
MAX_PRINTED_SHARDS = 20
CELL_WIDTH = 11


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "old", metavar="OLD_RUN", help="a run, or a snapshot such as RUN/nights/DATE"
    )
    parser.add_argument("new", metavar="NEW_RUN")
    add_format_option(parser, "json")
    add_threshold_options(parser, default_run="NEW_RUN, for both runs")


def run_command(output_format: str, **options: Any) -> int:
    """Compare the runs, and print the differences."""
    summary = scanner.diff(**options)
    if output_format == "json":
        print(summary.model_dump_json(indent=2, ensure_ascii=True))
    else:
        print(format_diff(summary))
    return ExitCode.SUCCESS


def format_diff(summary: "scanner.DiffSummary") -> str:
    """Return the row counts, changed shards, rates and mean scores as text for a terminal."""
    rows = summary.rows
    lines = [
        f"Rows: {rows.old:,} before and {rows.new:,} now. "
        f"{rows.added:,} added, {rows.removed:,} removed, {rows.changed:,} changed."
    ]
    if not summary.shards:
        return f"{lines[0]}\nNothing moved in any shard."
    lines += ["", f"{format_count(len(summary.shards), 'shard')} moved, worst first:"]
    for shard in summary.shards[:MAX_PRINTED_SHARDS]:
        lines.append(f"  {shard.shard} ({shard.change}): {shard.summary}".replace("\n", "\\n"))
    if (omitted_count := len(summary.shards) - MAX_PRINTED_SHARDS) > 0:
        lines.append(f"  and {omitted_count:,} more: see --format json")

    rates = {"flagged": summary.flagged, "drifted from the reference": summary.drift}
    rates |= {reason: rate for reason, rate in summary.reasons.items() if rate.change}
    label_width = max(map(len, rates)) + 2

    def format_row(label: str, *cells: str) -> str:
        return label.ljust(label_width) + "".join(cell.rjust(CELL_WIDTH) for cell in cells)

    lines += ["", format_row("Fraction of rows", "old", "new", "change")]
    for name, rate in rates.items():
        old, new = _format_cell(rate.old, ".2%"), _format_cell(rate.new, ".2%")
        lines.append(format_row(name, old, new, _format_cell(rate.change, "+.2%")))
    lines += ["", format_row("Mean", "old", "new", "shift, sd")]
    for name, score in summary.scores.items():
        if score.old is not None or score.new is not None:
            old, new = _format_cell(score.old, ".3f"), _format_cell(score.new, ".3f")
            lines.append(format_row(name, old, new, _format_cell(score.shift, "+.2f")))
    return sanitize_for_terminal("\n".join(lines))


def _format_cell(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
