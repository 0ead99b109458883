"""The `pixels` latent: a U-Net on a small image, from a pretrained DDPM or from scratch."""

from typing import Any

import torch
from diffusers.models.unets.unet_2d import UNet2DModel
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from scanner.errors import RefusedError, describe_error
from scanner.models.diffusion.base import (
    ConditionProjection,
    ImageDenoiser,
    create_cosine_scheduler,
)
from scanner.models.diffusion.config import FROM_SCRATCH_INPUT
from scanner.models.diffusion.prior_spec import PriorSpec

BLOCK_CHANNELS = (32, 64, 64, 128)
PATCH_SIZE = 2  # each 2×2 patch becomes four times the channels, which divides the computation by 4
CONDITION_DIVISOR = 8  # the embedding size divided by the condition size
NEW_WEIGHTS_LEARNING_RATE, PRETRAINED_LEARNING_RATE = 1e-3, 2e-5
# Rows are scored where √((1 − ᾱ) / ᾱ) is this times the image's side. Averaging n×n pixels divides
# the noise by n, so it hides the same structures at any resolution. It is step 200 of 1,000 in
# DDPM's linear schedule at 32 pixels.
NOISE_RATIO_PER_PIXEL = 0.724 / 32
BATCH_PIXEL_COUNTS = {"cpu": 8 * 32**2, "cuda": 128 * 128**2}
MAX_BATCH_SIZE = 128
# diffusers then adds the argument `class_labels` to the timestep's embedding.
CONDITIONING_CONFIG = {"class_embed_type": "identity"}


class PixelDenoiser(ImageDenoiser):
    """Denoises the pixels themselves, so `encode` and `decode` are the identity.

    Args:
        embedding_size: The size of a CLIP embedding.
        prior: The U-Net and schedule to use, or None for a small U-Net with random weights.
        load_prior: Whether to load the prior's weights, which a reference's would replace.

    Raises:
        RefusedError: The prior cannot be loaded.
    """

    learning_rate = NEW_WEIGHTS_LEARNING_RATE
    training_batch_size = 16

    def __init__(self, embedding_size: int, prior: PriorSpec | None, *, load_prior: bool) -> None:
        unet, scheduler = _build_prior(prior, load_prior) if prior else _build_small_unet()
        condition_size = max(embedding_size // CONDITION_DIVISOR, 2)
        projection = nn.Linear(condition_size, unet.time_embedding.linear_2.out_features)
        for parameter in projection.parameters():
            nn.init.zeros_(parameter)  # training starts from the prior's own predictions
        condition = ConditionProjection(embedding_size, condition_size)
        super().__init__(scheduler, condition, unet=unet, project=projection)
        self._is_pretrained, self._patch_size = prior is not None, 1 if prior else PATCH_SIZE
        self._side = prior.side if prior else FROM_SCRATCH_INPUT.size
        signal_fraction = 1 / (1 + (NOISE_RATIO_PER_PIXEL * self._side) ** 2)
        timestep = int((scheduler.alphas_cumprod - signal_fraction).abs().argmin())
        self.noise_levels = (timestep / len(scheduler.alphas_cumprod),)

    def get_inference_batch_size(self, device: torch.device) -> int:
        return min(max(BATCH_PIXEL_COUNTS[device.type] // self._side**2, 1), MAX_BATCH_SIZE)

    def list_parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        if not self._is_pretrained:
            return super().list_parameter_groups()
        return [
            ([*self.trainable_modules["unet"].parameters()], PRETRAINED_LEARNING_RATE),
            ([*self.trainable_modules["project"].parameters()], self.learning_rate),
        ]

    def encode(self, inputs: Tensor) -> Tensor:
        return inputs

    def decode(self, latents: Tensor) -> Tensor:
        return latents

    def predict(self, noisy: Tensor, timesteps_N: Tensor, condition: Tensor) -> Tensor:
        class_embeddings = self.trainable_modules["project"](condition)
        patches = pixel_unshuffle(noisy, self._patch_size)
        output = self.trainable_modules["unet"](patches, timesteps_N, class_embeddings).sample
        # Any further channels are a learned variance, which a single step does not use.
        return pixel_shuffle(output[:, : patches.shape[1]], self._patch_size)


def _build_small_unet() -> tuple[Any, Any]:
    unet = UNet2DModel(
        sample_size=FROM_SCRATCH_INPUT.size // PATCH_SIZE,
        in_channels=3 * PATCH_SIZE**2,
        out_channels=3 * PATCH_SIZE**2,
        block_out_channels=BLOCK_CHANNELS,
        down_block_types=("DownBlock2D",) * len(BLOCK_CHANNELS),
        up_block_types=("UpBlock2D",) * len(BLOCK_CHANNELS),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=32,
        **CONDITIONING_CONFIG,
    )
    for parameter in unet.conv_out.parameters():
        nn.init.zeros_(parameter)
    return unet, create_cosine_scheduler(clip_sample=True)


def _build_prior(prior: PriorSpec, load_weights: bool) -> tuple[Any, Any]:
    path = prior.locate_weights() if load_weights else None
    try:
        scheduler = DDIMScheduler.from_config(
            prior.scheduler_config, clip_sample=True, clip_sample_range=1.0, thresholding=False
        )
        if path is None:
            return UNet2DModel.from_config(prior.unet_config, **CONDITIONING_CONFIG), scheduler
        unet, loading_info = UNet2DModel.from_pretrained(
            path.parent,
            use_safetensors=path.suffix == ".safetensors",
            low_cpu_mem_usage=False,  # it would require the accelerate package
            output_loading_info=True,
            **CONDITIONING_CONFIG,
        )
    except Exception as error:  # diffusers raises arbitrary types for a bad config or checkpoint
        raise RefusedError(f"Cannot load the prior {prior}: {describe_error(error)}") from error
    if missing_keys := loading_info["missing_keys"]:  # diffusers would leave them random
        raise RefusedError(f"Cannot load the prior {prior}: it has no weight {min(missing_keys)}.")
    return unet, scheduler
