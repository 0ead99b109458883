"""Detects a label that its image contradicts. `metrics/label_errors.py` has the model.

A wrong label does not make an image out-of-distribution, so the check is no part of `ood_score`.
Its parameters need no other check's, and `pipeline/stages/fit_classes.py` adds them to a reference.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from scanner.checks.base import Check, CheckInputs, OutputColumn, Score
from scanner.checks.tensors import TensorDict

if TYPE_CHECKING:
    from torch import Tensor

WRONG_LABEL = {"pair_wrong_label": "The image matches another class better than its label."}
# Without this floor, the check would flag its whole rate even where all labels are right.
MIN_ERROR_PROBABILITY = 0.2


class LabelErrorCheck(Check):
    """A standalone check of the evidence that a label is wrong."""

    name = "pair_label_error"
    modality = "pair"
    reasons: Mapping[str, str] = WRONG_LABEL
    output_columns = (
        OutputColumn("label_error_probability", "The probability that the row's label is wrong."),
    )
    required_metrics = ("label_log_ratio",)
    alpha_fraction = 1.0
    is_additional = True

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        min_log_odds = math.log(MIN_ERROR_PROBABILITY / (1 - MIN_ERROR_PROBABILITY))
        min_value = min_log_odds - float(params["error_log_odds"])
        return [Score("pair_wrong_label", inputs.metrics["label_log_ratio"], min_value=min_value)]

    def compute_columns(self, params: TensorDict, inputs: CheckInputs) -> dict[str, Tensor]:
        log_odds_N = inputs.metrics["label_log_ratio"] + params["error_log_odds"]
        return {"label_error_probability": log_odds_N.sigmoid()}


class LabelMarginCheck(Check):
    """The label check of references that predate `LabelErrorCheck`. No fit produces it.

    Its score is the zero-shot log odds of the most likely other class against the label.
    """

    name = "pair_label"
    modality = "pair"
    reasons: Mapping[str, str] = WRONG_LABEL
    required_modalities = ("image",)
    required_metrics = ("label_margin",)
    alpha_fraction = 0.25

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        if "least" not in params:
            return []
        min_margin = float(params["least"])
        return [Score("pair_wrong_label", inputs.metrics["label_margin"], min_value=min_margin)]


CHECKS = [LabelErrorCheck(), LabelMarginCheck()]
