"""The checks for wrong labels and unknown classes, on synthetic embeddings."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from scanner.checks.coverage import find_unfitted_checks
from scanner.checks.metrics.runner import MetricRunner
from scanner.checks.runner import compute_findings
from tests.checks.datasets import SyntheticEmbeddings, compute_flagged_fraction

CLASSES = torch.arange(1000) % 20
WRONG_CLASSES = (CLASSES + 1 + torch.arange(1000) % 19) % 20
NOISY_LABELS = torch.cat([WRONG_CLASSES[:100], CLASSES[100:]])


def compute_columns(params, batch):
    return compute_findings(params, batch, MetricRunner(params).compute_metrics(batch))


@pytest.mark.parametrize("wrong_fraction", [pytest.param(0, marks=pytest.mark.slow), 0.1])
def test_wrong_labels_and_unknown_classes_are_flagged_within_the_rate(wrong_fraction):
    dataset, classes = SyntheticEmbeddings(), torch.arange(3000) % 20
    labels = classes.where(torch.arange(3000) >= 3000 * wrong_fraction, (classes + 7) % 20)
    params = dataset.fit_params(dataset.make_batch(classes, labels))
    clean = dataset.make_batch(classes, classes)
    assert 0.008 < compute_flagged_fraction(params, clean, "image_") < 0.027
    assert compute_flagged_fraction(params, clean, "pair_wrong_label") < 0.02
    mislabeled = dataset.make_batch(classes, (classes + 3) % 20)
    assert compute_flagged_fraction(params, mislabeled, "pair_wrong_label") > 0.85
    unlabeled = dataset.make_batch(classes, [None] * 3000)
    assert compute_flagged_fraction(params, unlabeled, "pair_wrong_label") == 0
    out_of_distribution = dataset.make_batch(torch.arange(20, 2020), [None] * 2000)
    assert compute_flagged_fraction(params, out_of_distribution, "image_unknown_class") > 0.6
    assert find_unfitted_checks(params) == []

    # The label check comes on top of the rate, so it changes no other finding.
    other_params = {key: value for key, value in params.items() if "label" not in key}
    findings = compute_columns(params, unlabeled)["findings"]
    assert findings == compute_columns(other_params, unlabeled)["findings"]


@pytest.mark.parametrize("has_names", [True, False])
def test_probability_is_calibrated_on_fitted_and_new_rows(has_names):
    dataset = SyntheticEmbeddings()
    sample, new_rows = (dataset.make_batch(CLASSES, NOISY_LABELS) for _ in range(2))
    params = dataset.fit_label_params(sample, has_names=has_names)
    for batch in (sample, new_rows):
        probabilities = compute_columns(params, batch)["label_error_probability"].to_numpy()
        assert probabilities.mean() == pytest.approx(0.1, abs=0.02)
        assert probabilities[:100].mean() > 0.8


def test_one_based_labels_are_checked_without_the_class_names():
    dataset, classes = SyntheticEmbeddings(), CLASSES[CLASSES < 19]
    params = dataset.fit_label_params(batch := dataset.make_batch(classes, classes + 1))
    assert "label_model.prompts" not in params
    assert compute_flagged_fraction(params, batch) < 0.01
    assert compute_flagged_fraction(params, dataset.make_batch(classes, classes + 2)) > 0.8
    unseen_class = dataset.make_batch(CLASSES[:5], [0] * 5)
    assert compute_columns(params, unseen_class)["label_error_probability"].null_count == 5


@pytest.mark.parametrize("row_count", [1, 2, 12, 1000])
@pytest.mark.parametrize("weights", [[1.0] * 20, [19.0, 1.0], [1.0]])
def test_labels_that_images_do_not_predict_are_not_checked(row_count, weights):
    dataset = SyntheticEmbeddings()
    labels = torch.tensor(weights).multinomial(row_count, True, generator=dataset.generator)
    assert dataset.fit_label_params(dataset.make_batch(CLASSES[:row_count], labels)) == {}


def test_class_names_check_a_sample_with_one_row_per_class():
    dataset = SyntheticEmbeddings()
    params = dataset.fit_label_params(dataset.make_batch(CLASSES[:20], CLASSES[:20]))
    assert compute_flagged_fraction(params, dataset.make_batch(CLASSES, CLASSES)) < 0.02
    assert compute_flagged_fraction(params, dataset.make_batch(CLASSES, WRONG_CLASSES)) > 0.6


def test_trusted_labels_all_count_toward_the_rate():
    dataset = SyntheticEmbeddings()
    sample = dataset.make_batch(CLASSES, NOISY_LABELS)
    params = dataset.fit_label_params(sample, is_trusted=True)
    assert compute_flagged_fraction(params, sample) <= 0.02


def test_rate_of_zero_flags_no_label():
    dataset = SyntheticEmbeddings()
    params = dataset.fit_label_params(dataset.make_batch(CLASSES, CLASSES))
    findings = compute_columns(params, dataset.make_batch(CLASSES, WRONG_CLASSES))["findings"]
    assert 0 < np.min(findings.flatten().field("p_value")) < 1e-4


def test_released_parameters_still_flag_wrong_labels():
    dataset = SyntheticEmbeddings()
    embeddings = normalize(dataset.concepts[:20]).double()
    params = {
        "zero_shot.classes": embeddings,
        "zero_shot.photos": embeddings,
        "pair_label.least": torch.tensor(2.0),
        "pair_label.knots": torch.tensor([-5.0, 45.0]),
        "pair_label.log_p": torch.tensor([0.0, -50.0]),
    }
    params |= {"whitening.image.digests": torch.tensor([1, 2])}
    params |= {
        f"whitening.image.{name}": torch.as_tensor(value).double()
        for name, value in (("shrinkage", 1), ("0.mean", 0), ("0.spread", 1))
    }
    params["whitening.image.0.matrix"] = torch.eye(64).double()
    assert compute_flagged_fraction(params, dataset.make_batch(CLASSES, CLASSES)) < 0.02
    assert compute_flagged_fraction(params, dataset.make_batch(CLASSES, WRONG_CLASSES)) > 0.85
