"""A tiny DDPM, and a hub cache that holds a pipeline."""

import shutil

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

TINY_UNET_CONFIG = {
    "sample_size": 16,
    "block_out_channels": (16, 16),
    "down_block_types": ("DownBlock2D",) * 2,
    "up_block_types": ("UpBlock2D",) * 2,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def build_tiny_prior(prediction_type="epsilon", **unet_overrides):
    """Return a pipeline with random weights."""
    torch.manual_seed(0)
    unet = UNet2DModel(**TINY_UNET_CONFIG | unet_overrides)
    return DDPMPipeline(unet, DDPMScheduler(prediction_type=prediction_type))


def add_to_hub_cache(directory, cache_directory, monkeypatch):
    """Serve `directory` offline as `some/pipeline`, and return the file that names its commit."""
    repository, commit = cache_directory / "models--some--pipeline", "c0ffee12" * 5
    shutil.copytree(directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository / "refs/main"
