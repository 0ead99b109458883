"""Trains the image denoiser of `--latent pixels` or `--latent stable-diffusion` on a worker."""

import logging
from dataclasses import dataclass
from typing import ClassVar

from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.models.diffusion.config import ImageDenoiserConfig
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.worker.initializer import get_model_worker
from scanner.pipeline.worker.training_files import TrainingFiles, TrainingPlan, TrainingResults

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DenoiserTrainingStage:
    """Trains a denoiser. A task is the range of one epoch, and the last also stores the results."""

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    config: ImageDenoiserConfig
    files: TrainingFiles

    def run_task(self, task: range, context: WorkerContext) -> None:
        """Train until `task.stop` epochs are complete."""
        from scanner.pipeline.worker.denoiser_training import DenoiserTrainingRunner

        worker = get_model_worker(context)
        worker.use_all_threads()
        if worker.training_runner is None:
            worker.training_runner = DenoiserTrainingRunner(
                self.config, self.files, worker.embedder, context.thread_count
            )
        worker.training_runner.train_until(task.stop)
        if task.stop == self.config.epochs:
            worker.training_runner.write_results()
            worker.training_runner = None


def train_denoiser(
    context: PipelineContext, config: ImageDenoiserConfig, files: TrainingFiles, plan: TrainingPlan
) -> TrainingResults:
    """Train a denoiser from its latest checkpoint, unless its results are already stored.

    Args:
        context: A context whose workers have been started.
        config: The denoiser to train.
        files: Where its checkpoints, weights and results are stored.
        plan: The images to train on.

    Returns:
        The results that belong to `files.weights_file`.
    """
    if not files.results_file.exists():
        logger.info("Training the %s denoiser on one worker.", config.latent_name)
        files.plan_file.write_model(plan)
        # The last task also stores the results, so it is repeated even if its epoch is complete.
        first_epoch = min(files.find_latest_checkpoint().completed_epochs, config.epochs - 1)
        context.run_task_stage(
            DenoiserTrainingStage(config=config, files=files),
            [[range(epoch, epoch + 1)] for epoch in range(first_epoch, config.epochs)],
            "Training",
            total=config.epochs,
            unit="epochs",
        )
    return files.results_file.read_model(TrainingResults)
