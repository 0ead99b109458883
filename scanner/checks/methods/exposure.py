"""Rules for blank, dark and low-contrast images, from the pixel levels of the model's input.

With range = brightest − darkest, from 0 to 255, and medians over the reference's inliers:

    placeholder   range < median range / 40
    too dark      brightest < median brightest / 5
    washed out    range < median range / 10

The levels ignore the extreme pixels, and so sparse text or lines on a plain background. The rules
therefore skip screenshots, charts, documents, logos and memes, unless their thumbnail is uniform.
"""

import numpy as np

from scanner.checks.base import Check, CheckInputs, FitInputs, Score
from scanner.checks.common_reasons import EXPOSURE_REASONS
from scanner.checks.image_reasons import GRAPHIC_TYPES, get_thumbnails, match_content_types
from scanner.checks.tensors import TensorDict

PLACEHOLDER_RATIO = 1 / 40
TOO_DARK_RATIO = 1 / 5
WASHED_OUT_RATIO = 1 / 10
MAX_UNIFORM_RANGE = 1  # of the thumbnail levels


class ExposureCheck(Check):
    """Compares an image's pixel levels with the reference's medians."""

    name = "image_exposure"
    modality = "image"
    reasons = EXPOSURE_REASONS
    is_rule = True
    required_modalities = ("image",)

    def fit(self, inputs: FitInputs) -> TensorDict:
        darkest_N, brightest_N = (
            inputs.batch.get_float_column(name)[inputs.inlier_masks["image"]]
            for name in ("darkest", "brightest")
        )
        return {"brightest": brightest_N.median(), "range": (brightest_N - darkest_N).median()}

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        darkest_N, brightest_N = map(inputs.batch.get_float_column, ("darkest", "brightest"))
        range_N = brightest_N - darkest_N
        is_exempt_N = match_content_types(inputs.batch, GRAPHIC_TYPES)
        is_exempt_N = is_exempt_N & (
            np.ptp(get_thumbnails(inputs.batch), (1, 2)) > MAX_UNIFORM_RANGE
        )
        applies_N = inputs.batch.to_bool_tensor(~is_exempt_N)
        violations = {
            "image_placeholder": range_N < PLACEHOLDER_RATIO * params["range"],
            "image_too_dark": brightest_N < TOO_DARK_RATIO * params["brightest"],
            "image_washed_out": range_N < WASHED_OUT_RATIO * params["range"],
        }
        return [Score(reason, mask_N & applies_N) for reason, mask_N in violations.items()]


CHECKS = [ExposureCheck()]
