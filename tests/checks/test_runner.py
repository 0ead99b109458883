"""A row's findings do not depend on the other rows of its batch."""

import pyarrow as pa
import pytest
import torch

from scanner.checks import runner
from scanner.checks.base import Check, Score
from scanner.checks.features import RawFeatures
from scanner.checks.inputs import FeatureBatch
from scanner.checks.methods.unusable import UnusableValueCheck
from scanner.scorers.columns import SCORED_FEATURES


class ConstantCheck(Check):
    """Gives every row a named finding with a p-value of 0.01."""

    alpha_fraction = 0.1

    def __init__(self, reason):
        self.name, self.modality, self.reasons = reason, reason.partition("_")[0], {reason: ""}

    def score(self, params, inputs):
        return [Score(self.name, torch.ones(len(inputs.batch)))]


def compute_reasons(rows):
    batch = FeatureBatch(
        RawFeatures.from_table(pa.Table.from_pylist(rows, SCORED_FEATURES), torch.device("cpu"))
    )
    findings = runner.compute_findings({}, batch, {})["findings"].to_pylist()
    return [[finding["reason"] for finding in row_findings] for row_findings in findings]


@pytest.mark.parametrize("caption_fault", ["caption_not_utf8", "caption_too_long"])
def test_rule_suppresses_only_the_modality_of_its_reason(caption_fault, monkeypatch):
    checks = [UnusableValueCheck(), *map(ConstantCheck, ("image_blurred", "caption_prose"))]
    monkeypatch.setattr(runner, "CHECKS", checks)
    monkeypatch.setattr(runner, "is_check_fitted", lambda check, params: True)
    monkeypatch.setattr(
        runner, "compute_standalone_p_values", lambda params, check, values_N: values_N / 100
    )
    rows = [{"status": "ok", "caption_fault": caption_fault}, {"status": "empty"}]
    expected_reasons = [[caption_fault, "image_blurred"], ["image_empty", "caption_prose"]]
    assert [compute_reasons([row])[0] for row in rows] == expected_reasons
    assert compute_reasons(rows) == expected_reasons
