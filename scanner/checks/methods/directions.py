"""Detects each named defect by the direction in which it shifts the whitened features.

    w = mean(y of defective rows) − β · mean(y of their sources)        score = asinh(z / 2)

y concatenates all layers. In raw features, w is Fisher's discriminant: Σ⁻¹ times the mean shift.
β is the least-squares fraction of a source that remains after the corruption. z is w·y in robust
standard deviations of the inliers, and asinh compresses its heavy tail.

The mean direction of the synthetic corruptions detects defects that have no direction of their own.
A row gets a specific defect's reason only from the severity `runner.MIN_NAMED_SEVERITY`, and if
`image_reasons` or `caption_reasons` confirms it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

from scanner.checks.base import Check, CheckInputs, DefectExamples, FitInputs, Score
from scanner.checks.caption_reasons import confirm_caption_reason
from scanner.checks.common_reasons import CAPTION_UNLIKELY, EXPOSURE_REASONS, IMAGE_STRANGE
from scanner.checks.image_reasons import confirm_image_reason, find_contradicted_rows
from scanner.checks.tensors import TensorDict

if TYPE_CHECKING:
    from torch import Tensor

    from scanner.checks.inputs import FeatureBatch

# Returns `Score.name_applies_N` from the batch, a reason, and each row's severity of that defect.
type ReasonConfirmer = Callable[[FeatureBatch, str, Tensor], Tensor | None]

MIN_EXAMPLE_COUNT = 3
ASINH_SCALE = 2.0
# Most defects are so far from clean rows that they need few false alarms. These are closer.
REASON_WEIGHTS = {
    "image_noisy": 0.5,
    "image_blocky": 0.6,
    "image_washed_out": 0.8,
    "image_watermarked": 2.2,
    "image_sideways": 2.5,
    "image_upside_down": 4.0,
    "image_false_colours": 2.0,
    "image_altered": 1.5,
    "caption_scrambled": 5.0,
    "caption_prose": 2.0,
}
DEFAULT_WEIGHT = 0.1
CUSTOM_REASON_WEIGHT = 5.0
MEAN_DIRECTION_WEIGHT = 4

# `corruptions/` generates the examples of these reasons.
IMAGE_REASONS = EXPOSURE_REASONS | {
    "image_blurred": "The image appears to have defocus or motion blur.",
    "image_noisy": "The image appears to have grain or impulse noise.",
    "image_blocky": "The image appears to be heavily compressed.",
    "image_upscaled": "The image appears to be upscaled from a low resolution.",
    "image_watermarked": "The image appears to have a watermark or overlaid text.",
    "image_sideways": "The image appears to be rotated by 90 degrees.",
    "image_upside_down": "The image appears to be upside down.",
    "image_false_colours": "The color channels appear to be swapped or inverted.",
    "image_altered": "The image appears to be warped, patched or a collage.",
}
CAPTION_REASONS = {
    "caption_scrambled": "The words appear to be out of order.",
    "caption_keyword_spam": "The caption appears to be a list of search keywords.",
    "caption_prose": "The caption appears to be running text, not a description.",
}


class DirectionCheck(Check):
    """Projects one modality's whitened features onto the direction of each defect.

    Args:
        modality: The modality to check.
        named_reasons: The descriptions of the synthetic corruptions' reasons.
        unnamed_reason: One entry: the reason and the description for their mean direction.
        confirm_reason: Decides for which rows a specific reason holds.
    """

    has_custom_reasons = True

    def __init__(
        self,
        modality: Literal["image", "caption"],
        named_reasons: Mapping[str, str],
        unnamed_reason: Mapping[str, str],
        confirm_reason: ReasonConfirmer,
    ) -> None:
        self.name = f"{modality}_directions"
        self.modality = modality
        self.reasons = {**named_reasons, **unnamed_reason}
        self.required_modalities = (modality,)
        (self._unnamed_reason,) = unnamed_reason
        self._confirm_reason = confirm_reason

    def fit(self, inputs: FitInputs) -> TensorDict:
        import torch

        from scanner.checks.calibration import compute_robust_moments

        (modality,) = self.required_modalities
        defects = [
            examples
            for examples in inputs.defect_examples[modality]
            if len(examples.defective.present_N) >= MIN_EXAMPLE_COUNT
        ]
        if not defects:
            return {}
        whitening = inputs.whitening_params[modality]
        shifts = torch.stack([_compute_mean_shift(whitening, examples) for examples in defects])
        is_synthetic = torch.tensor([examples.sources is not None for examples in defects])
        directions = torch.nn.functional.normalize(shifts)
        matrix = torch.cat([directions, directions[is_synthetic].sum(0, keepdim=True)]).T
        inliers_NW = inputs.whitened[modality].vectors_NW[inputs.inlier_masks[modality]]
        median, std = compute_robust_moments(inliers_NW @ matrix)
        reasons = " ".join(examples.reason for examples in defects)
        return {
            "matrix": matrix / std,
            "median": median / std,
            "typical": (shifts.norm(dim=1) - median[:-1]) / std[:-1],  # each defect's mean z
            "shares": torch.tensor([*map(_get_weight, defects)]),
            "reasons": torch.tensor(list(reasons.encode()), dtype=torch.uint8),
        }

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        (modality,) = self.required_modalities
        z_NC = inputs.whitened[modality].vectors_NW @ params["matrix"] - params["median"]
        *named_values, unnamed_values_N = (z_NC / ASINH_SCALE).asinh().unbind(1)
        reasons = bytes(params["reasons"].tolist()).decode().split()
        weights, typical_z_scores = params["shares"].tolist(), params["typical"].tolist()
        scores = [
            Score(
                reason,
                values_N,
                weight,
                severity_to_score=partial(_convert_severity, typical_z),
                name_applies_N=self._confirm_reason(inputs.batch, reason, z_N / typical_z),
                is_contradicted_N=find_contradicted_rows(inputs.batch, reason),
            )
            for reason, values_N, z_N, weight, typical_z in zip(
                reasons, named_values, z_NC.T[:-1], weights, typical_z_scores, strict=True
            )
        ]
        return [
            *scores,
            Score(self._unnamed_reason, unnamed_values_N, MEAN_DIRECTION_WEIGHT, is_named=False),
        ]


def _get_weight(examples: DefectExamples) -> float:
    if examples.sources is None:
        return CUSTOM_REASON_WEIGHT
    return REASON_WEIGHTS.get(examples.reason, DEFAULT_WEIGHT)


def _convert_severity(typical_z: float, severity: float) -> float:
    return math.asinh(severity * typical_z / ASINH_SCALE)


def _compute_mean_shift(whitening: TensorDict, examples: DefectExamples) -> Tensor:
    """Return w of the module docstring."""
    import torch

    from scanner.checks.mahalanobis import apply_whitening

    defective_NW = torch.cat(apply_whitening(whitening, examples.defective), dim=1)
    if examples.sources is None:
        return defective_NW.mean(0)
    sources_NW = torch.cat(apply_whitening(whitening, examples.sources), dim=1)
    centered_NW = sources_NW - sources_NW.mean(0)
    beta = (centered_NW * defective_NW).sum() / centered_NW.square().sum().clamp(min=1e-9)
    return defective_NW.mean(0) - beta.clamp(0, 1) * sources_NW.mean(0)


CHECKS = [
    DirectionCheck("image", IMAGE_REASONS, IMAGE_STRANGE, confirm_image_reason),
    DirectionCheck("caption", CAPTION_REASONS, CAPTION_UNLIKELY, confirm_caption_reason),
]
