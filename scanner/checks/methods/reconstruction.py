"""Detects images that a denoiser, trained on the reference, reconstructs poorly.

    score = log(reconstruction error)

The error of the `clip` latent is part of `ood_score`. The denoiser of another latent is trained
after the other checks are calibrated, and may score only some rows, so its check is standalone.
"""

from collections.abc import Mapping

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.common_reasons import ABOVE_LARGEST_ERROR, IMAGE_STRANGE
from scanner.checks.tensors import TensorDict
from scanner.schema import POORLY_RECONSTRUCTED

FEATURE_ERROR_WEIGHT = 0.5


class FeatureReconstructionCheck(Check):
    """Scores the reconstruction error of the `clip` latent."""

    name = "image_reconstruction"
    modality = "image"
    reasons = IMAGE_STRANGE
    required_modalities = ("image",)
    required_metrics = ("recon_error",)

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        log_errors_N = inputs.metrics["recon_error"].log()
        return [Score("image_strange", log_errors_N, FEATURE_ERROR_WEIGHT, is_named=False)]


class ImageReconstructionCheck(Check):
    """Scores the reconstruction error of the `pixels` or `stable-diffusion` latent."""

    name = "image_picture"
    modality = "image"
    reasons: Mapping[str, str] = {
        POORLY_RECONSTRUCTED: "The denoiser's reconstruction error is unusually high.",
        # The `audit` view reports this one, for any latent, under `--paper-rule`.
        ABOVE_LARGEST_ERROR: "The reconstruction error exceeds the reference's maximum.",
    }
    required_metrics = ("image_denoiser_error",)
    alpha_fraction = 0.1

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        log_errors_N = inputs.metrics["image_denoiser_error"].log()
        return [Score(POORLY_RECONSTRUCTED, log_errors_N, is_named=False)]


CHECKS = [FeatureReconstructionCheck(), ImageReconstructionCheck()]
