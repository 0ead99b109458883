"""Runs an `ImageDenoiser` on rows of `FEATURES`, for their errors or their reconstructions."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from scanner.models.batch_size import AdaptiveBatchSize
from scanner.models.cuda import has_native_bfloat16
from scanner.models.diffusion.base import DenoiserBatch, ImageDenoiser
from scanner.models.diffusion.comparison_image import render_comparison
from scanner.schema import from_vector_column

INPUT_COLUMNS = ["picture", "image_embedding", "image_digest"]
HEATMAP_MAX_RATIO = 8  # an error map saturates at this multiple of the reference's largest error


def build_batch(rows: pa.Table, device: torch.device) -> DenoiserBatch:
    """Decode `rows` into a batch on `device`. No value in `INPUT_COLUMNS` may be null."""
    images = (Image.open(io.BytesIO(image_bytes)) for image_bytes in rows["picture"].to_pylist())
    pixels_NHWC = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
    return DenoiserBatch(
        torch.tensor(pixels_NHWC, device=device).permute(0, 3, 1, 2) / 127.5 - 1,
        torch.tensor(from_vector_column(rows["image_embedding"])[0], device=device),
        torch.tensor(rows["image_digest"].to_pylist(), device=device),
    )


class Reconstructor:
    """Computes the mean squared error of a denoiser's latents.

    Batches are padded to one shape, since the shape affects the rounding.

    Args:
        denoiser: The model, which is moved to `device`.
        device: The device to run on.
        thread_count: On a CPU, the number of batches that run concurrently.
    """

    def __init__(self, denoiser: ImageDenoiser, device: torch.device, thread_count: int) -> None:
        self.denoiser, self._device = denoiser.to(device), device
        self._use_bfloat16 = has_native_bfloat16(device)
        self._batch_size = AdaptiveBatchSize(denoiser.get_inference_batch_size(device))
        self._executor = ThreadPoolExecutor(
            1 if device.type == "cuda" else thread_count, "denoise", torch.set_num_threads, (1,)
        )

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load the result of `export_weights`."""
        self.denoiser.trainable_modules.load_state_dict(weights)

    def export_weights(self, held_out_rows: pa.Table) -> tuple[dict[str, Tensor], Tensor]:
        """Finish a training.

        Args:
            held_out_rows: Rows with `INPUT_COLUMNS`, which the denoiser was not trained on.

        Returns:
            The tensors to store, and the finite errors that they give at their stored precision.
        """
        self.load_weights(weights := self.denoiser.export_weights())
        errors_N = self.compute_errors(held_out_rows)
        return weights, errors_N[errors_N.isfinite()]

    def compute_errors(self, features: pa.Table) -> Tensor:
        """Return each row's reconstruction error, in float64 on the CPU.

        The error is NaN if the row has no image embedding, or if the result is not finite.
        """
        has_image_N = torch.tensor(features["image_embedding"].is_valid().to_numpy())
        errors_N = torch.full((len(features),), torch.nan, dtype=torch.float64)
        valid_errors = self._map_batches(self._compute_batch_errors, features)
        errors_N[has_image_N] = errors_N.new_tensor([*valid_errors])
        return errors_N.where(errors_N.isfinite(), torch.nan)

    def render_comparisons(
        self, features: pa.Table, largest_error: float
    ) -> Iterator[tuple[int, bytes]]:
        """Render the input, the reconstruction and an error map of each image in one row.

        Args:
            features: Rows with `INPUT_COLUMNS`. Those without an image embedding are skipped.
            largest_error: The reference's largest error, which scales the map.

        Returns:
            Each image's digest and PNG file.
        """

        def render_batch(batch: DenoiserBatch) -> list[tuple[int, bytes]]:
            with self._use_autocast():
                predictions, errors = self.denoiser.reconstruct(batch)
                reconstructions = self.denoiser.decode(predictions)
            maps_NHW = self._build_error_maps(batch, errors) / (HEATMAP_MAX_RATIO * largest_error)
            files = map(render_comparison, batch.inputs, reconstructions, maps_NHW)
            return [*zip(batch.digests_N.tolist(), files, strict=True)]

        return self._map_batches(render_batch, features)

    def _use_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast("cuda", torch.bfloat16, enabled=self._use_bfloat16)

    def _compute_batch_errors(self, batch: DenoiserBatch) -> list[float]:
        with self._use_autocast():
            return self.denoiser.reconstruct(batch)[1].flatten(1).mean(1).tolist()

    def _build_error_maps(self, batch: DenoiserBatch, squared_errors_NCHW: Tensor) -> Tensor:
        """Return the error at each position, in the unit of `compute_errors`."""
        return squared_errors_NCHW.mean(1)

    def _map_batches[Result](
        self, process_batch: Callable[[DenoiserBatch], list[Result]], features: pa.Table
    ) -> Iterator[Result]:
        """Return one result for each row that has an image embedding."""
        valid_rows = features.select(INPUT_COLUMNS).filter(features["image_embedding"].is_valid())

        @torch.no_grad()
        def run_batch(batch_size: int, start: int) -> list[Result]:
            rows = valid_rows.slice(start, batch_size)
            padded_indices = torch.arange(batch_size) % len(rows)
            batch = build_batch(rows, self._device).select_rows(padded_indices)
            return process_batch(batch)[: len(rows)]

        def run_all_batches(batch_size: int) -> list[list[Result]]:
            starts = range(0, len(valid_rows), batch_size)
            return [*self._executor.map(partial(run_batch, batch_size), starts)]

        return chain.from_iterable(self._batch_size.run_with_oom_retry(run_all_batches))
