"""Fits a logistic regression on the embeddings of examples, and cross-validates it.

The two classes have equal total weight, so the threshold 0.5 does not depend on how many examples
of each were marked. The penalty is fixed, so that no choice is made on the held-out rows.

Shape suffixes: N examples, D embedding dimensions.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scanner.models.heads.head import Float32Array, Head, Layer
from scanner.schema import Floats

FOLD_COUNT = 5
MIN_EXAMPLES_PER_CLASS = FOLD_COUNT
# scikit-learn's C, for centered features whose mean variance is 1.
INVERSE_PENALTY = 0.01
THRESHOLD = 0.5


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """How well a classifier predicts the examples that it was not fitted on, at a score of 0.5.

    Attributes:
        yes: The number of distinct images marked yes.
        no: The number marked no.
        precision: The fraction of the images predicted yes that are marked yes, or 0 if none is.
        recall: The fraction of the images marked yes that are predicted yes.
    """

    yes: int
    no: int
    precision: float
    recall: float


def fit_classifier(vectors_ND: Float32Array, labels_N: NDArray[np.bool_]) -> Head:
    """Return a head whose output is the probability of yes, given embeddings of unit length."""
    from scipy.optimize import minimize  # slow to import
    from scipy.special import expit

    mean_D = vectors_ND.mean(0)
    features_ND = vectors_ND - mean_D
    std = max(float(features_ND.std()), 1e-6)
    features_ND /= std
    signs_N = np.where(labels_N, 1, -1)
    weights_N = INVERSE_PENALTY / 2 / np.where(labels_N, labels_N.mean(), 1 - labels_N.mean())

    def compute_loss_and_gradient(params: Floats) -> tuple[float, Floats]:
        weight_D, bias = params[:-1], params[-1]
        margins_N = signs_N * (features_ND @ weight_D.astype(np.float32) + bias)
        slopes_N = -signs_N * weights_N * expit(-margins_N)
        gradient_D = slopes_N.astype(np.float32) @ features_ND + weight_D
        loss = weights_N @ np.logaddexp(0, -margins_N) + weight_D @ weight_D / 2
        return float(loss), np.append(gradient_D, slopes_N.sum())

    initial_params = np.zeros(len(mean_D) + 1)
    params = minimize(compute_loss_and_gradient, initial_params, jac=True, method="L-BFGS-B").x
    weight_D = params[:-1] / std
    layer = Layer.create(weight_D, params[-1] - weight_D @ mean_D)
    return Head((layer,), output_activation="sigmoid")


def cross_validate(vectors_ND: Float32Array, labels_N: NDArray[np.bool_]) -> CrossValidation:
    """Pool the predictions of FOLD_COUNT stratified folds. Each class needs that many examples."""
    shuffled_N = np.random.default_rng(0).permutation(len(labels_N))
    order_N = shuffled_N[labels_N[shuffled_N].argsort(stable=True)]
    predictions_N = np.zeros_like(labels_N)
    for fold_index in range(FOLD_COUNT):
        test_indices = order_N[fold_index::FOLD_COUNT]
        train_indices = np.setdiff1d(order_N, test_indices)
        head = fit_classifier(vectors_ND[train_indices], labels_N[train_indices])
        norms = np.ones(len(test_indices), np.float32)
        scores = head.compute_outputs(vectors_ND[test_indices], norms)[:, 0]
        predictions_N[test_indices] = scores >= THRESHOLD
    hit_count, yes_count = int((predictions_N & labels_N).sum()), int(labels_N.sum())
    return CrossValidation(
        yes=yes_count,
        no=len(labels_N) - yes_count,
        precision=hit_count / max(int(predictions_N.sum()), 1),
        recall=hit_count / yes_count,
    )
