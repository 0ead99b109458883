"""Flags the images that the trained blur and watermark scorers are confident of.

The scorers are calibrated so that the share of clean images with odds above x is about
proportional to 1/x. So the threshold on the odds is inversely proportional to the false-alarm rate,
and a probability p gives

    p_value = DEFAULT_FALSE_ALARM_RATE · (1 − p) / p

It does not depend on the reference, and so not on how common the defect is.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.image_reasons import GRAPHIC_TYPES
from scanner.checks.methods.directions import IMAGE_REASONS
from scanner.checks.tensors import TensorDict
from scanner.schema import DEFAULT_FALSE_ALARM_RATE, SCORE_DECIMALS

MIN_ODDS = 10**-SCORE_DECIMALS  # a stored probability may be 1, and only a rule has a p-value of 0


def compute_min_probability(false_alarm_rate: float) -> float:
    """Return the lowest probability whose p-value is within `false_alarm_rate`."""
    return DEFAULT_FALSE_ALARM_RATE / (DEFAULT_FALSE_ALARM_RATE + false_alarm_rate)


class ScorerThresholdCheck(Check):
    """Converts a scorer's probability to a finding.

    Args:
        column_name: The scorer's column.
        reason: The reason to report.
        exempt_content_types: The values of `content_type` that never get it.
    """

    modality = "image"
    scores_are_p_values = True

    def __init__(self, column_name: str, reason: str, *exempt_content_types: str) -> None:
        self.name, self._reason = column_name, reason
        self.reasons = {reason: IMAGE_REASONS[reason]}
        self.exempt_content_types = exempt_content_types

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        batch = inputs.batch
        is_exempt = pc.is_in(batch.table["content_type"], pa.array(self.exempt_content_types))
        applies = pc.and_not(batch.table["has_trained_heads"].fill_null(False), is_exempt)
        inverse_odds_N = (1 / batch.get_float_column(self.name) - 1).clamp(min=MIN_ODDS)
        p_values_N = (DEFAULT_FALSE_ALARM_RATE * inverse_odds_N).clamp(max=1)
        return [Score(self._reason, p_values_N, applies_N=batch.to_bool_tensor(applies))]


CHECKS = [
    ScorerThresholdCheck("blur_probability", "image_blurred", "logo", "placeholder"),
    ScorerThresholdCheck(
        "watermark_probability", "image_watermarked", *GRAPHIC_TYPES, "placeholder"
    ),
]
