"""Trains an image denoiser on a worker, from the images in a fit's sample."""

import math
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.torch
import torch

from scanner.errors import RefusedError
from scanner.models.clip.embedder import Embedder
from scanner.models.diffusion.config import ImageDenoiserConfig
from scanner.models.diffusion.factory import build_reconstructor
from scanner.models.diffusion.reconstructor import INPUT_COLUMNS, build_batch
from scanner.models.diffusion.trainer import Trainer
from scanner.pipeline.worker.training_files import (
    Checkpoint,
    TrainingFiles,
    TrainingPlan,
    TrainingResults,
)
from scanner.schema import from_vector_column
from scanner.utils.concurrency import map_in_threads
from scanner.utils.hashing import compute_digest

HELD_OUT_FRACTION, MAX_HELD_OUT_ROWS = 0.2, 2_500
CHECKPOINT_INTERVAL_SECONDS = 600


class DenoiserTrainingRunner:
    """Keeps the training rows and the optimizer in memory from one epoch's task to the next.

    Args:
        config: The denoiser to train.
        files: The training's files, of which the plan must exist.
        embedder: The reference's model, on the device to train on.
        thread_count: The CPU threads for evaluating the held-out rows.
    """

    def __init__(
        self,
        config: ImageDenoiserConfig,
        files: TrainingFiles,
        embedder: Embedder,
        thread_count: int,
    ) -> None:
        self._config, self._files = config, files
        rows = _read_planned_rows(files)
        held_out_count = min(round(HELD_OUT_FRACTION * len(rows)), MAX_HELD_OUT_ROWS)
        self._held_out_rows, train_rows = rows.slice(0, held_out_count), rows.slice(held_out_count)
        embeddings_ND = torch.tensor(from_vector_column(train_rows["image_embedding"])[0])
        self._reconstructor = build_reconstructor(
            config, embedder, embeddings_ND.shape[1], thread_count, for_training=True
        )
        self._reconstructor.denoiser.condition.fit(embeddings_ND)
        self._trainer = Trainer(
            self._reconstructor.denoiser,
            lambda indices: build_batch(train_rows.take(indices.numpy()), embedder.device),
            len(train_rows),
            config.epochs,
        )

    def train_until(self, epoch_count: int) -> None:
        """Train until `epoch_count` epochs are complete, and store a checkpoint.

        It resumes from the latest checkpoint, which another worker may have stored.

        Raises:
            RefusedError: The loss is not finite.
        """
        trainer = self._trainer
        checkpoint = self._files.find_latest_checkpoint()
        if checkpoint.global_step > trainer.global_step:
            data = self._files.get_checkpoint_file(checkpoint).read_bytes()
            trainer.load_checkpoint(safetensors.torch.load(data), checkpoint.global_step)
        last_save_time, final_step = time.monotonic(), epoch_count * trainer.steps_per_epoch
        while trainer.global_step < final_step:
            if not math.isfinite(loss := trainer.run_step()):
                raise RefusedError(
                    f"Non-finite loss {loss} at step {trainer.global_step:,} while training the "
                    f"denoiser (latent={self._config.latent_name!r}). "
                    "The model weights may be corrupt."
                )
            is_save_due = time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS
            if trainer.global_step == final_step or is_save_due:
                self._save_checkpoint()
                last_save_time = time.monotonic()

    def write_results(self) -> None:
        """Store the weights, and the held-out errors that they give at their stored precision."""
        weights, errors_N = self._reconstructor.export_weights(self._held_out_rows)
        self._files.weights_file.write_bytes(data := safetensors.torch.save(weights))
        results = TrainingResults(digest=compute_digest(data), errors=errors_N.tolist())
        self._files.results_file.write_model(results)

    def _save_checkpoint(self) -> None:
        files, trainer = self._files, self._trainer
        current = Checkpoint(trainer.global_step, trainer.global_step // trainer.steps_per_epoch)
        data = safetensors.torch.save(trainer.create_checkpoint())
        files.get_checkpoint_file(current).write_bytes(data)
        files.directory.remove_files(
            files.get_checkpoint_file(checkpoint).name
            for checkpoint in files.list_checkpoints()
            if checkpoint < current
        )


def _read_planned_rows(files: TrainingFiles) -> pa.Table:
    """Return each planned image once, sorted by digest, which is a pseudorandom order."""
    plan = files.plan_file.read_model(TrainingPlan)
    is_usable = pc.field("image_digest").isin(plan.digests) & pc.field("image_embedding").is_valid()

    def read_part(name: str) -> pa.Table:
        return (files.sample_directory / name).read_table(INPUT_COLUMNS).filter(is_usable)

    rows = pa.concat_tables(map_in_threads(read_part, plan.files))
    return rows.take(np.unique(rows["image_digest"].to_numpy(), return_index=True)[1])
