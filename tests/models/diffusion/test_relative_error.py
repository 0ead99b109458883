"""The formula of the `pixels` latent's error, on synthetic measurements."""

import pytest
import torch

from scanner.models.diffusion.relative_error import (
    ErrorModel,
    Measurements,
    compute_complexity,
    compute_cross_fitted_errors,
)


def create_rows(row_count, seed=0):
    """Return rows whose pixel error grows with their complexity, and whose features are biased."""
    torch.manual_seed(seed)
    complexities = 1 + 3 * torch.rand(row_count, dtype=torch.float64)
    pixel_errors = (0.8 * complexities - 6 + 0.1 * torch.randn(row_count)).exp()
    features = 5 + torch.randn(row_count, 500) * torch.linspace(1, 30, 500)
    return Measurements(complexities, pixel_errors, features)


def test_error_is_independent_of_complexity_and_weighs_both_terms_equally():
    model, rows = ErrorModel.fit(create_rows(1_000)), create_rows(1_000, seed=1)
    log_errors = model.compute_errors(rows).log()
    assert model.slope.item() == pytest.approx(0.8, abs=0.02)
    assert log_errors.median().item() == pytest.approx(0, abs=0.01)
    correlations = torch.stack([log_errors, rows.complexities_N, *model.compute_terms(rows)])
    assert correlations.corrcoef()[0, 1:].tolist() == pytest.approx([0, 0.71, 0.71], abs=0.08)


def test_either_term_raises_the_error_above_the_reference_maximum():
    rows = create_rows(200)
    model, largest_error = ErrorModel.fit(rows), compute_cross_fitted_errors(rows).max()
    for changes in (
        {"pixel_errors_N": 3 * rows.pixel_errors_N},
        {"feature_errors_NW": rows.feature_errors_NW + 5},
        # Noise, whose error a line through the reference's would predict.
        {"complexities_N": rows.complexities_N + 4, "pixel_errors_N": 25 * rows.pixel_errors_N},
    ):
        assert model.compute_errors(rows._replace(**changes)).median() > largest_error


def test_cross_fitted_errors_are_distributed_as_those_of_new_rows():
    rows = create_rows(40)
    model = ErrorModel.fit(rows)
    new_errors = model.compute_errors(create_rows(2_000, seed=1)).log()
    bias = (compute_cross_fitted_errors(rows).log().mean() - new_errors.mean()) / new_errors.std()
    in_sample_bias = (
        model.compute_errors(rows).log().mean() - new_errors.mean()
    ) / new_errors.std()
    assert abs(bias) < 0.4
    assert in_sample_bias < -1


def test_identical_rows_give_finite_errors():
    rows = Measurements(torch.zeros(20).double(), torch.zeros(20).double(), torch.zeros(20, 8))
    assert compute_cross_fitted_errors(rows).tolist() == pytest.approx([1] * 20)
    assert (
        ErrorModel.fit(rows)
        .compute_errors(create_rows(5)._replace(feature_errors_NW=torch.ones(5, 8)))
        .isfinite()
        .all()
    )


def test_complexity_counts_bits_of_texture_and_ignores_straight_edges():
    _, edge, checkerboard = images = torch.full((3, 1, 8, 8), -1.0)
    edge[..., 4:] = checkerboard[:, ::2, ::2] = checkerboard[:, 1::2, 1::2] = 1
    assert compute_complexity(images).tolist() == [0, 0, 8]
