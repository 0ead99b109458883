"""The findings that the blur and watermark probabilities give."""

import pyarrow as pa
import pytest
import torch

from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.runner import compute_findings
from scanner.scorers.columns import SCORED_FEATURES

PHOTO = {
    "status": "ok",
    "image_embedding": [1.0],
    "content_type": "photo",
    "has_trained_heads": True,
}


@pytest.mark.parametrize(
    ("row", "expected_p_values"),
    [
        ({"blur_probability": 0.5}, {"image_blurred": 0.02}),
        ({"blur_probability": 0.2}, {"image_blurred": 0.08}),
        ({"watermark_probability": 0.8}, {"image_watermarked": 0.005}),
        ({"blur_probability": 1.0}, {"image_blurred": 2e-8}),  # a rate of 0 must not flag it
        ({"blur_probability": 0.0, "watermark_probability": 0.01}, {}),
        ({"blur_probability": None}, {}),
        ({"blur_probability": 0.9, "has_trained_heads": False}, {}),
        ({"watermark_probability": 0.9, "content_type": "meme"}, {}),
        ({"generated_probability": 1.0, "nsfw_score": 1.0}, {}),
    ],
)
def test_probability_determines_the_lowest_rate_that_flags_a_row(row, expected_p_values):
    table = pa.Table.from_pylist([PHOTO | row], SCORED_FEATURES)
    batch = FeatureBatch(RawFeatures.from_table(table, torch.device("cpu")))
    (findings,) = compute_findings({}, batch, {})["findings"].to_pylist()
    p_values = {finding["reason"]: finding["p_value"] for finding in findings}
    assert p_values == pytest.approx(expected_p_values)
