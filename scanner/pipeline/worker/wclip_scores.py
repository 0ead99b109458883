"""Computes the W-CLIP columns of `scores` and `embeddings`, and `clip_score`, on a device."""

import math
from collections.abc import Mapping

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from scanner.checks.inputs import FeatureBatch, ModalityFeatures
from scanner.checks.reference.whitening import Whitening
from scanner.checks.tensors import to_float_column
from scanner.schema import SCORE_DECIMALS, to_nullable_column, to_vector_column

FLOAT16_MAX = torch.finfo(torch.float16).max


class WclipScorer:
    """Keeps a reference's whitenings, by modality, on `device`."""

    def __init__(self, whitenings: Mapping[str, Whitening], device: torch.device) -> None:
        self._whitenings = whitenings
        self._params = {
            modality: (
                torch.tensor(whitening.mean, device=device),
                torch.tensor(whitening.matrix, device=device),
            )
            for modality, whitening in whitenings.items()
        }

    def compute_columns(self, batch: FeatureBatch) -> dict[str, pa.Array]:
        """Return the columns by name. A modality that a row or the reference lacks is NULL."""
        cosines_N = compute_cosines(batch.modalities["image"], batch.modalities["caption"])
        columns = {"clip_score": to_float_column(cosines_N)}
        for modality, features in batch.modalities.items():
            present_N = features.present_N.cpu().numpy()
            arrays = [pa.nulls(len(present_N))] * 3
            if modality in self._whitenings and present_N.any():
                norms_M, whitened_MD = whiten_embeddings(features, *self._params[modality])
                norms = norms_M.numpy().round(SCORE_DECIMALS)
                log_likelihoods = self._whitenings[modality].compute_log_likelihood(norms)
                arrays = [
                    to_nullable_column(norms, present_N),
                    to_nullable_column(log_likelihoods.round(SCORE_DECIMALS), present_N),
                    to_vector_column(whitened_MD.numpy(), present_N),
                ]
            names = (f"{modality}_{suffix}" for suffix in ("norm", "loglik", "embedding"))
            columns |= zip(names, arrays, strict=True)
        return columns


def whiten_embeddings(
    features: ModalityFeatures, mean: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the present rows' whitened norms, and their whitened float16 vectors, on the CPU."""
    whitened_MD = (features.embeddings_NW[features.present_N] - mean) @ matrix
    return whitened_MD.norm(dim=1).cpu(), whitened_MD.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().cpu()


def compute_cosines(images: ModalityFeatures, captions: ModalityFeatures) -> Tensor:
    """Return the cosine of each row's two raw embeddings, or NaN if the row lacks one."""
    is_paired_N = images.present_N & captions.present_N
    if not is_paired_N.any():
        return torch.full(is_paired_N.shape, math.nan)
    cosines_N = cosine_similarity(images.embeddings_NW, captions.embeddings_NW)
    return cosines_N.where(is_paired_N, math.nan)
