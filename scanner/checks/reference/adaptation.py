"""Adapts the checks of the built-in reference to a set that is too small to fit its own.

A few dozen rows cannot estimate a covariance, but they can estimate each score's median and spread.
So the defect directions and the pair loss are kept, and measured from the set's median:

    threshold = median + max(minimum margin, spread multiple · spread)

The rules' medians and the nearest-neighbor bank are replaced by the set's. The likelihoods and the
reconstruction error measure only how unlike COCO a row is, so they are omitted.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from scanner.checks.base import Check, CheckInputs, FitInputs
from scanner.checks.calibration import compute_robust_moments
from scanner.checks.coverage import find_unfitted_checks
from scanner.checks.methods import CHECKS
from scanner.checks.methods.directions import ASINH_SCALE, DirectionCheck
from scanner.checks.methods.exposure import ExposureCheck
from scanner.checks.methods.nearest_neighbors import NearestNeighborCheck
from scanner.checks.methods.pair import PairMismatchCheck
from scanner.checks.methods.shape import ShapeCheck
from scanner.checks.reference.fitting import load_batch
from scanner.checks.runner import (
    SCORER_ALPHA_FRACTION,
    build_check_inputs,
    find_rule_violations,
    run_checks,
)
from scanner.checks.tensors import TensorDict, add_prefix, from_arrays, select_by_prefix, to_arrays
from scanner.checks.training import build_strided_bank
from scanner.models.weights import DEFAULT_CPU_MODEL, PINNED_MODELS
from scanner.schema import DEFAULT_FALSE_ALARM_RATE

MIN_ROW_COUNT = 3  # for a median that one defective row does not determine
MEDIAN_SURPRISAL = -2.5  # about that of one score's median in a fitted reference
# A spread also covers this quantile, so a style that over a fifth of the rows share is no outlier.
UPPER_QUANTILE, UPPER_QUANTILE_Z_SCORE = 0.8, 0.84

DIRECTION_SPREAD_MULTIPLE = 6
MAX_DIRECTION_MARGIN_SEVERITY = 0.3
SMALL_SAMPLE_ROWS = 3  # a direction's margin for n rows is multiplied by 1 + SMALL_SAMPLE_ROWS / n

MIN_NEIGHBOR_ROW_COUNT = 6
MIN_NEIGHBOR_COUNT = 3
NEIGHBOR_FRACTION = 0.25  # so that a few similar foreign images are not each other's only neighbors
NEIGHBOR_SPREAD_MULTIPLE = 2.5
MIN_NEIGHBOR_MARGIN = 0.2
MAX_OUTLIER_COSINE = 0.35  # a row that is closer to its neighbors is of their domain

PAIR_SPREAD_MULTIPLE = 3
MIN_PAIR_MARGIN = 10


def adapt_checks(
    check_params: dict[str, NDArray[Any]], features: pa.Table
) -> dict[str, NDArray[Any]]:
    """Return a reference's `check_params`, adapted to the rows of the feature table `features`."""
    params = from_arrays(check_params, torch.device("cpu"))
    inputs = build_check_inputs(params, load_batch(features), {})
    images = inputs.batch.modalities["image"]
    is_first_N = torch.zeros_like(images.present_N)
    is_first_N[torch.from_numpy(np.unique(images.digests_N.numpy(), return_index=True)[1])] = True

    changes = _adapt_rules(params, inputs, images.present_N & is_first_N)
    rules = [check for check in CHECKS if check.is_rule]
    violations = find_rule_violations(run_checks(rules, params | changes, inputs), len(features))
    masks = {"image": images.present_N & is_first_N & ~violations["image"]}
    masks["caption"] = ~violations["caption"]
    masks["pair"] = ~violations["image"] & masks["caption"]
    for check in CHECKS:
        if isinstance(check, DirectionCheck):
            changes |= _adapt_directions(check, params, inputs, masks[str(check.modality)])
    changes |= _adapt_neighbors(params, inputs, masks["image"])
    changes |= _adapt_pairs(params, inputs, masks["pair"])

    # A statistical check runs only if it has tails, which `changes` has for the adapted ones.
    adapted = {key: array for key, array in check_params.items() if not key.startswith("tails.")}
    adapted |= to_arrays(changes)
    return adapted | {f"omitted.{name}": np.array([True]) for name in find_unfitted_checks(adapted)}


def _adapt_rules(params: TensorDict, inputs: CheckInputs, mask_N: Tensor) -> TensorDict:
    """Fit the size, aspect ratio and exposure rules on the images in `mask_N`."""

    def fit_rule(rule: Check, inliers_N: Tensor) -> TensorDict:
        fit_inputs = FitInputs(
            **vars(inputs),
            inlier_masks={"image": inliers_N},
            defect_examples={},
            whitening_params={},
            build_bank=build_strided_bank,
            is_trusted=False,
            model=PINNED_MODELS[DEFAULT_CPU_MODEL],  # the built-in reference's
        )
        return add_prefix(rule.name, rule.fit(fit_inputs))

    if not mask_N.any():
        return {}
    changes, exposure = fit_rule(ShapeCheck(), mask_N), ExposureCheck()
    scores = exposure.score(select_by_prefix(params, exposure.name), inputs)
    is_blank_N = next(score.values_N for score in scores if score.reason == "image_placeholder")
    if (inliers_N := mask_N & ~is_blank_N).sum() >= MIN_ROW_COUNT:
        changes |= fit_rule(exposure, inliers_N)
    return changes


def _adapt_directions(
    check: Check, params: TensorDict, inputs: CheckInputs, mask_N: Tensor
) -> TensorDict:
    """Center each direction on the set, and move its threshold. Its scale selects the reason."""
    z_MC = ASINH_SCALE * _compute_scores(check, params, inputs, mask_N).sinh()
    if len(z_MC) < MIN_ROW_COUNT:
        return {}
    original = select_by_prefix(params, check.name)
    tails = select_by_prefix(params, f"tails.{check.name}")
    margins_C = ASINH_SCALE * _compute_thresholds(params, tails).sinh()
    margins_C[:-1].clamp_(max=MAX_DIRECTION_MARGIN_SEVERITY * original["typical"])
    median_C, spread_C = _compute_median_and_spread(z_MC)
    margins_C = margins_C.maximum(DIRECTION_SPREAD_MULTIPLE * spread_C)
    thresholds_C = (margins_C * (1 + SMALL_SAMPLE_ROWS / len(z_MC)) / ASINH_SCALE).asinh()
    offsets_C = _compute_flagged_surprisal(params) - tails["slope"] * thresholds_C
    changes = add_prefix(f"tails.{check.name}", tails | {"offset": offsets_C})
    return changes | {f"{check.name}.median": original["median"] + median_C}


def _adapt_neighbors(params: TensorDict, inputs: CheckInputs, mask_N: Tensor) -> TensorDict:
    """Use the set as the bank. The center stays COCO's, from which a domain's rows all deviate."""
    check, row_count = NearestNeighborCheck(), int(mask_N.sum())
    if row_count < MIN_NEIGHBOR_ROW_COUNT:
        return {}
    embeddings_MW = inputs.batch.modalities["image"].embeddings_NW[mask_N]
    bank_MW = build_strided_bank(normalize(embeddings_MW - params[f"{check.name}.mean"]))
    neighbor_count = max(MIN_NEIGHBOR_COUNT, int(NEIGHBOR_FRACTION * row_count))
    changes = add_prefix(
        check.name, {"bank": bank_MW.double(), "neighbor_count": torch.tensor([neighbor_count])}
    )
    median, spread = compute_robust_moments(
        _compute_scores(check, params | changes, inputs, mask_N)
    )
    margin = (NEIGHBOR_SPREAD_MULTIPLE * spread).clamp(min=MIN_NEIGHBOR_MARGIN)
    threshold = (median + margin).clamp(min=-MAX_OUTLIER_COSINE)
    return changes | _build_tail(check, params, median, threshold)


def _adapt_pairs(params: TensorDict, inputs: CheckInputs, mask_N: Tensor) -> TensorDict:
    """Raise the loss threshold for uninformative captions, such as a trigger word."""
    check = PairMismatchCheck()
    losses_M1 = _compute_scores(check, params, inputs, mask_N)
    tails = select_by_prefix(params, f"tails.{check.name}")
    if not len(losses_M1):
        return add_prefix(f"tails.{check.name}", tails)
    matched_loss, shuffled_loss = params[f"{check.name}.ends"].split(1)
    median, spread = _compute_median_and_spread(losses_M1)
    threshold = _compute_thresholds(params, tails)
    digests_M = inputs.batch.modalities["caption"].digests_N[mask_N]
    # Distinct captions that mostly exceed the threshold belong to other images.
    if median <= threshold or 2 * len(digests_M.unique()) <= len(digests_M):
        margin = (PAIR_SPREAD_MULTIPLE * spread).clamp(min=MIN_PAIR_MARGIN)
        threshold = (median + margin).clamp(threshold, shuffled_loss)
    return _build_tail(check, params, matched_loss, threshold)


def _compute_scores(
    check: Check, params: TensorDict, inputs: CheckInputs, mask_N: Tensor
) -> Tensor:
    """Return the scores of the rows in `mask_N` that `check` applies to."""
    if not (results := run_checks([check], params, inputs)):
        return torch.empty(0, 1)
    values_NC = results[0].values_NC
    return values_NC[mask_N & values_NC.isfinite().any(1)]


def _compute_median_and_spread(scores_MC: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median and spread, which are 0 if it has only NaN."""
    median_C, spread_C = compute_robust_moments(scores_MC)
    upper_C = scores_MC.nanquantile(UPPER_QUANTILE, dim=0, interpolation="lower")
    spread_C = spread_C.maximum((upper_C - median_C) / UPPER_QUANTILE_Z_SCORE)
    return median_C.nan_to_num(), spread_C.nan_to_num()


def _compute_flagged_surprisal(params: TensorDict) -> float:
    """Return the lowest `ood_score` that the default false-alarm rate flags."""
    log_p, knots = params["p_values.log_p"], params["p_values.knots"]
    p_value = DEFAULT_FALSE_ALARM_RATE * (1 - SCORER_ALPHA_FRACTION)
    return float(np.interp(-math.log(p_value), -log_p.numpy(), knots.numpy()))


def _compute_thresholds(params: TensorDict, tails: TensorDict) -> Tensor:
    """Return the lowest value of each score that the default false-alarm rate flags."""
    return (_compute_flagged_surprisal(params) - tails["offset"]) / tails["slope"]


def _build_tail(check: Check, params: TensorDict, median: Tensor, threshold: Tensor) -> TensorDict:
    """Return the tail of a score that the default false-alarm rate flags from `threshold`."""
    slope = (_compute_flagged_surprisal(params) - MEDIAN_SURPRISAL) / (threshold - median)
    tail = {"slope": slope, "offset": MEDIAN_SURPRISAL - slope * median}
    return add_prefix(f"tails.{check.name}", tail)
