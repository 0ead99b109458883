"""Embeds the few images or texts of a query, in the calling process. Imports torch."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from scanner.models.clip.loading import PixelNormalizer, embed_images, embed_tokens, load_open_clip
from scanner.models.clip.preprocessing import create_cropper
from scanner.models.clip.tokenization import Tokenizer
from scanner.models.cuda import find_gpu_error
from scanner.models.weights import ModelSpec, find_current_family, validate_family
from scanner.schema import Floats


class QueryEmbedder:
    """Runs open_clip's own forward pass, which starts sooner than an optimized path.

    Raises:
        RefusedError: The weights of `spec` cannot be located or loaded, or the embeddings that
            were stored with `spec` are normalized.
    """

    def __init__(self, spec: ModelSpec) -> None:
        if find_current_family(spec) == "coca":  # no other family's embeddings have changed
            validate_family(spec, "coca")
        self._device = torch.device("cpu" if find_gpu_error() else "cuda")
        model, transform, tokenizer = load_open_clip(spec)
        self._cropper = create_cropper(model, transform, approximate=spec.allows_approximations)
        self._tokenizer = Tokenizer(tokenizer)
        self._normalizer = PixelNormalizer(model).to(self._device)
        self._model = model.to(self._device)

    @torch.inference_mode()
    def embed_images(self, images: Sequence[Image.Image]) -> Floats:
        """Return one raw embedding for each RGB image."""
        pixels_BHWC = torch.from_numpy(np.stack([*map(self._cropper, images)])).to(self._device)
        inputs_BCHW = self._normalizer(pixels_BHWC).permute(0, 3, 1, 2)
        return _to_float64_array(embed_images(self._model, inputs_BCHW))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Return one raw embedding for each text."""
        tokens_BT = self._tokenizer(texts).to(self._device)
        return _to_float64_array(embed_tokens(self._model, tokens_BT))


def _to_float64_array(embeddings_BD: torch.Tensor) -> Floats:
    return embeddings_BD.cpu().double().numpy()
