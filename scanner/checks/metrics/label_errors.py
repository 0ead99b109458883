"""Estimates the probability that a label is wrong, from the sample's own, possibly noisy, labels.

With π the frequencies of the labels, an image's true class has the distribution

    p = softmax(a·classifier scores + b·zero-shot logits + log π)

A label y is wrong at the rate ε, and is then drawn from π. The evidence against it is the ratio

    R = P(y | image, wrong) / P(y | image, right) = π_y · Σ_{k≠y} p_k / (1 − π_k) / p_y

and the odds of an error are R·ε / (1 − ε). The fit finds the a, b and ε under which the sample's
labels are most probable. It also allows for annotators who confuse some pairs of classes more than
others, without which it would take most of their errors for hard images with right labels.

The p-value of R is the fraction of right labels with at least that ratio, where each row counts by
the probability that it is right. R has a mean of 1 over right labels, so by Markov's inequality the
p-value is also at most 1 / R. That bound serves a small sample, and the far tail.

Shape suffixes: N rows, C classes, D the embedding size, K knots.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor
from torch.nn.functional import normalize

from scanner.checks.calibration import STANDARD_ERROR_MARGIN
from scanner.checks.class_names import NO_CLASS
from scanner.checks.inputs import ModalityFeatures
from scanner.checks.metrics.label_classifier import compute_class_scores, fit_classifier
from scanner.checks.tensors import TensorDict, add_prefix, select_by_prefix, to_float64

BATCH_SIZE = 256
MIN_ROWS = 2
MIN_CLASS_ROWS = 2  # other images that a class needs, if its name means nothing to CLIP
# Predictions are informative if (agreement − chance) / (1 − chance) is this high, significantly.
MIN_KAPPA, KAPPA_SIGNIFICANCE = 0.3, 0.005
# The fraction of each class's mean logit to subtract. All of it would penalize a frequent class.
LOGIT_CENTERING = 0.5
MAX_CALIBRATION_CELLS, MIN_CALIBRATION_ROWS = 3_000_000, 500  # cells are rows times classes
# The Gaussian priors of log a, log b and logit ε, which matter only in a small sample.
PRIOR_MEANS, PRIOR_STDS = (1.5, -0.7, -3.0), (1.0, 0.7, 1.5)
CONFUSION_STD = 1.0  # of the log factor on the rate of each pair of classes
MAX_CONFUSION_CLASSES = 100
MIN_ERROR_RATE = 0.03  # later rows may have errors although the sample has none
LOG_RATIO_KNOTS = (-10, 40, 501)  # start, stop and count


@dataclass(frozen=True, kw_only=True)
class LabelModelFit:
    """The result of `fit_label_model`.

    Attributes:
        metric_params: For `compute_label_log_ratios`. Empty if the images do not predict labels.
        check_params: The p-value curve of the log ratios, and `error_log_odds`. Empty likewise.
        agreement: The fraction of labels that are the most probable class.
        error_rate: The estimated fraction of wrong labels.
        has_informative_names: Whether CLIP's zero-shot predictions agree with the labels.
    """

    metric_params: TensorDict = field(default_factory=dict)
    check_params: TensorDict = field(default_factory=dict)
    agreement: float = 0.0
    error_rate: float = 0.0
    has_informative_names: bool = False


def fit_label_model(
    images: ModalityFeatures,
    labels_N: Tensor,
    class_count: int,
    class_embeddings_CD: Tensor | None,
    *,
    is_trusted: bool,
    logit_scale: float,
) -> LabelModelFit:
    """Fit and calibrate the estimate of label errors.

    Args:
        images: Rows of the sample, on the CPU. Only the first labeled row of each image is used.
        labels_N: Each row's class index, or `NO_CLASS`.
        class_count: The number of classes.
        class_embeddings_CD: The unit text embedding of each class, if the classes have names.
        is_trusted: Whether all of the sample's labels are known to be right.
        logit_scale: The model's factor from a cosine to a logit.
    """
    indices_N = (images.present_N & (labels_N != NO_CLASS)).nonzero()[:, 0]
    # In the order of their digests, the first rows are a random subset.
    first_indices = np.unique(images.digests_N[indices_N].numpy(), return_index=True)[1]
    indices_N = indices_N[torch.from_numpy(first_indices)]
    if len(indices_N) < MIN_ROWS:
        return LabelModelFit()
    images, labels_N = images[indices_N], labels_N[indices_N]
    params = add_prefix("classifier", fit_classifier(images, labels_N, class_count))
    counts_C = params["classifier.counts"].double() + 1
    params["frequencies"] = counts_C / counts_C.sum()

    row_count = min(len(labels_N), max(MAX_CALIBRATION_CELLS // class_count, MIN_CALIBRATION_ROWS))
    images, labels_N = images[torch.arange(row_count)], labels_N[:row_count]
    scores_NC = compute_class_scores(select_by_prefix(to_float64(params), "classifier"), images)[0]
    logits_NC = torch.zeros_like(scores_NC)
    if class_embeddings_CD is not None:
        prompts_CD = logit_scale * class_embeddings_CD.double()
        raw_logits_NC = normalize(images.embeddings_NW) @ prompts_CD.T
        offsets_C = LOGIT_CENTERING * raw_logits_NC.mean(0)
        if _is_informative((raw_logits_NC - offsets_C).argmax(1), labels_N, class_count):
            logits_NC = raw_logits_NC - offsets_C
            params |= {"prompts": prompts_CD.float(), "offsets": offsets_C}

    params["coefficients"], error_log_odds, is_right_N = _fit_noise_model(
        torch.stack([scores_NC, logits_NC]), labels_N, params["frequencies"], is_trusted
    )
    predictions_N = _combine_scores(params, scores_NC, logits_NC).argmax(1)
    fit = LabelModelFit(
        agreement=(predictions_N == labels_N).double().mean().item(),
        error_rate=1 - is_right_N.mean().item(),
        has_informative_names="prompts" in params,
    )
    if not _is_informative(predictions_N, labels_N, class_count):
        return fit
    log_ratios_N = compute_label_log_ratios(to_float64(params), images, labels_N)
    check_params = _fit_p_value_curve(log_ratios_N, is_right_N)
    min_log_odds = math.log(MIN_ERROR_RATE / (1 - MIN_ERROR_RATE))
    check_params["error_log_odds"] = error_log_odds.clamp(min_log_odds, 0)
    return replace(fit, metric_params=params, check_params=check_params)


def compute_label_log_ratios(
    params: TensorDict, images: ModalityFeatures, labels_N: Tensor
) -> Tensor:
    """Return log R for each row, or NaN if it has no label or its class is unknown to the model.

    Args:
        params: `LabelModelFit.metric_params`, as float64.
        images: At least one row.
        labels_N: Each row's class index, or `NO_CLASS`.
    """
    chunks = torch.arange(len(labels_N), device=labels_N.device).split(BATCH_SIZE)
    return torch.cat([_compute_chunk(params, images[rows], labels_N[rows]) for rows in chunks])


def _compute_chunk(params: TensorDict, images: ModalityFeatures, labels_N: Tensor) -> Tensor:
    scores_NC, counts_NC = compute_class_scores(select_by_prefix(params, "classifier"), images)
    labels_N1, is_checked_N = labels_N.clamp(min=0)[:, None], labels_N != NO_CLASS
    if "prompts" in params:
        logits_NC = normalize(images.embeddings_NW) @ params["prompts"].T - params["offsets"]
    else:
        logits_NC = torch.zeros_like(scores_NC)
        is_checked_N &= counts_NC.gather(1, labels_N1)[:, 0] >= MIN_CLASS_ROWS
    log_p_NC, frequencies_C = _combine_scores(params, scores_NC, logits_NC), params["frequencies"]
    others_N = (log_p_NC - (-frequencies_C).log1p()).scatter_(1, labels_N1, -math.inf).logsumexp(1)
    label_N = (log_p_NC - frequencies_C.log()).gather(1, labels_N1)[:, 0]
    return (others_N - label_N).where(is_checked_N, math.nan)


def _combine_scores(params: TensorDict, scores_NC: Tensor, logits_NC: Tensor) -> Tensor:
    """Return log p, up to a constant in each row."""
    a, b = params["coefficients"].unbind()
    return a * scores_NC + b * logits_NC + params["frequencies"].log()


def _is_informative(predictions_N: Tensor, labels_N: Tensor, class_count: int) -> bool:
    row_count, match_count = len(labels_N), int((predictions_N == labels_N).sum())
    chance = labels_N.bincount(minlength=class_count)[predictions_N].sum().item() / row_count**2
    is_significant = bdtrc(match_count - 1, row_count, chance) < KAPPA_SIGNIFICANCE
    return bool(is_significant) and match_count / row_count - chance > MIN_KAPPA * (1 - chance)


@torch.enable_grad()
def _fit_noise_model(
    terms_2NC: Tensor, labels_N: Tensor, frequencies_C: Tensor, is_trusted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (a, b), logit ε, and the probability that each label is right."""
    class_count, labels_N1 = len(frequencies_C), labels_N[:, None]
    prior_means, prior_stds = map(frequencies_C.new_tensor, (PRIOR_MEANS, PRIOR_STDS))
    has_confusions = class_count <= MAX_CONFUSION_CLASSES
    # Both are in units of their priors' standard deviations.
    deviations = torch.zeros_like(prior_means, requires_grad=True)
    confusions_CC = frequencies_C.new_zeros((class_count, class_count) if has_confusions else 0)
    confusions_CC.requires_grad_()

    def compute_likelihoods() -> tuple[Tensor, Tensor]:
        """Return the probabilities of each label being given rightly, and being given at all."""
        values = prior_means + prior_stds * deviations
        p_NC = (torch.tensordot(values[:2].exp(), terms_2NC, 1) + frequencies_C.log()).softmax(1)
        # The odds that a row of class k is labeled y rather than k are odds_C[k] · π_y.
        odds_C = (0 if is_trusted else values[2].exp()) / (1 - frequencies_C)
        if has_confusions:
            odds_CC = odds_C[:, None] * frequencies_C * (CONFUSION_STD * confusions_CC).exp()
            transitions_CC = normalize(odds_CC.diagonal_scatter(torch.ones_like(odds_C)), p=1)
            joint_NC = p_NC * transitions_CC.T[labels_N]
            return joint_NC.gather(1, labels_N1)[:, 0], joint_NC.sum(1)
        label_p_N, total_odds = p_NC.gather(1, labels_N1)[:, 0], odds_C[0] * (1 - frequencies_C[0])
        wrong_N = frequencies_C[labels_N] * (p_NC @ odds_C - label_p_N * odds_C[labels_N])
        return label_p_N / (1 + total_odds), (label_p_N + wrong_N) / (1 + total_odds)

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = (deviations.square().sum() + confusions_CC.square().sum()) / 2
        loss = penalty - compute_likelihoods()[1].clamp(min=1e-300).log().sum()
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(
        [deviations, confusions_CC],
        max_iter=60,
        tolerance_change=1e-3,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(compute_loss)
    with torch.no_grad():
        right_N, total_N = compute_likelihoods()
        is_right_N = (right_N / total_N).nan_to_num(1)
        coefficients = (prior_means + prior_stds * deviations)[:2].exp()
    return coefficients, (1 - is_right_N.mean()).logit(1e-6), is_right_N


def _fit_p_value_curve(log_ratios_N: Tensor, is_right_N: Tensor) -> TensorDict:
    knots_K = torch.linspace(*LOG_RATIO_KNOTS, dtype=torch.float64)
    total = is_right_N[log_ratios_N.isfinite()].sum()
    counts_K = (log_ratios_N >= knots_K[:, None]).double() @ is_right_N
    p_values_K = (counts_K + 1 + STANDARD_ERROR_MARGIN * counts_K.sqrt()) / (total + 1)
    return {"knots": knots_K, "log_p": torch.minimum(p_values_K.log(), -knots_K).clamp(max=0)}
