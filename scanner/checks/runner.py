"""Runs the checks on a batch, and combines their scores into findings."""

import math
from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from scanner.checks import calibration, mahalanobis
from scanner.checks.base import Check, CheckInputs, CheckModality, Score, get_reason_modality
from scanner.checks.caption_languages import find_covered_rows
from scanner.checks.common_reasons import GENERIC_REASON_BY_MODALITY
from scanner.checks.coverage import is_check_fitted
from scanner.checks.findings import CheckFindings, build_findings_column
from scanner.checks.inputs import FeatureBatch
from scanner.checks.methods import CHECKS
from scanner.checks.tensors import TensorDict, select_by_prefix
from scanner.schema import MAX_FALSE_ALARM_RATE, SCORE_DECIMALS
from scanner.scorers.output_columns import to_output_array

# A score of lower severity still counts, but is reported under another score's reason.
MIN_NAMED_SEVERITY = 0.25
# The part of the false-alarm rate that the trained scorers take: they flag 1.4% of COCO at 0.02.
SCORER_ALPHA_FRACTION = 0.7


class CheckResult(NamedTuple):
    """One check's scores. `values_NC` is NaN in the rows that a score does not apply to."""

    check: Check
    scores: list[Score]
    values_NC: Tensor

    @property
    def modality(self) -> str:
        """The check's modality or, if it has none, that of the first score's reason."""
        return self.check.modality or get_reason_modality(self.scores[0].reason)

    def select_scores(self) -> Tensor:
        """Return, on the CPU, the index of the score whose reason each row would be given."""
        thresholds = [score.get_threshold(MIN_NAMED_SEVERITY) for score in self.scores]
        is_eligible_NC = self.values_NC >= self.values_NC.new_tensor(thresholds)
        return self.values_NC.where(is_eligible_NC, -math.inf).argmax(1).cpu()


def build_check_inputs(
    params: TensorDict, batch: FeatureBatch, metrics: dict[str, Tensor]
) -> CheckInputs:
    """Whiten each modality that both `params` and at least one row of `batch` have."""
    whitened = {
        modality: mahalanobis.whiten_features(whitening_params, features)
        for modality, features in batch.modalities.items()
        if (whitening_params := select_by_prefix(params, f"whitening.{modality}"))
        and features.present_N.any()
    }
    is_covered_N = find_covered_rows(batch, select_by_prefix(params, "whitening.caption"))
    return CheckInputs(
        batch=batch, whitened=whitened, metrics=metrics, is_language_covered_N=is_covered_N
    )


def run_checks(
    checks: Iterable[Check], params: TensorDict, inputs: CheckInputs
) -> list[CheckResult]:
    """Score `inputs` with each applicable check that has its parameters.

    Args:
        checks: The checks to run.
        params: The tensors of all checks, as float64. They need not include the calibration.
        inputs: The rows to score.

    Returns:
        The results of the checks that returned at least one score, in the order of `checks`.

    Raises:
        ValueError: A check returned a reason that it does not declare.
    """
    results = []
    for check in checks:
        check_params = select_by_prefix(params, check.name)
        if not check.is_applicable(inputs) or (check.has_params and not check_params):
            continue
        if scores := check.score(check_params, inputs):
            _validate_reasons(check, scores)
            results.append(CheckResult(check, scores, _stack_values(check, scores, inputs)))
    return results


def find_rule_violations(results: list[CheckResult], row_count: int) -> dict[str, Tensor]:
    """Return, for "image", "caption" and "pair", a CPU mask of the rows that violate a rule.

    A rule counts under `CheckResult.modality`, which can depend on the other rows. That suits only
    a fit, whose sample is a single batch and whose fingerprint depends on these masks.
    """
    masks = {name: torch.zeros(row_count, dtype=torch.bool) for name in get_args(CheckModality)}
    for result in results:
        if result.check.is_rule:
            masks[result.modality] |= (result.values_NC > 0).any(1).cpu()
    return masks


def compute_max_surprisal(params: TensorDict, result: CheckResult) -> Tensor:
    """Return, on the CPU, each row's highest surprisal over the scores of a statistical check."""
    tails = select_by_prefix(params, f"tails.{result.check.name}")
    return calibration.compute_surprisal(tails, result.values_NC).amax(1).cpu()


def compute_standalone_p_values(params: TensorDict, check: Check, values_N: Tensor) -> Tensor:
    """Return the lowest false-alarm rate at which the standalone `check` flags each row."""
    curve = select_by_prefix(params, check.name)
    return (calibration.compute_p_values(curve, values_N) / check.alpha_fraction).clamp(max=1)


def compute_findings(
    params: TensorDict, batch: FeatureBatch, metrics: dict[str, Tensor]
) -> dict[str, pa.Array]:
    """Run every check that a reference has the parameters and the calibration for.

    Args:
        params: The reference's `check_params`, as float64 on the batch's device.
        batch: The rows to score.
        metrics: The rows' metrics, by name.

    Returns:
        The columns `ood_score`, `ood_p_value` and `findings`, and the output columns of all checks.
    """
    inputs = build_check_inputs(params, batch, metrics)
    fitted_checks = [check for check in CHECKS if is_check_fitted(check, params)]
    results = run_checks(fitted_checks, params, inputs)
    curve = select_by_prefix(params, "p_values")
    joint_alpha_fraction = 1 - sum(
        check.alpha_fraction for check in fitted_checks if not check.is_additional
    )
    if batch.table["has_trained_heads"].fill_null(False).to_numpy().any():
        joint_alpha_fraction *= 1 - SCORER_ALPHA_FRACTION
    violations = _find_reported_violations(results, len(batch))
    ood_scores_N = torch.full((len(batch),), -math.inf, dtype=torch.float64)
    findings = []
    for result in results:
        if result.check.is_rule:
            p_values_N = 1.0 - (result.values_NC > 0).any(1).cpu().double()
        elif result.check.scores_are_p_values:
            p_values_N = result.values_NC[:, 0].nan_to_num(1).cpu()
        elif result.check.alpha_fraction:
            values_N = result.values_NC[:, 0].cpu().round(decimals=SCORE_DECIMALS)
            p_values_N = compute_standalone_p_values(params, result.check, values_N)
            p_values_N = p_values_N.where(values_N >= result.scores[0].min_value, 1)
        else:
            surprisal_N = compute_max_surprisal(params, result).round(decimals=SCORE_DECIMALS)
            ood_scores_N = torch.maximum(ood_scores_N, surprisal_N)
            p_values_N = calibration.compute_p_values(curve, surprisal_N) / joint_alpha_fraction
        findings.append(_select_findings(result, p_values_N, violations[result.modality]))

    is_unscored_N = ood_scores_N.isinf().numpy()
    ood_p_values_N = calibration.compute_p_values(curve, ood_scores_N) if curve else ood_scores_N
    columns = {
        "ood_score": pa.array(ood_scores_N.numpy(), mask=is_unscored_N),
        "ood_p_value": pa.array(ood_p_values_N.numpy(), mask=is_unscored_N),
        "findings": build_findings_column(findings, len(batch)),
    }
    for check in CHECKS:
        if check.output_columns:
            columns |= _compute_output_columns(check, params, inputs)
    return columns


def _validate_reasons(check: Check, scores: list[Score]) -> None:
    undeclared_reasons = {score.reason for score in scores} - check.reasons.keys()
    if undeclared_reasons and not check.has_custom_reasons:
        raise ValueError(
            f"Check {check.name!r} returned {sorted(undeclared_reasons)}, which its `reasons` "
            "does not declare."
        )


def _stack_values(check: Check, scores: list[Score], inputs: CheckInputs) -> Tensor:
    """Return one float64 column per score, with NaN in the rows that it does not apply to."""
    values_NC = torch.stack([score.values_N for score in scores], dim=1).double()
    for index, score in enumerate(scores):
        if score.applies_N is not None:
            values_NC[:, index].masked_fill_(~score.applies_N, math.nan)
    masks = [inputs.batch.modalities[modality].present_N for modality in check.required_modalities]
    if "caption" in check.required_modalities and not (check.is_rule or check.selects_languages):
        masks.append(inputs.is_language_covered_N)
    for mask_N in masks:
        values_NC.masked_fill_(~mask_N[:, None], math.nan)
    return values_NC


def _find_reported_violations(results: list[CheckResult], row_count: int) -> dict[str, Tensor]:
    """Return, by modality, a CPU mask of the rows that a rule gives a reason of that modality."""
    masks = {name: torch.zeros(row_count, dtype=torch.bool) for name in get_args(CheckModality)}
    for result in results:
        if result.check.is_rule:
            score_indices_N = result.select_scores().where((result.values_NC > 0).any(1).cpu(), -1)
            for index, score in enumerate(result.scores):
                modality = result.check.modality or get_reason_modality(score.reason)
                masks[modality] |= score_indices_N == index
    return masks


def _select_findings(
    result: CheckResult, p_values_N: Tensor, violates_rule_N: Tensor
) -> CheckFindings:
    score_indices_N = result.select_scores()
    is_named_N = torch.tensor([score.is_named for score in result.scores])[score_indices_N]
    reasons = [score.reason for score in result.scores]
    for index, score in enumerate(result.scores):
        unconfirmed_N = None if score.name_applies_N is None else ~score.name_applies_N
        masks = [mask for mask in (unconfirmed_N, score.is_contradicted_N) if mask is not None]
        if masks:
            is_generic_N = (score_indices_N == index) & torch.stack(masks).any(0).cpu()
            score_indices_N[is_generic_N], is_named_N[is_generic_N] = len(reasons), False
            reasons.append(GENERIC_REASON_BY_MODALITY[result.modality])
    # A --fault reason needs no confirmation, so it takes precedence over an unconfirmed reason.
    for index, score in enumerate(result.scores):
        if score.reason not in result.check.reasons:
            is_severe_N = result.values_NC[:, index] >= score.get_threshold(MIN_NAMED_SEVERITY)
            is_custom_N = (score_indices_N >= len(result.scores)) & is_severe_N.cpu()
            score_indices_N[is_custom_N], is_named_N[is_custom_N] = index, True
    # A rule identifies a defect more reliably than a statistical check of the same modality.
    is_suppressed_N = (p_values_N != 0) & is_named_N & violates_rule_N
    row_indices_K = ((p_values_N <= MAX_FALSE_ALARM_RATE) & ~is_suppressed_N).nonzero()[:, 0]
    return CheckFindings(
        reasons,
        row_indices_K.numpy(),
        score_indices_N[row_indices_K].numpy(),
        p_values_N[row_indices_K].numpy(),
        is_named_N[row_indices_K].numpy(),
        result.check.scores_are_p_values,
    )


def _compute_output_columns(
    check: Check, params: TensorDict, inputs: CheckInputs
) -> dict[str, pa.Array]:
    """Return a check's output columns, with NULL wherever the check does not run."""
    row_count = len(inputs.batch)
    if not (is_check_fitted(check, params) and check.is_applicable(inputs)):
        return {column.name: pa.nulls(row_count, column.type) for column in check.output_columns}
    is_skipped_N = np.zeros(row_count, bool)
    for modality in check.required_modalities:
        is_skipped_N |= ~inputs.batch.modalities[modality].present_N.cpu().numpy()
    row_indices = pa.array(np.arange(row_count), mask=is_skipped_N)
    values_by_name = check.compute_columns(select_by_prefix(params, check.name), inputs)
    return {
        column.name: to_output_array(values_by_name[column.name], column.type).take(row_indices)
        for column in check.output_columns
    }
