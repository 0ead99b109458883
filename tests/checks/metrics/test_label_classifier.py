"""The leave-one-out scores of the label classifier."""

import torch
from torch.nn.functional import normalize, one_hot

from scanner.checks.metrics import label_classifier
from scanner.checks.metrics.label_classifier import compute_class_scores, fit_classifier
from scanner.checks.metrics.label_errors import compute_label_log_ratios
from scanner.checks.tensors import select_by_prefix, to_float64
from tests.checks.datasets import SyntheticEmbeddings


def test_fitted_row_scores_as_under_a_classifier_fitted_without_it():
    labels = torch.arange(60) % 20
    images = SyntheticEmbeddings().make_batch(labels, labels).modalities["image"]
    params = to_float64(fit_classifier(images, labels, 20))

    x = normalize((images.embeddings_NW - params["mean"]) / params["std"])[1:]
    gram = x.T @ x + label_classifier.RIDGE_PENALTY * torch.eye(64)
    refitted_params = params | {
        "weights": torch.linalg.solve(gram, x.T @ one_hot(labels[1:]).double()),
        "counts": labels[1:].bincount(),
        "digests": params["digests"] + 1,
    }
    first_row = images[torch.tensor([0])]
    torch.testing.assert_close(
        compute_class_scores(params, first_row),
        compute_class_scores(refitted_params, first_row),
        atol=1e-3,
        rtol=0,
    )


def test_log_ratio_is_independent_of_the_batch():
    dataset, labels = SyntheticEmbeddings(), torch.arange(300) % 20
    batch = dataset.make_batch(labels, labels)
    params = select_by_prefix(dataset.fit_label_params(batch), "label_model")
    images, rows = batch.modalities["image"], torch.tensor([299, 7])
    torch.testing.assert_close(
        compute_label_log_ratios(params, images[rows], labels[rows]),
        compute_label_log_ratios(params, images, labels)[rows],
        atol=1e-10,
        rtol=0,
    )
