"""Detects images that are far from their nearest neighbors in the reference.

    distance = −(mean cosine of the embedding with its 5 nearest bank vectors, except duplicates)

An out-of-distribution image, such as a drawing among photographs, is seldom extreme in this
distance alone, but also has a low likelihood in the deep layers. So a second score sums the
distance and log ‖y‖² of the two deepest hidden layers, each divided by its standard deviation.

A reference that is adapted to a small set has a `neighbor_count`, and scores only the distance.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from scanner.checks.base import DUPLICATE_COSINE, Check, CheckInputs, FitInputs, Score
from scanner.checks.common_reasons import IMAGE_STRANGE
from scanner.checks.tensors import TensorDict, to_float64

if TYPE_CHECKING:
    from torch import Tensor

NEIGHBOR_COUNT = 5
DEEP_LAYERS = slice(-3, -1)
DISTANCE_WEIGHT = 0.3
COMBINED_WEIGHT = 6.5


class NearestNeighborCheck(Check):
    """Scores the k-nearest-neighbor distance, alone and combined with the deep likelihoods."""

    name = "image_neighbours"
    modality = "image"
    reasons = IMAGE_STRANGE
    required_modalities = ("image",)

    def fit(self, inputs: FitInputs) -> TensorDict:
        from torch.nn.functional import normalize

        inliers_N = inputs.inlier_masks["image"]
        embeddings_NW = inputs.batch.modalities["image"].embeddings_NW[inliers_N]
        mean = embeddings_NW.mean(0)
        params = {"mean": mean, "bank": inputs.build_bank(normalize(embeddings_NW - mean))}
        std = _compute_terms(to_float64(params), inputs)[inliers_N].std(0).clamp(min=1e-9)
        return params | {"spreads": std}

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        terms = _compute_terms(params, inputs)
        if "neighbor_count" in params:
            return [Score("image_strange", terms[:, 0], is_named=False)]
        terms /= params["spreads"]
        return [
            Score("image_strange", terms[:, 0], DISTANCE_WEIGHT, is_named=False),
            Score("image_strange", terms.sum(1), COMBINED_WEIGHT, is_named=False),
        ]


def _compute_terms(params: TensorDict, inputs: CheckInputs) -> Tensor:
    """Return the distance in column 0, and then log ‖y‖² of each deep layer."""
    import torch

    embeddings_NW = inputs.batch.modalities["image"].embeddings_NW
    cosines_NM = torch.nn.functional.normalize(embeddings_NW - params["mean"]) @ params["bank"].T
    neighbor_count = int(params.get("neighbor_count", NEIGHBOR_COUNT))
    top_cosines = cosines_NM.masked_fill_(cosines_NM > DUPLICATE_COSINE, 0).topk(neighbor_count)
    log_distances = inputs.whitened["image"].distances_NL[:, DEEP_LAYERS].log()
    return torch.cat([-top_cosines.values.mean(1, keepdim=True), log_distances], dim=1)


CHECKS = [NearestNeighborCheck()]
