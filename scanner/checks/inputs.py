"""The features of a batch of rows, in the form that the checks use.

Shape suffixes, here and in `methods/`: N rows, W a layer's width, L layers, C scores, M bank rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scanner.checks.class_names import ClassList
from scanner.checks.features import RawFeatures, TowerOutputs
from scanner.models.clip.hidden_features import (
    DENOISER_FEATURE_COUNT,
    IMAGE_HIDDEN_FEATURES,
    TEXT_HIDDEN_FEATURES,
)
from scanner.schema import MODALITIES
from scanner.utils.hashing import compute_hash64


@dataclass(frozen=True, kw_only=True)
class ModalityFeatures:
    """The features of a batch's images, or of its captions. A row without any has zeros.

    Attributes:
        present_N: Whether each row has the modality.
        digests_N: A 64-bit hash of each row's content.
        layers: The hidden features, if the model exposes them, and then the embeddings.
        latents_NW: The input of the `clip` latent's denoiser.
    """

    present_N: Tensor
    digests_N: Tensor
    layers: list[Tensor]
    latents_NW: Tensor

    @property
    def embeddings_NW(self) -> Tensor:
        """The raw CLIP embeddings."""
        return self.layers[-1]

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(
            present_N=self.present_N[rows],
            digests_N=self.digests_N[rows],
            layers=[layer[rows] for layer in self.layers],
            latents_NW=self.latents_NW[rows],
        )


class FeatureBatch:
    """A batch of rows, with its vectors as float64 on a device.

    In float32, a score would depend on the batch size.

    Args:
        features: The model's outputs.
        classes: The classes that the labels refer to.

    Attributes:
        table: The feature columns other than the vectors.
        device: The device of all tensors.
        captions: Each row's caption, stripped. A null caption is "".
        modalities: The vectors, by modality.
        labels_N: Each row's index into `classes`, or `NO_CLASS`.
    """

    def __init__(self, features: RawFeatures, classes: ClassList | None = None) -> None:
        self.table = table = features.table
        self.device = device = features.vectors["image"].embeddings_MD.device
        self.captions: list[str] = [(text or "").strip() for text in table["caption"].to_pylist()]
        digests = {
            "image": table["image_digest"].fill_null(0).to_numpy(),
            "caption": [compute_hash64(text.lower().encode()) for text in self.captions],
        }
        self.modalities = {
            name: build_modality_features(name, features.vectors[name], np.asarray(digests[name]))
            for name in MODALITIES
        }
        labels = (classes or ClassList()).resolve_labels(
            table["label"].to_pylist(), table["label_name"].to_pylist()
        )
        self.labels_N = torch.tensor(labels, dtype=torch.int64, device=device)

    def __len__(self) -> int:
        return len(self.table)

    def get_float_column(self, name: str) -> Tensor:
        """Return a numeric column of `table` as float64 on `device`, with NaN for NULL."""
        return torch.tensor(self.table[name].to_numpy().astype(np.float64), device=self.device)

    def to_bool_tensor(self, values: ArrayLike) -> Tensor:
        """Return `values` as booleans on `device`."""
        return torch.tensor(np.asarray(values, bool), device=self.device)


def build_modality_features(
    modality: str, outputs: TowerOutputs, digests_N: NDArray[np.int64]
) -> ModalityFeatures:
    """Convert one tower's outputs to float64, with zeros in the rows that lack `modality`."""
    present_N = torch.tensor(outputs.present_N, device=outputs.embeddings_MD.device)

    def expand_rows(matrix_MW: Tensor) -> Tensor:
        if len(matrix_MW) == len(present_N):
            return matrix_MW.double()
        matrix_NW = matrix_MW.new_zeros(len(present_N), matrix_MW.shape[1])
        matrix_NW[present_N] = matrix_MW
        return matrix_NW.double()

    hidden, embeddings = expand_rows(outputs.hidden_features_MW), expand_rows(outputs.embeddings_MD)
    feature_count = len(IMAGE_HIDDEN_FEATURES if modality == "image" else TEXT_HIDDEN_FEATURES)
    width = hidden.shape[1] // feature_count
    # Both towers have the leading hidden features. Only the denoiser uses the image tower's others.
    hidden_layers = hidden.chunk(feature_count, dim=1)[: len(TEXT_HIDDEN_FEATURES)] if width else ()
    return ModalityFeatures(
        present_N=present_N,
        digests_N=torch.tensor(digests_N, dtype=torch.int64, device=present_N.device),
        layers=[*hidden_layers, embeddings],
        latents_NW=hidden[:, -DENOISER_FEATURE_COUNT * width :] if width else embeddings,
    )
