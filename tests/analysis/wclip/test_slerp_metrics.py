"""The image metrics and the norm drift, on inputs with known results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from scanner.analysis.wclip.slerp_metrics import compute_image_metrics, compute_norm_drift
from scanner.checks.reference.whitening import Whitening
from scanner.geometry import Space
from tests.analysis.support import make_correlated_vectors


@pytest.mark.parametrize(
    ("rescale", "expected"), [(False, [2, 3, 4.5, 6.75]), (True, [2, *[1.5 * np.sqrt(12)] * 3])]
)
def test_rescaling_stops_norm_drift_of_biased_generator(rescale, expected):
    space = Space(Whitening.fit(make_correlated_vectors(500)))

    def inflate_norm(embedding, _iteration):
        return space.unwhiten(1.5 * space.whiten(embedding))

    initial_embedding = space.unwhiten(2 * np.eye(12)[0])
    norms = compute_norm_drift(space, initial_embedding, inflate_norm, 3, rescale=rescale)
    assert_allclose(norms, expected)


def test_image_metrics_of_known_image():
    metrics = compute_image_metrics(Image.fromarray(np.array([[255, 254, 100, 3]] * 2, np.uint8)))
    assert metrics.true_variation == pytest.approx((1 + 154 + 97) / 3)
    assert metrics.total_variation == pytest.approx((255 + 102 + 159) / 3)
    assert (metrics.entropy, metrics.saturated) == (2, 0.5)
