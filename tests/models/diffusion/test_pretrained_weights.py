"""The real DDPM and Stable Diffusion's real autoencoder, on the denoisers' own code paths."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.tiny_model import save_tiny_pipeline
from scanner.data.sample_images import read_sample_image
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.models.diffusion.pixel_denoiser import PixelDenoiser
from scanner.models.diffusion.prior_spec import EXAMPLE_PRIOR, resolve_prior
from scanner.models.diffusion.reconstructor import build_batch
from scanner.models.diffusion.stable_diffusion import StableDiffusionDenoiser
from scanner.models.diffusion.stable_diffusion_spec import resolve_stable_diffusion
from scanner.schema import to_vector_column

pytestmark = pytest.mark.slow


def load_cat(side):
    image = Image.open(io.BytesIO(read_sample_image("chelsea.png")))
    columns = {
        "picture": [DenoiserInputSpec("RGB", side).encode_image(image)],
        "image_embedding": to_vector_column(np.ones((1, 16), np.float32), np.ones(1, bool)),
        "image_digest": [0],
    }
    return build_batch(pa.table(columns), torch.device("cpu"))


@torch.no_grad()
def test_cifar_prior_removes_most_of_the_noise():
    prior = resolve_prior(EXAMPLE_PRIOR)
    _, squared_errors = PixelDenoiser(16, prior, load_prior=True).reconstruct(load_cat(prior.side))
    assert squared_errors.mean() < 0.03  # random weights give 0.36, and the mean value 0.1


@torch.no_grad()
def test_autoencoder_gives_unit_scale_latents_and_inverts_them(tmp_path):
    save_tiny_pipeline(tmp_path, sample_size=12)
    for name in ("config.json", "diffusion_pytorch_model.safetensors"):
        shutil.copyfile(hf_hub_download("stabilityai/sd-vae-ft-mse", name), tmp_path / "vae" / name)
    pipeline = resolve_stable_diffusion(str(tmp_path))
    denoiser, inputs = StableDiffusionDenoiser(16, tmp_path), load_cat(pipeline.side).inputs
    latents = denoiser.encode(inputs)
    assert (inputs.shape, latents.shape) == ((1, 3, 96, 96), (1, 4, 12, 12))
    assert 0.6 < latents.std() < 1.4  # the noise schedule assumes about 1
    peak_signal_to_noise = 10 * (4 / (denoiser.decode(latents) - inputs).square().mean()).log10()
    assert peak_signal_to_noise > 23  # as for COCO photos of this size
