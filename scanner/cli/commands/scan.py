"""`shardscan scan` on the command line."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from typing import Any

import scanner
from scanner.cli.formatting import print_scan_summary, print_unreadable_shards
from scanner.cli.options import add_config_options
from scanner.errors import RefusedError
from scanner.pipeline.config import ScanConfig
from scanner.utils.text import format_count, sanitize_for_terminal

DESCRIPTION = "score shards or directories into a run; run it again to resume or update"
MAX_PRINTED_FILES = 10
MAX_CAPTION_WIDTH = 160
PREVIEW_OPTIONS = (
    *("data", "out", "image_column", "caption_column", "id_column", "label_column", "keep"),
    *("image_root", "metadata_sql"),
)


class _DryRunAction(Action):
    """A flag that makes `--out` optional."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: object, flag: str | None = None
    ) -> None:
        setattr(namespace, self.dest, True)
        parser._option_string_actions["--out"].required = False


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_config_options(parser, ScanConfig)
    parser.add_argument(
        "--dry-run",
        action=_DryRunAction,
        nargs=0,
        default=SUPPRESS,
        help="show how DATA would be read, without a model and without writing; --out is optional",
    )


def run_command(dry_run: bool = False, **options: Any) -> int:
    """Scan or preview, and print the summary."""
    if dry_run:
        summary = scanner.preview(**{name: options[name] for name in PREVIEW_OPTIONS})
        print(sanitize_for_terminal("\n".join(_format_preview(summary))))
        exit_code = print_unreadable_shards(summary.unreadable_shards if summary.rows else {})
        if summary.refusal:
            raise RefusedError(summary.refusal)
        return exit_code
    return print_scan_summary(scanner.scan(**options))


def _format_preview(summary: "scanner.PreviewSummary") -> list[str]:
    rows = f"{'About ' if summary.is_estimate else ''}{format_count(summary.rows, 'row')}"
    lines = [f"{rows} in {format_count(summary.shards, 'shard')}."]
    for layout in summary.layouts:
        columns = ", ".join(f"{role} = {name}" for role, name in layout.columns.items())
        lines.append(f"{layout.name}, {format_count(layout.shards, 'shard')}: {columns}")
    lines += ["Sample rows:"] if summary.samples else []
    for row in summary.samples:
        caption = row.caption and " ".join(row.caption.split())[:MAX_CAPTION_WIDTH]
        values = {"image": row.image, "caption": caption, "label": row.label}
        lines.append(f"  {row.id!r}, row {row.row:,} of {row.shard}")
        lines += (f"    {name}: {value}" for name, value in values.items() if value is not None)
    if files := summary.excluded_files:
        lines.append(f"Left out {format_count(len(files), 'file')}:")
        lines += (f"  {name}" for name in files[:MAX_PRINTED_FILES])
        lines += (
            [f"  and {len(files) - MAX_PRINTED_FILES:,} more"] if files[MAX_PRINTED_FILES:] else []
        )
    return lines + [f"Warning: {message}" for message in summary.warnings[:MAX_PRINTED_FILES]]
