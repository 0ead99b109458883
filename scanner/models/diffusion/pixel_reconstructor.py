"""Computes the `pixels` latent's error, which also passes each reconstruction through CLIP."""

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from scanner.models.clip.embedder import Embedder
from scanner.models.diffusion.base import DenoiserBatch, ImageDenoiser
from scanner.models.diffusion.comparison_image import to_uint8
from scanner.models.diffusion.reconstructor import Reconstructor
from scanner.models.diffusion.relative_error import (
    ErrorModel,
    Measurements,
    compute_complexity,
    compute_cross_fitted_errors,
)

ERROR_MODEL_PREFIX = "error."  # of its keys among the stored weights


class PixelReconstructor(Reconstructor):
    """Computes the error that `relative_error` defines.

    Args:
        denoiser: A `PixelDenoiser`, which is moved to the device of `embedder`.
        embedder: The reference's model.
        thread_count: On a CPU, the number of batches that run concurrently.

    Attributes:
        error_model: Set by `load_weights` and by `export_weights`.
    """

    error_model: ErrorModel

    def __init__(self, denoiser: ImageDenoiser, embedder: Embedder, thread_count: int) -> None:
        super().__init__(denoiser, embedder.device, thread_count)
        self._embedder = embedder

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        weights = dict(weights)
        keys = (ERROR_MODEL_PREFIX + name for name in ErrorModel._fields)
        self.error_model = ErrorModel(*map(weights.pop, keys))
        super().load_weights(weights)

    def export_weights(self, held_out_rows: pa.Table) -> tuple[dict[str, Tensor], Tensor]:
        super().load_weights(weights := self.denoiser.export_weights())
        rows = self.measure_rows(held_out_rows)
        rows = rows.select_rows((rows.pixel_errors_N + rows.feature_errors_NW.sum(1)).isfinite())
        self.error_model = ErrorModel.fit(rows)
        for name, tensor in self.error_model._asdict().items():
            weights[ERROR_MODEL_PREFIX + name] = tensor
        return weights, compute_cross_fitted_errors(rows)

    def measure_rows(self, features: pa.Table) -> Measurements:
        """Reconstruct the rows that have an image embedding. There must be at least one."""
        rows = self._map_batches(
            lambda batch: [*zip(*self._measure_batch(batch), strict=True)], features
        )
        return Measurements(*map(torch.stack, zip(*rows, strict=True)))

    def _compute_batch_errors(self, batch: DenoiserBatch) -> list[float]:
        return self.error_model.compute_errors(self._measure_batch(batch)).tolist()

    def _build_error_maps(self, batch: DenoiserBatch, squared_errors_NCHW: Tensor) -> Tensor:
        expected_N = self.error_model.predict_pixel_errors(compute_complexity(batch.inputs).cpu())
        return squared_errors_NCHW.mean(1).cpu() / expected_N[:, None, None]

    def _measure_batch(self, batch: DenoiserBatch) -> Measurements:
        with self._use_autocast():
            reconstructions, squared_errors = self.denoiser.reconstruct(batch)
        # The scan's own features are of the full-size image, whose detail the denoiser never saw.
        images = torch.cat([batch.inputs, reconstructions])
        size = self._embedder.cropper.shape[:2]
        resized = to_uint8(interpolate(images, size, mode="bicubic", antialias=True))
        pixels_BHWC = resized.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()
        features_BW = self._embedder.encoder.encode_images(pixels_BHWC)()
        input_features, output_features = features_BW.chunk(2)
        return Measurements(
            compute_complexity(batch.inputs).cpu(),
            squared_errors.flatten(1).mean(1).cpu(),
            (input_features - output_features).cpu(),
        )
