"""Computes the layout of the charts, which the HTML template draws as SVG."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from scanner.analysis.report.schema import Distribution, Night
from scanner.utils.text import format_count

# In SVG user units.
CHART_WIDTH = 320
CHART_HEIGHT = 100
TREND_WIDTH = 480
MIN_BAR_HEIGHT = 1  # Keeps a bin visible even if it has a few rows out of millions.
MAX_TICK_COUNT = 6


class Bar(NamedTuple):
    """The rectangle of one non-empty bin."""

    x: float
    width: float
    height: float
    tooltip: str


class Chart(NamedTuple):
    """The layout of one histogram.

    Attributes:
        bars: The run's non-empty bins.
        reference_points: The `points` of the reference's step line, or None if it has none.
        ticks: The x coordinate and the label of each tick.
        max_fraction: The fraction of rows that corresponds to CHART_HEIGHT.
    """

    bars: list[Bar]
    reference_points: str | None
    ticks: list[tuple[float, str]]
    max_fraction: float


class Point(NamedTuple):
    """A position in a chart."""

    x: float
    y: float


class Trend(NamedTuple):
    """The layout of a line chart: a point for each night, and the fraction at its top edge."""

    points: list[Point]
    max_fraction: float


def build_trend(nights: Sequence[Night]) -> Trend:
    """Lay out the flagged fractions of two or more nights in TREND_WIDTH by CHART_HEIGHT."""
    fractions = [night.flagged / max(night.rows, 1) for night in nights]
    max_fraction, spacing = max(fractions) or 1, TREND_WIDTH / (len(nights) - 1)
    points = [
        Point(round(index * spacing, 1), round(CHART_HEIGHT * (1 - fraction / max_fraction), 1))
        for index, fraction in enumerate(fractions)
    ]
    return Trend(points, max_fraction)


def build_chart(distribution: Distribution) -> Chart:
    """Lay out `distribution` in a box of CHART_WIDTH by CHART_HEIGHT."""
    edges, row_counts = distribution.edges, distribution.rows
    total_row_count = sum(row_counts)
    fractions = [row_count / total_row_count for row_count in row_counts]
    reference_fractions = distribution.reference or []
    max_fraction = max(fractions + reference_fractions)
    bar_spacing = CHART_WIDTH / len(row_counts)

    bin_labels = [
        f"up to {edges[0]:g}",
        *(f"{lower:g} to {upper:g}" for lower, upper in pairwise(edges)),
        f"over {edges[-1]:g}",
    ]
    bars = [
        Bar(
            x=index * bar_spacing,
            width=bar_spacing - 1,
            height=max(CHART_HEIGHT * fractions[index] / max_fraction, MIN_BAR_HEIGHT),
            tooltip=f"{bin_labels[index]}: {format_count(row_count, 'row')}",
        )
        for index, row_count in enumerate(row_counts)
        if row_count
    ]
    reference_points = " ".join(
        f"{edge_index * bar_spacing - 0.5:.1f},{CHART_HEIGHT * (1 - fraction / max_fraction):.1f}"
        for index, fraction in enumerate(reference_fractions)
        for edge_index in (index, index + 1)
    )
    bin_width = edges[1] - edges[0]
    tick_stride = next(
        stride for stride in (1, 2, 5, 10, 20) if len(edges) <= stride * MAX_TICK_COUNT
    )
    ticks = [
        (index * bar_spacing - 0.5, f"{edge:g}")
        for index, edge in enumerate(edges, 1)
        if round(edge / bin_width) % tick_stride == 0
    ]
    return Chart(bars, reference_points or None, ticks, max_fraction)
