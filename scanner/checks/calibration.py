"""Puts all statistical scores on one scale, and converts a row's highest score to a p-value.

Each score s gets an exponential tail, fitted between two quantiles of the clean rows:

    surprisal = −log P(score > s) + log(weight / total weight)        ood_score = max surprisal

The p-value is the fraction of the reference's rows whose cross-fitted ood_score is at least as
high, so it is valid for all checks jointly, however they are correlated. Defective rows in the
reference would inflate that fraction, so the outlier filter excludes them unless the sample is
trusted.
"""

import math

import numpy as np
import torch
from torch import Tensor

from scanner.checks.tensors import TensorDict

# Pairs of upper-tail probabilities.
TAIL_PROBABILITIES = (0.30, 0.04)
BULK_PROBABILITIES = (0.50, 0.12)
RETAINED_OUTLIER_FRACTION = 0.013  # relative to the number of clean rows
STANDARD_ERROR_MARGIN = 0.5  # added to each count, so that a small sample is conservative
MAX_KNOTS = 400
MIN_P_VALUE = 1e-30
MAD_TO_STD = 1.4826


def compute_robust_moments(scores_NC: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and its standard deviation from the MAD. NaN is ignored."""
    median_C = scores_NC.nanmedian(0).values
    return median_C, (MAD_TO_STD * (scores_NC - median_C).abs().nanmedian(0).values).clamp(1e-9)


def fit_tails(scores_NC: Tensor, weights_C: Tensor) -> TensorDict:
    """Fit an exponential tail to each score.

    Args:
        scores_NC: The scores of clean rows. NaN is ignored.
        weights_C: Each score's fraction of the total weight of all checks.

    Returns:
        The `slope` and `offset` of the linear map from each score to its surprisal.
    """
    low, high = scores_NC.nanquantile(1 - scores_NC.new_tensor(TAIL_PROBABILITIES), dim=0)
    slope = math.log(TAIL_PROBABILITIES[0] / TAIL_PROBABILITIES[1]) / (high - low).clamp(min=1e-6)
    offset = (weights_C / TAIL_PROBABILITIES[0]).log() - slope * low
    return {"slope": slope, "offset": offset}


def compute_surprisal(tails: TensorDict, scores_NC: Tensor) -> Tensor:
    """Apply the result of `fit_tails`. A NaN score, which does not apply to its row, gives -inf."""
    return (scores_NC * tails["slope"] + tails["offset"]).nan_to_num(nan=-math.inf)


def select_retained_outliers(scores_N: Tensor, clean_N: Tensor, outliers_N: Tensor) -> Tensor:
    """Return the indices of the lowest outliers, which count as clean.

    Clean data has a heavier tail than its bulk implies, so the outlier filter excludes too many.
    """
    indices_M = outliers_N.nonzero()[:, 0]
    retained_count = round(RETAINED_OUTLIER_FRACTION * int(clean_N.sum()))
    return indices_M[scores_N[indices_M].argsort(stable=True)[:retained_count]]


def fit_p_value_curve(clean_scores_N: Tensor, retained_scores_M: Tensor) -> TensorDict:
    """Fit the empirical survival function of a score.

    Args:
        clean_scores_N: The scores of the calibration rows.
        retained_scores_M: The scores of the rows from `select_retained_outliers`. May be empty.

    Returns:
        A piecewise linear curve: ascending scores in `knots`, and their log p-values in `log_p`.
    """
    sorted_scores = torch.cat([clean_scores_N, retained_scores_M]).sort().values
    row_count = len(sorted_scores)
    # Rank 1 is the highest score.
    ranks = torch.from_numpy(np.unique(np.geomspace(1, row_count, MAX_KNOTS).round())).flip(0)
    knots = sorted_scores[row_count - ranks.long()]
    margins = STANDARD_ERROR_MARGIN * (ranks * (1 - ranks / row_count)).sqrt()
    log_p = ((ranks + 1 + margins) / (row_count + 1)).log()
    # Beyond the highest score, extrapolate at half the decay rate of the bulk.
    log_p_decrease = log_p[-1:] - math.log(MIN_P_VALUE)
    last_knot = knots[-1] + 2 * _estimate_tail_scale(clean_scores_N) * log_p_decrease
    return {
        "knots": torch.cat([knots, last_knot]),
        "log_p": torch.cat([log_p, log_p[-1] - log_p_decrease]),
    }


def compute_p_values(curve: TensorDict, scores_N: Tensor) -> Tensor:
    """Interpolate the result of `fit_p_value_curve`. The p-values are on the CPU."""
    knots, log_p = (curve[name].cpu().numpy() for name in ("knots", "log_p"))
    return torch.from_numpy(np.exp(np.interp(scores_N.cpu().numpy(), knots, log_p)))


def _estimate_tail_scale(scores_N: Tensor) -> Tensor:
    """Return the score increase over which the bulk's survival function falls by a factor of e."""
    low, high = scores_N.quantile(1 - scores_N.new_tensor(BULK_PROBABILITIES)).unbind()
    return (high - low).clamp(min=1e-6) / math.log(BULK_PROBABILITIES[0] / BULK_PROBABILITIES[1])
