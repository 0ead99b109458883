"""Renders a report as one self-contained HTML file, without scripts or network requests."""

import shlex
from collections.abc import Iterable, Mapping
from itertools import chain, groupby

from PIL import Image
from scipy.special import pdtrc

from scanner.analysis.pages import create_environment, encode_data_url
from scanner.analysis.report import charts, queries
from scanner.analysis.report.schema import Example, Report, Row
from scanner.analysis.thumbnails import ImageKey
from scanner.checks.reasons import RULE_REASONS, STATUS_REASONS

THUMBNAIL_SIZE = 288
MAX_TOTAL_IMAGE_BYTES = 5_000_000  # Base64 adds a third, which keeps the page under 10 MB.
MAX_GALLERY_COUNT = 50
MAX_CATEGORY_COUNT = 8  # per attribute
HIGHLIGHT_ALPHA = 0.001  # The significance level at which a reason's row count is highlighted.


def list_rows_with_images(report: Report) -> list[Row]:
    """Return the rows whose images the page displays, once for each occurrence."""
    rows: Iterable[Row] = chain(
        *_build_galleries(report).values(),
        report.duplicates or (),
        report.changes.examples if report.changes else (),
        *(cluster.examples for cluster in (report.clusters.largest if report.clusters else ())),
    )
    return [row for row in rows if row.image_digest is not None]


def render_html(report: Report, thumbnails: Mapping[ImageKey, Image.Image]) -> str:
    """Render the template `page.html`.

    Args:
        report: The contents of the page.
        thumbnails: The available images of `list_rows_with_images(report)`. They are downscaled as
            needed to fit MAX_TOTAL_IMAGE_BYTES.
    """
    has_thumbnail = [row.image_key in thumbnails for row in list_rows_with_images(report)]
    max_image_bytes = MAX_TOTAL_IMAGE_BYTES // max(sum(has_thumbnail), 1)
    duplicate_groups = groupby(report.duplicates or (), lambda row: (row.kept_shard, row.kept_row))
    environment = create_environment()
    environment.filters |= {
        "build_chart": charts.build_chart,
        "build_trend": charts.build_trend,
        "format_estimate": _format_estimate,
        "format_percent": _format_percent,
        "quote_for_shell": shlex.quote,
    }
    return environment.get_template("report/page.html").render(
        report=report,
        highlighted_reasons=_find_highlighted_reasons(report),
        galleries=_build_galleries(report),
        duplicate_groups=[list(rows) for _, rows in duplicate_groups],
        image_urls={
            key: encode_data_url(image, max_image_bytes) for key, image in thumbnails.items()
        },
        has_missing_images=not all(has_thumbnail),
        band_upper_bound=queries.compute_band_upper_bound(report.false_alarm_rate),
        max_category_count=MAX_CATEGORY_COUNT,
        min_generated_probability=queries.MIN_GENERATED_PROBABILITY,
        max_list_length=queries.MAX_LIST_LENGTH,
        chart_width=charts.CHART_WIDTH,
        trend_width=charts.TREND_WIDTH,
        chart_height=charts.CHART_HEIGHT,
        rule_reasons=RULE_REASONS,
        status_reasons=STATUS_REASONS,
        duplicate_reason_prefix=queries.DUPLICATE_REASON_PREFIX,
    )


def _build_galleries(report: Report) -> dict[str, list[Example]]:
    """Group the examples by reason, most frequent first. Unusable images have their own table."""
    examples_by_reason = {
        reason: list(examples)
        for reason, examples in groupby(report.examples, lambda example: example.reason)
        if reason not in STATUS_REASONS
    }
    reasons = [entry.reason for entry in report.reasons if entry.reason in examples_by_reason]
    return {reason: examples_by_reason[reason] for reason in reasons[:MAX_GALLERY_COUNT]}


def _find_highlighted_reasons(report: Report) -> set[str]:
    """Return the reasons that fail the policy, or significantly exceed their false alarms."""
    reasons = {failure.rule.partition(".reasons.")[2] for failure in report.verdict.failures}
    for entry in report.reasons:
        # A reason's estimate can be far too low. Half the total is a safe bound, because false
        # alarms are distributed over many reasons.
        poisson_mean = max(2 * (entry.expected or 0), report.totals.expected / 2, 1)
        is_significant = pdtrc(entry.rows - 1, poisson_mean) < HIGHLIGHT_ALPHA
        if is_significant and entry.reason not in RULE_REASONS:
            reasons.add(entry.reason)
    return reasons


def _format_percent(numerator: float, denominator: float = 1) -> str:
    fraction = numerator / (denominator or 1)
    if fraction == 0:
        return "0%"
    return "<0.1%" if fraction < 0.001 else f"{fraction:.1%}"


def _format_estimate(row_count: float) -> str:
    return "<1" if 0 < row_count < 1 else f"{row_count:,.0f}"
