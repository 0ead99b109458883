"""Decides which rows of a reference's own sample to treat as defective.

Fitting excludes every likely defect, because losing a few clean rows costs little. Calibration must
keep the natural outliers that any clean dataset has, so it excludes only the certain defects.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from scanner.checks.calibration import compute_robust_moments
from scanner.checks.runner import CheckResult


class OutlierThreshold(NamedTuple):
    """How high a score must be. A z-score is in robust standard deviations above the median.

    Attributes:
        severity: The minimum severity, for a score with a known defect.
        known_defect_z_score: Also required of such a score, whose direction may be weak.
        z_score: The minimum for a score with no known defect.
    """

    severity: float
    known_defect_z_score: float
    z_score: float


POSSIBLE_DEFECT = OutlierThreshold(0.25, 1.5, 3.5)
LIKELY_DEFECT = OutlierThreshold(0.4, 2.5, 4.0)
CERTAIN_DEFECT = OutlierThreshold(0.7, 3.5, 7.5)
MIN_PREVALENCE = 0.018  # fraction of rows for which one defect is likely but not certain
MIN_LIKELY_TO_POSSIBLE_RATIO = 0.6  # the tail of clean data decays faster than this
MIN_CONTAMINATION = 0.04  # with a smaller fraction of certain defects, mild outliers count as clean


def find_outliers(
    results: list[CheckResult],
    inliers_N: Tensor,
    previous_unnamed_N: Tensor,
    threshold: OutlierThreshold,
) -> tuple[Tensor, Tensor]:
    """Find the rows to exclude from the next round of the fit.

    Args:
        results: The results of one modality's checks on the whole sample.
        inliers_N: The rows that the checks were fitted on.
        previous_unnamed_N: The second mask that the previous round returned.
        threshold: How high a score must be.

    Returns:
        A mask of the rows with a named defect, and a mask of the outliers of an unnamed score.
    """
    exceeds_NC = _compare_to_threshold(results, inliers_N, threshold)
    is_named_C = torch.tensor([score.is_named for result in results for score in result.scores])
    # A valid minority, such as grayscale images, scores as an outlier once it is excluded. So an
    # unnamed score keeps a row excluded only if it was already high while the row was fitted.
    unnamed_N = exceeds_NC[:, ~is_named_C].any(1) & (inliers_N | previous_unnamed_N)
    return exceeds_NC[:, is_named_C].any(1), unnamed_N


def find_calibration_outliers(
    results: list[CheckResult], candidates_N: Tensor, inliers_N: Tensor
) -> Tensor:
    """Find the rows to exclude from calibration.

    The mild cases of a prevalent defect are excluded too, or they would outnumber the false alarms.

    Args:
        results: The results of all checks on the whole sample, except the standalone ones.
        candidates_N: The rows that are eligible for calibration.
        inliers_N: The rows that give each score's median and standard deviation.

    Returns:
        A mask over all rows.
    """
    certain_NC, likely_NC, possible_NC = (
        _compare_to_threshold(results, inliers_N, threshold)
        for threshold in (CERTAIN_DEFECT, LIKELY_DEFECT, POSSIBLE_DEFECT)
    )
    uncertain_N = candidates_N & ~certain_NC.any(1)
    likely_C, possible_C = (
        mask_NC[uncertain_N].sum(0) / candidates_N.sum() for mask_NC in (likely_NC, possible_NC)
    )
    is_prevalent_C = likely_C > MIN_PREVALENCE
    is_prevalent_C &= likely_C > MIN_LIKELY_TO_POSSIBLE_RATIO * possible_C
    if certain_NC[candidates_N].any(1).double().mean() < MIN_CONTAMINATION:
        is_prevalent_C &= torch.cat([*map(_mask_known_defects, results)])
    return (certain_NC | possible_NC & is_prevalent_C).any(1)


def _compare_to_threshold(
    results: list[CheckResult], inliers_N: Tensor, threshold: OutlierThreshold
) -> Tensor:
    """Return whether each score of each row exceeds `threshold`."""
    masks = []
    for result in results:
        limits_C = torch.zeros(len(result.scores))
        if not result.check.is_rule:
            median_C, std_C = compute_robust_moments(result.values_NC[inliers_N])
            severity_limits_C = median_C.new_tensor(
                [score.get_threshold(threshold.severity) for score in result.scores]
            )
            limits_C = torch.where(
                _mask_known_defects(result),
                severity_limits_C.maximum(median_C + threshold.known_defect_z_score * std_C),
                median_C + threshold.z_score * std_C,
            )
        exceeds_NC = result.values_NC > limits_C
        for index, score in enumerate(result.scores):
            if score.is_contradicted_N is not None:
                exceeds_NC[:, index] &= ~score.is_contradicted_N
        masks.append(exceeds_NC)
    return torch.cat(masks, dim=1)


def _mask_known_defects(result: CheckResult) -> Tensor:
    return torch.tensor([score.severity_to_score is not None for score in result.scores])
