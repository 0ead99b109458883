"""`shardscan inspect` on the command line."""

import json
import sys
import textwrap
from argparse import ArgumentParser
from dataclasses import asdict
from typing import TYPE_CHECKING

import scanner
from scanner.cli.options import add_format_option
from scanner.errors import ExitCode
from scanner.utils.redaction import redact_credentials
from scanner.utils.text import format_count, sanitize_for_terminal

if TYPE_CHECKING:
    from scanner.checks.reference.diagnostics import Diagnostics, Histogram

DESCRIPTION = "show what a reference contains, and whether its likelihoods are reliable"
LINE_WIDTH = 110


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "reference",
        nargs="?",
        metavar="REF",
        help="the --out of a fit or of a scan (default: the built-in reference)",
    )
    add_format_option(parser, "json")
    parser.add_argument("--plots", metavar="FILE", help="also save plots, as .png, .svg or .pdf")


def run_command(reference: str | None, output_format: str, plots: str | None) -> int:
    """Print the reference's properties, diagnostics and verdicts."""
    summary = scanner.inspect(reference, plots=plots)
    if output_format == "json":
        # `asdict` leaves the diagnostics as pydantic models.
        print(json.dumps(asdict(summary), default=lambda model: model.model_dump()))
    else:
        sections = _format_properties(summary), _format_table(summary), _format_verdicts(summary)
        print(sanitize_for_terminal("\n\n".join(sections)))
    if plots:
        message = redact_credentials(f"The plots are in {plots}.")
        print(sanitize_for_terminal(message), file=sys.stderr)
    return ExitCode.SUCCESS


def _format_properties(summary: "scanner.InspectSummary") -> str:
    properties = {
        "Reference": summary.reference,
        "Fingerprint": summary.fingerprint,
        "Model": f"{summary.model} ({summary.weights})",
        "Latent": f"{summary.latent}, from {summary.prior}" if summary.prior else summary.latent,
        "Classes": f"{len(summary.classes):,}" if summary.classes else "none",
        "Checks": ", ".join(summary.checks) or "fixed rules only",
        "Faults": ", ".join(summary.faults) or "none",
        "Calibration": format_count(summary.calibration_rows, "row"),
    }
    return "\n".join(_wrap_text(value, f"{name:13}") for name, value in properties.items())


def _format_table(summary: "scanner.InspectSummary") -> str:
    diagnostics_by_title = {"Images": summary.image, "Captions": summary.caption}
    columns = [
        [("", title), *_format_diagnostics(diagnostics)]
        for title, diagnostics in diagnostics_by_title.items()
        if diagnostics
    ]
    return "\n".join(
        f"{cells[0][0]:54}{''.join(f'{value:>18}' for _, value in cells)}".rstrip()
        for cells in zip(*columns, strict=True)
    )


def _format_diagnostics(diagnostics: "Diagnostics") -> list[tuple[str, str]]:
    """Return the label and the value for each row of the table."""
    from scanner.checks.reference.diagnostics import (
        ANDERSON_DARLING_CRITICAL_VALUE,
        DAGOSTINO_PEARSON_ALPHA,
        TEST_GROUP_SIZE,
    )

    def format_test(mean: float, pass_rate: float) -> str:
        return f"{mean:.3f}, {pass_rate:6.1%}"

    def format_moments(histogram: "Histogram | None", decimals: int = 2) -> str:
        if histogram is None:
            return "-"
        return f"{histogram.mean:z.{decimals}f} ± {histogram.std:.{decimals}f}"

    held_out, group_label = diagnostics.held_out, f"  in groups of {TEST_GROUP_SIZE} rows"
    return [
        ("Rows (different ones)", f"{diagnostics.rows:,} ({diagnostics.distinct_rows:,})"),
        ("Dimensions", f"{diagnostics.dimensions:,}"),
        ("Shrinkage", f"{diagnostics.shrinkage:.2f}"),
        ("Rows tested", f"{diagnostics.tested_rows:,}"),
        (f"Anderson-Darling: mean, features below {ANDERSON_DARLING_CRITICAL_VALUE}", ""),
        (
            group_label,
            format_test(diagnostics.anderson_darling.mean, diagnostics.anderson_darling_pass_rate),
        ),
        (
            "  whole sample",
            format_test(
                diagnostics.whole_sample_anderson_darling_mean,
                diagnostics.whole_sample_anderson_darling_pass_rate,
            ),
        ),
        (f"D'Agostino-Pearson: mean p, features above {DAGOSTINO_PEARSON_ALPHA}", ""),
        (
            group_label,
            format_test(
                diagnostics.dagostino_pearson.mean, diagnostics.dagostino_pearson_pass_rate
            ),
        ),
        (
            "  whole sample",
            format_test(
                diagnostics.whole_sample_dagostino_pearson_mean,
                diagnostics.whole_sample_dagostino_pearson_pass_rate,
            ),
        ),
        (
            "Whitened covariance of held-out rows",
            f"{held_out.rows:,} rows" if held_out else "too few",
        ),
        ("  diagonal: mean variance (ideal: 1)", f"{held_out.variance:.2f}" if held_out else "-"),
        (
            "  off-diagonal: mean |correlation| (by chance alone)",
            f"{held_out.correlation:.3f} ({held_out.chance_correlation:.3f})" if held_out else "-",
        ),
        ("Whitened norms", ""),
        ("  chi distribution", f"{diagnostics.chi_mean:.2f} ± {diagnostics.chi_std:.2f}"),
        ("  fitted rows", format_moments(diagnostics.norms)),
        ("  held-out rows", format_moments(held_out.norms if held_out else None)),
        ("Cosines between held-out rows", ""),
        ("  raw", format_moments(held_out.raw_cosines if held_out else None, 3)),
        ("  whitened", format_moments(held_out.whitened_cosines if held_out else None, 3)),
    ]


def _format_verdicts(summary: "scanner.InspectSummary") -> str:
    lines = [
        _wrap_text(
            "If the norms vary more than the chi distribution, theory gives no threshold. A scan "
            "uses none: its flags are calibrated on held-out rows, whatever the verdict."
        ),
        "",
    ]
    for modality in ("image", "caption"):
        title = f"{modality.capitalize()}s"
        if verdict := summary.verdicts.get(modality):
            lines.append(_wrap_text(f"{title}: {verdict.grade}. {verdict.meaning}"))
            lines += [_wrap_text(advice, "  - ") for advice in verdict.advice]
        else:
            lines.append(f"{title}: not fitted. The sample had too few distinct {modality}s.")
    return "\n".join(lines)


def _wrap_text(text: str, label: str = "") -> str:
    lines = textwrap.wrap(
        text, LINE_WIDTH - len(label), break_long_words=False, break_on_hyphens=False
    )
    return label + f"\n{' ' * len(label)}".join(lines)
