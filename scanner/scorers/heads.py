"""Image classifiers on CLIP's features: a trained linear head, or prompts where there is none.

`scripts/train_scorers` writes the files in `weights/`. Importing this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from scanner.models.weights import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.scorers.base import ScorerModel
    from scanner.scorers.batch import ScorerBatch

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
# An image with a shorter side is upscaled so much that it always looks blurred, and no watermark
# on it is legible.
MIN_DETAIL_SIDE = 128

# Returns float64 logits, with one row for each image and one column for each class.
type Classifier = Callable[[ScorerBatch], Tensor]


def has_trained_heads(spec: ModelSpec) -> bool:
    """Return whether the package has heads that were trained on the features of `spec`."""
    return spec.pinned_name is not None


def load_classifier(
    model: ScorerModel, head_name: str, prompts: Mapping[str, Sequence[str]]
) -> Classifier:
    """Return the trained head `head_name`, or a zero-shot classifier if `model` has no heads.

    Args:
        model: The worker's model.
        head_name: The prefix of the head's tensors.
        prompts: The descriptions of each class, in the order of the head's classes.
    """
    import torch
    from safetensors.torch import load_file

    if not has_trained_heads(model.spec):
        return build_prompt_classifier(model, prompts)
    tensors = load_file(WEIGHTS_DIRECTORY / f"{model.spec.pinned_name}.safetensors")
    weight_WC, bias_C = (
        tensors[f"{head_name}.{name}"].to(model.device, torch.float64)
        for name in ("weight", "bias")
    )

    def compute_logits(batch: ScorerBatch) -> Tensor:
        features_NW = batch.image_embeddings
        if len(weight_WC) > features_NW.shape[1]:
            features_NW = torch.cat([features_NW, batch.hidden_features], 1)
        return bias_C.addmm(features_NW.double(), weight_WC)

    return compute_logits


def build_prompt_classifier(model: ScorerModel, prompts: Mapping[str, Sequence[str]]) -> Classifier:
    """Return a classifier whose probability for a class is the sum over that class's prompts."""
    import torch
    from torch.nn.functional import normalize

    texts = [text for class_texts in prompts.values() for text in class_texts]
    weight_DT = model.spec.logit_scale * normalize(model.embed_prompts(texts).double()).T
    prompt_counts = [*map(len, prompts.values())]

    def compute_logits(batch: ScorerBatch) -> Tensor:
        logits_NT = normalize(batch.image_embeddings.double()) @ weight_DT
        return torch.stack([logits.logsumexp(1) for logits in logits_NT.split(prompt_counts, 1)], 1)

    return compute_logits


def compute_log_odds(logits_N2: Tensor) -> Tensor:
    """Return the log odds of the second of two classes."""
    return logits_N2[:, 1] - logits_N2[:, 0]


def mask_small_images(values_N: Tensor, batch: ScorerBatch) -> Tensor:
    """Return `values_N` with NaN for each image whose shorter side is under `MIN_DETAIL_SIDE`."""
    return values_N.masked_fill(batch.widths.minimum(batch.heights) < MIN_DETAIL_SIDE, float("nan"))
