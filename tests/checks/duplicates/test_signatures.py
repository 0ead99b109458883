"""The vector of a signature."""

import numpy as np
import torch

from scanner.checks.duplicates.format import to_unit_vectors
from scanner.checks.duplicates.signatures import COMPONENT_COUNT, compute_vectors, fit_projection
from scanner.checks.inputs import ModalityFeatures

GENERATOR = torch.Generator().manual_seed(0)
LUMA = torch.randint(256, (200, 32, 32), generator=GENERATOR, dtype=torch.uint8)


def create_features(width):
    embeddings = torch.randn(len(LUMA), width, generator=GENERATOR).double()
    return ModalityFeatures(
        present_N=torch.ones(len(LUMA), dtype=torch.bool),
        digests_N=torch.arange(len(LUMA)),
        layers=[embeddings],
        latents_NW=embeddings,
    )


def test_vectors_without_a_projection_are_distinct_and_ignore_mirroring():
    features = create_features(8)
    vectors, mirrored = (
        compute_vectors({}, features, luma).numpy() for luma in (LUMA, LUMA.flip(2))
    )
    assert np.abs(vectors.astype(int) - mirrored).max() <= 1
    cosines = to_unit_vectors(vectors) @ to_unit_vectors(vectors).T
    assert np.median(np.abs(cosines)) < 0.3


def test_wider_stored_projection_gives_the_same_vectors():
    """The first release stored 192 columns: weaker components first, and any zero padding last."""
    features = create_features(100)
    projection = {name: tensor.double() for name, tensor in fit_projection(features).items()}
    matrix = projection["matrix"]
    assert matrix.shape[1] == COMPONENT_COUNT
    wide_matrix = torch.cat([torch.ones(100, 20), matrix, torch.zeros(100, 92)], 1)
    expected = compute_vectors(projection, features, LUMA)
    assert compute_vectors(projection | {"matrix": wide_matrix}, features, LUMA).equal(expected)
