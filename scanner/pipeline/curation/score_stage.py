"""Applies a run's heads to its stored embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from scanner.execution.worker import LONG_TASK_TIMEOUT_SECONDS, WorkerContext
from scanner.models.heads.head import Head
from scanner.pipeline.curation.embeddings import (
    EmbeddingReader,
    PartsTask,
    find_missing_parts,
    load_image_whitening,
    pack_parts,
    record_file_sizes,
    write_column_file,
)
from scanner.pipeline.curation.workers import WorkerPool
from scanner.runs.curation.files import read_head_file
from scanner.runs.curation.state import ColumnParts, RunCuration, StoredScore
from scanner.runs.loading import require_embeddings
from scanner.runs.manifest import ShardPart, list_parts
from scanner.runs.run import Run
from scanner.schema import SCORE_DECIMALS
from scanner.storage.location import Location
from scanner.utils.hashing import compute_digest

BATCH_ROWS = 256  # as float32, a batch stays in the processor's cache


@dataclass(frozen=True, kw_only=True)
class HeadStage:
    """Writes the outputs of all heads for each part. The result is the files' sizes, by name.

    Attributes:
        heads: They take the result of `reader.inverse`.
        schema: One field for each of their outputs.
    """

    timeout_seconds: ClassVar[float] = LONG_TASK_TIMEOUT_SECONDS

    reader: EmbeddingReader
    heads: Sequence[Head]
    schema: pa.Schema
    output_directory: Location
    output_parts: ColumnParts

    def run_task(self, task: PartsTask, context: WorkerContext) -> dict[str, int]:
        """Score the parts of `task`."""
        with threadpool_limits(1, "blas"):
            return dict(self.reader.map_parts(self._score_part, task, context.thread_count))

    def _score_part(self, entry: ShardPart) -> tuple[str, int]:
        whitened_MD, is_present_N = self.reader.read_part(entry.part.name)
        values_MO = np.empty((len(whitened_MD), len(self.schema)))
        with np.errstate(all="ignore"):  # a value that is not finite becomes NULL
            for start in range(0, len(whitened_MD), BATCH_ROWS):
                vectors_BD = self.reader.inverse.apply(whitened_MD[start : start + BATCH_ROWS])
                norms_B = np.sqrt(np.vecdot(vectors_BD, vectors_BD))
                outputs = [head.compute_outputs(vectors_BD, norms_B) for head in self.heads]
                values_MO[start : start + BATCH_ROWS] = np.hstack(outputs)
        values_NO = np.full((len(is_present_N), len(self.schema)), np.nan)
        values_NO[is_present_N] = values_MO.round(SCORE_DECIMALS)
        columns = [pa.array(values_N, mask=~np.isfinite(values_N)) for values_N in values_NO.T]
        file = self.output_directory / self.output_parts.get_file_name(entry.part.name)
        return file.name, write_column_file(file, entry, self.schema, columns)


def update_scores(run: Run, pool: WorkerPool, scores: tuple[StoredScore, ...]) -> int:
    """Make `scores` the run's added columns, for every row of its published manifest.

    The views change only when every file has been written. An interrupted call resumes.

    Returns:
        The number of rows that were scored.

    Raises:
        DamagedRunError: The file of a head is missing or altered.
        StoppedError: A task keeps failing, or the lease was lost.
    """
    output_parts, tasks = None, []
    if scores:
        key = compute_digest([(score.name, score.file_name) for score in scores])
        output_parts = ColumnParts(key=key, manifest_name=str(run.state.progress.manifest_name))
        parts = list_parts(run.read_manifest())
        missing_names = find_missing_parts(run, parts, output_parts.get_file_name)
        # A scan replaces a part that has a read error under the same name.
        tasks = pack_parts(
            entry
            for entry in parts
            if entry.part.name in missing_names or entry.part.has_read_error
        )
        if tasks:
            pool.run_tasks(
                _create_stage(run, scores, output_parts),
                tasks,
                "Scoring embeddings",
                sum(entry.part.row_count for entry in parts),
                partial(record_file_sizes, run),
            )
    pool.lease.ensure_held()
    run.publish_curation(scores=scores, score_parts=output_parts)
    return sum(map(len, tasks))


def _create_stage(run: Run, scores: tuple[StoredScore, ...], parts: ColumnParts) -> HeadStage:
    whitening = load_image_whitening(run)
    heads = (Head.from_bytes(read_head_file(run, score)) for score in scores)
    return HeadStage(
        reader=EmbeddingReader(require_embeddings(run), whitening.rotated_inverse),
        heads=[head.rotate_input(whitening.principal_axes) for head in heads],
        schema=RunCuration(scores=scores).score_schema,
        output_directory=run.columns_directory,
        output_parts=parts,
    )
