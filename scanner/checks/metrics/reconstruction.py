"""The metric `recon_error` of the `clip` latent.

The rows are split into two folds by content digest, and each fold is scored by a denoiser that was
trained on the other. So no row, in the reference or not, is scored by a network trained on it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scanner.checks.inputs import ModalityFeatures
from scanner.checks.mahalanobis import compute_mean_and_std
from scanner.checks.tensors import TensorDict, add_prefix, select_by_prefix
from scanner.models.diffusion.base import DenoiserBatch, use_fixed_seed
from scanner.models.diffusion.feature_denoiser import FeatureDenoiser
from scanner.models.diffusion.trainer import Trainer
from scanner.utils.concurrency import map_in_threads

FOLD_COUNT = 2
MIN_EPOCHS = 10
MIN_STEPS = 160
MIN_ROWS_PER_FOLD = 10
INFERENCE_BATCH_SIZE = 1_024


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Steps this small gain little from threads, and are very slow if the threads share a core."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@_use_single_thread()
def fit_denoisers(images: ModalityFeatures) -> TensorDict:
    """Train one denoiser per fold, concurrently.

    Args:
        images: The reference's inliers, on the CPU.

    Returns:
        The weights, prefixed by the fold that they score. Empty if a fold has too few rows.
    """
    denoisers, trainers = [], []
    for fold in range(FOLD_COUNT):
        rows_N = images.digests_N % FOLD_COUNT != fold
        batch = DenoiserBatch(
            images.latents_NW[rows_N].float(),
            images.embeddings_NW[rows_N].float(),
            images.digests_N[rows_N],
        )
        if (row_count := len(batch.inputs)) < MIN_ROWS_PER_FOLD:
            return {}
        with use_fixed_seed():
            denoiser = FeatureDenoiser(batch.inputs.shape[1], batch.embeddings_ND.shape[1])
        denoiser.fit_normalization(*compute_mean_and_std(batch.inputs), batch.embeddings_ND)
        steps_per_epoch = math.ceil(row_count / denoiser.training_batch_size)
        epochs = max(math.ceil(MIN_STEPS / steps_per_epoch), MIN_EPOCHS)
        denoisers.append(denoiser)
        trainers.append(Trainer(denoiser, batch.select_rows, row_count, epochs))
    map_in_threads(_run_all_steps, trainers)
    params: TensorDict = {}
    for fold, denoiser in enumerate(denoisers):
        params |= add_prefix(str(fold), denoiser.export_weights())
    return params


def _run_all_steps(trainer: Trainer) -> None:
    torch.set_num_threads(1)  # OpenMP and MKL keep a count for each thread
    for _ in range(trainer.total_steps):
        trainer.run_step()


class ReconstructionMetric:
    """The denoisers of both folds.

    Args:
        params: The result of `fit_denoisers`, as float64 on the scoring device.
    """

    def __init__(self, params: TensorDict) -> None:
        self._denoisers = []
        for fold in range(FOLD_COUNT):
            weights = select_by_prefix(params, str(fold))
            width, embedding_size = len(weights["network.mean"]), len(weights["condition.mean"])
            with use_fixed_seed():
                denoiser = FeatureDenoiser(width, embedding_size)
            denoiser.trainable_modules.load_state_dict(weights, assign=True)
            self._denoisers.append(denoiser)

    @torch.no_grad()
    def compute_errors(self, images: ModalityFeatures) -> Tensor:
        """Return each row's mean squared reconstruction error."""
        batch = DenoiserBatch(images.latents_NW, images.embeddings_NW, images.digests_N)
        errors_N = batch.inputs.new_empty(len(batch.inputs))
        for fold, denoiser in enumerate(self._denoisers):
            fold_indices = (batch.digests_N % FOLD_COUNT == fold).nonzero()[:, 0]
            for indices in fold_indices.split(INFERENCE_BATCH_SIZE) if len(fold_indices) else ():
                errors_N[indices] = denoiser.reconstruct(batch.select_rows(indices))[1].mean(1)
        return errors_N
