"""Generates an image from a raw CLIP embedding, with Stable unCLIP. Imports torch."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from scanner.errors import RefusedError, describe_error
from scanner.models.cuda import find_gpu_error
from scanner.models.hub import download_file, is_hub_name
from scanner.schema import Floats

NORMALIZER_CONFIG = "image_normalizer/config.json"
DOWNLOAD_HINT = "Copy the hub cache from a machine that has it, or pass a directory as --decoder."


class UnclipDecoder:
    """A Stable unCLIP pipeline, on the GPU if there is one.

    Args:
        name: A hub repository, or the path of a pipeline directory.
        embedding_size: The size of the embeddings to decode.

    Raises:
        RefusedError: The pipeline cannot be loaded, or takes embeddings of another size.
    """

    def __init__(self, name: str, embedding_size: int) -> None:
        source, config_path = _locate_config(name)
        try:
            expected_size = json.loads(config_path.read_bytes())["embedding_dim"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RefusedError(
                f"{name} is not a Stable unCLIP pipeline in the diffusers format. "
                f"Cannot read {NORMALIZER_CONFIG}: {describe_error(error)}"
            ) from error
        if expected_size != embedding_size:  # checked before gigabytes of weights are downloaded
            raise RefusedError(
                f"{name} decodes embeddings of {expected_size} dimensions, and the reference's "
                f"have {embedding_size}. Use a reference fitted with the decoder's CLIP model, "
                "which is ViT-L-14 for the default decoder."
            )
        self._pipeline = _load_pipeline(source)

    def generate_image(self, embedding_D: Floats, seed: int) -> Image.Image:
        """Return the image for a raw embedding, with the noise that `seed` determines."""
        pipeline = self._pipeline
        output = pipeline(
            image_embeds=torch.tensor(embedding_D[None]).to(pipeline.device, pipeline.dtype),
            generator=torch.Generator().manual_seed(seed),
        )
        image: Image.Image = output.images[0]
        return image

    @torch.inference_mode()
    def embed_image(self, image: Image.Image) -> Floats:
        """Return the raw embedding of `image` from the pipeline's own CLIP model."""
        pipeline = self._pipeline
        pixels = pipeline.feature_extractor(images=image, return_tensors="pt").pixel_values
        output = pipeline.image_encoder(pixels.to(pipeline.device, pipeline.dtype))
        return np.asarray(output.image_embeds[0].cpu().double())


def _locate_config(name: str) -> tuple[str, Path]:
    """Return the argument for `from_pretrained`, and the local path of `NORMALIZER_CONFIG`."""
    if name and (directory := Path(name).expanduser()).is_dir():
        return str(directory), directory / NORMALIZER_CONFIG
    if not is_hub_name(name):
        raise RefusedError(f"--decoder {name} is neither a directory nor a hub name.")
    return name, download_file(name, (NORMALIZER_CONFIG,), None, DOWNLOAD_HINT).path


def _load_pipeline(source: str) -> Any:
    if find_spec("transformers") is None:
        raise RefusedError("--decoder needs transformers: pip install '.[decoder]'.")
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    use_gpu = not find_gpu_error()
    try:
        pipeline = diffusers.StableUnCLIPImg2ImgPipeline.from_pretrained(
            source,
            dtype=torch.float16 if use_gpu else torch.float32,
            use_safetensors=True,
            low_cpu_mem_usage=False,  # True would require the accelerate package
        )
    except Exception as error:  # diffusers raises arbitrary types for a bad config or checkpoint
        raise RefusedError(f"Cannot load the pipeline {source}: {describe_error(error)}") from error
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to("cuda" if use_gpu else "cpu")
