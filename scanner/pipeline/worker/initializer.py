"""Loads the model in a worker process. Importing this module does not import torch."""

import gc
import logging
import socket
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, cast

from scanner.errors import RefusedError
from scanner.execution.worker import WorkerContext
from scanner.models.weights import ModelSpec
from scanner.scorers.custom import CustomScorer
from scanner.utils.process import pause_garbage_collection

if TYPE_CHECKING:
    from scanner.pipeline.worker.model_worker import ModelWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelInitializer:
    """The `WorkerInitializer` of a pool whose stages need the model.

    Attributes:
        model: The model to load.
        require_gpu: Whether a GPU that torch cannot use is an error. Otherwise the worker falls
            back to the CPU.
        custom_scorers: The user's scorers, which the worker imports and loads.
    """

    model: ModelSpec
    _: KW_ONLY
    require_gpu: bool = False
    custom_scorers: Sequence[CustomScorer] = ()

    def create_runtime(self, *, use_gpu: bool, thread_count: int) -> "ModelWorker":
        """Import torch, and load and verify the model.

        Raises:
            RefusedError: The model or a custom scorer cannot be loaded, or the required GPU is
                unusable.
        """
        with pause_garbage_collection():
            import torch
            from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

            from scanner.models.cuda import find_gpu_error
            from scanner.pipeline.worker.model_worker import ModelWorker
        gc.freeze()
        threadpool_limits(1, "blas")  # after each small product, NumPy's threads spin on every core

        if use_gpu and (gpu_error := find_gpu_error()):
            message = f"torch cannot use the GPU of node {socket.gethostname()}: {gpu_error}."
            if self.require_gpu:
                raise RefusedError(message)
            logger.warning("%s Its worker runs on the CPU, far more slowly.", message)
            use_gpu = False
        device = torch.device("cuda" if use_gpu else "cpu")
        return ModelWorker(self.model, device, thread_count, self.custom_scorers)


def get_model_worker(context: WorkerContext) -> "ModelWorker":
    """Return the runtime that `ModelInitializer` created for this worker."""
    assert context.runtime, "the pool was started without a model"
    return cast("ModelWorker", context.runtime)
