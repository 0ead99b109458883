"""Rules for an unusual image size or aspect ratio. Medians are over the reference's inliers.

too small    shorter side < min(100 pixels, median shorter side / 2)
odd aspect   longer side / shorter side > max(3, 2 · median of that ratio)
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from scanner.checks.base import Check, CheckInputs, FitInputs, Score
from scanner.checks.tensors import TensorDict

if TYPE_CHECKING:
    from torch import Tensor

MAX_SIZE_THRESHOLD = 100  # pixels
MIN_ASPECT_RATIO_THRESHOLD = 3


class ShapeCheck(Check):
    """Compares an image's original dimensions with the reference's medians."""

    name = "image_shape"
    modality = "image"
    reasons: Mapping[str, str] = {
        "image_too_small": "The image is much smaller than those in the reference.",
        "image_odd_aspect": "The image has an extreme aspect ratio.",
    }
    is_rule = True
    required_modalities = ("image",)

    def fit(self, inputs: FitInputs) -> TensorDict:
        median_size, median_aspect_ratio = (
            values_N[inputs.inlier_masks["image"]].median() for values_N in _measure_images(inputs)
        )
        return {
            "shorter": (median_size / 2).clamp(max=MAX_SIZE_THRESHOLD),
            "aspect": (median_aspect_ratio * 2).clamp(min=MIN_ASPECT_RATIO_THRESHOLD),
        }

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        sizes_N, aspect_ratios_N = _measure_images(inputs)
        return [
            Score("image_odd_aspect", aspect_ratios_N > params["aspect"]),
            Score("image_too_small", sizes_N < params["shorter"]),
        ]


def _measure_images(inputs: CheckInputs) -> tuple[Tensor, Tensor]:
    """Return the length of each image's shorter side, and its aspect ratio."""
    width_N, height_N = map(inputs.batch.get_float_column, ("width", "height"))
    sizes_N = width_N.minimum(height_N)
    return sizes_N, width_N.maximum(height_N) / sizes_N


CHECKS = [ShapeCheck()]
