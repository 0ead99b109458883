"""Detects a caption that does not describe its image.

The score is CLIP's contrastive loss for the pair, with the reference's other rows as negatives. For
unit embeddings i and c, and the model's logit scale t:

    score = log Σₖ exp(t·i·cₖ) + log Σₖ exp(t·iₖ·c) − 2t·i·c

So a generic image or caption, which has a low cosine with everything, does not raise the score.

The check applies to English, and to any other covered language that the model can read: one in
which most pairs have a lower loss than nearly all shuffled pairs. With a multilingual model, it
also applies to `ModelSpec.readable_languages`, whether or not the reference covers them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from scanner.checks.base import DUPLICATE_COSINE, Check, CheckInputs, FitInputs, Score
from scanner.checks.caption_languages import (
    ENGLISH,
    decode_languages,
    encode_languages,
    find_covered_rows,
    match_languages,
)
from scanner.checks.logit_scale import decode_logit_scale, encode_logit_scale
from scanner.checks.tensors import TensorDict, to_float64

if TYPE_CHECKING:
    from torch import Tensor

WEIGHT = 4.5
MAX_SAMPLED_PAIRS = 500  # for the median losses of matched and of shuffled pairs
# A language is readable if the first quantile is below the second.
MATCHED_LOSS_QUANTILE = 0.75
SHUFFLED_LOSS_QUANTILE = 0.01


class PairMismatchCheck(Check):
    """Scores the contrastive loss of an image and its caption."""

    name = "pair"
    modality = "pair"
    reasons: Mapping[str, str] = {
        "pair_mismatch": "The caption does not appear to describe the image."
    }
    required_modalities = ("image", "caption")
    selects_languages = True

    def fit(self, inputs: FitInputs) -> TensorDict:
        import torch

        images_NW, captions_NW = _normalize_embeddings(inputs)
        banks = {
            "image": inputs.build_bank(images_NW[inputs.inlier_masks["image"]]),
            "caption": inputs.build_bank(captions_NW[inputs.inlier_masks["caption"]]),
        } | encode_logit_scale(inputs.model.logit_scale)
        features = inputs.batch.modalities
        is_pair_N = features["image"].present_N & features["caption"].present_N

        def compute_losses(mask_N: Tensor) -> list[Tensor]:
            """Return the losses of some of the pairs in `mask_N`: matched, and shuffled."""
            pair_indices = (is_pair_N & mask_N).nonzero()[:, 0]
            indices = pair_indices[:: len(pair_indices) // MAX_SAMPLED_PAIRS + 1]
            permutation = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
            return [
                _compute_loss(to_float64(banks), images_NW[indices], captions_NW[rows])
                for rows in (indices, indices[permutation])
            ]

        languages = [
            language
            for language in decode_languages(inputs.whitening_params["caption"])
            if language == ENGLISH
            or _are_separated(*compute_losses(match_languages(inputs.batch, [language])))
        ]
        languages = sorted({*languages, *inputs.model.readable_languages})
        if not languages:
            return {}
        params = banks | encode_languages(languages)
        losses = compute_losses(find_covered_rows(inputs.batch, params))
        return params | {"ends": torch.stack([loss_M.nanmedian() for loss_M in losses])}

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        matched_loss, shuffled_loss = map(float, params["ends"])

        def convert_severity(severity: float) -> float:
            # The two distributions overlap, so severity 0 is well above the matched median.
            return matched_loss + (shuffled_loss - matched_loss) * (0.4 + 0.6 * severity)

        loss_N = _compute_loss(params, *_normalize_embeddings(inputs))
        return [
            Score(
                "pair_mismatch",
                loss_N,
                WEIGHT,
                is_named=False,
                severity_to_score=convert_severity,
                applies_N=find_covered_rows(inputs.batch, params),
            )
        ]


def _are_separated(matched_losses_M: Tensor, shuffled_losses_M: Tensor) -> bool:
    if not len(matched_losses_M):
        return False
    matched_loss = matched_losses_M.nanquantile(MATCHED_LOSS_QUANTILE)
    return bool(matched_loss < shuffled_losses_M.nanquantile(SHUFFLED_LOSS_QUANTILE))


def _normalize_embeddings(inputs: CheckInputs) -> tuple[Tensor, Tensor]:
    from torch.nn.functional import normalize

    features = inputs.batch.modalities
    return normalize(features["image"].embeddings_NW), normalize(features["caption"].embeddings_NW)


def _compute_loss(banks: TensorDict, images_NW: Tensor, captions_NW: Tensor) -> Tensor:
    scale = decode_logit_scale(banks)
    log_partition_N = _compute_log_partition(images_NW, captions_NW, banks["caption"], scale)
    log_partition_N += _compute_log_partition(captions_NW, images_NW, banks["image"], scale)
    return log_partition_N - 2 * scale * (images_NW * captions_NW).sum(1)


def _compute_log_partition(
    anchors_NW: Tensor, positives_NW: Tensor, bank_MW: Tensor, logit_scale: float
) -> Tensor:
    """Return the logsumexp of each anchor's logits with the bank, ignoring its own positive."""
    is_positive_NM = positives_NW @ bank_MW.T > DUPLICATE_COSINE
    cosines_NM = (anchors_NW @ bank_MW.T).masked_fill_(is_positive_NM, 0)
    return cosines_NM.mul_(logit_scale).logsumexp(dim=1)


CHECKS = [PairMismatchCheck()]
