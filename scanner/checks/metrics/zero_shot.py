"""Zero-shot classification and out-of-distribution metrics. With cosine s and logit scale t:

    mcm = max softmax(s of each class)          (Ming et al., 2022: one prompt, temperature 1)
    odds of a prompt = exp(t·s) / Σ exp(t·s of each class)
    negative score = log Σ odds of the negative prompts − ⅓·log Σ odds of the positive prompts

As in NegLabel (Jiang et al., 2024) and CSP (Chen et al., 2024), the candidate prompts come from
WordNet, except those nearest to a class. The half with the lowest odds over the reference's images
are negative, and the others are positive. A prompt that is positive because of a single image is
negative for that image, which therefore scores as if it had been left out.
"""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from scanner.checks.base import LOGIT_TOLERANCE
from scanner.checks.class_names import NO_CLASS
from scanner.checks.class_prompts import NEGATIVE_TEMPLATE, PROMPT_TEMPLATES, ClassEmbeddings
from scanner.checks.inputs import ModalityFeatures
from scanner.checks.logit_scale import decode_logit_scale, encode_logit_scale
from scanner.checks.tensors import TensorDict, add_prefix, select_by_prefix

RETAINED_CANDIDATE_FRACTION = 0.85  # the candidates farthest from every class
POSITIVE_WEIGHT = 1 / 3
PART_OF_SPEECH_WEIGHTS = {"nouns": 1 / 3, "adjectives": 2 / 3}
IMAGE_BATCH_SIZE = 256
PROMPT_BATCH_SIZE = 2_048


def build_class_params(prompts_KCD: NDArray[Any], logit_scale: float) -> TensorDict:
    """Return the parameters of every metric but `negative_score`, from the prompts' embeddings."""
    unit_prompts_KCD = normalize(torch.tensor(prompts_KCD), dim=2)
    params = {"photos": unit_prompts_KCD[0].clone(), "classes": normalize(unit_prompts_KCD.mean(0))}
    return params | encode_logit_scale(logit_scale)


def fit_zero_shot(
    images: ModalityFeatures, class_embeddings: ClassEmbeddings, logit_scale: float
) -> TensorDict:
    """Compute the class embeddings, and select the negative prompts.

    Args:
        images: The reference's inliers, on the CPU.
        class_embeddings: The embeddings of the class prompts and the candidate prompts.
        logit_scale: The model's factor from a cosine to a logit.

    Returns:
        The parameters for `compute_zero_shot_metrics`.
    """
    params = build_class_params(class_embeddings.prompts_KCD, logit_scale)
    classes_CD, images_ND = params["classes"], normalize(images.embeddings_NW).float()
    log_partition_N = torch.cat(
        [
            (logit_scale * chunk @ classes_CD.T).logsumexp(1)
            for chunk in images_ND.split(IMAGE_BATCH_SIZE)
        ]
    )
    template_index = PROMPT_TEMPLATES.index(NEGATIVE_TEMPLATE)
    same_template_CD = normalize(torch.tensor(class_embeddings.prompts_KCD[template_index]))
    for part_of_speech, embeddings in class_embeddings.candidates.items():
        chunks = normalize(torch.tensor(embeddings).float()).split(PROMPT_BATCH_SIZE)
        max_cosines_M = torch.cat([(chunk @ same_template_CD.T).amax(1) for chunk in chunks])
        is_retained_M = max_cosines_M <= max_cosines_M.quantile(RETAINED_CANDIDATE_FRACTION)
        candidates_MD = torch.cat(chunks)[is_retained_M]
        chunk_results = []
        for chunk in candidates_MD.split(PROMPT_BATCH_SIZE):
            log_odds_MN = logit_scale * chunk @ images_ND.T - log_partition_N
            top_image_M = log_odds_MN.argmax(1, keepdim=True)
            without_top_M = log_odds_MN.scatter(1, top_image_M, -math.inf).logsumexp(1)
            chunk_results.append((log_odds_MN.logsumexp(1), without_top_M, top_image_M[:, 0]))
        log_odds_M, without_top_M, top_image_M = map(torch.cat, zip(*chunk_results, strict=True))
        candidate_params = {
            "phrases": candidates_MD.half(),
            "negative": log_odds_M <= log_odds_M.median(),
            # The digest of the image without which the prompt is negative, or 0.
            "but_for": images.digests_N[top_image_M] * (without_top_M <= log_odds_M.median()),
        }
        params |= add_prefix(part_of_speech, candidate_params)
    return params


def compute_zero_shot_metrics(
    params: TensorDict, images: ModalityFeatures, labels_N: Tensor
) -> dict[str, Tensor]:
    """Compute the zero-shot metrics of a batch.

    Args:
        params: The result of `fit_zero_shot` or `build_class_params`, as float64.
        images: At least one row.
        labels_N: Each row's class index, or `NO_CLASS`.

    Returns:
        One value per row, by metric name. `label_margin`, the log odds of the most likely other
        class against the label, is NaN for a row without a label.
    """
    chunks = torch.arange(len(labels_N), device=labels_N.device).split(IMAGE_BATCH_SIZE)
    results = [_compute_chunk(params, images[indices], labels_N[indices]) for indices in chunks]
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def _compute_chunk(
    params: TensorDict, images: ModalityFeatures, labels_N: Tensor
) -> dict[str, Tensor]:
    images_ND = normalize(images.embeddings_NW)
    scaled_images_ND = decode_logit_scale(params) * images_ND
    logits_NC = scaled_images_ND @ params["classes"].T
    log_partition_N, max_logits_N = logits_NC.logsumexp(1), logits_NC.amax(1)
    # Classes with the same name, such as ImageNet's two "crane" classes, are one class to CLIP.
    is_top_class_NC = logits_NC >= max_logits_N[:, None] - LOGIT_TOLERANCE
    labels_N1 = labels_N.clamp(min=0)[:, None]
    other_logits_N = logits_NC.scatter(1, labels_N1, -math.inf).amax(1)
    margins_N = other_logits_N - logits_NC.gather(1, labels_N1)[:, 0]
    metrics = {
        "predicted_class": is_top_class_NC.byte().argmax(1).double(),
        "class_probability": (max_logits_N - log_partition_N).exp() * is_top_class_NC.sum(1),
        "mcm": (images_ND @ params["photos"].T).softmax(1).amax(1),
        "label_margin": margins_N.where(labels_N != NO_CLASS, math.nan),
    }
    for part_of_speech, weight in PART_OF_SPEECH_WEIGHTS.items():
        if prompt_params := select_by_prefix(params, part_of_speech):
            scores_N = _compute_negative_score(
                prompt_params, scaled_images_ND, images.digests_N, log_partition_N
            )
            metrics["negative_score"] = metrics.get("negative_score", 0) + weight * scores_N
    return metrics


def _compute_negative_score(
    params: TensorDict, scaled_images_ND: Tensor, digests_N: Tensor, log_partition_N: Tensor
) -> Tensor:
    odds_NM = (scaled_images_ND @ params["phrases"].T).sub_(log_partition_N[:, None]).exp_()
    is_negative_NM = params["negative"] | (params["but_for"] == digests_N[:, None])
    negative_odds_N, positive_odds_N = (
        odds_NM.where(mask_NM, 0).sum(1).clamp(min=1e-100)
        for mask_NM in (is_negative_NM, ~is_negative_NM)
    )
    return negative_odds_N.log() - POSITIVE_WEIGHT * positive_odds_N.log()
