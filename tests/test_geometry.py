"""The public W-CLIP API, checked against closed-form results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from scanner import RefusedError
from scanner.checks.reference.whitening import Whitening
from scanner.geometry import Space, angle, circle
from tests.analysis.support import make_correlated_vectors

EMBEDDINGS = make_correlated_vectors(500)
SPACE = Space(Whitening.fit(EMBEDDINGS))
HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=25)
SEEDS = st.integers(0, 2**32)
VECTOR_TRIPLES = SEEDS.map(lambda seed: np.random.default_rng(seed).normal(3, 4, (3, 12)))


@pytest.fixture(scope="module")
def builtin_spaces():
    return [Space.load(side=modality) for modality in ("image", "caption")]


@HYPOTHESIS_SETTINGS
@given(SEEDS, st.sampled_from([(), (4,), (2, 3)]))
def test_whitening_round_trips_with_builtin_reference(builtin_spaces, seed, batch_shape):
    embeddings = np.random.default_rng(seed).normal(size=(*batch_shape, 512))
    for space in builtin_spaces:
        assert_allclose(space.unwhiten(space.whiten(embeddings)), embeddings, atol=1e-9)
        assert space.log_likelihood(embeddings).shape == batch_shape


def test_log_likelihood_matches_fitted_gaussian_up_to_log_determinant():
    covariance = np.cov(EMBEDDINGS.T)
    log_densities = multivariate_normal(EMBEDDINGS.mean(axis=0), covariance).logpdf(EMBEDDINGS[:5])
    expected = log_densities + np.linalg.slogdet(covariance)[1] / 2
    assert_allclose(SPACE.log_likelihood(EMBEDDINGS[:5]), expected)


@HYPOTHESIS_SETTINGS
@given(VECTOR_TRIPLES)
def test_rescale_changes_only_whitened_norm(vectors):
    rescaled = SPACE.rescale(vectors)
    assert_allclose(SPACE.norm(rescaled), np.sqrt(12))
    assert SPACE.angle(vectors[0], rescaled[0]) < 1e-6


@HYPOTHESIS_SETTINGS
@given(VECTOR_TRIPLES, st.floats(-720, 720))
def test_circle_matches_slerp_formula(vectors, degrees):
    source, target, _ = vectors
    theta = np.arccos(source @ target / np.linalg.norm(source) / np.linalg.norm(target))
    t = np.radians(degrees) / theta
    expected = (np.sin((1 - t) * theta) * source + np.sin(t * theta) * target) / np.sin(theta)
    assert_allclose(circle(source, target, degrees), expected, atol=1e-9)


@HYPOTHESIS_SETTINGS
@given(VECTOR_TRIPLES)
def test_slerp_passes_through_endpoints_and_has_period_360(vectors):
    source, target, _ = vectors
    points = SPACE.slerp(source, target, [0, SPACE.angle(source, target), 360])
    assert_allclose(points, [source, target, source], atol=1e-8)


@HYPOTHESIS_SETTINGS
@given(VECTOR_TRIPLES)
def test_slerp_at_180_degrees_is_independent_of_target(vectors):
    source, *targets = vectors
    expected = 2 * EMBEDDINGS.mean(axis=0) - source
    for target in targets:
        assert_allclose(SPACE.slerp(source, target, 180), expected, atol=1e-8)


@HYPOTHESIS_SETTINGS
@given(VECTOR_TRIPLES, st.floats(-8, -2), st.sampled_from([1, -1]))
def test_circle_is_accurate_for_nearly_collinear_vectors(vectors, exponent, sign):
    source, orthogonal = np.linalg.qr(vectors[:2].T)[0].T
    target = sign * np.cos(10**exponent) * source + np.sin(10**exponent) * orthogonal
    points = circle(source, target, [90, 180, angle(source, target)])
    assert_allclose(points, [orthogonal, -source, target], atol=1e-6)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: circle(EMBEDDINGS[0], 2 * EMBEDDINGS[0], 90), "collinear"),
        (lambda: circle(EMBEDDINGS[0], -EMBEDDINGS[0], 90), "collinear"),
        (lambda: circle(EMBEDDINGS[0], 0 * EMBEDDINGS[0], 90), "no direction"),
        (lambda: circle(EMBEDDINGS[:2], EMBEDDINGS[2:4], 90), "two vectors"),
        (lambda: circle(EMBEDDINGS[0], EMBEDDINGS[1], np.nan), "degrees must not contain NaN"),
        (lambda: SPACE.whiten(np.ones(5)), "12 dimensions"),
        (lambda: SPACE.whiten("a cat"), "must be an array of numbers"),
        (lambda: SPACE.rescale(SPACE.whitening.mean), "no direction"),
        (lambda: Space.load(side="text"), "'image' and 'caption'"),
    ],
)
def test_invalid_input_is_rejected(invalid_call, message):
    with pytest.raises(RefusedError, match=message):
        invalid_call()
