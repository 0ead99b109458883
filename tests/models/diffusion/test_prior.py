"""Resolving `--prior`, and the denoiser that starts from it."""

import json

import pytest
import safetensors.torch
import torch

import scanner
from scanner.checks.reference.config import FitOptions
from scanner.models.diffusion.base import DenoiserBatch
from scanner.models.diffusion.pixel_denoiser import PixelDenoiser
from scanner.models.diffusion.prior_spec import resolve_prior
from scanner.models.diffusion.trainer import Trainer
from tests.models.diffusion.support import add_to_hub_cache, build_tiny_prior


def create_rows(channel_count=3):
    generator = torch.Generator().manual_seed(0)
    inputs = 2 * torch.rand(8, channel_count, 16, 16, generator=generator) - 1
    return DenoiserBatch(inputs, torch.randn(8, 16, generator=generator), torch.arange(8))


def load_denoiser(name):
    denoiser = PixelDenoiser(16, resolve_prior(str(name)), load_prior=True)
    denoiser.condition.fit(create_rows().embeddings_ND)
    return denoiser


def flatten_directory(directory):
    for path in [*directory.glob("*/*")]:
        path.rename(directory / path.name)


@pytest.mark.parametrize("is_on_hub", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("use_safetensors", [False, True])
def test_untrained_denoiser_predicts_as_its_prior(
    tmp_path, monkeypatch, is_on_hub, is_flat, use_safetensors
):
    pipeline, name = build_tiny_prior(), tmp_path / "prior"
    pipeline.save_pretrained(name, safe_serialization=use_safetensors)
    if is_flat:
        flatten_directory(name)
    if is_on_hub:
        add_to_hub_cache(name, tmp_path, monkeypatch)
        name = "some/pipeline"
    denoiser, rows, timesteps = load_denoiser(name), create_rows(), torch.arange(8) * 100
    actual = denoiser.predict(rows.inputs, timesteps, denoiser.condition(rows.embeddings_ND))
    torch.testing.assert_close(actual, pipeline.unet(rows.inputs, timesteps).sample)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_exact_prediction_has_no_loss_and_no_error(tmp_path, prediction_type):
    pipeline, rows = build_tiny_prior(prediction_type), create_rows()
    pipeline.save_pretrained(tmp_path)
    denoiser = load_denoiser(tmp_path)

    def predict_exactly(noisy, timesteps, _):
        alphas = pipeline.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        noise = (noisy - alphas.sqrt() * rows.inputs) / (1 - alphas).sqrt()
        velocity = alphas.sqrt() * noise - (1 - alphas).sqrt() * rows.inputs
        return {"epsilon": noise, "v_prediction": velocity, "sample": rows.inputs}[prediction_type]

    denoiser.predict = predict_exactly
    assert denoiser.compute_loss(rows, torch.Generator().manual_seed(0)) < 1e-8
    assert denoiser.reconstruct(rows)[1].max() < 1e-8


def test_fine_tuning_resumes_exactly_and_learns_the_conditioning(tmp_path):
    build_tiny_prior(in_channels=1, out_channels=2).save_pretrained(tmp_path)  # a learned variance
    rows, denoisers = create_rows(1), [load_denoiser(tmp_path) for _ in range(3)]
    untrained, baseline, resumed = denoisers
    baseline_trainer, resumed_trainer = (Trainer(x, rows.select_rows, 8, 4) for x in denoisers[1:])
    baseline_trainer.run_step()
    checkpoint = safetensors.torch.save(baseline_trainer.create_checkpoint())
    resumed_trainer.load_checkpoint(safetensors.torch.load(checkpoint), 1)
    for trainer in [baseline_trainer, resumed_trainer] * 3:
        trainer.run_step()
    torch.testing.assert_close(resumed.state_dict(), baseline.state_dict(), rtol=0, atol=0)

    def get_largest_change(name):
        old, new = (x.trainable_modules[name].state_dict() for x in (untrained, baseline))
        return max((new[key] - old[key]).abs().max() for key in old)

    assert 0 < 10 * get_largest_change("unet") < get_largest_change("project")
    other_condition = rows._replace(embeddings_ND=rows.embeddings_ND.flip(0))
    assert not baseline.reconstruct(rows)[1].equal(baseline.reconstruct(other_condition)[1])


def test_noise_level_follows_the_resolution(tmp_path):
    def get_timestep_and_ratio(side):
        (pipeline := build_tiny_prior(sample_size=side)).save_pretrained(tmp_path)
        (level,) = load_denoiser(tmp_path).noise_levels
        alpha = pipeline.scheduler.alphas_cumprod[timestep := round(1000 * level)].item()
        return timestep, ((1 - alpha) / alpha) ** 0.5

    (timestep, noise_ratio), (_, large_noise_ratio) = (
        get_timestep_and_ratio(32),
        get_timestep_and_ratio(256),
    )
    assert timestep == 200
    assert large_noise_ratio / 8 == pytest.approx(noise_ratio, rel=0.01)


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "are scheduler, unet, vqvae"),
        ("model_index.json", None, "has no model_index.json"),
        ("model_index.json", "[", "has an invalid model_index.json"),
        ("unet/config.json", "[]", "has an invalid unet/config.json"),
        ("unet/config.json", {"_class_name": "UNet1DModel"}, "is a UNet1DModel"),
        ("unet/config.json", {"num_class_embeds": 10}, "already conditioned on a class"),
        ("unet/config.json", {"time_embedding_type": "fourier"}, "discrete timesteps"),
        ("unet/config.json", {"in_channels": 4, "out_channels": 4}, "neither grayscale nor RGB"),
        ("unet/config.json", {"sample_size": [16, 32]}, "not that of a square image"),
        ("unet/config.json", {"sample_size": None}, "not that of a square image"),
        ("unet/config.json", {"layers_per_block": 2}, "it has no weight"),
        ("unet/diffusion_pytorch_model.safetensors", None, "has no unet/diffusion_pytorch_model"),
        ("unet/diffusion_pytorch_model.safetensors", "truncated", "Cannot load the prior"),
        ("scheduler/scheduler_config.json", '{"_class_name": "Sde"}', "its Sde does not have"),
    ],
)
def test_unusable_prior_is_refused(tmp_path, file_name, changes, message):
    build_tiny_prior().save_pretrained(tmp_path)
    path = tmp_path / file_name
    if isinstance(changes, dict):
        changes = json.dumps(json.loads(path.read_text()) | changes)
    path.write_text(changes) if changes else path.unlink()
    with pytest.raises(scanner.RefusedError, match=message):
        load_denoiser(tmp_path)


def test_prior_is_identified_by_its_content_and_stored_with_the_options(tmp_path):
    build_tiny_prior().save_pretrained(tmp_path)
    options = FitOptions.parse(latent="pixels", prior=tmp_path).apply_defaults(has_gpu=False)
    assert FitOptions.model_validate_json(options.model_dump_json()) == options
    assert (options.epochs, options.denoiser_input_spec) == (1, ("RGB", 16))
    build_tiny_prior("sample").save_pretrained(tmp_path)
    other_options = FitOptions.parse(latent="pixels", prior=tmp_path).apply_defaults(has_gpu=False)
    assert other_options.image_denoiser_config.identity != options.image_denoiser_config.identity
    assert other_options.describe_explicit_options() != options.describe_explicit_options()
    with pytest.raises(scanner.RefusedError, match="have changed since"):
        options.prior.locate_weights()
