"""An image gets a specific reason only if its severity, content type and pixels agree."""

import pyarrow as pa
import pytest
import torch

from scanner.checks import outlier_filter, runner
from scanner.checks.base import CheckInputs
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.mahalanobis import WhitenedFeatures
from scanner.checks.methods.directions import CHECKS
from scanner.checks.methods.exposure import ExposureCheck
from scanner.checks.tensors import add_prefix
from scanner.scorers.columns import SCORED_FEATURES

TYPICAL_Z_SCORE = 20
GRADIENT = bytes(range(0, 256, 4))
OBJECT_ON_WHITE = bytes([255] * 8 + [255, *[90] * 6, 255] * 6 + [255] * 8)
PHOTO = {
    "status": "ok",
    "image_embedding": [1.0],
    "thumbnail": GRADIENT,
    "content_type": "photo",
    "has_trained_heads": True,
    "blur_probability": 0.3,
    "watermark_probability": 0.3,
}


def build_inputs(rows, severities):
    table = pa.Table.from_pylist([PHOTO | row for row in rows], SCORED_FEATURES)
    z_N1 = TYPICAL_Z_SCORE * torch.tensor(severities, dtype=torch.float64)[:, None]
    return CheckInputs(
        batch=FeatureBatch(RawFeatures.from_table(table, torch.device("cpu"))),
        whitened={"image": WhitenedFeatures(z_N1, z_N1)},
        metrics={},
        is_language_covered_N=torch.ones(len(rows), dtype=torch.bool),
    )


def run_direction(reason, rows, severities):
    params = {
        "matrix": torch.tensor([[1.0, 0.1]], dtype=torch.float64),
        "median": torch.zeros(2),
        "typical": torch.tensor([TYPICAL_Z_SCORE]),
        "shares": torch.ones(1),
        "reasons": torch.tensor(list(reason.encode())),
    }
    check = CHECKS[0]
    return runner.run_checks(
        [check], add_prefix(check.name, params), build_inputs(rows, severities)
    )


@pytest.mark.parametrize(
    ("reason", "severity", "row", "is_named"),
    [
        ("image_washed_out", 0.8, {}, True),
        ("image_washed_out", 0.8, {"thumbnail": OBJECT_ON_WHITE}, False),
        ("image_washed_out", 0.8, {"thumbnail": bytes([250] * 64)}, True),
        ("image_washed_out", 0.8, {"content_type": "chart"}, False),
        ("image_too_dark", 0.8, {"thumbnail": bytes([255] * 8 + [20] * 48 + [255] * 8)}, True),
        ("image_too_dark", 0.8, {}, False),
        ("image_placeholder", 0.6, {"content_type": "placeholder"}, True),
        ("image_placeholder", 0.8, {"content_type": "logo"}, False),
        ("image_placeholder", 0.6, {"has_trained_heads": False}, False),
        ("image_placeholder", 0.8, {"content_type": "logo", "has_trained_heads": False}, True),
        ("image_false_colours", 0.8, {}, False),
        ("image_false_colours", 1.2, {}, True),
        ("image_watermarked", 1.0, {}, True),
        ("image_watermarked", 1.0, {"content_type": "meme"}, False),
        ("image_blurred", 0.5, {"blur_probability": 0.001}, False),
        ("image_blurred", 0.5, {"blur_probability": 0.001, "has_trained_heads": None}, True),
        ("image_custom", 0.3, {"content_type": "logo"}, True),
    ],
)
def test_reason_needs_agreeing_evidence(reason, severity, row, is_named):
    (result,) = run_direction(reason, [row], [severity])
    findings = runner._select_findings(result, torch.tensor([0.001]), torch.tensor([False]))
    assert findings.is_named_K.tolist() == [is_named]
    expected_reason = reason if is_named else "image_strange"
    assert findings.reasons[findings.reason_indices_K[0]] == expected_reason


def test_fit_keeps_rows_that_only_resemble_a_defect():
    rows = [{}] * 21 + [{"content_type": "screenshot"}]
    results = run_direction("image_watermarked", rows, [*torch.linspace(-0.1, 0.1, 20), 1, 1])
    inliers_N = torch.ones(len(rows), dtype=torch.bool)
    named_outliers_N, _ = outlier_filter.find_outliers(
        results, inliers_N, ~inliers_N, outlier_filter.LIKELY_DEFECT
    )
    assert named_outliers_N.nonzero().tolist() == [[20]]


def test_exposure_rules_skip_sparse_graphics_but_not_blank_images():
    blank = {"darkest": 255, "brightest": 255, "thumbnail": bytes([255] * 64)}
    sparse = blank | {"thumbnail": bytes([255] * 60 + [240] * 4)}
    rows = [
        sparse | {"content_type": "document"},
        sparse | {"content_type": "placeholder"},
        blank | {"content_type": "document"},
        {"image_embedding": None, "thumbnail": None, "content_type": None},
    ]
    params = {"brightest": torch.tensor(250), "range": torch.tensor(240)}
    scores = ExposureCheck().score(params, build_inputs(rows, [0] * len(rows)))
    assert scores[0].values_N.tolist() == [False, True, True, False]
