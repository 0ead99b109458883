"""The W-CLIP whitening."""

import numpy as np
import pytest

from scanner.checks.reference.whitening import Whitening, convert_to_float32
from tests.checks.datasets import make_correlated_vectors


def test_whitened_vectors_have_zero_mean_and_unit_covariance():
    vectors = make_correlated_vectors(500)
    whitened = Whitening.fit(vectors).whiten(vectors)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=1e-10)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(12), atol=1e-8)


def test_log_likelihood_is_standard_normal_density():
    whitening = Whitening(mean=np.zeros(2), matrix=np.eye(2), row_count=0)
    norms = whitening.compute_norms(np.array([[3.0, 4.0]]))
    assert whitening.compute_log_likelihood(norms) == pytest.approx([-14.337877])


def test_zero_eigenvalue_is_floored():
    vectors = make_correlated_vectors(500)
    vectors[:, 0] = 1
    singular_values = np.linalg.svd(Whitening.fit(vectors).matrix, compute_uv=False)
    assert (singular_values[-1] / singular_values[0]) ** 2 == pytest.approx(1e-7)


def test_shrinkage_applies_only_below_twice_the_dimensions():
    assert Whitening.fit(make_correlated_vectors(24)).shrinkage == 0
    assert 0 < Whitening.fit(make_correlated_vectors(23)).shrinkage < 1
    training, held_out = np.split(make_correlated_vectors(80, size=64), 2)
    assert np.median(Whitening.fit(training).compute_norms(held_out)) < 2 * np.sqrt(64)


def test_fit_returns_none_for_too_few_or_identical_rows():
    assert Whitening.fit(make_correlated_vectors(9)) is None
    assert Whitening.fit(np.ones((500, 12)) + 1e-7 * make_correlated_vectors(500)) is None


def test_float16_conversion_is_exact_for_every_finite_value():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    assert convert_to_float32(values).tobytes() == values.astype(np.float32).tobytes()
