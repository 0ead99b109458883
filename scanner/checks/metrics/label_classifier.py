"""A ridge classifier of images, with exact leave-one-out scores for the rows that it was fitted on.

With X the standardized, unit-length features, and Y the one-hot labels:

    W = (XᵀX + λ·I)⁻¹ XᵀY        f = Wᵀx        h = xᵀ(XᵀX + λ·I)⁻¹ x

Without a fitted row, its own outputs would be (f − h·y) / (1 − h). This is n-fold cross-validation
at the cost of one fit. A fitted row is recognized by its content digest, so that its scores are
comparable with a new row's, in any batch.

Shape suffixes: N rows, W features, C classes.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scanner.checks.inputs import ModalityFeatures
from scanner.checks.mahalanobis import compute_mean_and_std
from scanner.checks.tensors import TensorDict

RIDGE_PENALTY = 3.0
# A class of n rows has outputs in proportion to n / (n + SATURATION_ROWS), and their reliability is
# n / (n + RELIABILITY_ROWS). Rescaling from the first to the second makes classes comparable.
SATURATION_ROWS = 10.0
RELIABILITY_ROWS = 2.0


def fit_classifier(images: ModalityFeatures, labels_N: Tensor, class_count: int) -> TensorDict:
    """Fit the parameters of `compute_class_scores`.

    Args:
        images: At least two rows with distinct digests, on the CPU.
        labels_N: Each row's class index.
        class_count: The number of classes, of which some may have no row.
    """
    features_NW = _select_features(images).float()
    mean, std = compute_mean_and_std(features_NW)
    x_NW = normalize((features_NW - mean) / std)
    gram_WW = x_NW.T @ x_NW
    gram_WW.diagonal().add_(RIDGE_PENALTY)
    factor_WW = torch.linalg.cholesky(gram_WW)
    whitened_WN = torch.linalg.solve_triangular(factor_WW, x_NW.T, upper=False)
    sums_CW = x_NW.new_zeros(class_count, len(mean)).index_add_(0, labels_N, x_NW)
    weights_WC = torch.cholesky_solve(sums_CW.T, factor_WW)
    leverages_N, counts_C = whitened_WN.square().sum(0), labels_N.bincount(minlength=class_count)

    label_outputs_N = ((x_NW * weights_WC.T[labels_N]).sum(1) - leverages_N) / (1 - leverages_N)
    other_counts_N = counts_C[labels_N] - 1
    saturations_N = other_counts_N / (other_counts_N + SATURATION_ROWS)
    order_N = images.digests_N.argsort()
    return {
        "mean": mean,
        "std": std,
        "weights": weights_WC.half(),
        "counts": counts_C,
        # The output that a member of a very large class is expected to get.
        "member_output": (label_outputs_N.sum() / saturations_N.sum().clamp(min=1)).clamp(min=0),
        "digests": images.digests_N[order_N],
        "labels": labels_N[order_N],
        "leverages": leverages_N[order_N],
    }


def compute_class_scores(params: TensorDict, images: ModalityFeatures) -> tuple[Tensor, Tensor]:
    """Score each image for each class, as if it had not been fitted.

    Args:
        params: The result of `fit_classifier`, as float64.
        images: The rows to score.

    Returns:
        The scores, which are proportional to log likelihood ratios and 0 for a class without rows,
        and the number of other images of each class that they are based on.
    """
    digests = params["digests"]
    indices_N = torch.searchsorted(digests, images.digests_N).clamp(max=len(digests) - 1)
    was_fitted_N1 = (digests[indices_N] == images.digests_N)[:, None].double()
    leverages_N1 = params["leverages"][indices_N, None] * was_fitted_N1
    x_NW = normalize((_select_features(images) - params["mean"]) / params["std"])
    outputs_NC = x_NW @ params["weights"]
    targets_NC = torch.zeros_like(outputs_NC)
    targets_NC.scatter_(1, params["labels"][indices_N, None], was_fitted_N1)
    outputs_NC = (outputs_NC - leverages_N1 * targets_NC) / (1 - leverages_N1)
    counts_NC = params["counts"] - targets_NC
    scores_NC = outputs_NC * (counts_NC + SATURATION_ROWS) - params["member_output"] * counts_NC / 2
    return scores_NC / (counts_NC + RELIABILITY_ROWS), counts_NC


def _select_features(images: ModalityFeatures) -> Tensor:
    """Return the embeddings, with the two deepest hidden features if the model exposes them."""
    if len(images.layers) == 1:
        return images.embeddings_NW
    hidden_NW = images.latents_NW[:, -2 * images.layers[0].shape[1] :]
    return torch.cat([images.embeddings_NW, hidden_NW], dim=1)
