"""The `stable-diffusion` latent: a frozen autoencoder and U-Net, with a trainable ControlNet.

A few tokens computed from the CLIP embedding replace those of the prompt, so the pipeline's text
encoder is never loaded. The ControlNet's conditioning image is zero, since the real image would
leak the target.
"""

from pathlib import Path
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from diffusers.models.controlnets.controlnet import ControlNetModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from torch import Tensor, nn

from scanner.errors import RefusedError, describe_error
from scanner.models.diffusion.base import ConditionProjection, ImageDenoiser

TOKEN_COUNT = 4
GPU_BATCH_SIZE = 8
CONDITION_DIVISOR = 2  # the embedding size divided by the condition size


class StableDiffusionDenoiser(ImageDenoiser):
    """Denoises the latents of Stable Diffusion's autoencoder.

    Args:
        embedding_size: The size of a CLIP embedding.
        directory: A pipeline in the diffusers format.

    Raises:
        RefusedError: The pipeline cannot be loaded.
    """

    noise_levels = (0.1, 0.2, 0.3, 0.4)
    learning_rate = 5e-5
    training_batch_size = 8

    def __init__(self, embedding_size: int, directory: Path) -> None:
        vae, unet, scheduler = _load_components(directory)
        controlnet = ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=(1,), conditioning_channels=1
        )
        for network in (unet, controlnet):
            network.enable_gradient_checkpointing()
        condition_size, width = embedding_size // CONDITION_DIVISOR, unet.config.cross_attention_dim
        token_projection = nn.Sequential(
            nn.Linear(condition_size, TOKEN_COUNT * width),
            nn.Unflatten(1, (TOKEN_COUNT, width)),
            nn.LayerNorm(width),
        )
        condition = ConditionProjection(embedding_size, condition_size)
        super().__init__(scheduler, condition, control=controlnet, tokens=token_projection)
        self.vae: Any = vae.requires_grad_(False)
        self.unet: Any = unet.requires_grad_(False)

    def get_inference_batch_size(self, device: torch.device) -> int:
        return GPU_BATCH_SIZE if device.type == "cuda" else 1

    def encode(self, inputs: Tensor) -> Tensor:
        latents: Tensor = self.vae.encode(inputs).latent_dist.mode().float()
        return latents * float(self.vae.config.scaling_factor)

    def decode(self, latents: Tensor) -> Tensor:
        return torch.as_tensor(self.vae.decode(latents / self.vae.config.scaling_factor).sample)

    def predict(self, noisy: Tensor, timesteps_N: Tensor, condition: Tensor) -> Tensor:
        inputs = (noisy, timesteps_N, self.trainable_modules["tokens"](condition))
        down_residuals, mid_residual = self.trainable_modules["control"](
            *inputs, torch.zeros_like(noisy[:, :1]), return_dict=False
        )
        output = self.unet(
            *inputs,
            down_block_additional_residuals=down_residuals,
            mid_block_additional_residual=mid_residual,
        )
        return torch.as_tensor(output.sample)


def _load_components(directory: Path) -> tuple[Any, Any, Any]:
    # `low_cpu_mem_usage` would require the accelerate package.
    options = {"use_safetensors": True, "low_cpu_mem_usage": False}
    try:
        return (
            AutoencoderKL.from_pretrained(directory, subfolder="vae", **options),
            UNet2DConditionModel.from_pretrained(directory, subfolder="unet", **options),
            DDIMScheduler.from_pretrained(directory, subfolder="scheduler", clip_sample=False),
        )
    except Exception as error:  # diffusers raises arbitrary types for a bad config or checkpoint
        raise RefusedError(
            f"Cannot load the pipeline in {directory}: {describe_error(error)}"
        ) from error
