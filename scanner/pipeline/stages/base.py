"""The base class of the stages that pass rows through the model and write parts.

Each module in this package holds one stage: a function that runs on the driver, and a `Stage`
class whose methods run on a worker. None of them imports torch, SciPy, DuckDB or faiss at module
level, because both the driver and the workers import them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from scanner.execution.worker import TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.models.diffusion.config import DenoiserInputSpec
from scanner.pipeline.worker.initializer import get_model_worker
from scanner.runs.parts import RowRange, RowTask, WrittenPart
from scanner.scorers.columns import SCORED_FEATURES

if TYPE_CHECKING:
    from scanner.checks.features import RawFeatures
    from scanner.pipeline.worker.model_worker import ModelWorker

# Embeddings do not compress, and no query filters on their values.
VECTOR_FILE_OPTIONS = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": ["shard", "row"],
}
READ_ERROR_COLUMN = "damage"  # a stored column of SCORED_FEATURES


@dataclass(frozen=True, kw_only=True)
class RowTaskResult:
    """The result of one row task.

    Attributes:
        written_parts: One for each row range of the task, in order.
        embedded_row_count: The rows that passed through the model, so without cached ones.
        seconds: The task's duration, without the time that it waited for the previous task.
    """

    written_parts: list[WrittenPart]
    embedded_row_count: int
    seconds: float


class RowStage(ABC):
    """A `Stage` that turns each row range of a task into one part.

    `ModelWorker.run_row_task` reads and embeds the rows, and calls the other methods in the order
    in which they are defined. They may be called from several threads at once.
    """

    timeout_seconds: ClassVar[float] = TASK_TIMEOUT_SECONDS
    runs_custom_scorers = False  # whether the features must have the custom scorers' columns

    def run_task(self, task: RowTask, context: WorkerContext) -> RowTaskResult:
        """Run `task` on the worker's model."""
        return get_model_worker(context).run_row_task(task, self)

    @abstractmethod
    def prepare_worker(self, worker: "ModelWorker") -> DenoiserInputSpec | None:
        """Load what the stage needs. It is called before each task, by one thread at a time.

        Returns:
            The denoiser input to render for each image, or None if the stage needs none.
        """

    def read_cached_features(self, worker: "ModelWorker", row_range: RowRange) -> pa.Table:
        """Return the `SCORED_FEATURES` of the rows of `row_range` that need no forward pass."""
        return SCORED_FEATURES.empty_table()

    @abstractmethod
    def process_batch(self, worker: "ModelWorker", features: "RawFeatures") -> pa.Table:
        """Return one output row for each row of `features`, in order, with a column `row`."""

    @abstractmethod
    def write_part(
        self, worker: "ModelWorker", row_range: RowRange, table: pa.Table
    ) -> WrittenPart:
        """Store `table`, which holds the output rows of `row_range` in order."""


def find_read_error(table: pa.Table) -> str | None:
    """Return the first read error among the rows of `table`, if any."""
    read_errors = table[READ_ERROR_COLUMN].drop_null()
    return read_errors[0].as_py() if read_errors else None
