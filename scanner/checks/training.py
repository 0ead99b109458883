"""Fits and calibrates the checks on a sample that may contain defective rows.

Each round fits on the current inliers, scores every row, and excludes the rows that are far from
the median. A defect that one round absorbed into its fit is therefore an outlier in the next.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scanner.checks import calibration, mahalanobis
from scanner.checks.base import BankBuilder, DefectExamples, FitInputs, get_reason_modality
from scanner.checks.caption_languages import (
    encode_languages,
    find_covered_rows,
    select_frequent_languages,
)
from scanner.checks.class_prompts import ClassEmbeddings
from scanner.checks.corruptions.selection import BENIGN_REASON
from scanner.checks.coverage import find_unfitted_checks
from scanner.checks.inputs import FeatureBatch, ModalityFeatures
from scanner.checks.methods import CHECKS
from scanner.checks.metrics.runner import MetricRunner, fit_metrics
from scanner.checks.outlier_filter import (
    LIKELY_DEFECT,
    OutlierThreshold,
    find_calibration_outliers,
    find_outliers,
)
from scanner.checks.runner import (
    CheckResult,
    build_check_inputs,
    compute_max_surprisal,
    find_rule_violations,
    run_checks,
)
from scanner.checks.tensors import TensorDict, add_prefix, select_by_prefix, to_float64
from scanner.models.weights import ModelSpec
from scanner.schema import DEFAULT_FALSE_ALARM_RATE, SCORE_DECIMALS

MIN_DISTINCT_ROWS = 100  # usable rows that a modality needs for statistical checks
MAX_BANK_ROWS = 2_048
SHRINKAGE = 0.15
# Each round's shrinkage and threshold. Whitening masks a defect that many rows share, so the first
# round uses the identity covariance.
OUTLIER_ROUNDS = (
    (1.0, OutlierThreshold(0.5, 1.5, 4.0)),
    (0.5, OutlierThreshold(0.4, 2.0, 3.5)),
    (SHRINKAGE, LIKELY_DEFECT),
)


class CorruptedExamples(NamedTuple):
    """Rows with one defect.

    Attributes:
        reason: The defect's reason, or `BENIGN_REASON`.
        defective: The rows' features in the reason's modality.
        source_indices_N: The index of each row's original in the sample, or None for `--fault`.
    """

    reason: str
    defective: ModalityFeatures
    source_indices_N: Tensor | None


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """The result of `train_checks`.

    Attributes:
        params: The tensors of the whitenings, metrics, checks and calibration.
        inlier_masks: The rows that were fitted, for each modality that has statistical checks.
        calibration_mask_N: The rows that the scores' tails were fitted on.
        calibration_row_count: How many of those the p-value curve was fitted on.
        metrics: The sample's metrics, by name.
        p_values_M: The `ood_p_value` of each row of the sample that has one.
    """

    params: TensorDict
    inlier_masks: dict[str, Tensor]
    calibration_mask_N: Tensor
    calibration_row_count: int
    metrics: dict[str, Tensor]
    p_values_M: Tensor


def build_strided_bank(vectors_NW: Tensor) -> Tensor:
    """Return at most `MAX_BANK_ROWS` evenly spaced rows, as float16."""
    return vectors_NW[:: math.ceil(len(vectors_NW) / MAX_BANK_ROWS)].half()


def train_checks(
    sample: FeatureBatch,
    examples: list[CorruptedExamples],
    class_embeddings: ClassEmbeddings | None,
    *,
    is_trusted: bool,
    build_bank: BankBuilder,
    model: ModelSpec,
) -> TrainingResult:
    """Fit and calibrate all checks.

    Args:
        sample: The reference's rows, on the CPU.
        examples: The corrupted rows and the `--fault` examples.
        class_embeddings: The prompt embeddings, or None without `--classes`.
        is_trusted: Whether to treat the sample as clean, and exclude only rule violations.
        build_bank: Reduces unit vectors to the bank that the reference stores.
        model: The model that computed the features.

    Returns:
        The result, with no parameters if no modality has `MIN_DISTINCT_ROWS` usable rows.
    """
    row_count = len(sample)
    empty_mask_N = torch.zeros(row_count, dtype=torch.bool)
    distinct_masks = _find_distinct_usable_rows(sample)
    languages = select_frequent_languages(
        sample, distinct_masks["caption"], model.readable_languages
    )
    language_params = encode_languages(languages)
    distinct_masks["caption"] &= find_covered_rows(sample, language_params)
    inlier_masks = {
        modality: mask_N
        for modality, mask_N in distinct_masks.items()
        if mask_N.sum() >= MIN_DISTINCT_ROWS
    }
    if not inlier_masks:
        return TrainingResult(
            params={},
            inlier_masks={},
            calibration_mask_N=empty_mask_N,
            calibration_row_count=0,
            metrics={},
            p_values_M=torch.empty(0),
        )

    fit_round = partial(
        _fit_round, sample, examples, inlier_masks, language_params, build_bank, model
    )
    unnamed_outliers = dict.fromkeys(inlier_masks, empty_mask_N)
    for shrinkage, threshold in () if is_trusted else OUTLIER_ROUNDS:
        results = fit_round(shrinkage, {}, False)[1]
        for modality, inliers_N in inlier_masks.items():
            modality_results = [result for result in results if result.modality == modality]
            named_outliers_N, unnamed_outliers[modality] = find_outliers(
                modality_results, inliers_N, unnamed_outliers[modality], threshold
            )
            outliers_N = named_outliers_N | unnamed_outliers[modality]
            inlier_masks[modality] = _exclude_rows(distinct_masks[modality], outliers_N)

    metric_params = {}
    if "image" in inlier_masks:
        images = sample.modalities["image"][inlier_masks["image"]]
        metric_params = fit_metrics(images, class_embeddings, model.logit_scale)
        del images  # a copy of up to 1.5 GB
    metrics = MetricRunner(to_float64(metric_params)).compute_metrics(sample)
    params, results = fit_round(SHRINKAGE, metrics, is_trusted)
    joint_results = [result for result in results if not result.check.alpha_fraction]

    # Calibrate on distinct rows that violate no rule, which only a statistical check can flag.
    candidates_N = _union_masks(distinct_masks[modality] for modality in inlier_masks)
    violations = find_rule_violations(joint_results, row_count)
    clean_N = candidates_N = _exclude_rows(candidates_N, _union_masks(violations.values()))
    scorer_defects_N = empty_mask_N
    if not is_trusted:
        scorer_defects_N = _find_scorer_defects(sample)
        excluded_N = _union_masks(
            distinct_masks[modality] & ~inliers_N for modality, inliers_N in inlier_masks.items()
        )
        inliers_N = _exclude_rows(candidates_N, excluded_N)
        outliers_N = find_calibration_outliers(joint_results, candidates_N, inliers_N)
        clean_N = _exclude_rows(candidates_N, outliers_N)
    statistical_results = [result for result in joint_results if not result.check.is_rule]
    calibration_params, p_values_M = _calibrate_scores(
        statistical_results, clean_N, candidates_N & ~clean_N, scorer_defects_N
    )
    params |= calibration_params | metric_params
    params |= {f"omitted.{name}": torch.tensor([True]) for name in find_unfitted_checks(params)}
    return TrainingResult(
        params=params,
        inlier_masks=inlier_masks,
        calibration_mask_N=clean_N,
        calibration_row_count=int(_exclude_rows(clean_N, scorer_defects_N).sum()),
        metrics=metrics,
        p_values_M=p_values_M,
    )


def _find_distinct_usable_rows(sample: FeatureBatch) -> dict[str, Tensor]:
    """Mask, by modality, each digest's first row, unless it violates a parameterless rule."""
    rules = [check for check in CHECKS if check.is_rule]
    results = run_checks(rules, {}, build_check_inputs({}, sample, {}))
    violations = find_rule_violations(results, len(sample))
    masks = {}
    for modality, features in sample.modalities.items():
        is_first_N = torch.zeros(len(sample), dtype=torch.bool)
        first_indices = np.unique(features.digests_N.numpy(), return_index=True)[1]
        is_first_N[torch.from_numpy(first_indices)] = True
        masks[modality] = features.present_N & ~violations[modality] & is_first_N
    return masks


def _find_scorer_defects(sample: FeatureBatch) -> Tensor:
    """Mask the rows that a scorer flags at the default false-alarm rate."""
    checks = [check for check in CHECKS if check.scores_are_p_values]
    results = run_checks(checks, {}, build_check_inputs({}, sample, {}))
    masks = [result.values_NC[:, 0] <= DEFAULT_FALSE_ALARM_RATE for result in results]
    return _union_masks([torch.zeros(len(sample), dtype=torch.bool), *masks])


def _union_masks(masks: Iterable[Tensor]) -> Tensor:
    return torch.stack([*masks]).any(0)


def _exclude_rows(mask_N: Tensor, excluded_N: Tensor) -> Tensor:
    """Remove `excluded_N` from `mask_N`, unless too few rows would remain."""
    remaining_N = mask_N & ~excluded_N
    return remaining_N if remaining_N.sum() >= MIN_DISTINCT_ROWS / 2 else mask_N


def _fit_round(
    sample: FeatureBatch,
    examples: list[CorruptedExamples],
    inlier_masks: dict[str, Tensor],
    language_params: TensorDict,
    build_bank: BankBuilder,
    model: ModelSpec,
    shrinkage: float,
    metrics: dict[str, Tensor],
    is_trusted: bool,
) -> tuple[TensorDict, list[CheckResult]]:
    """Fit the whitenings and the checks on the inliers, and score the whole sample."""
    params: TensorDict = {}
    defect_examples: dict[str, list[DefectExamples]] = {}
    for modality, inliers_N in inlier_masks.items():
        features = sample.modalities[modality]
        augmentation_pairs, defect_examples[modality] = [], []
        for corrupted in examples:
            if get_reason_modality(corrupted.reason) != modality:
                continue
            selected = _select_examples(corrupted, features, inliers_N)
            if selected.reason == BENIGN_REASON and selected.sources is not None:
                augmentation_pairs.append((selected.defective, selected.sources))
            else:
                defect_examples[modality].append(selected)
        whitening = mahalanobis.fit_whitening(features[inliers_N], shrinkage, augmentation_pairs)
        if modality == "caption":
            whitening |= language_params
        params |= add_prefix(f"whitening.{modality}", whitening)
    whitenings = to_float64(params)
    check_inputs = build_check_inputs(whitenings, sample, metrics)
    inputs = FitInputs(
        batch=sample,
        whitened=check_inputs.whitened,
        metrics=metrics,
        is_language_covered_N=check_inputs.is_language_covered_N,
        inlier_masks=inlier_masks,
        defect_examples=defect_examples,
        whitening_params={
            modality: select_by_prefix(whitenings, f"whitening.{modality}")
            for modality in inlier_masks
        },
        build_bank=build_bank,
        is_trusted=is_trusted,
        model=model,
    )
    for check in CHECKS:
        if check.is_applicable(inputs):
            params |= add_prefix(check.name, check.fit(inputs))
    checks = [check for check in CHECKS if not check.scores_are_p_values]
    return params, run_checks(checks, to_float64(params), inputs)


def _select_examples(
    examples: CorruptedExamples, sample: ModalityFeatures, inliers_N: Tensor
) -> DefectExamples:
    """Drop the examples that lack the modality, or whose source was already an outlier."""
    reason, defective, source_indices_N = examples
    if source_indices_N is None:
        return DefectExamples(reason, defective[defective.present_N], None)
    is_valid_N = torch.isin(sample.digests_N[source_indices_N], sample.digests_N[inliers_N])
    is_valid_N &= defective.present_N
    return DefectExamples(reason, defective[is_valid_N], sample[source_indices_N[is_valid_N]])


def _calibrate_scores(
    results: list[CheckResult], clean_N: Tensor, outliers_N: Tensor, scorer_defects_N: Tensor
) -> tuple[TensorDict, Tensor]:
    """Fit each score's tail and the p-value curve. Also return the scored rows' p-values."""
    total_weight = sum(score.weight for result in results for score in result.scores)
    params: TensorDict = {}
    for result in results:
        weights = [score.weight / total_weight for score in result.scores]
        tails = calibration.fit_tails(
            result.values_NC[clean_N], result.values_NC.new_tensor(weights)
        )
        params |= add_prefix(f"tails.{result.check.name}", tails)
    ood_N = torch.stack([compute_max_surprisal(params, result) for result in results]).amax(0)
    retained_indices = calibration.select_retained_outliers(ood_N, clean_N, outliers_N)
    # A scorer's rows are charged to its own part of the false-alarm rate. Real watermarks would
    # otherwise fill the joint part too, and raise the threshold of every other check.
    curve = calibration.fit_p_value_curve(
        ood_N[_exclude_rows(clean_N, scorer_defects_N)],
        ood_N[retained_indices[~scorer_defects_N[retained_indices]]],
    )
    # Rounded as in a scan, since that decides the p-value of rows with equal scores.
    ood_M = ood_N[ood_N.isfinite()].round(decimals=SCORE_DECIMALS)
    return params | add_prefix("p_values", curve), calibration.compute_p_values(curve, ood_M)
