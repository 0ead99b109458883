import numpy as np
from sklearn.linear_model import LogisticRegression

from scanner.models.heads.classifier import INVERSE_PENALTY, cross_validate, fit_classifier
from tests.analysis.support import normalize_rows

VECTORS = normalize_rows(np.random.default_rng(0).normal(size=(200, 512)) + 1).astype(np.float32)
LABELS = np.arange(200) % 4 == 0


def test_fit_matches_scikit_learn():
    features = (centered := VECTORS - VECTORS.mean(0)) / centered.std()
    model = LogisticRegression(alpha=1 / INVERSE_PENALTY, class_weight="balanced", tol=1e-8)
    expected = model.fit(features, LABELS).predict_proba(features)[:, 1]
    outputs = fit_classifier(VECTORS, LABELS).compute_outputs(VECTORS, np.ones(200, np.float32))
    np.testing.assert_allclose(outputs[:, 0], expected, atol=2e-3)


def test_cross_validation_is_not_fooled_by_memorized_noise():
    outputs = fit_classifier(VECTORS, LABELS).compute_outputs(VECTORS, np.ones(200, np.float32))
    assert ((outputs[:, 0] >= 0.5) == LABELS).all()
    noise_result = cross_validate(VECTORS, LABELS)
    assert max(noise_result.precision, noise_result.recall) < 0.5

    shifted = normalize_rows(VECTORS + 0.05 * LABELS[:, None] * np.sign(np.arange(512) - 255.5))
    result = cross_validate(shifted.astype(np.float32), LABELS)
    assert (result.yes, result.no, result.precision, result.recall) == (50, 150, 1, 1)
