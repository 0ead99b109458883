"""Detects an image that belongs to none of the `--classes`.

    score = negative_score / its std + 0.35 · log(recon_error) / its std

The negative labels detect a semantic shift, such as a flower among animals. The denoiser detects a
shift in style, such as a texture or a drawing. MCM adds nothing to these two.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from scanner.checks.base import Check, CheckInputs, FitInputs, Score
from scanner.checks.tensors import TensorDict

if TYPE_CHECKING:
    from torch import Tensor

TERM_COEFFICIENTS = (1.0, 0.35)
WEIGHT = 120  # about three quarters of the total weight of all checks


class UnknownClassCheck(Check):
    """Scores a weighted sum of the negative-label score and the reconstruction error."""

    name = "image_class"
    modality = "image"
    reasons: Mapping[str, str] = {
        "image_unknown_class": "The image appears to show none of the classes."
    }
    required_modalities = ("image",)
    required_metrics = ("negative_score", "recon_error")

    def fit(self, inputs: FitInputs) -> TensorDict:
        std = _stack_terms(inputs)[inputs.inlier_masks["image"]].std(0).clamp(min=1e-9)
        return {"weights": std.new_tensor(TERM_COEFFICIENTS) / std}

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        values_N = _stack_terms(inputs) @ params["weights"]
        return [Score("image_unknown_class", values_N, WEIGHT, is_named=False)]


def _stack_terms(inputs: CheckInputs) -> Tensor:
    import torch

    return torch.stack([inputs.metrics["negative_score"], inputs.metrics["recon_error"].log()], 1)


CHECKS = [UnknownClassCheck()]
