"""The order of a row's findings, and the merging of a reason that two checks report."""

import numpy as np

from scanner.checks.findings import CheckFindings, build_findings_column


def make_findings(reason, p_value, *, is_named=True, is_from_scorer=False):
    fields = map(np.array, ([0], [0], [p_value], [is_named]))
    return CheckFindings([reason], *fields, is_from_scorer)


def merge_findings(*findings):
    (row,) = build_findings_column(findings, 1).to_pylist()
    return [(finding["reason"], finding["p_value"]) for finding in row]


def test_scorer_finding_follows_the_other_named_findings():
    assert merge_findings(
        make_findings("image_strange", 1e-9, is_named=False),
        make_findings("image_blurred", 1e-6, is_from_scorer=True),
        make_findings("image_upscaled", 1e-3),
    ) == [("image_upscaled", 1e-3), ("image_blurred", 1e-6), ("image_strange", 1e-9)]


def test_repeated_reason_keeps_its_lowest_p_value():
    assert merge_findings(
        make_findings("image_blurred", 0.3),
        make_findings("image_blurred", 1e-6, is_from_scorer=True),
    ) == [("image_blurred", 1e-6)]
