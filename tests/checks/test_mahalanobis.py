"""The per-layer whitening and its leave-one-out correction."""

import pytest
import torch

from scanner.checks.inputs import ModalityFeatures
from scanner.checks.mahalanobis import fit_whitening, whiten_features
from scanner.checks.tensors import to_float64

UNFITTED_DIGEST = 9_000


def make_features(vectors, first_digest=0):
    return ModalityFeatures(
        present_N=torch.ones(len(vectors), dtype=torch.bool),
        digests_N=first_digest + torch.arange(len(vectors)),
        layers=[vectors],
        latents_NW=vectors,
    )


@pytest.mark.parametrize("row_count", [60, 400])
def test_fitted_row_gets_its_leave_one_out_distance(row_count):
    torch.manual_seed(0)
    vectors = (torch.randn(row_count, 100) @ torch.randn(100, 100)).double()
    params = to_float64(fit_whitening(make_features(vectors), 0.15))
    corrected, uncorrected = (
        whiten_features(params, make_features(vectors, first_digest)).distances_NL[:10, 0]
        for first_digest in (0, UNFITTED_DIGEST)
    )
    expected = []
    for row in range(10):
        other_rows = make_features(vectors[torch.arange(row_count) != row], UNFITTED_DIGEST)
        refitted = to_float64(fit_whitening(other_rows, 0.15))
        expected.append(whiten_features(refitted, make_features(vectors[[row]])).distances_NL[0, 0])
    torch.testing.assert_close(corrected, torch.stack(expected), rtol=0.08, atol=0)
    assert uncorrected.mean() < 0.88 * corrected.mean()
