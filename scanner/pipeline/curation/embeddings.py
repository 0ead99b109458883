"""Reads a run's stored image embeddings, and writes columns beside them.

Shape suffixes: N rows of a part, M those that have an embedding, D dimensions.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanner.checks.reference.store import Reference
from scanner.checks.reference.whitening import RotatedInverse, Whitening
from scanner.errors import RefusedError
from scanner.runs.loading import require_embeddings
from scanner.runs.manifest import ShardPart
from scanner.runs.run import Run
from scanner.schema import from_vector_column
from scanner.storage.location import Location, serialize_parquet
from scanner.utils.concurrency import MAX_PARALLEL_REQUESTS, map_in_threads, pack_items

TASK_ROWS = 200_000
MAX_TASK_PARTS = 1_000
COLUMN_NAME = "image_embedding"


@dataclass(frozen=True, eq=False)
class PartsTask:
    """Consecutive parts. `index` is the task's position among those of `pack_parts`."""

    index: int
    parts: Sequence[ShardPart]

    def __len__(self) -> int:
        return sum(entry.part.row_count for entry in self.parts)


def pack_parts(parts: Iterable[ShardPart]) -> list[PartsTask]:
    """Divide `parts` into tasks of at most TASK_ROWS rows and MAX_TASK_PARTS parts."""
    min_size = TASK_ROWS // MAX_TASK_PARTS
    batches = pack_items(parts, lambda entry: max(entry.part.row_count, min_size), TASK_ROWS)
    return [PartsTask(index, batch) for index, batch in enumerate(batches)]


def load_image_whitening(run: Run) -> Whitening:
    """Return the whitening of the run's stored image embeddings.

    Raises:
        RefusedError: The run has none.
    """
    require_embeddings(run)
    whitening = Reference.load(run.reference_directory).whitenings.get("image")
    if whitening is None:
        raise RefusedError(
            f"{run.directory} has no image embeddings, because its reference was fitted without "
            "images."
        )
    return whitening


@dataclass(frozen=True)
class EmbeddingReader:
    """Reads the parts in `directory`. `inverse` undoes their whitening."""

    directory: Location
    inverse: RotatedInverse

    def read_part(self, part_name: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the (M, D) whitened float16 embeddings, and the (N,) mask of their rows."""
        column = (self.directory / part_name).read_table([COLUMN_NAME])[COLUMN_NAME]
        dimension_count = len(self.inverse.scale_D)
        if column.null_count == len(column):
            return np.empty((0, dimension_count), np.float16), np.zeros(len(column), bool)
        return from_vector_column(column)

    def map_parts[Result](
        self, function: Callable[[ShardPart], Result], task: PartsTask, thread_count: int
    ) -> list[Result]:
        """Call `function` for each part, on further threads if requests have a latency."""
        if not self.directory.is_local:
            thread_count = max(thread_count, min(len(task.parts) // 8 + 2, MAX_PARALLEL_REQUESTS))
        return map_in_threads(function, task.parts, thread_count)


def write_column_file(
    file: Location, entry: ShardPart, schema: pa.Schema, columns: Sequence[pa.Array]
) -> int:
    """Write `columns`, which have the fields of `schema`, for a part. Return the file's size."""
    part = entry.part
    keys = [pa.repeat(entry.shard, part.row_count), np.arange(part.start, part.stop)]
    table = pa.table([*keys, *columns], names=["shard", "row", *schema.names])
    content = serialize_parquet(
        table, use_dictionary=["shard"], column_encoding={"row": "DELTA_BINARY_PACKED"}
    )
    file.write_bytes(content)
    return len(content)


def find_missing_parts(
    run: Run, parts: Sequence[ShardPart], get_file_name: Callable[[str], str]
) -> set[str]:
    """Return the names of the parts that have no intact file in the run's `columns/`."""
    part_by_file = {get_file_name(entry.part.name): entry.part for entry in parts}
    row_counts = {name: part.row_count for name, part in part_by_file.items()}
    file_names = run.inventory.find_damaged_names(run.columns_directory, row_counts)
    return {part_by_file[name].name for name in file_names}


def record_file_sizes(run: Run, sizes: dict[str, int]) -> None:
    """Add the files that a task wrote to `columns/` to the run's inventory."""
    for name, size in sizes.items():
        run.inventory.record_size(run.columns_directory, name, size)
