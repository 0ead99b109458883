"""Computes the features of training examples as a scan does, and caches them."""

from collections.abc import Callable
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from scanner.models.clip.embedder import Embedder
from scanner.models.weights import ModelSpec

BATCH_SIZE = 20


class FeatureCache:
    """A model's image features, in one file for each list of images.

    Args:
        spec: The model.
        directory: The cache, which must be emptied when a source or a variant changes.
    """

    def __init__(self, spec: ModelSpec, directory: Path) -> None:
        self._spec, self._directory = spec, directory / spec.name
        self._directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def embedder(self) -> Embedder:
        """The model, which is loaded on first use."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return Embedder(self._spec, device, torch.get_num_threads())

    def get_features(
        self, name: str, row_count: int, render_image: Callable[[int], Image.Image]
    ) -> NDArray[np.float32]:
        """Return the embedding and hidden features of the first `row_count` images of a list."""
        path = self._directory / f"{name}.npy"
        chunks = [np.load(path)] if path.exists() else []
        missing_indices = range(sum(map(len, chunks)), row_count)
        for indices in batched(missing_indices, BATCH_SIZE):
            pixels = np.stack([self.embedder.cropper(render_image(index)) for index in indices])
            crops = torch.from_numpy(pixels[:, : pixels.shape[2]])
            chunks.append(self.embedder.encoder.encode_images(crops)().cpu().numpy())
        features_NW = np.concatenate(chunks)
        if missing_indices:
            np.save(path, features_NW)
        return features_NW[:row_count]
