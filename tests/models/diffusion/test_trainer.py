"""Checkpoints and micro-batches of the training loop."""

import pytest
import safetensors.torch
import torch

from scanner.models.batch_size import OUT_OF_MEMORY_WARNING
from scanner.models.diffusion.base import DenoiserBatch, use_fixed_seed
from scanner.models.diffusion.feature_denoiser import FeatureDenoiser
from scanner.models.diffusion.stable_diffusion import StableDiffusionDenoiser
from scanner.models.diffusion.trainer import Trainer
from tests.models.support import get_warnings


def test_training_resumes_exactly_and_leaves_the_base_model_frozen(tiny_pipeline):
    torch.manual_seed(0)
    rows = DenoiserBatch(torch.rand(16, 3, 16, 16), torch.randn(16, 16), torch.arange(16))

    def create_denoiser():
        with use_fixed_seed():
            denoiser = StableDiffusionDenoiser(16, tiny_pipeline)
        denoiser.condition.fit(rows.embeddings_ND)
        return denoiser

    untrained, baseline, resumed = (create_denoiser() for _ in range(3))
    baseline_trainer = Trainer(baseline, rows.select_rows, 16, 3)
    for step in range(6):
        if step == 3:
            checkpoint = safetensors.torch.save(baseline_trainer.create_checkpoint())
        baseline_trainer.run_step()
    resumed_trainer = Trainer(resumed, rows.select_rows, 16, 3)
    resumed_trainer.load_checkpoint(safetensors.torch.load(checkpoint), 3)
    for _ in range(3):
        resumed_trainer.run_step()
    torch.testing.assert_close(resumed.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    initial_weights = untrained.state_dict()
    changed_modules = {
        ".".join(key.split(".")[:2])
        for key, tensor in baseline.state_dict().items()
        if not tensor.equal(initial_weights[key])
    }
    assert changed_modules == {"trainable_modules.control", "trainable_modules.tokens"}
    stored_prefixes = {key.partition(".")[0] for key in safetensors.torch.load(checkpoint)}
    assert stored_prefixes == {"weights", "optimiser"}


def test_out_of_memory_accumulates_the_same_gradient_over_micro_batches(caplog):
    torch.manual_seed(0)
    rows = DenoiserBatch(torch.randn(100, 64), torch.randn(100, 16), torch.arange(100))

    def train_one_step(max_row_count):
        def check_memory(gradient):
            if len(gradient) > max_row_count:
                raise torch.OutOfMemoryError

        with use_fixed_seed():
            denoiser = FeatureDenoiser(64, 16)
        denoiser.condition.fit(rows.embeddings_ND)
        # It fails late in the backward pass, after other weights have received gradients.
        denoiser.network.modulate.register_forward_hook(
            lambda _, __, output: output.register_hook(check_memory) and None
        )
        loss = Trainer(denoiser, rows.select_rows, 100, 3).run_step()
        return loss, [weight.grad for weight in denoiser.parameters()]

    expected = train_one_step(100)
    assert get_warnings(caplog) == []
    torch.testing.assert_close(train_one_step(40), expected, rtol=1e-5, atol=1e-7)
    assert get_warnings(caplog) == [OUT_OF_MEMORY_WARNING]
    with pytest.raises(torch.OutOfMemoryError):
        train_one_step(0)
