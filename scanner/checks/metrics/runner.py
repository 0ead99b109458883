"""Fits and computes the per-row metrics that several checks and output columns share."""

import math

from torch import Tensor

from scanner.checks.class_prompts import ClassEmbeddings
from scanner.checks.inputs import FeatureBatch, ModalityFeatures
from scanner.checks.metrics.label_errors import compute_label_log_ratios
from scanner.checks.metrics.reconstruction import ReconstructionMetric, fit_denoisers
from scanner.checks.metrics.zero_shot import compute_zero_shot_metrics, fit_zero_shot
from scanner.checks.tensors import TensorDict, add_prefix, select_by_prefix


def fit_metrics(
    images: ModalityFeatures, class_embeddings: ClassEmbeddings | None, logit_scale: float
) -> TensorDict:
    """Fit the denoisers on the inliers `images`, and the zero-shot metrics if there are classes."""
    params = add_prefix("denoisers", fit_denoisers(images))
    if class_embeddings:
        params |= add_prefix("zero_shot", fit_zero_shot(images, class_embeddings, logit_scale))
    return params


class MetricRunner:
    """Computes the metrics that a reference has parameters for.

    Args:
        params: Tensors that include the result of `fit_metrics`, as float64 on the scoring device.
    """

    def __init__(self, params: TensorDict) -> None:
        denoiser_params = select_by_prefix(params, "denoisers")
        self._reconstruction = ReconstructionMetric(denoiser_params) if denoiser_params else None
        self._zero_shot_params = select_by_prefix(params, "zero_shot")
        self._label_params = select_by_prefix(params, "label_model")

    def compute_metrics(self, batch: FeatureBatch) -> dict[str, Tensor]:
        """Return the metrics by name, with NaN for a row without an image. Empty if none has."""
        images = batch.modalities["image"]
        metrics: dict[str, Tensor] = {}
        if self._reconstruction and images.present_N.any():
            metrics["recon_error"] = self._reconstruction.compute_errors(images)
        if self._zero_shot_params and images.present_N.any():
            metrics |= compute_zero_shot_metrics(self._zero_shot_params, images, batch.labels_N)
        if self._label_params and images.present_N.any():
            log_ratios_N = compute_label_log_ratios(self._label_params, images, batch.labels_N)
            metrics["label_log_ratio"] = log_ratios_N
        return {name: values.where(images.present_N, math.nan) for name, values in metrics.items()}
