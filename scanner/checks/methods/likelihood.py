"""Detects rows with a low likelihood under the reference, at any depth of a tower.

For each layer, score = log ‖y‖², where y is the layer's whitened features. This is W-CLIP's
likelihood (arXiv 2505.06934), applied to the hidden layers too, because the embedding is trained to
be invariant to image degradations.
"""

from collections.abc import Mapping
from typing import Literal

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.common_reasons import CAPTION_UNLIKELY, IMAGE_STRANGE
from scanner.checks.tensors import TensorDict


class LikelihoodCheck(Check):
    """Scores the Mahalanobis distance of each layer of one modality.

    Args:
        modality: The modality to check.
        reason: One entry: the reason and its description.
        weight: The total weight, which the layers share equally.
    """

    def __init__(
        self, modality: Literal["image", "caption"], reason: Mapping[str, str], weight: float
    ) -> None:
        self.name = f"{modality}_likelihood"
        self.modality = modality
        self.reasons = reason
        self.required_modalities = (modality,)
        self._weight = weight

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        (modality,), (reason,) = self.required_modalities, self.reasons
        layer_scores = inputs.whitened[modality].distances_NL.log().unbind(1)
        weight = self._weight / len(layer_scores)
        return [Score(reason, values_N, weight, is_named=False) for values_N in layer_scores]


CHECKS = [
    LikelihoodCheck("image", IMAGE_STRANGE, 0.15),
    LikelihoodCheck("caption", CAPTION_UNLIKELY, 1),
]
