"""cleanlab's label errors on CLIP embeddings. It is not a dependency: `pip install cleanlab`."""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

FOLD_COUNT = 5
PENALTIES = (1.0, 0.1, 0.01)


class LabelIssues(NamedTuple):
    """For each row, a score that is higher for a likelier error, and cleanlab's default flag."""

    scores: NDArray[np.float64]
    is_flagged: NDArray[np.bool_]


def find_cleanlab_issues(embeddings_ND: NDArray[Any], labels: ArrayLike) -> LabelIssues:
    """Run cleanlab on the out-of-fold probabilities of the best-fitting logistic regression.

    Args:
        embeddings_ND: Raw, unwhitened image embeddings.
        labels: Each row's class, as a name or an integer.

    Raises:
        ModuleNotFoundError: cleanlab is not installed.
    """
    cleanlab = import_module("cleanlab")
    features_ND, labels_N = normalize(embeddings_ND), np.unique(labels, return_inverse=True)[1]
    classifiers = (LogisticRegression(alpha=value, max_iter=1_000) for value in PENALTIES)
    candidates = (
        cross_val_predict(classifier, features_ND, labels_N, cv=FOLD_COUNT, method="predict_proba")
        for classifier in classifiers
    )
    probabilities_NC = min(candidates, key=lambda candidate: log_loss(labels_N, candidate))
    return LabelIssues(
        1 - cleanlab.rank.get_label_quality_scores(labels_N, probabilities_NC),
        cleanlab.filter.find_label_issues(labels_N, probabilities_NC, n_jobs=1),
    )
