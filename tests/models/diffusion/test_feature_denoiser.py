"""The denoiser of the `clip` latent, on synthetic features."""

from dataclasses import replace

import pytest
import torch

from scanner.checks.inputs import ModalityFeatures
from scanner.checks.metrics.reconstruction import ReconstructionMetric, fit_denoisers
from scanner.checks.tensors import to_float64
from scanner.models.diffusion.base import DenoiserBatch
from scanner.models.diffusion.feature_denoiser import FeatureDenoiser


def generate_features(row_count, seed, basis_seed=0):
    """Return features near a 4-dimensional subspace, and embeddings that reveal 2 coordinates."""
    basis = torch.randn(4, 64, generator=torch.Generator().manual_seed(basis_seed))
    torch.manual_seed(seed)
    coordinates = torch.randn(row_count, 4)
    embeddings = torch.cat([coordinates[:, :2], 0.1 * torch.randn(row_count, 14)], 1) + 3
    return ModalityFeatures(
        present_N=torch.ones(row_count, dtype=torch.bool),
        digests_N=torch.randint(-(2**62), 2**62, (row_count,)),
        layers=[embeddings.double()],
        latents_NW=(coordinates @ basis + 0.1 * torch.randn(row_count, 64)).double(),
    )


def test_feature_denoiser_generalizes_and_uses_its_condition():
    train_rows, test_rows = generate_features(400, 1), generate_features(400, 2)
    compute_errors = ReconstructionMetric(to_float64(fit_denoisers(train_rows))).compute_errors
    test_errors = compute_errors(test_rows)

    assert 0.85 < compute_errors(train_rows).mean() / test_errors.mean() < 1.15
    other_subspace = generate_features(400, 3, basis_seed=1)
    assert compute_errors(other_subspace).median() > 3 * test_errors.median()
    wrong_condition = replace(test_rows, layers=[test_rows.embeddings_NW.flip(0)])
    assert compute_errors(wrong_condition).mean() > 1.2 * test_errors.mean()
    indices = torch.randperm(400)[:37]
    torch.testing.assert_close(
        compute_errors(test_rows[indices]), test_errors[indices], rtol=0, atol=1e-12
    )
    other_noise = replace(test_rows, digests_N=test_rows.digests_N + 2)
    assert (compute_errors(other_noise) != test_errors).all()


def test_error_of_a_zero_output_follows_from_the_noise_schedule():
    denoiser = FeatureDenoiser(4096, 16)
    denoiser.network.basis.data.zero_()
    batch = DenoiserBatch(torch.full((8, 4096), 2.0), torch.ones(8, 16), torch.arange(8) * 10_000)
    alpha_bar = torch.tensor([0.5, 0.7]).add(0.008).div(1.008).mul(torch.pi / 2).cos() ** 2
    expected = (4 * (1 - alpha_bar) ** 2 + alpha_bar * (1 - alpha_bar)).mean().item()
    assert denoiser.reconstruct(batch)[1].mean().item() == pytest.approx(expected, rel=0.02)
