"""`shardscan slerp` on the command line."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import scanner
from scanner.cli.options import add_quiet_option
from scanner.errors import ExitCode
from scanner.utils.text import sanitize_for_terminal

if TYPE_CHECKING:
    from scanner.analysis.wclip.slerp import SlerpStep

DESCRIPTION = "interpolate along the full circle through two images, and save a strip of images"
# Stability AI withdrew its Stable Diffusion 2 repositories. This is a community mirror.
DEFAULT_DECODER = "sd2-community/stable-diffusion-2-1-unclip-small"


def add_options(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument("source", metavar="A", help="an image file, or the id of a row of RUN")
    parser.add_argument("target", metavar="B", help="an image file, or the id of a row of RUN")
    parser.add_argument("--run", metavar="RUN", help="show this run's nearest row at each step")
    parser.add_argument(
        "--out", default="slerp.png", metavar="FILE", help="the image strip (default: %(default)s)"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=12,
        metavar="N",
        help="the number of steps around the circle (default: %(default)s)",
    )
    parser.add_argument(
        "--decoder",
        nargs="?",
        const=DEFAULT_DECODER,
        metavar="M",
        help="generate each step with a Stable unCLIP pipeline: a hub name or a directory "
        "(default: %(const)s, for ViT-L-14)",
    )
    parser.add_argument("--reference", metavar="REF", help="with --decoder, instead of --run")
    parser.add_argument(
        "--repeats",
        type=int,
        default=0,
        metavar="N",
        help="with --decoder, also regenerate A for N iterations, and plot the drift of its norm",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed of the decoder's noise"
    )
    add_quiet_option(parser)


def run_command(**options: Any) -> int:
    """Save the image strip, and print the tables of steps, image metrics and norm drift."""
    summary = scanner.slerp(**options)
    tables = _format_steps(summary), _format_image_metrics(summary), _format_norm_drift(summary)
    sections = [*filter(None, tables), f"The strip is in {summary.strip}."]
    print(sanitize_for_terminal("\n\n".join(sections)))
    return ExitCode.SUCCESS


def _format_steps(summary: "scanner.SlerpSummary") -> str:
    columns = []
    for space_name, steps in summary.walks.items():
        title = f"{space_name} (B at {summary.angles[space_name]:.0f}°)"
        nearest_header = "" if steps[0].id is None else "  cosine  nearest row"
        columns.append([title, f"    norm{nearest_header}", *map(_format_step, steps)])
    angles = ["", "angle", *(f"{step.degrees:.0f}°" for step in steps)]  # equal in both spaces
    left_width = max(map(len, columns[0]))
    return "\n".join(
        f"{angle:>5}  {left:{left_width}}   {right}"
        for angle, left, right in zip(angles, *columns, strict=True)
    )


def _format_step(step: "SlerpStep") -> str:
    return f"{step.norm:8.1f}" + ("" if step.id is None else f"{step.cosine:8.2f}  {step.id}")


def _format_image_metrics(summary: "scanner.SlerpSummary") -> str:
    lines = [
        f"{name if name == 'A' else f'{name}, 180°':16}{metrics.total_variation:16.1f}"
        f"{metrics.true_variation:16.1f}{metrics.entropy:9.1f}{metrics.saturated:11.1%}"
        for name, metrics in summary.measures.items()
    ]
    header = f"{'':16} total variation  true variation  entropy  saturated"
    return "\n".join([header, *lines]) if lines else ""


def _format_norm_drift(summary: "scanner.SlerpSummary") -> str:
    return "\n".join(
        f"{f'Norms, {name}:':21}{' '.join(f'{norm:6.1f}' for norm in norms)}"
        for name, norms in summary.drift.items()
    )
