"""Fits and calibrates a multinomial logistic regression, with cross-validation.

Shape suffixes: N examples, W features, C classes, F folds plus one fit on all examples.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

ITERATION_COUNT = 70


class Head(NamedTuple):
    """A linear map from raw features to logits, and each example's out-of-fold logits."""

    weight_WC: Tensor
    bias_C: Tensor
    held_out_logits_NC: Tensor


def fit_head(
    features_NW: Tensor, targets_N: Tensor, weights_N: Tensor, folds_N: Tensor, penalty: float
) -> Head:
    """Minimize the weighted mean cross-entropy plus `penalty` · ‖w‖² / 2, on standardized features.

    All folds are fitted in one problem, since the time goes to reading `features_NW`.
    """
    mean_W, std_W = features_NW.mean(0), features_NW.std(0).clamp(min=1e-6)
    inputs_NW = (features_NW - mean_W).div_(std_W)
    shape_CF = int(targets_N.max()) + 1, int(folds_N.max()) + 2
    weights_NF = weights_N[:, None] * (folds_N[:, None] != torch.arange(shape_CF[1]))
    weights_NF /= weights_NF.sum(0)
    weight = torch.zeros(len(mean_W), math.prod(shape_CF), requires_grad=True)
    bias = torch.zeros(math.prod(shape_CF), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=ITERATION_COUNT, history_size=20, line_search_fn="strong_wolfe"
    )
    # The features' leading eigenvalues are in the hundreds, so the bias needs longer steps.
    bias_scale = 10

    def compute_logits() -> Tensor:
        return torch.addmm(bias_scale * bias, inputs_NW, weight).view(-1, *shape_CF)

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        targets_NF = targets_N[:, None].expand_as(weights_NF)
        losses_NF = cross_entropy(compute_logits(), targets_NF, reduction="none")
        loss = (losses_NF * weights_NF).sum() + penalty / 2 * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        weight_WC = weight.unflatten(1, shape_CF)[..., -1] / std_W[:, None]
        bias_C = bias_scale * bias.view(shape_CF)[:, -1] - mean_W @ weight_WC
        return Head(weight_WC, bias_C, compute_logits()[torch.arange(len(folds_N)), :, folds_N])


def fit_threshold(clean_log_odds_N: Tensor, flagged_fraction: float) -> tuple[float, float]:
    """Return the scale and the offset that calibrate log odds for `ScorerThresholdCheck`.

    Afterwards, `flagged_fraction` of the clean examples are above 0, and five times as many are
    above −log 5.
    """
    low, high = (float(clean_log_odds_N.quantile(1 - n * flagged_fraction)) for n in (5, 1))
    scale = math.log(5) / (high - low)
    return scale, -scale * high
